#include "trainer/training_run.h"

#include <cmath>
#include <cstring>

#include "checkpoint/base_model.h"
#include "checkpoint/claim.h"
#include "checkpoint/run_inputs.h"
#include "checkpoint/start.h"
#include "io/activity.h"
#include "io/host.h"
#include "io/leftovers.h"
#include "io/log.h"
#include "trainer/comm/probe.h"
#include "trainer/doctor/attention_trial.h"
#include "trainer/doctor/checks.h"
#include "trainer/doctor/doctor.h"
#include "trainer/model/model_notices.h"
#include "trainer/plan/advice.h"
#include "trainer/plan/disk.h"
#include "trainer/plan/machine.h"
#include "trainer/plan/report.h"
#include "trainer/saving/best.h"
#include "trainer/saving/relay.h"
#include "trainer/saving/run_identity.h"
#include "trainer/shard/load.h"

namespace ballast {
namespace {

// Only a sample that fills its row can take cuDNN's attention. A few rows, spread over the data, tell whether any do.
bool has_samples_of(int64_t tokens, const Split& data) {
  for (int64_t number = 0; number < data.row_count(); number += divide_up(data.row_count(), 64))
    if (std::ssize(data.row(number).front().ids) == tokens) return true;
  return false;
}

std::string accuracy_of(const RewardMetrics& rewards) {
  return rewards.accuracy ? fmt::format(", reward accuracy {:.2f}", *rewards.accuracy) : "";
}

std::string listed(const NamedLosses& losses) {
  std::string text;
  for (const auto& [name, loss] : losses) text += fmt::format("{}{} {:.4f}", text.empty() ? "" : ", ", name, loss);
  return losses.size() > 1 ? " (" + text + ")" : "";
}

}  // namespace

TrainingRun::TrainingRun(const World& world, LaunchRequest request, const std::atomic<int>& stop_signal)
    : world_(world),
      request_(std::move(request)),
      stop_signal_(stop_signal),
      inputs_(open_inputs(world, request_)),
      job_(inputs_.job),
      plan_(make_plan(job_)),
      batches_(inputs_.data.train.row_count(), job_.global_batch_size(), job_.config.data.shuffle, job_.config.seed),
      schedule_(job_.config, batches_.steps_per_epoch()),
      manifest_{describe_run(inputs_), {.total_steps = schedule_.total_steps()}} {
  if (!request_.is_supervised) idle_stop_.emplace(stop_signal, world.is_first() ? job_.config.output_dir : fs::path());
  world.agree([&] {
    if (request_.relay) require_room_for_relay(job_, plan_, world.rank(), *request_.relay);
    if (world.is_first() && !plan_.fits()) refuse_to_start(job_, plan_);
    check_file_size_limit(job_, plan_, world.rank());
  });
  world.on_first([&] {
    inputs_.attachments.config_yaml = to_yaml(resolved_config(job_, plan_));
    claim_folder();
    announce();
  });
  manifest_.run.id = world.broadcast(manifest_.run.id);

  // A supervisor that was killed may have left its mirror, and without another, nobody else would free that memory.
  if (!request_.is_supervised) checkpoint::HostMirror(job_.config.output_dir, "").remove();

  activity.total_steps = schedule_.total_steps();
  activity.planned_step_seconds = plan_.step_seconds;
  activity.phase = Phase::checking;
  open_device();
  learner_.emplace(*rank_);
}

void TrainingRun::open_device() {
  doctor::warn_of_slow_network(world_, job_.hardware);
  DeviceSetup setup =
      doctor::checked(world_, inputs_.device, job_.compute_type(world_.rank()),
                      job_.model.uses_mixing_kernels() || (job_.config.lora && job_.config.lora->has_magnitudes));
  if (has_samples_of(job_.config.data.sequence_len, inputs_.data.train))
    setup.cudnn_tokens = doctor::try_cudnn(world_, setup, job_, plan_);
  world_.agree([&] { device_ = make_device(setup); });
  if (request_.profile) profiler_.emplace(world_, *device_, job_.config.output_dir);
  RankState& rank = rank_.emplace(world_, job_, plan_, *device_, std::move(inputs_.links),
                                  profiler_ ? &profiler_->device() : nullptr);
  if (world_.size() == 1) return;
  const Bytes probe = rank.memory[rank.buffers.probe];
  check_collectives(world_, *rank.all_ranks, *device_, rank.memory, probe);
  if (rank.trainable_ranks != rank.all_ranks)
    check_collectives(world_, *rank.trainable_ranks, *device_, rank.memory, probe);
}

void TrainingRun::claim_folder() {
  const fs::path& path = job_.config.output_dir;
  const RunState state = RunState::read(path);
  const bool fresh = request_.starts_afresh(state);
  const auto adopt_saved_run = [&](bool from_scratch) {
    const std::optional<checkpoint::Start> start = checkpoint::find_start(job_.config, from_scratch);
    if (!start) return int64_t{0};
    checkpoint::require_same_run(job_.config, *start, manifest_.run, schedule_.total_steps(), inputs_.sources.model);
    manifest_.run.id = start->manifest.run.id;
    manifest_.resumed_from = start->manifest.resumed_from;
    if (job_.config.loop.resume_from.empty()) manifest_.resumed_from.step = -1;
    chosen_start_ = start->is_chosen ? start->checkpoint : fs::path();
    return activity.step = start->manifest.position.step;
  };
  // Before the claim, so that a refusal leaves the folder untouched; and after, when no other job can be saving, and
  // what a killed one had half written is gone.
  const std::vector<fs::path> needed = checkpoint::check_inputs_are_safe(job_.config, fresh, inputs_.data.files);
  const int64_t first_step = adopt_saved_run(fresh);
  if (fresh) check_disk(first_step, true, needed);
  if (!request_.is_supervised) checkpoint::require_vacancy(path, checkpoint::supervisor_claims_name);
  folder_ = std::make_unique<checkpoint::RunFolder>(path, fresh, checkpoint::Patience(), request_.lineage);
  folder_->spare(needed);
  if (!fresh) check_disk(adopt_saved_run(false), false, needed);
  log::copy_to(path / "train.log");
  for (const fs::path& folder : {path, launch_folder(path)}) remove_leftovers(folder);
  if (manifest_.resumed_from.step >= 0 && chosen_start_.empty())
    log::info(
        "The run has gone on since it started from resume_from_checkpoint. To start there again, use another "
        "output_dir");
  remove_summary(path);
  if (idle_stop_) idle_stop_->note_claim();
  // An earlier launch's copies mustn't be taken for later steps of this one.
  if (!request_.relay) checkpoint::MirrorRecord::remove(path);
  write_atomically(path / "config.resolved.yaml", inputs_.attachments.config_yaml);
  if (!request_.is_supervised) record_launch(state, fresh);
}

// The same data shows that the run's own copy still serves. That of the first release may be incomplete.
void TrainingRun::keep_model_files(const fs::path& checkpoint) {
  if (manifest_.run.rules == Rules::first_release) return;
  ModelFiles& files = inputs_.attachments.model_files;
  try {
    const ModelFiles now = std::exchange(files, checkpoint::saved_model_files(checkpoint::Reader(checkpoint)));
    for (const auto& [name, contents] : files) {
      if (!now.contains(name) || now.at(name) != contents)
        log::info("The {} of {} has changed since the run began. The run keeps its own copy.", name,
                  text_of(inputs_.sources.model));
    }
  } catch (const checkpoint::Damage& damage) {
    log::warning("{} The run goes on with the files of {}.", damage.what(), text_of(inputs_.sources.model));
  }
}

void TrainingRun::record_launch(RunState state, bool fresh) const {
  if (fresh) state = {.fresh_job = request_.slurm_job};
  if (request_.is_requeued() && state.slurm_job == request_.slurm_job)
    state.add_restart("Slurm requeued the job", false);
  const RunState now{.stage = Stage::running,
                     .slurm_job = request_.slurm_job,
                     .slurm_cluster = request_.slurm_job.empty() ? "" : variable("SLURM_CLUSTER_NAME"),
                     .slurm_user = request_.slurm_job.empty() ? "" : std::to_string(getuid()),
                     .fresh_job = state.fresh_job,
                     .total_steps = schedule_.total_steps(),
                     .ranks = world_.size(),
                     .restarts = state.restarts};
  withdraw_stop_request(job_.config.output_dir);
  now.write(job_.config.output_dir);
}

void TrainingRun::check_disk(int64_t step, bool fresh, const std::vector<fs::path>& spared) {
  SaveCounts saves{.to_come = schedule_.saves_after(step), .logged_steps = schedule_.logs_after(step)};
  if (job_.config.loop.early_stopping_patience) saves.to_come = std::min<int64_t>(saves.to_come, 1);
  for (const checkpoint::Saved& saved : checkpoint::whole_checkpoints(job_.config.output_dir, manifest_.run.id))
    if (!fresh && saved.step <= step && std::ranges::count(spared, saved.path) == 0)
      ++(saved.requested ? saves.on_disk : saves.recovery_on_disk);
  recovery_saves_kept_ = check_disk_space(job_, plan_, saves);
}

void TrainingRun::announce() const {
  log::info("{}", inputs_.data.report);
  give_model_notices(job_.model, job_.config, inputs_.sources, inputs_.data.train);
  for (const std::string& notice : job_.notices()) log::info("{}", notice);
  const RankBuffers& buffers = plan_.buffers_of(0);
  log::info("{} steps of {} rows on {} {} rank{}: {}", schedule_.total_steps(), job_.global_batch_size(), world_.size(),
            name_of(job_.hardware.kind), world_.size() == 1 ? "" : "s", describe_settings(job_, plan_));
  log::info("Rank 0 plans {} of device memory, and {} on the host{}", format_bytes(buffers.device_bytes()),
            format_bytes(buffers.host_bytes()), buffers.device_is_host ? " with that" : "");
  if (!plan_.keeps_margin()) log::warning("{}", margin_notice(job_, plan_));
}

// The run may have no checkpoint yet, so the copy says which run this is. Inputs that have changed are left to the
// resume from the disk, which names them.
std::optional<Resumed> TrainingRun::take_relay() {
  Resumed resumed = resume_from_mirror(TrainedState(*rank_, learner_->optimizer()), *request_.relay);
  const auto inputs_of = [](const checkpoint::RunInfo& run) {
    return std::tie(run.data_fingerprint, run.base_fingerprint, run.base_checksums, run.settings,
                    run.global_batch_size);
  };
  world_.on_first([&] {
    if (inputs_of(resumed.manifest.run) != inputs_of(manifest_.run)) throw Failure("the run's inputs have changed.");
    inputs_.attachments.model_files = checkpoint::MirrorRecord::read_attachments(job_.config.output_dir).model_files;
  });
  manifest_.run.id = resumed.manifest.run.id;
  manifest_.resumed_from = resumed.manifest.resumed_from;
  return resumed;
}

void TrainingRun::load_initial(bool only_frozen) {
  const WeightSource initial = [&](const Tensor& tensor, int64_t first, std::span<float> into) {
    inputs_.weights.read(job_, tensor, first, into);
  };
  only_frozen ? load_shards(*rank_, false, initial) : load_all_shards(*rank_, initial, !inputs_.weights.has_adapter());
}

// The steps of the first epoch, as far as the run goes, and the batches of the evaluation, which count down from -1.
std::vector<int64_t> TrainingRun::batches_without_reference() {
  if (!needs_reference(job_.config)) return {};
  const auto& [train, validation, fingerprint, report, files, sets] = inputs_.data;
  learner_->use(reference_.emplace(world_, reference_key(manifest_.run),
                                   train.sample_count() + validation.sample_count(), job_.config.output_dir,
                                   chosen_start_.parent_path()));
  const int64_t evaluated =
      job_.config.loop.evaluation.never ? 0 : divide_up(validation.row_count(), job_.global_batch_size());
  std::vector<int64_t> missing;
  for (int64_t batch = -evaluated; batch <= std::min(schedule_.total_steps(), batches_.steps_per_epoch()); ++batch)
    if (batch != 0 && !reference_->has(batch)) missing.push_back(batch);
  return missing;
}

bool TrainingRun::score_reference(const std::vector<int64_t>& batches) {
  const PhaseScope evaluating(Phase::evaluating);
  log::info("Scoring {} batches with the reference, which is the model as it was before the first step",
            batches.size());
  Progress progress("Scoring the reference", Progress::Unit::count, std::ssize(batches));
  int64_t done = 0;
  for (; done < std::ssize(batches) && !must_stop(); progress.update(++done)) {
    const int64_t batch = batches[done];
    const Split& data = batch > 0 ? inputs_.data.train : inputs_.data.validation;
    reference_->add(batch, learner_->score_for_reference(
                               data, batch > 0 ? batches_.rows_of(batch)
                                               : rows_of_batch(data, job_.global_batch_size(), -1 - batch)));
  }
  reference_->sync();
  rank_->let_go_of_weights();
  return done == std::ssize(batches);
}

bool TrainingRun::start() {
  activity.phase = Phase::loading;
  // A run that has been made longer may need more of its reference, before its own weights take that one's place.
  const std::vector<int64_t> unscored = batches_without_reference();
  if (!unscored.empty()) {
    load_initial(false);
    if (!score_reference(unscored)) {
      manifest_.position.step = activity.step;
      return false;
    }
  }
  if (const std::optional<Resumed> resumed =
          request_.relay ? take_relay()
                         : resume(TrainedState(*rank_, learner_->optimizer()), folder_.get(), chosen_start_)) {
    const checkpoint::RunPosition& position = resumed->manifest.position;
    last_checkpoint_ = resumed->checkpoint;
    if (!request_.relay) world_.on_first([&] { keep_model_files(last_checkpoint_); });
    manifest_.position = position;
    manifest_.position.total_steps = schedule_.total_steps();
    if (LossScale& scale = learner_->loss_scale(); scale.dynamic && position.steps_since_overflow > 0)
      scale = {true, position.loss_scale, position.steps_since_overflow};
    log::info("Resuming from {}, at step {} of {}", request_.relay ? "the mirror" : text_of(last_checkpoint_),
              position.step, schedule_.total_steps());
    if (position.total_steps != schedule_.total_steps())
      log::info("The run had {} steps: the learning rate now follows the longer schedule", position.total_steps);
    if (unscored.empty()) load_initial(true);
  } else if (unscored.empty()) {
    load_initial(false);
  }
  world_.on_first([&] {
    metrics_.emplace(job_.config.output_dir, manifest_.position.step, job_.config.loop.use_tensorboard,
                     manifest_.position.owes_evaluation);
  });
  activity.step = manifest_.position.step;
  saver_.emplace(TrainedState(*rank_, learner_->optimizer()),
                 SaveTarget{folder_.get(), metrics_ ? &*metrics_ : nullptr, std::move(inputs_.attachments),
                            recovery_saves_kept_, request_.is_supervised, request_.relay ? request_.relay->id : ""});
  activity.phase = Phase::training;
  return true;
}

ExitStatus TrainingRun::train() {
  try {
    const ExitStatus status = start() ? run_steps() : ExitStatus::stopped;
    if (profiler_) profiler_->finish();
    activity.phase = status == ExitStatus::done ? Phase::finishing : Phase::saving;
    if (status == ExitStatus::done) world_.on_first([&] { write_final(); });
    idle_stop_.reset();
    summarize(status == ExitStatus::done ? "completed" : "stopped");
    if (status == ExitStatus::done) {
      log::info("Done: the {} is in {}", job_.config.lora ? "adapter" : "model",
                text_of(job_.config.output_dir / "final"));
    } else if (!request_.is_supervised) {
      log::info("Stopped on request after step {}. Run the same command to go on{}", manifest_.position.step,
                request_.slurm_job.empty() ? "" : ", unless the job has been requeued");
    }
    return status;
  } catch (const SharedError& error) {
    idle_stop_.reset();
    if (saver_) saver_->leave_mirror_for_rescue();
    saver_.reset();  // a save that is under way still commits
    summarize("failed", error.what());
    throw;
  }
}

ExitStatus TrainingRun::run_steps() {
  using enum Saver::Due;
  const checkpoint::RunPosition& position = manifest_.position;
  const auto is_over = [&] { return position.step == schedule_.total_steps() || is_out_of_patience(); };
  if (position.step == 0 && !job_.config.loop.evaluation.never && !evaluate()) return ExitStatus::stopped;
  if (position.owes_evaluation && !make_up_evaluation()) return ExitStatus::stopped;
  Progress progress("step", Progress::Unit::count, schedule_.total_steps(), position.step);
  while (!is_over()) {
    watch_loss(take_step(progress));
    const bool is_interrupted = schedule_.evaluates(position.step) && !evaluate();

    const bool is_requested = schedule_.saves(position.step) || is_over();
    if (is_interrupted || must_stop() || is_over()) {
      if (!is_interrupted && !is_requested && may_relay() && saver_->relay(manifest_)) return ExitStatus::stopped;
      last_checkpoint_ = saver_->save_now(manifest_, is_requested ? requested : recovery);
      return is_over() && !is_interrupted ? ExitStatus::done : ExitStatus::stopped;
    }
    saver_->after_step(manifest_, is_requested);
  }
  return ExitStatus::done;
}

bool TrainingRun::may_relay() const {
  return request_.is_supervised &&
         world_.largest(world_.is_first() && is_relay_allowed(job_.config.output_dir) ? 1 : 0) > 0;
}

// Throws if the run's folder is lost, as all further steps would be.
bool TrainingRun::must_stop() {
  enum Reason : int { none, asked, folder_lost };
  Reason own = stop_signal_ != 0 ? asked : none;
  // A supervisor looks for itself.
  if (world_.is_first() && !request_.is_supervised && since_looked_.seconds() >= 1) {
    since_looked_ = {};
    if (is_stop_requested(job_.config.output_dir)) own = asked;
    if (folder_->is_lost()) own = folder_lost;
  }
  const auto reason = static_cast<Reason>(world_.largest(own));
  if (reason == folder_lost) world_.on_first([&] { folder_->check_claim(); });
  return reason == asked;
}

double TrainingRun::take_step(Progress& progress) {
  const int64_t step = manifest_.position.step + 1;
  if (profiler_) profiler_->begin_step(step);
  const Stopwatch watch;
  const double rate = schedule_.learning_rate(step);
  const StepResult result =
      learner_->step(step, inputs_.data.train, batches_.rows_of(step), rate, [&] { saver_->before_update(); });
  const double seconds = watch.seconds();
  if (profiler_) profiler_->end_step(result.model_flops);
  const LossScale& scale = learner_->loss_scale();
  checkpoint::RunPosition& position = manifest_.position;
  activity.step = position.step = step;
  position.loss_scale = scale.value;
  position.steps_since_overflow = scale.steps_since_overflow;
  position.eval_loss.reset();
  const double waited = schedule_.logs(step) ? saver_->take_waited_seconds() : 0;
  if (!world_.is_first()) return result.loss;

  const std::string detail = fmt::format("loss {:.4f}{}, {:.0f} tokens/s", result.loss, accuracy_of(result.rewards),
                                         static_cast<double>(result.tokens) / seconds);
  if (!schedule_.logs(step)) {
    progress.update(step, detail);
    return result.loss;
  }
  progress.report(step, detail);
  metrics_->add_step({step, schedule_.epoch(step), result.loss, result.token_accuracy, result.gradient_norm, rate,
                      result.tokens, seconds, world_.size(), scale.dynamic ? std::optional(scale.value) : std::nullopt,
                      waited, result.model_flops, result.routing.router_loss, result.routing.busiest_expert_share,
                      result.rewards});
  return result.loss;
}

void TrainingRun::watch_loss(double loss) {
  const LoopConfig& loop = job_.config.loop;
  high_losses_ = loop.loss_watchdog_threshold && loss > *loop.loss_watchdog_threshold ? high_losses_ + 1 : 0;
  if (high_losses_ >= std::max<int64_t>(1, loop.loss_watchdog_patience))
    throw SharedError(ExitStatus::failed,
                      fmt::format("Step {}: the loss is {:.4f}, and has been above loss_watchdog_threshold, {}, for {} "
                                  "steps. Try a lower learning_rate, or raise the threshold.",
                                  manifest_.position.step, loss, *loop.loss_watchdog_threshold, high_losses_));
}

bool TrainingRun::evaluate() {
  checkpoint::RunPosition& position = manifest_.position;
  position.owes_evaluation = false;
  if (inputs_.data.validation.row_count() == 0) return true;
  const PhaseScope evaluating(Phase::evaluating);
  std::optional<Evaluation> found = learner_->evaluate(inputs_.data, [&] { return must_stop(); });
  if (!found) {
    position.owes_evaluation = true;
    return false;
  }
  const double loss = found->loss;
  if (job_.config.data.test_datasets.empty()) found->set_losses.clear();
  log::info("Evaluation loss at step {}: {:.4f}{}{}", position.step, loss, accuracy_of(found->rewards),
            listed(found->set_losses));
  if (metrics_) metrics_->add_evaluation(position.step, loss, found->rewards, found->set_losses);
  if (position.step == 0) return true;  // the model as it came is no candidate for the best
  ++position.evaluations_since_best;
  if (!std::isfinite(loss)) return true;
  position.eval_loss = loss;
  if (position.best_eval_loss && loss >= *position.best_eval_loss) return true;
  position.best_eval_loss = loss;
  position.evaluations_since_best = 0;
  return true;
}

// The step may prove to be the best, or the last, so its checkpoint must have the result.
bool TrainingRun::make_up_evaluation() {
  if (!evaluate()) return false;
  std::error_code elsewhere;
  const bool is_own =
      world_.is_first() && fs::equivalent(last_checkpoint_.parent_path(), job_.config.output_dir, elsewhere);
  if (world_.largest(is_own ? 1 : 0) == 0) {
    last_checkpoint_ = saver_->save_now(manifest_, Saver::Due::recovery);
    return true;
  }
  world_.on_first([&] {
    metrics_->sync();
    folder_->record_evaluation(last_checkpoint_, manifest_.position);
  });
  return true;
}

bool TrainingRun::is_out_of_patience() const {
  const std::optional<int64_t>& patience = job_.config.loop.early_stopping_patience;
  return patience && manifest_.position.evaluations_since_best >= *patience;
}

void TrainingRun::write_final() const {
  const checkpoint::RunPosition& position = manifest_.position;
  if (position.step < schedule_.total_steps())
    log::info("Stopping early at step {}: {} evaluations have brought no lower loss", position.step,
              position.evaluations_since_best);
  if (!job_.config.loop.load_best_model_at_end || !write_best_as_final(*folder_, job_.config.output_dir, manifest_))
    folder_->write_final(last_checkpoint_, manifest_.run.is_partial ? manifest_.run.base_model : "");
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
  if (folder_ && folder_->is_lost()) return;
  try {
    write_summary(job_.config.output_dir, summary);
  } catch (const Failure& failure) {
    log::warning("{}", failure.what());  // which mustn't hide how the run itself ended
  }
}

}  // namespace ballast
