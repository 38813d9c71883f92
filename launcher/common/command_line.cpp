#include "launcher/common/command_line.h"

#include <boost/program_options/options_description.hpp>
#include <boost/program_options/parsers.hpp>
#include <charconv>
#include <ranges>
#include <sstream>

#include "io/error.h"
#include "trainer/model/sources.h"

namespace ballast {
namespace {

namespace po = boost::program_options;

constexpr Option set_option{"set", Option::Kind::values, "KEY=VALUE",
                            "override a setting: a dotted key and a YAML value; may be repeated"};
constexpr Option fallback_option{"reference-fallback", Option::Kind::flag, "",
                                 "go on, far more slowly, if a kernel fails its check"};
constexpr Option device_option{"device", Option::Kind::value, "KIND",
                               "cuda, cpu or simulated; otherwise cuda where there are GPUs"};

po::options_description describe(const Syntax& syntax) {
  po::options_description options("options", 110);
  for (const Option& option : syntax.options) {
    if (option.kind == Option::Kind::flag) {
      options.add_options()(option.names, option.help);
    } else {
      options.add_options()(option.names, po::value<std::string>()->value_name(option.value_name), option.help);
    }
  }
  options.add_options()("help,h", "show this");
  return options;
}

bool may_repeat(const Syntax& syntax, const std::string& name) {
  return std::ranges::any_of(syntax.options,
                             [&](const Option& it) { return it.kind == Option::Kind::values && it.names == name; });
}

}  // namespace

Syntax config_syntax(std::string_view name, std::string_view summary, std::string_view example,
                     std::vector<Option> options) {
  options.push_back(set_option);
  options.push_back(
      {"retune", Option::Kind::flag, "", "return the settings that affect only memory and speed to auto"});
  return {name, "CONFIG", summary, example, std::move(options)};
}

Syntax train_syntax() {
  return config_syntax("train", "train as one rank under mpirun or srun, or alone on all GPUs; resumes by itself",
                       "mpirun -n 4 ballast train lora.yaml --set learning_rate=1e-4", {fresh_option, profile_option});
}

Syntax doctor_syntax() {
  return {"doctor",
          "",
          "check the devices, kernels and collectives, and measure their rates; in an allocation, check the site too",
          "mpirun -n 8 ballast doctor",
          {device_option,
           {"folder", Option::Kind::value, "DIR",
            "where runs are to be kept, which all nodes must see; otherwise the working folder"}}};
}

Syntax eval_syntax() {
  using enum Option::Kind;
  return {"eval",
          "PATH",
          "give the loss of a run, a checkpoint, a result or a config's base model, on each of several data sets",
          "ballast eval outputs/run --data math.jsonl --data code.jsonl",
          {{"data", values, "FILE",
            "in the format of the run's first data set; may be repeated; otherwise the run's own evaluation sets"},
           {"base", flag, "", "evaluate the base model, for comparison"},
           {"json", flag, "", "print JSON"},
           set_option,
           fallback_option,
           base_model_option,
           device_option}};
}

Syntax generate_syntax() {
  using enum Option::Kind;
  return {
      "generate",
      "PATH",
      "answer a prompt, or a file of them, with a run, a checkpoint, an adapter or a model",
      "ballast generate outputs/run --prompt 'Why is the sky blue?'",
      {{"prompt", value, "TEXT", "it is put into the form that the run's first data set has"},
       {"prompts", value, "FILE", "records with `prompt` or `messages`; each is printed as JSON, with an `answer`"},
       {"output,o", value, "FILE", "write those records to a file; if the command is cut short, run it again to go on"},
       {"system", value, "TEXT", "the system prompt of the records that have none"},
       {"raw", flag, "", "continue the prompt as it stands"},
       {"base", flag, "", "answer with the base model, for comparison"},
       {"max-tokens", value, "N", "the longest answer; 128 otherwise"},
       {"temperature", value, "T", "sample at this temperature; otherwise the likeliest token is taken"},
       {"top-p", value, "P", "sample among the likeliest tokens that together have this probability"},
       {"seed", value, "N", "of the sampling; 42 otherwise"},
       {"batch-size", value, "N", "answers that each rank works on at once; otherwise as many as fit, up to 64"},
       {"json", flag, "", "print JSON, with the tokens' ids"},
       set_option,
       fallback_option,
       base_model_option,
       device_option}};
}

std::string help_text(const Syntax& syntax) {
  std::ostringstream options;
  options << describe(syntax);
  return fmt::format("usage: ballast {} {}{}[options]\n\n{}\n\n{}\nexample:\n  {}\n", syntax.name, syntax.operand,
                     syntax.operand.empty() ? "" : " ", syntax.summary, options.str(), syntax.example);
}

Arguments::Arguments(const Syntax& syntax, const std::vector<std::string>& words) {
  const auto refuse = [&](const std::string& problem) {
    throw InputError("ballast {0}: {1}. See `ballast {0} --help`.", syntax.name, problem);
  };
  const po::options_description options = describe(syntax);
  std::vector<po::option> parsed;
  try {
    // An abbreviation that works today would break when an option is added.
    const int style = po::command_line_style::default_style & ~po::command_line_style::allow_guessing;
    parsed = po::command_line_parser(words).options(options).style(style).run().options;
  } catch (const po::error& error) {
    refuse(error.what());
  }
  std::vector<std::string_view> names;
  for (const auto name : std::views::split(syntax.operand, ' ')) names.emplace_back(name.begin(), name.end());
  for (const po::option& option : parsed) {
    if (option.string_key.empty()) {
      if (syntax.operand.empty()) refuse(fmt::format("\"{}\" isn't an option", option.value.front()));
      if (operands_.size() == names.size() && !syntax.operand.ends_with("..."))
        refuse(fmt::format("takes one {}, and \"{}\" is a second", names.back(), option.value.front()));
      if (!option.value.front().empty()) operands_.push_back(option.value.front());
      continue;
    }
    if (has(option.string_key) && !may_repeat(syntax, option.string_key))
      refuse("--" + option.string_key + " is given twice");
    std::vector<std::string>& values = values_[option.string_key];
    values.insert(values.end(), option.value.begin(), option.value.end());
  }
  if (operands_.size() < names.size()) {
    const std::string_view name = names[operands_.size()];
    refuse(fmt::format("{} is missing", name.substr(0, name.find("..."))));
  }
}

std::optional<std::string> Arguments::text(const std::string& option) const {
  return has(option) ? std::optional(values_.at(option).front()) : std::nullopt;
}

std::vector<std::string> Arguments::texts(const std::string& option) const {
  return has(option) ? values_.at(option) : std::vector<std::string>();
}

std::optional<int> Arguments::count(const std::string& option) const {
  constexpr int limit = 65536;
  const std::optional<std::string> given = text(option);
  if (!given) return {};
  int number = 0;
  const char* end = given->data() + given->size();
  if (std::from_chars(given->data(), end, number).ptr != end || number < 1 || number > limit)
    throw InputError("--{} must be a whole number from 1 to {}, not \"{}\".", option, limit, *given);
  return number;
}

Auto<DeviceKind> Arguments::device() const {
  const std::string asked = text("device").value_or("auto");
  if (asked == "auto") return {};
  if (asked == "cuda") return DeviceKind::cuda;
  if (asked == "cpu") return DeviceKind::cpu;
  if (asked == "simulated") return DeviceKind::simulated;
  throw InputError("--device must be cuda, cpu or simulated, not \"{}\".", asked);
}

ConfigSource Arguments::config_source() const {
  return {.file = operand(), .overrides = texts("set"), .retune = has("retune"), .check_model = check_local_model};
}

}  // namespace ballast
