#include "checkpoint/consolidate.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <set>

#include "checkpoint/adapter_tensors.h"
#include "checkpoint/base_model.h"
#include "checkpoint/claim.h"
#include "checkpoint/format.h"
#include "checkpoint/model_card.h"
#include "io/hash.h"
#include "io/json.h"
#include "io/log.h"
#include "io/progress.h"
#include "trainer/model/base_weights.h"
#include "trainer/model/portable.h"

namespace ballast::checkpoint {
namespace {

TensorSource trained_tensor(Reader& reader, const WholeTensor& tensor, const std::string& name, NumberType type,
                            Rounding rounding) {
  return {name, tensor.shape, type,
          [&reader, tensor](int64_t first, std::span<float> into) { tensor.read(reader, first, into); }, rounding};
}

// Refuses a number that would turn infinite in fp16.
void guard_range(std::vector<TensorSource>& tensors) {
  for (TensorSource& tensor : tensors) {
    if (tensor.type != NumberType::fp16) continue;
    tensor.read = [name = tensor.name, read = std::move(tensor.read)](int64_t first, std::span<float> into) {
      read(first, into);
      if (std::ranges::any_of(into, [](float value) { return std::isfinite(value) && std::abs(value) >= 65520.0F; })) {
        throw InputError("{} holds a number that is too large for fp16. Use --dtype bf16 or fp32.", name);
      }
    };
  }
}

void write_weights(const fs::path& folder, std::vector<TensorSource> tensors) {
  guard_range(tensors);
  int64_t total = 0;
  int64_t done = 0;
  for (const TensorSource& tensor : tensors) total += element_count(tensor.shape) * size_of(tensor.type);
  Progress progress("Writing the model", Progress::Unit::bytes, total);
  for (TensorSource& tensor : tensors) {
    tensor.read = [&, read = std::move(tensor.read)](int64_t first, std::span<float> into) {
      read(first, into);
      progress.update(done += std::ssize(into) * size_of(tensor.type));
    };
  }
  write_model_weights(folder, tensors);
}

Json model_config(const TrainedFiles& trained, NumberType type) {
  Json config = portable_config(trained.folder());
  constexpr std::array torch_names = {"float32", "bfloat16", "float16"};
  // transformers 5 reads "dtype", and older releases and most servers read "torch_dtype".
  config["dtype"] = config["torch_dtype"] = torch_names.at(static_cast<size_t>(type));
  for (const char* inner : {"text_config", "vision_config"})
    for (const char* key : {"dtype", "torch_dtype"})
      if (config.value(inner, Json()).contains(key)) config[inner][key] = config["dtype"];
  config.erase("quantization_config");
  return config;
}

void write_model(Reader& reader, const TrainedFiles& trained, const fs::path& folder,
                 const ConsolidateOptions& options) {
  const NumberType type = options.type.value_or(reader.manifest().run.base_type);
  write_json(folder / "config.json", model_config(trained, type));
  std::vector<TensorSource> tensors;
  for (const WholeTensor& tensor : whole_tensors(reader))
    tensors.push_back(trained_tensor(reader, tensor, tensor.name, type, options.rounding));
  if (const RunInfo& run = reader.manifest().run; run.file_layout != 0)
    tensors = laid_out(std::move(tensors), architecture_in(trained.folder(), run), run.file_layout);
  write_weights(folder, std::move(tensors));
}

WeightFiles open_base(const Reader& reader, const std::string& given) {
  const RunInfo& run = reader.manifest().run;
  const fs::path model = find_base_model(reader, given);
  if (!run.base_quantization.empty()) {
    log::info("The adapter was trained beside {} weights. It is merged into the original, unquantised weights of {}.",
              run.base_quantization, given.empty() ? run.base_model : given);
  }
  return WeightFiles::of_model(model);
}

// The tensors of a result that is written over the base model's. Each has the name that those files give it.
class ResultNames {
 public:
  ResultNames(const BaseWeights& base, const Architecture& model)
      : base_(base), head_name_(model.head_module() + ".weight") {
    const std::string embedding_name = model.embedding_module() + ".weight";
    embedding_ = base.stored_name(embedding_name);
    head_ = embedding_ == embedding_name ? head_name_ : model.other_name(head_name_);
    for (const std::string& name : base.names())
      if (!is_derived(name)) origins[name == base.stored_name(head_name_) ? head_ : name] = name;
    if (model.design().tied_embeddings) origins.try_emplace(embedding_, base.stored_name(head_name_));
  }

