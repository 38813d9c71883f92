#include "trainer/saving/mirror_writer.h"

#include <algorithm>
#include <random>

#include "checkpoint/format.h"
#include "io/activity.h"
#include "io/log.h"
#include "trainer/plan/mirror.h"

namespace ballast {
namespace {

constexpr double copying_share = 0.02;  // of the time, at `auto`

// A rank's shard on its way to the next node.
struct Shipment {
  int sender = 0;
  int64_t bytes = 0;
};

// The ranks mustn't fall out of step, so a write that fails is thrown only when all has been received.
void exchange_shards(const World& world, const fs::path& folder, Shipment out, int receiver, Shipment in,
                     std::exception_ptr& error) {
  const auto noting = [&](const auto& work) {
    try {
      if (!error) work();
    } catch (const Error&) {
      error = std::current_exception();
    }
  };
  std::optional<File> from;
  std::optional<File> to;
  if (out.bytes > 0) noting([&] { from = File::open(folder / checkpoint::shard_name(out.sender)); });
  if (in.bytes > 0) noting([&] { to = File::create(folder / checkpoint::shard_name(in.sender)); });
  std::vector<std::byte> outgoing;
  std::vector<std::byte> incoming;
  for (int64_t done = 0; done < std::max(out.bytes, in.bytes); done += staging_bytes) {
    outgoing.resize(std::clamp<int64_t>(out.bytes - done, 0, staging_bytes));
    incoming.resize(std::clamp<int64_t>(in.bytes - done, 0, staging_bytes));
    if (!outgoing.empty()) noting([&] { from.value().read_at(done, outgoing); });
    world.exchange(outgoing, receiver, incoming, in.sender);
    if (!incoming.empty()) noting([&] { to.value().write(incoming); });
  }
}

}  // namespace

MirrorWriter::MirrorWriter(const TrainedState& state, const SaveTarget& target)
    : state_(state),
      target_(target),
      world_(state.world()),
      run_folder_(state.job().config.output_dir),
      nodes_(state.job().hardware.node_memory.size()),
      node_(state.job().hardware.ranks[state.world().rank()].node),
      id_(target.mirror_id) {
  for (int other = 0; other < world_.size(); ++other) nodes_[state.job().hardware.ranks[other].node].push_back(other);
  if (!target.is_supervised) return;
  if (!id_.empty()) host_.emplace(run_folder_, id_);
  if (world_.largest(static_cast<double>(target.recovery_saves_kept)) > 0)
    planned_ = mirror_bytes(state.job(), state.plan());
  const Auto<int64_t>& steps = state.job().config.launch.mirror_steps;
  if (!planned_.empty() || steps == 0) return;
  log::write(
      steps ? log::Level::warning : log::Level::info,
      "The hosts' memory or the disk has no room for a mirror, so a failure will repeat the steps since the last save");
}

MirrorWriter::~MirrorWriter() { close(); }

void MirrorWriter::close() {
  planned_.clear();
  if (!host_) return;
  if (leads_node()) host_->remove();
  if (world_.is_first() && !target_.folder->is_lost()) checkpoint::MirrorRecord::remove(run_folder_);
  host_.reset();
}

void MirrorWriter::on_each_node(const std::function<void()>& work) const {
  world_.agree([&] {
    if (leads_node()) work();
  });
}

bool MirrorWriter::is_due_by_count(int64_t step) const {
  const Auto<int64_t>& steps = state_.job().config.launch.mirror_steps;
  return !planned_.empty() && (is_inherited_ || (steps && step - copied_step_ >= *steps));
}

bool MirrorWriter::is_due(int64_t step, bool is_saved) {
  if (planned_.empty() || is_saved || is_inherited_ || state_.job().config.launch.mirror_steps)
    return is_due_by_count(step);
  return world_.largest(world_.is_first() && since_copy_.seconds() >= seconds_between_ ? 1 : 0) > 0;
}

// A resumed run can't write the earlier steps' lines again. While the disk refuses them, the last copy stays.
bool MirrorWriter::has_synced_metrics() {
  try {
    world_.on_first([&] { target_.metrics->sync(); });
    return true;
  } catch (const SharedError& error) {
    if (!std::exchange(has_warned_of_disk_, true)) log::warning("The mirror waits for the disk: {}", error.what());
    return false;
  }
}

bool MirrorWriter::copy_if_due(const checkpoint::Manifest& manifest, bool is_saved) {
  if (!is_due(manifest.position.step, is_saved)) return false;
  copy_now(manifest);
  return true;
}

bool MirrorWriter::copy_now(const checkpoint::Manifest& manifest) {
  if (planned_.empty()) return false;
  const PhaseScope copying(Phase::saving);
  try {
    if (!std::exchange(is_open_, true)) open();
    const Stopwatch watch;
    if (!has_synced_metrics()) return false;
    copy(manifest);
    seconds_between_ = watch.seconds() / copying_share;
    since_copy_ = {};
    is_inherited_ = false;
    copied_step_ = manifest.position.step;
    log::record(fmt::format("Step {} is in the mirror, after {:.4f} s", manifest.position.step, watch.seconds()));
  } catch (const SharedError& error) {
    log::warning("The run goes on without a mirror, so a failure will repeat the steps since the last save: {}",
                 error.what());
    if (is_inherited_) leave_for_rescue();  // no checkpoint has those steps yet
    close();
  }
  return !planned_.empty();
}

void MirrorWriter::open() {
  std::random_device random;
  const int64_t held_step = is_inherited_ ? copied_step_ : 0;
  if (id_.empty()) id_ = world_.broadcast(fmt::format("{:08x}{:08x}", random(), random()));
  host_.emplace(run_folder_, id_);
  world_.on_first([&] {
    target_.folder->check_claim();
    checkpoint::MirrorRecord::write_attachments(run_folder_, target_.attachments);
    checkpoint::MirrorRecord{id_, held_step, target_.recovery_saves_kept}.write(run_folder_);
  });
  on_each_node([&] {
    host_->open();
    if (const int64_t room = checkpoint::HostMirror::free_bytes() + host_->used_bytes(); room < planned_[node_])
      throw Failure("/dev/shm has {} free, and the mirror needs {}. Enlarge it, or set elastic.mirror_steps to 0.",
                    format_bytes(room), format_bytes(planned_[node_]));
  });
}

void MirrorWriter::copy(const checkpoint::Manifest& manifest) {
  const int64_t step = manifest.position.step;
  const fs::path folder = host_->folder_of(step);
  const std::vector<HeldArray> arrays = state_.arrays_to_save();
  on_each_node([&] { host_->begin_copy(step); });
  std::string receipt;
  world_.agree([&] { receipt = state_.write_shard(folder, manifest, arrays); });
  if (nodes_.size() > 1) {
    std::vector<double> shard_bytes(world_.size());
    if (!receipt.empty())
      shard_bytes[world_.rank()] = static_cast<double>(checkpoint::parse_receipt(receipt).shard.bytes);
    world_.sum(shard_bytes);
    world_.agree([&] { pass_on(folder, {shard_bytes.begin(), shard_bytes.end()}); });
  }
  write_manifests(folder, manifest, world_.gather_to_first(receipt));
  // The copy before it goes only now that every node has this one.
  if (leads_node()) host_->keep_only(step);
  try {
    if (world_.is_first() && !target_.folder->is_lost())
      checkpoint::MirrorRecord{id_, step, target_.recovery_saves_kept}.write(run_folder_);
  } catch (const Failure& failure) {
    log::record(failure.what());  // a rescue asks the hosts for the step, so only `ballast status` is out of date
  }
}

// Only the first rank knows all that a manifest says of the run.
void MirrorWriter::write_manifests(const fs::path& folder, const checkpoint::Manifest& manifest,
                                   const std::vector<std::string>& receipts) const {
  std::string text;
  world_.on_first([&] {
    checkpoint::write_index(folder, checkpoint::build_index(manifest, receipts));
    text = checkpoint::read_bytes(folder / checkpoint::manifest_name);
  });
  text = world_.broadcast(text);
  on_each_node([&] {
    if (!world_.is_first()) File::create(folder / checkpoint::manifest_name).write(text);
  });
}

// A node's ranks send to those of the next in order. If that has fewer, they take turns.
void MirrorWriter::pass_on(const fs::path& folder, const std::vector<int64_t>& shard_bytes) const {
  const std::vector<int>& here = nodes_[node_];
  const std::vector<int>& next = nodes_[(node_ + 1) % nodes_.size()];
  const std::vector<int>& previous = nodes_[(node_ + nodes_.size() - 1) % nodes_.size()];
  const size_t place = std::ranges::find(here, world_.rank()) - here.begin();
  const size_t own_turn = place / next.size();
  std::exception_ptr error;
  for (size_t turn = 0, sender = place; turn <= own_turn || sender < previous.size(); ++turn, sender += here.size()) {
    const Shipment out{world_.rank(), turn == own_turn ? shard_bytes[world_.rank()] : 0};
    const Shipment in =
        sender < previous.size() ? Shipment{previous[sender], shard_bytes[previous[sender]]} : Shipment{};
    exchange_shards(world_, folder, out, next[place % next.size()], in, error);
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace ballast
