#include "launcher/init.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <numeric>
#include <ranges>

#include "io/data/chat_format.h"
#include "io/data/formats.h"
#include "io/data/recognise.h"
#include "io/leftovers.h"
#include "io/log.h"
#include "io/progress.h"
#include "launcher/local_hardware.h"
#include "trainer/model/sources.h"
#include "trainer/plan/advice.h"

namespace ballast {
namespace {

constexpr int64_t shortest_rows = 256;
constexpr int64_t longest_rows = 4096;

// A path is made absolute, so that the config works from anywhere. A name on the hub stays.
std::string located(const std::string& name) {
  std::error_code absent;
  const bool is_local = fs::exists(name, absent) || name.find_first_of("*?[") != std::string::npos;
  return is_local ? text_of(fs::absolute(name).lexically_normal()) : name;
}

// JSON's strings are YAML's too.
std::string as_yaml(const std::string& text) {
  try {
    return Json(text).dump();
  } catch (const Json::type_error&) {
    throw InputError("{:?} isn't UTF-8, which a config must be. Rename it.", text);
  }
}

// So that what is planned is the very text that the user gets.
Config parsed(const std::string& text) {
  const TemporaryFolder scratch(plain_temporary_folder() / "ballast-init");
  File::create(scratch.path() / "init.yaml").write(text);
  return load_config({.file = scratch.path() / "init.yaml", .is_quiet = true, .copied_from = "init"}, ConfigUse::train);
}

struct Draft {
  std::string data_text() const {
    std::string item = fmt::format("  # {}\n  - path: {}\n", data.description, as_yaml(located(dataset.path)));
    if (!dataset.name.empty()) item += fmt::format("    name: {}\n", as_yaml(dataset.name));
    if (!dataset.split.empty()) item += fmt::format("    split: {}\n", as_yaml(dataset.split));
    for (const auto line : std::views::split(data.settings, '\n'))
      if (!line.empty()) item += fmt::format("    {}\n", std::string_view(line.begin(), line.end()));
    return "datasets:\n" + item + (needs_template ? "chat_template: alpaca  # the model has none of its own\n" : "");
  }

  std::string text() const {
    // Packing, a larger batch and a single epoch are for data that still gives enough steps to learn from.
    const bool is_large = samples == FirstRecords::most_counted;
    const int batch = std::max(ranks, samples < 1000 ? 4 : 8);
    const bool packs = is_large || samples * mean_length / sequence_len / batch >= 100;
    std::string yaml = "# `ballast plan` shows whether this fits, and `ballast launch` runs it.\n";
    yaml += fmt::format("base_model: {}\n{}", as_yaml(located(model)), data_text());
    if (samples >= 50)
      yaml += fmt::format("val_set_size: {}  # samples held out to measure the loss on\n",
                          std::min<int64_t>(samples / 10, 200));
    yaml += fmt::format("sequence_len: {}  # {}\n", sequence_len, length_note);
    if (packs) yaml += "sample_packing: true  # several samples to a row\n";
    yaml +=
        fmt::format("\nadapter: {}\nlora_r: 16\nlora_alpha: 32\nlora_target_linear: true\n\n",
                    quantizes ? "qlora  # the frozen weights in 4 bits, to fit"
                              : "lora  # remove these four lines, and lower the rate to 2e-5, to train all weights");
    return yaml + fmt::format(
                      "global_batch_size: {}  # rows a step, on any number of ranks\nnum_epochs: {}\n"
                      "learning_rate: 2.0e-4\nwarmup_ratio: 0.05\noutput_dir: outputs/run\n",
                      batch, is_large ? 1 : 3);
  }