  // An adapter may call any family's head lm_head.
  std::string of(const std::string& name) const {
    return name == head_name_ || name == "lm_head.weight" ? head_ : base_.stored_name(name);
  }
  bool is_table(const std::string& name) const { return name == head_ || name == embedding_; }
  void add_head() { origins.try_emplace(head_, origins.at(embedding_)); }
  void drop_head() { origins.erase(head_); }

  std::map<std::string, std::string> origins;  // for each tensor to write, its name in the base model

 private:
  const BaseWeights& base_;
  std::string head_name_, embedding_, head_;
};

// What a run has changed, by the names in its result.
struct Changes {
  Changes(const Reader& reader, const ResultNames& names, const Architecture& model) {
    const RunInfo& run = reader.manifest().run;
    if (!run.adapter) {
      for (const WholeTensor& tensor : whole_tensors(reader)) whole[names.of(tensor.name)] = tensor;
      return;
    }
    const AdapterTensors adapter(reader);
    for (const auto& [name, tensor] : adapter.whole) whole[names.of(name)] = tensor;
    for (const auto& [name, pair] : adapter.pairs) pairs[names.of(name)] = pair;
    for (const auto& [name, rows] : adapter.token_rows) token_rows[names.of(name)] = rows;
    for (const Declared& part : model.parts())
      for (const DeclaredTensor& tensor : part.tensors)
        if (tensor.is_transposed && pairs.contains(tensor.name)) pairs[tensor.name].is_transposed = true;
  }

