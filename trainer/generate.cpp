#include "trainer/generate.h"

#include <mutex>
#include <nlohmann/json.hpp>

#include "checkpoint/base_model.h"
#include "checkpoint/claim.h"
#include "checkpoint/start.h"
#include "io/data/prompt.h"
#include "io/json.h"
#include "io/log.h"
#include "io/progress.h"
#include "trainer/doctor/checks.h"
#include "trainer/inputs.h"
#include "trainer/saving/best.h"
#include "trainer/shard/load.h"
#include "trainer/step/passes.h"

namespace ballast {
namespace {

Config config_of(const fs::path& checkpoint) {
  const Rules rules = checkpoint::Reader(checkpoint).manifest().run.rules;
  return load_config({.file = checkpoint / "config.yaml", .is_quiet = true, .rules = rules}, ConfigUse::plan);
}

// Of a run, the one that final/ is made from, or would be now.
fs::path choose_checkpoint(const fs::path& path) {
  fs::path last = checkpoint::checkpoints_at(path).front();
  const std::optional<checkpoint::Start> newest = checkpoint::newest_in(path);
  if (!newest) return last;
  if (!config_of(newest->checkpoint).loop.load_best_model_at_end) return newest->checkpoint;
  const std::vector<checkpoint::Saved> saved = candidates_for_best(path, newest->manifest);
  const checkpoint::Saved* best = checkpoint::best_of(saved);
  return best != nullptr ? best->path : newest->checkpoint;
}

// A checkpoint's weights, over those of its base model where it has only an adapter.
class TrainedModel {
 public:
  TrainedModel(const fs::path& checkpoint, const Question& question)
      : mark_(checkpoint), reader_(checkpoint), files_(reader_, question.base_model), config_(config_of(checkpoint)) {
    const checkpoint::RunInfo& run = reader_.manifest().run;
    if (!question.to_base_model)
      for (const checkpoint::TensorInfo& tensor : run.tensors) trained_.insert(tensor.name);
    // An adapter with no targets leaves every weight frozen, so the plan has no room for training them.
    if (question.to_base_model || !config_.lora) config_.lora = LoraConfig();
    if (question.to_base_model) config_.quantization = Quantization::none;
    if (question.to_base_model || run.adapter || run.is_partial)
      base_folder_ = checkpoint::find_base_model(reader_, question.base_model);
    config_.hardware = {.device = question.device, .offload_folder = config_.hardware.offload_folder};
    config_.precision.reset();
    config_.reference_fallback = question.reference_fallback;
  }

  const Config& config() const { return config_; }
  fs::path folder() const { return files_.folder(); }

  Job open(int64_t tokens, const Hardware& hardware) {
    config_.data.sequence_len = tokens;
    config_.loop.global_batch_size = hardware.rank_count();
    // What training keeps for its backward pass serves as the cache of keys and values.
    config_.tuning = {.gradient_checkpointing = false,
                      .context_parallel_size = 1,
                      .batch_shares = std::vector<double>(hardware.ranks.size(), 1)};
    Architecture model = base_folder_.empty() ? read_architecture(folder(), tokens) : open_base();
    if (!base_ || !(trained_.empty() || reader_.manifest().run.adapter))
      model.weight_type = NumberType::fp32;  // as the checkpoint's masters are
    Config answering = config_;
    answering.data.preference.reset();  // whose rows would have room for a pair
    Job job(answering, std::move(model), hardware);
    if (base_) base_->check(job);
    return job;
  }

  void read(const Job& job, const Tensor& tensor, int64_t first, std::span<float> into) {
    if (base_ && !trained_.contains(tensor.name)) {
      base_->read(job, tensor, first, into);
    } else {
      const std::scoped_lock lock(reading_);
      reader_.read(tensor.name, checkpoint::weight_field, first, std::as_writable_bytes(into));
    }
  }

