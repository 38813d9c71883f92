// The search through the settings that a config leaves at auto.
#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <ranges>
#include <set>

#include "trainer/plan/placement.h"

namespace ballast {
namespace {

// The estimate is rough, so halving the memory is worth 3% more time. A plan's cost doesn't depend on its rivals, so
// the same one is chosen again when the memory is capped at what it needs.
constexpr double memory_exponent = 0.043;

struct Candidate {
  Settings settings;
  std::shared_ptr<const Division> division;
  double least_weight = 0;  // what its seconds are multiplied by, with the least memory
  double least_cost = 0;    // that, times the seconds with as few blocks recomputed as the config allows
};

template <typename T>
std::vector<T> choices(const Auto<T>& fixed, std::vector<T> otherwise) {
  return fixed ? std::vector<T>{*fixed} : std::move(otherwise);
}

// `most`, about half of it, and so on down to 1.
std::vector<int64_t> halvings(int64_t most) {
  std::vector<int64_t> sizes{most};
  while (sizes.back() > 1) sizes.push_back(divide_up(sizes.back(), 2));
  return sizes;
}

double memory_weight(const Plan& plan) {
  int64_t total = 0;
  for (size_t kind = 0; kind < plan.buffers.size(); ++kind)
    for (const Place place : all_places)
      total += plan.division->kinds[kind].count * plan.buffers[kind].list.total_bytes(place);
  return std::pow(static_cast<double>(total), memory_exponent);
}

class Search {
 public:
  explicit Search(const Job& job)
      : job_(job), tuning_(job.config.tuning), step_model_(job), placer_(job, step_model_) {}

  // Plans that keep each kind of state in one place come first. They are quickly found, and the best of them rules out
  // most of those that mix places.
  Plan run() {
    for (const Settings& layout : layouts())
      for (const Settings& lean : whole_placements(layout)) consider(lean, placer_.plan_of(lean, divide(lean)));
    try_candidates([&](const Candidate& candidate) { offer(with_least_recomputation(candidate)); });
    for (const Settings& layout : layouts())
      if (std::optional<Plan> leanest = mixed_placement(layout)) consider(layout, std::move(*leanest));
    try_candidates([&](const Candidate& candidate) { try_mixed_placements(candidate); });
    return best_ ? with_snapshot_if_roomy(placer_.filled(*best_)) : *nearest_;
  }

  bool can_fit() {
    const auto fits = [&](const Settings& lean) { return Plan(job_, lean, divide(lean)).fits(); };
    return std::ranges::any_of(layouts(), [&](const Settings& layout) {
      if (std::ranges::any_of(whole_placements(layout), fits)) return true;
      const std::optional<Plan> mixed = mixed_placement(layout);
      return mixed && mixed->fits();
    });
  }

 private:
  int64_t fewest_recomputed() const { return tuning_.gradient_checkpointing.value_or(false) ? job_.model.layers() : 0; }
  int64_t most_recomputed() const { return tuning_.gradient_checkpointing.value_or(true) ? job_.model.layers() : 0; }

  // A wave of under four rows can't be dealt unevenly enough to relieve a straggler, which is worth a little time.
  // Ranks that share rows wait for each other at every attention, which the estimate leaves out.
  double rigidity(const Settings& settings) const {
    const int64_t rows = std::min<int64_t>(4, settings.micro_batch_size * settings.wave_size);
    return (job_.rebalances() ? 1 + 0.2 / static_cast<double>(rows) : 1) * (settings.row_ranks > 1 ? 1.15 : 1);
  }

  // A slice of under 1,024 tokens saves little memory, and makes a GPU's products slow.
  std::vector<int64_t> row_group_sizes() const {
    const int64_t ranks = job_.hardware.rank_count();
    if (tuning_.context_parallel_size) return {std::min(*tuning_.context_parallel_size, ranks)};
    const bool may_share = job_.model.needs_whole_rows().empty();
    std::vector<int64_t> sizes{1};
    for (int64_t size = 2; may_share && size <= std::min({ranks, job_.config.data.sequence_len / 1024, int64_t{64}});
         ++size)
      if (ranks % size == 0) sizes.push_back(size);
    // The batch has one row for that many ranks, which would otherwise be idle.
    const int64_t asked = std::min(job_.config.loop.tensor_parallel_size.value_or(1), ranks);
    if (may_share && std::ranges::count(sizes, asked) == 0) sizes.push_back(asked);
    return sizes;
  }

