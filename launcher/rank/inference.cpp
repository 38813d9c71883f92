#include "launcher/rank/inference.h"

#include <cerrno>
#include <charconv>
#include <cstring>

#include "io/data/records.h"
#include "io/log.h"
#include "launcher/common/command_line.h"
#include "trainer/inference/evaluate.h"
#include "trainer/inference/generate.h"

namespace ballast {
namespace {

ModelChoice model_of(const Arguments& arguments) {
  return {arguments.operand(),
          arguments.has("base"),
          arguments.text("base-model").value_or(""),
          arguments.device(),
          arguments.has("reference-fallback"),
          arguments.texts("set")};
}

template <typename Number>
std::optional<Number> number_of(const Arguments& arguments, const std::string& option, const auto& is_valid,
                                std::string_view wanted) {
  const std::optional<std::string> given = arguments.text(option);
  if (!given) return {};
  Number number{};
  const char* end = given->data() + given->size();
  if (const auto [stop, error] = std::from_chars(given->data(), end, number);
      stop != end || error != std::errc() || !is_valid(number))
    throw InputError("--{} must be {}, not \"{}\".", option, wanted, *given);
  return number;
}

Sampling sampling_of(const Arguments& arguments) {
  const auto temperature = number_of<double>(
      arguments, "temperature", [](double it) { return it == 0 || (it >= 1e-6 && it <= 100); },
      "0, or a number from 0.000001 to 100");
  const auto top_p = number_of<double>(
      arguments, "top-p", [](double it) { return it > 0 && it <= 1; }, "a number above 0 and at most 1");
  const auto seed =
      number_of<uint64_t>(arguments, "seed", [](uint64_t /*any*/) { return true; }, "a whole number from 0 up");
  const Sampling sampling{temperature.value_or(top_p ? 1 : 0), top_p.value_or(1), seed.value_or(Sampling().seed)};
  if (sampling.temperature == 0 && (top_p || seed))
    log::info("--{} has no effect, as the likeliest token is always taken. To sample, give a --temperature above 0.",
              top_p ? "top-p" : "seed");
  return sampling;
}

std::string utf8_text(const Arguments& arguments, const std::string& option) {
  std::string text = arguments.text(option).value_or("");
  try {
    require_utf8(text);
  } catch (const InputError&) {
    throw InputError("--{} isn't UTF-8. Set the terminal to that encoding.", option);
  }
  return text;
}

GenerationRequest request_of(const Arguments& arguments) {
  GenerationRequest request{model_of(arguments),
                            utf8_text(arguments, "prompt"),
                            arguments.text("prompts").value_or(""),
                            arguments.text("output").value_or(""),
                            {arguments.has("raw"), utf8_text(arguments, "system")},
                            sampling_of(arguments),
                            arguments.count("max-tokens").value_or(128),
                            arguments.count("batch-size"),
                            arguments.has("json")};
  if (request.prompt.empty() && request.prompts.empty())
    throw InputError(
        "ballast generate: --prompt TEXT is missing, or else --prompts FILE. See `ballast generate --help`.");
  if (arguments.has("prompt") && arguments.has("prompts"))
    throw InputError("ballast generate: give --prompt or --prompts, and not both.");
  return request;
}

}  // namespace

ExitStatus run_eval(const World& world, const std::vector<std::string>& words) {
  std::optional<Arguments> arguments;
  ModelChoice model;
  world.agree([&] { model = model_of(arguments.emplace(eval_syntax(), words)); });
  const std::vector<SetLoss> losses = evaluate(world, model, arguments->texts("data"));
  world.on_first([&] {
    fmt::print("{}", (arguments->has("json") ? losses_json : losses_table)(losses));
    if (std::fflush(stdout) != 0) throw Failure("Can't write the output: {}.", std::strerror(errno));
  });
  return ExitStatus::done;
}

ExitStatus run_generate(const World& world, const std::vector<std::string>& words) {
  GenerationRequest request;
  world.agree([&] { request = request_of(Arguments(generate_syntax(), words)); });
  generate(world, request);
  return ExitStatus::done;
}

}  // namespace ballast