 private:
  Architecture open_base() {
    const ModelSources sources{base_folder_};
    Architecture model = describe_model(config_, sources);
    model.weight_type = base_.emplace(sources, model, config_).base_type(model);
    return model;
  }

  checkpoint::ReadingMark mark_;
  checkpoint::Reader reader_;
  std::mutex reading_;  // HDF5 serves one thread at a time
  checkpoint::TrainedFiles files_;
  Config config_;
  fs::path base_folder_;  // empty if it isn't needed
  std::set<std::string> trained_;
  std::optional<InitialWeights> base_;
};

// Returns whether the model ended its answer by itself.
bool decode(RankState& rank, const std::vector<int32_t>& stops, Answer& answer) {
  const RowSplit one_row_each{rank.plan.division->batch_shares, 1};
  Passes passes(rank, one_row_each);
  std::vector<int32_t> ids = answer.prompt_ids;
  for (int64_t known = 0; std::ssize(ids) < rank.job.config.data.sequence_len; known = std::ssize(ids) - 1) {
    const std::vector<float> logits = passes.predict(ids, known);
    rank.world.agree([&] {
      if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); }))
        throw Failure("The model's output isn't finite. Try --device cpu, which computes in fp32.");
    });
    // Unlike GPUs may differ over a near tie.
    const auto own = std::ranges::max_element(logits) - logits.begin();
    ids.push_back(std::stoi(rank.world.broadcast(std::to_string(own))));
    answer.ids.push_back(ids.back());
    if (std::ranges::count(stops, ids.back()) > 0) return true;
  }
  return false;
}

}  // namespace

std::string Answer::json() const { return Json{{"prompt_ids", prompt_ids}, {"ids", ids}, {"text", text}}.dump(); }

Answer generate(const World& world, const Question& question) {
  fs::path checkpoint;
  world.on_first([&] { checkpoint = choose_checkpoint(question.run); });
  checkpoint = world.broadcast(checkpoint);
  std::optional<TrainedModel> model;
  std::optional<Tokenizer> tokenizer;
  Answer answer;
  world.agree([&] {
    const fs::path folder = model.emplace(checkpoint, question).folder();
    tokenizer = Tokenizer::of_model(folder);
    answer.prompt_ids = prompt_ids(question.prompt, question.raw, model->config().data, folder, *tokenizer,
                                   read_architecture(folder, 1).vocab_size());
    if (answer.prompt_ids.empty()) throw InputError("--prompt has no tokens. Give another.");
  });

  Survey survey(world, model->config());
  std::optional<Job> job;
  std::optional<Plan> plan;
  world.agree([&] {
    job.emplace(model->open(std::ssize(answer.prompt_ids) + question.max_tokens, survey.hardware));
    if (!plan.emplace(make_plan(*job)).fits())
      throw Error(ExitStatus::does_not_fit,
                  fmt::format("The model doesn't fit here, by {}. Lower --max-tokens, or share it between more ranks "
                              "with `mpirun -n N ballast generate`.",
                              format_bytes(std::max(plan->device_shortfall, plan->host_shortfall))));
  });
  const DeviceSetup setup = doctor::checked(world, survey.setup_of(world.rank(), job->config),
                                            job->compute_type(world.rank()), job->model.uses_mixing_kernels());
  std::unique_ptr<Device> device;
  world.agree([&] { device = make_device(setup); });
  RankState rank(world, *job, *plan, *device, std::move(survey.links));
  for (const bool trainable : {true, false})
    load_shards(rank, trainable, [&](const Tensor& tensor, int64_t first, std::span<float> into) {
      model->read(*job, tensor, first, into);
    });

  const bool has_ended = decode(rank, stop_ids(model->folder()), answer);
  answer.text = tokenizer->decode(std::span(answer.ids).first(answer.ids.size() - (has_ended ? 1 : 0)));
  if (!has_ended) log::info("The answer was cut at {} tokens, which --max-tokens sets", question.max_tokens);
  return answer;
}

}  // namespace ballast