  // Each way to share the state and the rows, with the other settings at their leanest, and nothing offloaded but what
  // the config asks for.
  std::vector<Settings> layouts() const {
    std::vector<Sharding> shardings{Sharding::full};
    if (job_.hardware.node_memory.size() > 1) shardings.push_back(Sharding::node);
    if (job_.config.lora && job_.hardware.rank_count() > 1) shardings.push_back(Sharding::replicate_frozen);
    Settings lean{.keep_gathered = tuning_.keep_gathered.value_or(false),
                  .recomputed_blocks = most_recomputed(),
                  .micro_batch_size = tuning_.micro_batch_size.value_or(1),
                  .wave_size = tuning_.wave_size.value_or(1),
                  .snapshot_to_host = tuning_.snapshot_to_host.value_or(false)};
    lean.mlp_tile_tokens = tiles(lean.micro_batch_size).back();
    for (const StateKind& kind : state_kinds)
      lean.*kind.chosen = kind.counted(job_, (tuning_.*kind.asked).value_or(Offload()));
    std::vector<Settings> all;
    for (const int64_t size : row_group_sizes()) {
      lean.row_ranks = size;
      for (const Sharding sharding : choices(tuning_.sharding, shardings)) {
        lean.sharding = sharding;
        all.push_back(lean);
        if (job_.hardware.rank_count() % size == 0 || !tuning_.batch_shares.empty()) continue;
        all.emplace_back(lean).rests_last_group = true;
      }
    }
    return all;
  }

  // The layout with each kind of state that is left at auto all on the device, or all on the host.
  std::vector<Settings> whole_placements(const Settings& layout) const {
    std::vector<Settings> all{layout};
    for (const StateKind& kind : std::views::reverse(state_kinds)) {
      if (tuning_.*kind.asked || job_.hardware.kind == DeviceKind::cpu) continue;
      for (Settings settings : std::vector(all)) {
        settings.*kind.chosen = {.host = kind.units(job_)};
        all.push_back(settings);
      }
    }
    return all;
  }

  // The layout with its units placed one by one, so that it fits if it can.
  std::optional<Plan> mixed_placement(const Settings& layout) {
    std::optional<Plan> nearest;
    for (const Placer::Order& order : placer_.orders()) {
      Plan plan = placer_.offload_until_fits(layout, divide_for_mixed(layout), order, [](double) { return true; });
      if (!nearest || shortfall(plan) < shortfall(*nearest)) nearest = std::move(plan);
      if (nearest->fits()) break;
    }
    return nearest;
  }

  void try_candidates(const std::function<void(const Candidate&)>& attempt) {
    std::ranges::stable_sort(candidates_, {}, &Candidate::least_cost);
    for (const Candidate& candidate : std::exchange(candidates_, {}))
      if (candidate.least_cost < best_cost_) attempt(candidate);
  }

  void offer(std::optional<Plan> plan) {
    if (!plan || !plan->fits()) return;
    const double cost = plan->step_seconds * memory_weight(*plan) * rigidity(plan->settings);
    if (cost >= best_cost_) return;
    best_cost_ = cost;
    best_ = std::move(plan);
  }

  // With every block recomputed, and with none.
  void try_mixed_placements(const Candidate& candidate) {
    for (const int64_t recomputed : std::set{fewest_recomputed(), most_recomputed()}) {
      Settings settings = candidate.settings;
      settings.recomputed_blocks = recomputed;
      // More activations never take less memory than the least weight stands for.
      const auto fast_enough = [&](double seconds) { return seconds * candidate.least_weight < best_cost_; };
      for (const Placer::Order& order : placer_.orders())
        if (fast_enough(step_model_.seconds(settings, *candidate.division)))
          offer(placer_.offload_until_fits(settings, candidate.division, order, fast_enough));
    }
  }

  std::vector<int64_t> tiles(int64_t micro_batch_size) const {
    std::vector<int64_t> sizes{micro_batch_size * job_.config.data.row_tokens()};
    for (const int64_t size : {8192, 2048, 512})
      if (size < sizes.front()) sizes.push_back(size);
    return choices(tuning_.mlp_tile_tokens, sizes);
  }

