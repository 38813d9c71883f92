#include "trainer/saving/saver.h"

#include <thread>
#include <utility>

#include "io/log.h"

namespace ballast {
namespace {

constexpr int most_failures = 5;

}  // namespace

Saver::Saver(RankState& rank, Optimizer& optimizer, SaveTarget target)
    : world_(rank.world), clock_(rank.job.config.loop), writer_(rank, optimizer, std::move(target)) {}

void Saver::begin(checkpoint::Manifest manifest, Due kind) {
  manifest.requested = kind == Due::requested || clock_.owes_requested();
  clock_.began(age_.seconds(), manifest.requested);
  writer_.begin(manifest);
}

CheckpointWriter::Outcome Saver::collect() {
  CheckpointWriter::Outcome outcome = writer_.collect();
  clock_.ended(outcome.seconds, outcome.error.empty());
  if (outcome.is_fatal) throw SharedError(ExitStatus::failed, outcome.error);
  return outcome;
}

void Saver::give_up_or_warn(const CheckpointWriter::Outcome& outcome) const {
  if (outcome.error.empty()) return;
  if (clock_.failures() >= most_failures)
    throw SharedError(ExitStatus::failed,
                      fmt::format("{} saves in a row have failed, the last at step {}: {} The earlier checkpoints are "
                                  "whole. Once it is mended, run the same command to resume.",
                                  clock_.failures(), outcome.step, outcome.error));
  log::warning("Step {} wasn't saved, and saving will be tried again: {}", outcome.step, outcome.error);
}

void Saver::after_step(const checkpoint::Manifest& manifest, Due by_step) {
  if (writer_.has_begun()) {
    // One save at a time: the step's own waits for the last, and one that is due by time comes later.
    if (by_step == Due::nothing && world_.largest(writer_.is_writing() ? 1 : 0) > 0) return;
    const Stopwatch watch;
    const CheckpointWriter::Outcome outcome = collect();
    if (by_step != Due::nothing) waited_seconds_ += watch.seconds();
    give_up_or_warn(outcome);
  }
  const Due own = world_.is_first() ? std::max(by_step, clock_.due(age_.seconds())) : by_step;
  const auto due = static_cast<Due>(world_.largest(static_cast<double>(own)));
  if (due == Due::nothing) return;
  const Stopwatch watch;
  begin(manifest, due);
  waited_seconds_ += watch.seconds();
}

void Saver::before_update() {
  if (!writer_.has_begun()) return;
  const Stopwatch watch;
  writer_.wait_until_read();
  waited_seconds_ += watch.seconds();
}

fs::path Saver::save_now(const checkpoint::Manifest& manifest, Due kind) {
  if (writer_.has_begun()) {
    if (const CheckpointWriter::Outcome earlier = collect(); !earlier.error.empty())
      log::warning("Step {} wasn't saved: {}", earlier.step, earlier.error);
  }
  for (std::chrono::seconds pause(1);; pause *= 2) {
    begin(manifest, kind);
    const CheckpointWriter::Outcome outcome = collect();
    if (outcome.error.empty()) return outcome.checkpoint;
    give_up_or_warn(outcome);
    std::this_thread::sleep_for(pause);
  }
}

double Saver::take_waited_seconds() { return world_.largest(std::exchange(waited_seconds_, 0)); }

}  // namespace ballast