  std::string model;
  DatasetConfig dataset;
  Recognised data;
  bool needs_template = false;
  int ranks = 1;
  int64_t samples = 0;
  int64_t mean_length = 0;
  int64_t sequence_len = shortest_rows;
  std::string length_note;
  bool quantizes = false;
};

// Returns the first samples' lengths, in ascending order.
std::vector<int64_t> measure(Draft& draft, const fs::path& model_folder) {
  const DataConfig data = parsed(draft.text()).data;
  const Encoder encode =
      encoders_for(data.datasets, data, model_folder, read_architecture(model_folder, 1).vocab_size()).at(0);
  const FirstRecords first(data.datasets.at(0));
  std::vector<int64_t> lengths;
  for (const Json& record : first.records) {
    try {
      const EncodedSample sample = encode(record);
      lengths.push_back(sample.length());
      if (sample.plain_text)
        sample.plain_text([&](std::span<const int32_t> ids) { lengths.back() += std::ssize(ids); });
    } catch (const InputError& error) {
      throw InputError("{}, record {}: {}", text_of(draft.dataset.path), lengths.size() + 1, error.what());
    }
  }
  draft.samples = first.count;
  draft.mean_length = std::reduce(lengths.begin(), lengths.end()) / std::ssize(lengths);
  std::ranges::sort(lengths);
  return lengths;
}

int64_t longest_for(const fs::path& model_folder) {
  const Json all = read_json_object(model_folder / "config.json");
  const Json config = all.value("text_config", Json()).is_object() ? all["text_config"] : all;
  const Json positions = config.value("max_position_embeddings", config.value("n_positions", Json()));
  return positions.is_number_integer() ? std::clamp<int64_t>(positions, 2, longest_rows) : longest_rows;
}

// LoRA where its weights stay on the device, else QLoRA; and shorter rows only if neither fits.
void fit(Draft& draft, const fs::path& model_folder, const Hardware& hardware) {
  for (;; draft.sequence_len /= 2) {
    for (const bool quantizes : {false, true}) {
      draft.quantizes = quantizes;
      const Job job(parsed(draft.text()), read_architecture(model_folder, draft.sequence_len), hardware);
      const Plan plan = make_plan(job);
      if (plan.fits() && (quantizes || plan.settings.offload_parameters.units() == 0)) {
        log::info("It fits this machine: {} {} rank{}, with {} planned on the first", draft.ranks,
                  name_of(hardware.kind), draft.ranks == 1 ? "" : "s", format_bytes(plan.buffers_of(0).device_bytes()));
        return;
      }
      if (quantizes && draft.sequence_len <= shortest_rows) refuse_to_start(job, plan);
    }
  }
}

}  // namespace

ExitStatus init(const Arguments& arguments) {
  const std::optional<std::string> output = arguments.text("output");
  if (std::error_code absent; output && fs::exists(fs::symlink_status(*output, absent)))
    throw InputError("{} exists. Name a new file, or remove it.", *output);
  const fs::path model_folder = hub::model_folder(arguments.operand(0), "", hub::Parts::tokenizer);
  const DatasetConfig dataset{.path = arguments.operand(1),
                              .name = arguments.text("name").value_or(""),
                              .split = arguments.text("split").value_or("")};
  Draft draft{arguments.operand(0), dataset, recognise(dataset)};
  draft.needs_template = draft.data.holds_conversations && !has_chat_template(model_folder);
  const Hardware hardware = planned_hardware(parsed(draft.text()), {});
  draft.ranks = hardware.rank_count();

  const std::vector<int64_t> lengths = measure(draft, model_folder);
  const auto holds_all = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(lengths.back())));
  draft.sequence_len = std::min(std::max(holds_all, shortest_rows), longest_for(model_folder));
  fit(draft, model_folder, hardware);
  const auto longer = lengths.end() - std::ranges::upper_bound(lengths, draft.sequence_len);
  draft.length_note =
      longer == 0 ? fmt::format("the longest of the first {} samples has {} tokens", lengths.size(), lengths.back())
                  : fmt::format("{} of the first {} samples are longer", longer, lengths.size());
  if (longer > 0) log::warning("With sequence_len {}, {}", draft.sequence_len, draft.length_note);
  output ? write_atomically(*output, draft.text()) : fmt::print("{}", draft.text());
  return ExitStatus::done;
}

}  // namespace ballast