  std::vector<double> batch_shares(const Settings& lean) const {
    if (!tuning_.batch_shares.empty()) return tuning_.batch_shares;
    std::vector<double> shares;
    for (const RankHardware& rank : job_.hardware.ranks) {
      const Processor& it = *rank.processor;
      const double rate = job_.storage_type == NumberType::fp32 ? it.fp32_flops : it.half_flops;
      shares.push_back(job_.hardware.kind == DeviceKind::cpu ? rank.threads : rate / 1e12);
    }
    if (lean.rests_last_group) std::fill(shares.end() - std::ssize(shares) % lean.row_ranks, shares.end(), 0);
    return shares;
  }

  // Devices of different sizes share the state in proportion to the room that their other buffers leave.
  std::shared_ptr<const Division> divide(const Settings& lean) {
    const auto with = [&](std::vector<double> shares) {
      return std::make_shared<const Division>(job_, lean, std::move(shares), batch_shares(lean));
    };
    const auto& ranks = job_.hardware.ranks;
    const bool is_fixed = !tuning_.state_shares.empty();
    std::shared_ptr<const Division>& even = even_divisions_[{lean.sharding, lean.row_ranks, lean.rests_last_group}];
    if (!even) even = with(is_fixed ? tuning_.state_shares : std::vector<double>(ranks.size(), 1));
    const auto units = std::ssize(job_.parameters.units);
    const bool has_all_offloaded = lean.offload_parameters.units() == units && lean.offload_optimizer.units() == units;
    const auto [least, most] = std::ranges::minmax(ranks, {}, &RankHardware::device_capacity);
    const bool alike = most.device_capacity - least.device_capacity <= most.device_capacity / 50;
    if (is_fixed || alike || job_.hardware.kind == DeviceKind::cpu || has_all_offloaded) return even;
    const Plan plan(job_, lean, even);
    std::vector<double> shares;
    for (int rank = 0; rank < job_.hardware.rank_count(); ++rank) {
      const RankBuffers& buffers = plan.buffers_of(rank);
      const int64_t room = ranks[rank].device_capacity - buffers.device_bytes() + buffers.state.own_device_bytes;
      shares.push_back(static_cast<double>(std::max<int64_t>(room, 0)) / (1 << 30));
    }
    return std::ranges::max(shares) > 0 ? with(shares) : even;
  }

  // The blocks' inputs can make way for the state, so they don't count against a device's room.
  std::shared_ptr<const Division> divide_for_mixed(Settings layout) {
    if (!tuning_.offload_activations) layout.offload_activations = {.host = job_.model.layers()};
    return divide(layout);
  }

  // If the leanest plan fits, each choice of the other settings for `lean` becomes a candidate.
  void consider(const Settings& lean, Plan leanest) {
    const std::shared_ptr<const Division> division = leanest.division;
    const bool fits = leanest.fits();
    const double least_memory = memory_weight(leanest);
    if (!nearest_ || shortfall(leanest) < shortfall(*nearest_)) nearest_ = std::move(leanest);
    if (!fits) return;

    Settings settings = lean;
    settings.recomputed_blocks = fewest_recomputed();
    for (const bool keep : choices(tuning_.keep_gathered, {false, true})) {
      settings.keep_gathered = keep;
      for (const int64_t rows : choices(tuning_.micro_batch_size, halvings(division->most_rows))) {
        settings.micro_batch_size = rows;
        for (const int64_t wave : choices(tuning_.wave_size, halvings(divide_up(division->most_rows, rows)))) {
          settings.wave_size = wave;
          for (const int64_t tile : tiles(rows)) {
            settings.mlp_tile_tokens = tile;
            const double weight = least_memory * rigidity(settings);
            candidates_.push_back({settings, division, weight, weight * step_model_.seconds(settings, *division)});
          }
        }
      }
    }
  }

  // As shares of what there is, since a device is so much smaller than its host.
  double shortfall(const Plan& plan) const {
    const auto share = [](int64_t bytes, int64_t of) { return static_cast<double>(bytes) / static_cast<double>(of); };
    return share(plan.device_shortfall, job_.hardware.ranks[0].device_capacity) +
           share(plan.host_shortfall, job_.hardware.node_memory[0]) +
           share(plan.disk_shortfall, job_.hardware.node_memory[0] + job_.hardware.ranks[0].disk_capacity);
  }

