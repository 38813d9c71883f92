#include "trainer/training_run.h"

#include <cmath>
#include <cstring>

#include "io/log.h"
#include "trainer/doctor/checks.h"
#include "trainer/doctor/doctor.h"
#include "trainer/kernels/aten.h"
#include "trainer/plan/advice.h"
#include "trainer/plan/machine.h"
#include "trainer/plan/report.h"
#include "trainer/run_identity.h"
#include "trainer/shard/load.h"

namespace ballast {

TrainingRun::TrainingRun(const World& world, const ConfigSource& source, bool fresh)
    : world_(world),
      inputs_(open_inputs(world, source, fresh)),
      job_(inputs_.job),
      plan_(make_plan(job_)),
      batches_(inputs_.data.train.row_count(), job_.global_batch_size(), job_.config.data.shuffle, job_.config.seed),
      schedule_(job_.config, batches_.steps_per_epoch()),
      manifest_{describe_run(inputs_), {.total_steps = schedule_.total_steps()}},
      resolved_yaml_(to_yaml(resolved_config(job_, plan_))) {
  world.on_first([&] {
    if (!plan_.fits()) refuse_to_start(job_, plan_);
    claim_folder(fresh);
    announce();
  });
  manifest_.run.id = world.broadcast(manifest_.run.id);

  open_device();
  learner_.emplace(*rank_);
  saved_.emplace(*rank_, *learner_, folder_.get());
}

void TrainingRun::open_device() {
  DeviceSetup setup = inputs_.device;
  aten::set_thread_count(setup.hardware.threads);
  doctor::warn_of_slow_network(world_, job_.hardware);
  setup.distrusted = doctor::distrusted_kernels(world_, setup, job_.compute_type(world_.rank()));
  world_.agree([&] { device_ = make_device(setup); });
  RankState& rank = rank_.emplace(world_, job_, plan_, *device_);
  if (world_.size() == 1) return;
  const Bytes probe = rank.memory[rank.buffers.probe];
  doctor::check_collectives(world_, *rank.all_ranks, *device_, rank.memory, probe);
  if (rank.trainable_ranks != rank.all_ranks)
    doctor::check_collectives(world_, *rank.trainable_ranks, *device_, rank.memory, probe);
}

void TrainingRun::claim_folder(bool fresh) {
  const fs::path& path = job_.config.output_dir;
  const auto adopt_saved_run = [&] {
    const std::optional<checkpoint::Manifest> saved = newest_manifest(path);
    if (!saved) return;
    require_same_run(job_.config, *saved, manifest_.run, schedule_.total_steps());
    manifest_.run.id = saved->run.id;
  };
  // Before the claim, so that a refusal leaves the folder untouched; and after, when no other job can be saving.
  if (!fresh) adopt_saved_run();
  folder_ = std::make_unique<checkpoint::RunFolder>(path, fresh);
  adopt_saved_run();
  log::copy_to(path / "train.log");
  remove_summary(path);
  write_atomically(path / "config.resolved.yaml", resolved_yaml_);
}

void TrainingRun::announce() const {
  log::info("{}", inputs_.data.report);
  for (const std::string& notice : job_.notices()) log::info("{}", notice);
  const RankBuffers& buffers = plan_.buffers_of(0);
  log::info("{} steps of {} rows on {} {} rank{}: {}", schedule_.total_steps(), job_.global_batch_size(), world_.size(),
            name_of(job_.hardware.kind), world_.size() == 1 ? "" : "s", describe_settings(job_, plan_));
  log::info("Rank 0 plans {} of device memory, and {} on the host{}", format_bytes(buffers.device_bytes()),
            format_bytes(buffers.host_bytes()), buffers.device_is_host ? " with that" : "");
}

void TrainingRun::start() {
  const WeightSource initial = [&](const Tensor& tensor, int64_t first, std::span<float> into) {
    inputs_.weights.read(job_, tensor, first, into);
  };
  if (const std::optional<checkpoint::Manifest> resumed = saved_->resume()) {
    const checkpoint::RunPosition& position = resumed->position;
    manifest_.position.step = position.step;
    if (LossScale& scale = learner_->loss_scale(); scale.dynamic && position.steps_since_overflow > 0)
      scale = {true, position.loss_scale, position.steps_since_overflow};
    log::info("Resuming from {}, at step {} of {}", text_of(saved_->newest()), position.step, schedule_.total_steps());
    if (position.total_steps != schedule_.total_steps())
      log::info("The run had {} steps: the learning rate now follows the longer schedule", position.total_steps);
  } else {
    load_shards(*rank_, true, initial);
  }
  load_shards(*rank_, false, initial);
  world_.on_first([&] { metrics_.emplace(job_.config.output_dir, manifest_.position.step); });
}

ExitStatus TrainingRun::train(const std::atomic<bool>& stop_requested) {
  try {
    start();
    const ExitStatus status = run_steps(stop_requested);
    if (status == ExitStatus::done) world_.on_first([&] { folder_->write_final(saved_->newest()); });
    summarize(status == ExitStatus::done ? "completed" : "stopped");
    if (status == ExitStatus::done) {
      log::info("Done: the {} is in {}", job_.config.lora ? "adapter" : "model",
                text_of(job_.config.output_dir / "final"));
    } else {
      log::info("Stopped on request after step {}. Run the same command to go on", manifest_.position.step);
    }
    return status;
  } catch (const SharedError& error) {
    summarize("failed", error.what());
    throw;
  }
}

ExitStatus TrainingRun::run_steps(const std::atomic<bool>& stop_requested) {
  const int64_t& step = manifest_.position.step;
  if (step == 0 && !job_.config.loop.evaluation.never) evaluate();
  Progress progress("step", Progress::Unit::count, schedule_.total_steps(), step);
  while (step < schedule_.total_steps()) {
    take_step(progress);
    if (schedule_.evaluates(step)) evaluate();

    std::array<double, 1> stop_votes{stop_requested ? 1.0 : 0.0};
    world_.sum(stop_votes);
    const bool stops = stop_votes[0] > 0 && step < schedule_.total_steps();
    if (schedule_.saves(step) || stops) save(schedule_.saves(step));
    if (stops) return ExitStatus::stopped;
  }
  return ExitStatus::done;
}

void TrainingRun::take_step(Progress& progress) {
  const Stopwatch watch;
  const int64_t step = manifest_.position.step + 1;
  const double rate = schedule_.learning_rate(step);
  const StepResult result = learner_->step(step, inputs_.data.train, batches_.rows_of(step), rate);
  const double seconds = watch.seconds();
  const LossScale& scale = learner_->loss_scale();
  manifest_.position = {step, schedule_.total_steps(), scale.value, scale.steps_since_overflow};
  if (!world_.is_first()) return;

  const std::string detail =
      fmt::format("loss {:.4f}, {:.0f} tokens/s", result.loss, static_cast<double>(result.tokens) / seconds);
  if (!schedule_.logs(step)) {
    progress.update(step, detail);
    return;
  }
  progress.report(step, detail);
  metrics_->add_step({step, schedule_.epoch(step), result.loss, result.token_accuracy, result.gradient_norm, rate,
                      result.tokens, seconds, world_.size(),
                      scale.dynamic ? std::optional(scale.value) : std::nullopt});
}

void TrainingRun::evaluate() {
  if (inputs_.data.validation.row_count() == 0) return;
  const double loss = learner_->evaluate(inputs_.data.validation);
  if (std::isfinite(loss)) manifest_.position.eval_loss = loss;
  log::info("Evaluation loss at step {}: {:.4f}", manifest_.position.step, loss);
  if (metrics_) metrics_->add_evaluation(manifest_.position.step, loss);
}

void TrainingRun::save(bool requested) {
  checkpoint::Attachments attachments{resolved_yaml_, inputs_.sources.model};
  if (const std::string& trained = job_.config.data.chat_template_jinja; !trained.empty())
    attachments.model_files["chat_template.jinja"] = trained;
  manifest_.requested = requested;
  world_.on_first([&] { metrics_->sync(); });  // a resumed run can't write the earlier steps' lines again
  saved_->save(manifest_, attachments);
  log::info("Saved {}", text_of(saved_->newest()));
}

void TrainingRun::summarize(const std::string& status, const std::string& error) const {
  const RankSummary own{rank_->buffers.device_bytes(), device_->peak_bytes(), rank_->buffers.host_bytes(),
                        peak_resident_bytes(), device_->touched_bytes().value_or(-1)};
  RunSummary summary{status, manifest_.position.step, {}, error};
  for (const std::string& bytes : world_.gather_to_first({reinterpret_cast<const char*>(&own), sizeof own}))
    std::memcpy(&summary.ranks.emplace_back(), bytes.data(), sizeof own);
  if (world_.is_first()) try_to_write(summary);
}

void TrainingRun::record_failure(const std::string& error) const {
  try_to_write({"failed", manifest_.position.step, {}, error});
}

void TrainingRun::try_to_write(const RunSummary& summary) const {
  try {
    write_summary(job_.config.output_dir, summary);
  } catch (const Failure& failure) {
    log::warning("{}", failure.what());  // which mustn't hide how the run itself ended
  }
}

}  // namespace ballast