  std::map<std::string, WholeTensor> whole;
  std::map<std::string, LoraPair> pairs;
  std::map<std::string, TokenRows> token_rows;
};

// A run without an adapter trains a tied embedding and head as one. PEFT changes them apart, so its result needs both.
void settle_tie(const RunInfo& run, const Changes& changes, ResultNames& names, Json& config) {
  const auto is_table = [&](const auto& entry) { return names.is_table(entry.first); };
  if (!run.adapter) {
    names.drop_head();
    return;
  }
  if (!changes.token_rows.empty()) names.drop_head();  // a stored copy would lack them
  if (std::ranges::none_of(changes.whole, is_table) && std::ranges::none_of(changes.pairs, is_table)) return;
  names.add_head();
  config["tie_word_embeddings"] = false;
  if (config.value("text_config", Json()).is_object()) config["text_config"]["tie_word_embeddings"] = false;
}

// For a merged adapter, and for a run that has trained only some of the tensors.
void write_over_base(Reader& reader, const TrainedFiles& trained, const fs::path& folder,
                     const ConsolidateOptions& options) {
  const RunInfo& run = reader.manifest().run;
  const Architecture model = architecture_in(trained.folder(), run);
  const BaseWeights base(open_base(reader, options.base_model), model, model.vocab_size(), run.reset_rows);
  ResultNames names(base, model);
  const Changes changes(reader, names, model);
  Json config = model_config(trained, options.type.value_or(run.base_type));
  if (model.design().tied_embeddings) settle_tie(run, changes, names, config);
  const std::map<std::string, std::string>& origins = names.origins;
  const auto require_in_base = [&](const std::string& name, const Shape& shape) {
    if (!origins.contains(name) || base.shape(origins.at(name)) != shape) {
      throw InputError("{} changes {} with the shape {}, and the base model has no such tensor.",
                       text_of(reader.folder()), name, format_shape(shape));
    }
  };
  for (const auto& [name, pair] : changes.pairs) require_in_base(name, pair.weight_shape());
  for (const auto& [name, tensor] : changes.whole) require_in_base(name, tensor.shape);
  std::optional<Merger> merger;
  if (run.adapter) merger.emplace(reader);
  std::vector<TensorSource> tensors;
  for (const auto& [name, origin] : origins) {
    const NumberType type = options.type.value_or(base.type(origin));
    if (changes.whole.contains(name)) {
      tensors.push_back(trained_tensor(reader, changes.whole.at(name), name, type, options.rounding));
      continue;
    }
    const LoraPair* pair = changes.pairs.contains(name) ? &changes.pairs.at(name) : nullptr;
    const TokenRows* rows = changes.token_rows.contains(name) ? &changes.token_rows.at(name) : nullptr;
    const auto read_base = [&base, from = origin](int64_t first, std::span<float> into) {
      base.read(from, first, into);
    };
    tensors.push_back({name, base.shape(origin), type,
                       [=, &reader, &merger](int64_t first, std::span<float> into) {
                         pair != nullptr ? merger->read(*pair, read_base, first, into) : read_base(first, into);
                         if (rows != nullptr) rows->write_over(reader, first, into);
                       },
                       pair != nullptr || rows != nullptr ? options.rounding : Rounding::nearest});
  }

  write_json(folder / "config.json", config);
  write_weights(folder, laid_out(std::move(tensors), model, base.layout()));
}

// All but config.json, which would make transformers take an adapter's folder for a model's.
void copy_model_files(const TrainedFiles& trained, const fs::path& folder) {
  ModelFiles files = portable_files(trained.folder());
  files.erase("config.json");
  write_model_files(files, folder);
}

[[noreturn]] void refuse_output(const fs::path& output) {
  throw InputError("{} already exists, and nothing is ever replaced. Choose a new or empty folder.", text_of(output));
}

// Older releases of PEFT take "norm" for every module that ends so, as Ballast does. Newer ones want a whole part of
// the name, and would drop the other norms' weights without a word. Whole names mean the same to both.
std::vector<std::string> modules_to_save(const AdapterInfo& adapter, const AdapterTensors& tensors) {
  std::set<std::string> modules;
  for (const auto& [name, tensor] : tensors.whole) modules.insert(name.substr(0, name.rfind('.')));
  const auto is_named_in_full = [&](const std::string& module) {
    return std::ranges::any_of(adapter.saved_modules,
                               [&](const std::string& name) { return ("." + module).ends_with("." + name); });
  };
  return std::ranges::all_of(modules, is_named_in_full) ? adapter.saved_modules
                                                        : std::vector(modules.begin(), modules.end());
}

void advise_on_serving(const AdapterInfo& adapter) {
  for (const auto& [has, key] :
       {std::pair(!adapter.saved_modules.empty(), "lora_modules_to_save"), {adapter.has_magnitudes, "peft_use_dora"}})
    if (has) log::info("vLLM refuses an adapter with {}. To serve this one, use `ballast consolidate --merge`.", key);
  if (!adapter.trained_tokens.empty() || !adapter.ranks.empty() || !adapter.alphas.empty())
    log::info(
        "A server that doesn't use PEFT may misread an adapter with trained tokens, or with several ranks or alphas. "
        "For such a server, use `ballast consolidate --merge`.");
}

// With load_best_model_at_end, a run's result isn't its newest checkpoint.
void point_to_final(const fs::path& run_folder, const fs::path& chosen) {
  try {
    const Json step = read_json_object(run_folder / "final" / origin_file).value("step", Json());
    const fs::path origin = run_folder / ("checkpoint-" + step.dump());
    if (origin != chosen && is_present(origin))
      log::warning("This is the newest checkpoint, and final/ comes from another. For that one, give {}.",
                   text_of(origin));
  } catch (const InputError&) {
    return;  // the run hasn't finished
  }
}

void consolidate_one(const fs::path& checkpoint, const ConsolidateOptions& options) {
  const ReadingMark mark(checkpoint);
  Reader reader(checkpoint);
  const RunInfo& run = reader.manifest().run;
  const bool asks_for_files = !options.base_model.empty() && !options.merge && !run.is_partial;
  if (asks_for_files && run.rules != Rules::first_release)
    throw InputError("--base-model is only for --merge, as {} has all else that it needs. Add --merge.",
                     text_of(checkpoint));
  const TrainedFiles trained(reader, options.base_model, asks_for_files);
  StagedFolder output(options.output);
  copy_model_files(trained, output.path());
  if (!run.adapter) {
    if (options.merge) log::info("{} is a full fine-tune, so there is nothing to merge.", text_of(checkpoint));
    (run.is_partial ? write_over_base : write_model)(reader, trained, output.path(), options);
  } else if (options.merge) {
    write_over_base(reader, trained, output.path(), options);
  } else {
    write_adapter(reader, output.path(), options.type.value_or(NumberType::fp32), options.rounding);
    advise_on_serving(*run.adapter);
  }
  describe_result(reader, options.merge, output.path());
  Json checksums = Json::object();
  for (const std::string& name : {card_file, settings_file})
    if (is_present(output.path() / name)) checksums[name] = Fingerprint().add_contents(output.path() / name).hex();
  write_json(output.path() / origin_file, {{"run_id", run.id},
                                           {"step", reader.manifest().position.step},
                                           {"base_model", run.base_model},
                                           {"merged", run.adapter.has_value() && options.merge},
                                           {"base_fingerprint", run.base_fingerprint},
                                           {"data_fingerprint", run.data_fingerprint},
                                           {"rules", static_cast<int>(run.rules)},
                                           {"checksums", checksums}});
  if (!output.commit()) refuse_output(options.output);
}

}  // namespace

void write_adapter(Reader& reader, const fs::path& folder, NumberType type, Rounding rounding) {
  const AdapterTensors checked(reader);
  const RunInfo& run = reader.manifest().run;
  const AdapterInfo& adapter = *run.adapter;
  // Servers that check the file's types expect a whole alpha to be an integer.
  const bool whole = std::trunc(adapter.alpha) == adapter.alpha && std::abs(adapter.alpha) < 1e15;
  Json config{{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", run.base_model},
              {"revision", run.base_revision.empty() ? Json() : Json(run.base_revision)},
              {"r", adapter.rank},
              {"lora_alpha", whole ? Json(static_cast<int64_t>(adapter.alpha)) : Json(adapter.alpha)},
              {"lora_dropout", adapter.dropout},
              {"use_rslora", adapter.rank_stabilized},
              {"target_modules", adapter.target_modules},
              {"modules_to_save", adapter.saved_modules.empty() ? Json() : Json(modules_to_save(adapter, checked))},
              {"bias", "none"},
              {"fan_in_fan_out", false},
              {"inference_mode", true}};
  if (!adapter.target_parameters.empty()) config["target_parameters"] = adapter.target_parameters;
  if (adapter.has_magnitudes) config["use_dora"] = true;
  if (!adapter.trained_tokens.empty()) config["trainable_token_indices"] = adapter.trained_tokens;
  if (!adapter.ranks.empty()) config["rank_pattern"] = adapter.ranks;
  if (!adapter.alphas.empty()) config["alpha_pattern"] = adapter.alphas;
  // A doubled rank keeps the others' scale.
  for (const auto& [parameter, pair] : checked.pairs) {
    if (!pair.is_of_experts() || pair.rank() == adapter.rank) continue;
    config["rank_pattern"][parameter] = pair.rank();
    config["alpha_pattern"][parameter] = adapter.alpha * (adapter.rank_stabilized ? std::numbers::sqrt2 : 2);
  }
  write_json(folder / "adapter_config.json", config);
  std::vector<TensorSource> tensors = peft_tensors(reader, checked, type, rounding);
  guard_range(tensors);
  write_safetensors(folder / "adapter_model.safetensors", tensors);
}

void consolidate(const ConsolidateOptions& options) {
  if (options.output.empty()) throw InputError("the output folder has no name. Give one with -o.");
  std::error_code error;
  if (fs::exists(options.output, error) &&
      (!fs::is_directory(options.output, error) || !entries_of(options.output).empty())) {
    refuse_output(options.output);
  }
  const std::vector<fs::path> checkpoints = checkpoints_at(options.source);
  for (const fs::path& checkpoint : checkpoints) {
    try {
      if (checkpoint != options.source) log::info("Consolidating {}.", text_of(checkpoint));
      point_to_final(options.source, checkpoint);
      consolidate_one(checkpoint, options);
      return;
    } catch (const Damage& damage) {
      if (checkpoint != options.source && !is_present(checkpoint)) {  // a live run has moved on
        consolidate(options);
        return;
      }
      if (checkpoint == checkpoints.back()) throw;
      log::warning("{} Trying the checkpoint before it.", damage.what());
    }
  }
}

}  // namespace ballast::checkpoint