  std::optional<Plan> with_least_recomputation(const Candidate& candidate) const {
    Settings settings = candidate.settings;
    // Fewer than `low` don't fit, and `high` does.
    int64_t low = fewest_recomputed();
    int64_t high = settings.recomputed_blocks = most_recomputed();
    Plan best = placer_.plan_of(settings, candidate.division);
    if (!best.fits()) return {};
    while (low < high) {
      settings.recomputed_blocks = low;
      if (candidate.least_weight * step_model_.seconds(settings, *candidate.division) >= best_cost_) return {};
      settings.recomputed_blocks = (low + high) / 2;
      if (Plan plan = placer_.plan_of(settings, candidate.division); plan.fits()) {
        high = settings.recomputed_blocks;
        best = std::move(plan);
      } else {
        low = settings.recomputed_blocks + 1;
      }
    }
    return best;
  }

  // A snapshot only shortens the wait for a save, so it takes at most half of what the plan leaves free on a node.
  // size_job asks Slurm for that much.
  Plan with_snapshot_if_roomy(const Plan& plan) const {
    Settings settings = plan.settings;
    if (settings.offload_optimizer.disk > 0) {
      settings.snapshot_to_host = false;
      return placer_.plan_of(settings, plan.division);
    }
    if (tuning_.snapshot_to_host) return plan;
    settings.snapshot_to_host = true;
    const Plan copying = placer_.plan_of(settings, plan.division);
    const auto is_roomy = [&](const Division::NodeKind& kind) {
      const int node = kind.first_node;
      return copying.node_bytes(node) <= std::midpoint(plan.node_bytes(node), job_.hardware.node_memory[node]);
    };
    const bool is_needed =
        std::ranges::any_of(copying.buffers, [](const RankBuffers& it) { return it.snapshot.bytes > 0; });
    return is_needed && std::ranges::all_of(plan.division->node_kinds, is_roomy) ? copying : plan;
  }

  const Job& job_;
  const TuningConfig& tuning_;
  StepModel step_model_;
  Placer placer_;
  std::map<std::tuple<Sharding, int64_t, bool>, std::shared_ptr<const Division>> even_divisions_;
  std::vector<Candidate> candidates_;
  std::optional<Plan> best_, nearest_;
  double best_cost_ = std::numeric_limits<double>::infinity();
};

// cuDNN may turn out to gain nothing, so it gets room only where that costs no other setting. A plan that has filled
// the GPU with a part of some state makes room by offloading a little more of that.
Plan with_room_for_cudnn(const Job& job, const Plan& found) {
  const StepModel step_model(job);
  const Placer placer(job, step_model);
  Settings settings = found.settings;
  settings.room_for_cudnn = settings.row_ranks == 1;
  Plan plan = placer.plan_of(settings, found.division);
  for (const StateKind& kind : state_kinds) {
    Offload& offload = settings.*kind.chosen;
    if (job.config.tuning.*kind.asked || offload.units() == 0) continue;
    while (!plan.keeps_margin() && offload.units() < kind.units(job)) {
      ++offload.host;
      plan = placer.plan_of(settings, found.division);
    }
  }
  const bool is_cheap = plan.fits() && plan.keeps_margin() && plan.step_seconds <= 1.01 * found.step_seconds;
  return is_cheap ? plan : placer.plan_of(found.settings, found.division);
}

Plan best_plan(const Job& job) {
  if (job.hardware.kind != DeviceKind::cuda) return Search(job).run();
  Job smaller = job;
  for (const int part : {1, 2, 4}) {
    for (int rank = 0; rank < job.hardware.rank_count(); ++rank)
      smaller.hardware.ranks[rank].device_capacity =
          job.hardware.ranks[rank].device_capacity - job.hardware.margin_bytes(rank) / part;
    if (!can_fit(smaller)) continue;
    return with_room_for_cudnn(job, Search(smaller).run());
  }
  return Search(job).run();
}

}  // namespace

// A disk wears out and may be slower than the estimate has it, so it is used only if nothing else fits.
Plan make_plan(const Job& job) {
  if (job.config.hardware.offload_folder.empty()) return best_plan(job);
  Job diskless = job;
  for (RankHardware& rank : diskless.hardware.ranks) rank.disk_capacity = 0;
  return best_plan(can_fit(diskless) ? diskless : job);
}

bool can_fit(const Job& job) { return Search(job).can_fit(); }

}  // namespace ballast
