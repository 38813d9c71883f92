#include "trainer/inference/trained_model.h"

#include <nlohmann/json.hpp>

#include "checkpoint/consolidate.h"
#include "checkpoint/format.h"
#include "checkpoint/model_card.h"
#include "checkpoint/run_folder.h"
#include "checkpoint/start.h"
#include "io/config/stored.h"
#include "io/hash.h"
#include "io/log.h"
#include "trainer/model/adapter.h"
#include "trainer/saving/best.h"

namespace ballast {
namespace {

using checkpoint::is_present;

bool is_config(const fs::path& path) {
  std::error_code absent;
  return fs::is_regular_file(path, absent);
}

bool is_adapter(const fs::path& path) { return is_present(path / "adapter_config.json"); }
bool is_result(const fs::path& path) { return is_adapter(path) || is_present(path / "config.json"); }

// Of a run, it is the checkpoint that final/ is made from, or would be now; or final/ itself if none is left.
fs::path choose(const fs::path& path) {
  if (is_config(path) || checkpoint::resembles_checkpoint(path)) return path;
  if (checkpoint::list_checkpoints(path).empty()) {
    for (const fs::path& result : {path, path / "final"})
      if (is_result(result)) return result;
    throw InputError("{} {}. Give a run's output_dir, a checkpoint, the folder of an adapter or a model, or a config.",
                     text_of(path), is_present(path) ? "holds no checkpoint, adapter or model" : "doesn't exist");
  }
  const std::optional<checkpoint::Start> newest = checkpoint::newest_in(path);
  if (!newest) return checkpoint::checkpoints_at(path).front();  // whose reader says what is wrong
  const Config config = load_stored_config(newest->checkpoint / "config.yaml", newest->manifest.run.rules);
  if (!config.loop.load_best_model_at_end) return newest->checkpoint;
  const std::vector<checkpoint::Saved> saved = candidates_for_best(path, newest->manifest);
  const checkpoint::Saved* best = checkpoint::best_of(saved);
  return best != nullptr ? best->path : newest->checkpoint;
}

// A result of release 0.1.0 holds no settings, but those of a final/ may still lie beside it, and then `origin` gets
// the base model's fingerprint too. Any other program's result has the defaults.
Config settings_of_result(const fs::path& folder, Json& origin) {
  if (is_present(folder / checkpoint::settings_file))
    return load_stored_config(folder / checkpoint::settings_file,
                              origin.value("rules", Json()) == 1 ? Rules::first_release : Rules::current);
  const std::optional<checkpoint::Start> run = origin.empty() ? std::nullopt : checkpoint::newest_in(folder / "..");
  if (run && origin.value("run_id", Json()) == run->manifest.run.id) {
    origin["base_fingerprint"] = run->manifest.run.base_fingerprint;
    return load_stored_config(run->checkpoint / "config.yaml", run->manifest.run.rules);
  }
  return {.file = folder, .base_model = folder};
}

std::string text_in(const Json& object, const char* key) {
  return object.contains(key) && object[key].is_string() ? object[key].get<std::string>() : "";
}

}  // namespace

std::unique_ptr<TrainedModel> TrainedModel::open(const World& world, ModelChoice choice) {
  std::unique_ptr<TrainedModel> model;
  world.on_first([&] {
    choice.path = choose(choice.path);
    model = std::make_unique<TrainedModel>(choice);
  });
  choice.path = world.broadcast(choice.path);
  world.agree([&] {
    if (!model) model = std::make_unique<TrainedModel>(choice);
  });
  return model;
}

TrainedModel::TrainedModel(const ModelChoice& choice) : is_base_(choice.is_base) {
  scratch_.emplace(plain_temporary_folder() / "ballast-model");
  if (is_config(choice.path)) {
    open_config(choice);
  } else if (checkpoint::resembles_checkpoint(choice.path)) {
    open_checkpoint(choice);
  } else {
    open_result(choice);
  }
  if (choice.device) config_.hardware.device = choice.device;
  config_.reference_fallback = config_.reference_fallback || choice.reference_fallback;
  if (choice.is_base) config_.quantization = Quantization::none;
}

std::string TrainedModel::identity() const {
  Fingerprint identity;
  identity.add(origin_).add(is_base_).add(static_cast<int64_t>(config_.quantization));
  identity.add(config_.model_overrides).add(config_.precision ? static_cast<int64_t>(*config_.precision) : -1);
  for (const auto& [name, contents] : read_model_files(files_)) identity.add(contents);
  if (!sources_.adapter.empty()) identity.add_contents(sources_.adapter / "adapter_config.json");
  if (!sources_.model.empty()) identity.add(WeightFiles::of_model(sources_.model).fingerprint());
  if (!sources_.adapter.empty()) identity.add_contents(adapter_weights_file(sources_.adapter));
  return identity.hex();
}

// The overrides come after the old machines' settings have gone, so that they can give this machine's.
void TrainedModel::adopt(Config stored, const ModelChoice& choice) {
  config_ = without_machines(stored);
  config_.hardware.offload_folder = stored.hardware.offload_folder;
  config_.data.prepared_path = stored.data.prepared_path;
  config_.precision.reset();
  config_.reference_fallback = false;
  if (choice.overrides.empty()) return;
  const fs::path copy = scratch_->path() / "config.yaml";
  File::create(copy).write(to_yaml(config_));
  const auto of_model = [](const Config& it) {
    return std::tie(it.base_model, it.revision_of_model, it.lora, it.quantization, it.model_overrides,
                    it.unfrozen_parameters, it.rounds_vocabulary, it.data.tokens);
  };
  const Config before = load_stored_config(copy, stored.data.rules);
  config_ = load_stored_config(copy, stored.data.rules, choice.overrides);
  if (of_model(config_) != of_model(before))
    throw InputError(
        "--set can't change the model, the adapter or the tokens of {}. To try such a change, give a config with it, "
        "and with that result as its base_model or lora_model_dir.",
        text_of(choice.path));
  config_.file = std::move(stored.file);
}

// An adapter with no targets stands for none. It has the weights keep their files' type, where a full fine-tune's
// would be widened.
void TrainedModel::open_checkpoint(const ModelChoice& choice) {
  mark_.emplace(choice.path);
  const checkpoint::Manifest& manifest = reader_.emplace(choice.path).manifest();
  const checkpoint::RunInfo& run = manifest.run;
  files_ = trained_files_.emplace(*reader_, choice.base_model).folder();
  adopt(load_stored_config(choice.path / "config.yaml", run.rules), choice);
  data_fingerprint_ = run.data_fingerprint;
  origin_ = fmt::format("{} {}", run.id, manifest.position.step);
  if (!choice.is_base)
    for (const checkpoint::TensorInfo& tensor : run.tensors) trained_.insert(tensor.name);
  if (choice.is_base || !config_.lora) config_.lora = LoraConfig();
  if (choice.is_base || run.adapter || run.is_partial)
    sources_.model = checkpoint::find_base_model(*reader_, choice.base_model);
  if (sources_.model.empty() && !choice.base_model.empty())
    log::info("The weights of --base-model aren't needed, as the checkpoint has them all.");
}

void TrainedModel::locate_base(const ModelChoice& choice, const Json& origin) {
  const Json peft = is_adapter(choice.path) ? read_json_object(choice.path / "adapter_config.json") : Json::object();
  const std::string named = peft.empty() ? text_in(origin, "base_model") : text_in(peft, "base_model_name_or_path");
  const std::string& base = choice.base_model.empty() ? named : choice.base_model;
  if (base.empty())
    throw InputError("{} doesn't name its base model. Give that with --base-model.", text_of(choice.path));
  if (choice.base_model.empty() && fs::path(base).is_absolute() && !is_present(base))
    throw InputError("the base model is no longer at {}. Say where it is with --base-model.", base);
  const std::string revision = peft.empty() ? config_.revision_of_model : text_in(peft, "revision");
  sources_.model = hub::model_folder(base, base == named ? revision : "", hub::Parts::weights);
  const std::string trained_on = text_in(origin, "base_fingerprint");
  if (trained_on.empty() && !choice.base_model.empty())
    log::warning("{} doesn't record its base model's weights, so --base-model can't be checked.", text_of(choice.path));
  if (!trained_on.empty() && trained_on != WeightFiles::of_model(sources_.model).fingerprint())
    throw InputError("{} doesn't have the weights that {} was trained on. Give that model with --base-model.", base,
                     text_of(choice.path));
}

void TrainedModel::open_result(const ModelChoice& choice) {
  const fs::path folder = fs::absolute(choice.path);
  const fs::path origin_file = folder / checkpoint::origin_file;
  Json origin = is_present(origin_file) ? read_json_object(origin_file) : Json::object();
  adopt(settings_of_result(folder, origin), choice);
  data_fingerprint_ = text_in(origin, "data_fingerprint");
  origin_ = origin.empty() ? text_of(folder) : origin.dump();
  config_.lora = LoraConfig();
  if (choice.is_base || is_adapter(folder)) {
    locate_base(choice, origin);
    if (!choice.is_base) sources_.adapter = config_.lora->start_from = folder;
    write_files(read_model_files(folder));
    return;
  }
  if (!choice.base_model.empty())
    throw InputError("--base-model has no use, as {} is a whole model. Remove it, or add --base.",
                     text_of(choice.path));
  // The model's own files have all the changes that these settings made to its base.
  files_ = sources_.model = folder;
  config_.quantization = Quantization::none;
  config_.data.tokens = {};
  config_.model_overrides.clear();
  config_.rounds_vocabulary.reset();
}

void TrainedModel::open_config(const ModelChoice& choice) {
  config_ = load_config({.file = choice.path, .overrides = choice.overrides, .retune = true, .is_quiet = true},
                        ConfigUse::plan);
  config_.hardware.nodes.clear();
  if (!choice.base_model.empty()) config_.base_model = choice.base_model;
  // A new adapter changes nothing.
  config_.lora = LoraConfig{.start_from = config_.lora && !choice.is_base ? config_.lora->start_from : ""};
  if (!choice.is_base && !checkpoint::list_checkpoints(config_.output_dir).empty())
    log::info("A config stands for the model that its run starts from. For the trained one, give {}.",
              text_of(config_.output_dir));
  sources_ = fetch_model(config_, hub::Parts::weights);
  write_files({});
}

// An adapter has no config.json, and may have no tokenizer. What it lacks comes from the base model.
void TrainedModel::write_files(ModelFiles own) {
  Config completed = config_;
  ModelFiles of_base = files_to_carry(describe_model(completed, sources_), config_, sources_);
  if (own.contains("tokenizer_config.json") || own.contains("tokenizer.json"))
    std::erase_if(of_base, [](const auto& file) {
      return file.first != "config.json" && file.first != "generation_config.json";
    });
  own.merge(of_base);
  files_ = scratch_->path() / "model";
  write_model_files(own, files_);
}

DataConfig TrainedModel::data() const {
  DataConfig data = config_.data;
  data.tokens = {};
  return data;
}

Job TrainedModel::job(int64_t sequence_len, int64_t rows, const Hardware& hardware, Inference inference) {
  Config config = config_;
  config.data.sequence_len = sequence_len;
  config.data.preference.reset();  // whose rows would have room for a pair
  config.loop.global_batch_size = rows;
  config.loop.tensor_parallel_size.reset();
  config.tuning.gradient_checkpointing = true;  // so that all blocks work in the same buffers
  config.tuning.offload_optimizer = config.tuning.offload_activations = Offload();
  Architecture model =
      sources_.model.empty() ? read_architecture(files_, sequence_len) : describe_model(config, sources_);
  if (!sources_.model.empty()) model.weight_type = weights_.emplace(sources_, model, config).base_type(model);
  if (!trained_.empty() && !reader_->manifest().run.adapter)
    model.weight_type = NumberType::fp32;  // as the checkpoint's masters are
  Job job(std::move(config), std::move(model), hardware, inference);
  if (weights_) weights_->check(job);
  return job;
}

void TrainedModel::read(const Job& job, const Tensor& tensor, int64_t first, std::span<float> into) {
  if (weights_ && !trained_.contains(tensor.name)) {
    weights_->read(job, tensor, first, into);
  } else {
    const std::scoped_lock lock(reading_);
    reader_->read(tensor.name, checkpoint::weight_field, first, std::as_writable_bytes(into));
  }
}

}  // namespace ballast
