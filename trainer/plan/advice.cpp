#include "trainer/plan/advice.h"

#include <algorithm>
#include <functional>
#include <optional>

#include "io/error.h"
#include "io/progress.h"

namespace ballast {
namespace {

using Change = std::function<void(Config&, Hardware&)>;

bool fits_with(const Job& job, const Change& change) {
  Config config = job.config;
  Hardware hardware = job.hardware;
  change(config, hardware);
  return can_fit(Job(std::move(config), job.model, std::move(hardware)));
}

// The least amount from 1 to `most` that is enough, if more never does harm.
std::optional<int64_t> least_enough(int64_t most, const std::function<bool(int64_t)>& is_enough) {
  if (most < 1 || !is_enough(most)) return {};
  int64_t low = 1;
  while (low < most) {
    const int64_t middle = (low + most) / 2;
    if (is_enough(middle)) {
      most = middle;
    } else {
      low = middle + 1;
    }
  }
  return most;
}

bool suits_adafactor(const Job& job) {
  return std::ranges::none_of(job.parameters.segments, [](const Segment& segment) {
    return segment.trainable && !std::ranges::all_of(segment.tensors, &Tensor::suits_adafactor);
  });
}

void use_lora(Config& config) {
  config.unfrozen_parameters.clear();
  if (!config.lora) config.lora = LoraConfig{.rank = 16, .alpha = 32, .target_linear = true};
}

void add_settings(const Job& job, std::vector<std::string>& found) {
  const auto offer = [&](const std::string& advice, const std::function<void(Config&)>& change) {
    const bool fits = fits_with(job, [&](Config& config, Hardware&) { change(config); });
    if (fits) found.push_back(advice);
    return fits;
  };
  const auto free = [&](std::string_view key, auto TuningConfig::* member, bool is_factor_of_batch = false) {
    const std::string batch =
        is_factor_of_batch ? fmt::format(" with global_batch_size: {}", job.global_batch_size()) : "";
    if (job.config.tuning.*member)
      offer(fmt::format("{}: auto, which doesn't change the result{}", key, batch),
            [&](Config& it) { it.tuning.*member = {}; });
  };
  free("micro_batch_size", &TuningConfig::micro_batch_size, true);
  free("gradient_checkpointing", &TuningConfig::gradient_checkpointing);
  free("offload.parameters", &TuningConfig::offload_parameters);
  free("offload.optimizer", &TuningConfig::offload_optimizer);
  free("offload.activations", &TuningConfig::offload_activations);
  free("context_parallel_size", &TuningConfig::context_parallel_size, true);
  free("sharding", &TuningConfig::sharding);
  offer("--retune, which doesn't change the result", [](Config& it) { it.tuning = {}; });
  if (!found.empty()) return;

  if (job.storage_type == NumberType::fp32) offer("bf16: true", [](Config& it) { it.precision = Precision::bf16; });
  using enum OptimizerConfig::Kind;
  if (!offer("optimizer: adamw_8bit", [](Config& it) { it.optimizer.kind = adamw_8bit; }) && suits_adafactor(job))
    offer("optimizer: adafactor", [](Config& it) { it.optimizer.kind = adafactor; });
  const std::string shape =
      job.config.lora ? ""
                      : std::string(", with lora_r: 16 and lora_target_linear: true") +
                            (job.config.unfrozen_parameters.empty() ? "" : ", in place of unfrozen_parameters");
  if (!offer("adapter: lora" + shape, use_lora)) {
    offer("adapter: qlora" + shape, [](Config& it) {
      use_lora(it);
      it.quantization = Quantization::nf4;
    });
  }
}

void add_shorter_rows(const Job& job, std::vector<std::string>& found) {
  constexpr int64_t step = 64;
  const int64_t steps = divide_up(job.config.data.sequence_len, step);
  const auto cut = least_enough(steps - 1, [&](int64_t fewer) {
    return fits_with(job, [&](Config& config, Hardware&) { config.data.sequence_len = (steps - fewer) * step; });
  });
  if (cut) found.push_back(fmt::format("sequence_len: {}", (steps - *cut) * step));
}

void add_memory(const Job& job, std::vector<std::string>& found) {
  // Units of 1 GiB for real jobs, and of 1 MiB for small ones.
  const auto more = [&](std::string_view what, int64_t now, const std::function<void(Hardware&, int64_t)>& grow) {
    const bool large = now >= (int64_t{4} << 30);
    const int64_t unit = int64_t{1} << (large ? 30 : 20);
    const auto units = least_enough(1 << 14, [&](int64_t count) {
      return fits_with(job, [&](Config&, Hardware& hardware) { grow(hardware, count * unit); });
    });
    if (units) found.push_back(fmt::format("{} {} {}", *units, large ? "GiB" : "MiB", what));
  };
  more("of host memory on each node", job.hardware.node_memory[0], [](Hardware& hardware, int64_t bytes) {
    for (int64_t& memory : hardware.node_memory) memory = std::max(memory, bytes);
    if (hardware.kind != DeviceKind::cpu) return;
    for (RankHardware& rank : hardware.ranks) rank.device_capacity = hardware.node_memory[rank.node];
  });
  more("of memory on each device", job.hardware.ranks[0].device_capacity, [](Hardware& hardware, int64_t bytes) {
    for (RankHardware& rank : hardware.ranks) rank.device_capacity = std::max(rank.device_capacity, bytes);
  });
}

void add_disk(const Job& job, std::vector<std::string>& found) {
  const auto gibibytes = least_enough(1 << 16, [&](int64_t count) {
    return fits_with(job, [&](Config&, Hardware& hardware) {
      for (RankHardware& rank : hardware.ranks) rank.disk_capacity = std::max(rank.disk_capacity, count << 30);
    });
  });
  if (!gibibytes) return;
  const Config& config = job.config;
  const auto lacking = std::ranges::find(job.hardware.ranks, 0, &RankHardware::disk_capacity);
  const bool has_folder = !config.hardware.offload_folder.empty();
  found.push_back(fmt::format(
      "{} GiB free on each node's own disk, in {}offload.folder, which `submit` learns from cluster.nodes.local_disk{}",
      *gibibytes, has_folder ? "" : "a new ",
      has_folder && lacking != job.hardware.ranks.end() ? fmt::format("; node {} has none", lacking->node) : ""));
}

void add_nodes(const Job& job, std::vector<std::string>& found) {
  const auto extra = least_enough(64, [&](int64_t nodes) {
    return fits_with(job, [&](Config& config, Hardware& hardware) {
      config.tuning.batch_shares = config.tuning.state_shares = {};
      for (int64_t added = 0; added < nodes; ++added) {
        for (RankHardware rank : job.hardware.ranks) {
          if (rank.node != 0) continue;
          rank.node = static_cast<int>(hardware.node_memory.size());
          hardware.ranks.push_back(rank);
        }
        hardware.node_memory.push_back(job.hardware.node_memory[0]);
      }
    });
  });
  if (extra) found.push_back(fmt::format("{} more node{} like the first", *extra, *extra == 1 ? "" : "s"));
}

}  // namespace

std::vector<std::string> remedies(const Job& job) {
  std::vector<std::string> found;
  add_settings(job, found);
  add_shorter_rows(job, found);
  add_memory(job, found);
  add_nodes(job, found);
  add_disk(job, found);
  return found;
}

void refuse_to_start(const Job& job, const Plan& plan) {
  std::string message = fmt::format("{}: the job doesn't fit. At its leanest:", text_of(job.config.file));
  for (const Division::Kind& kind : plan.division->kinds) {
    const int64_t needed = plan.buffers_of(kind.first_rank).device_bytes();
    const int64_t capacity = job.hardware.ranks[kind.first_rank].device_capacity;
    if (needed > capacity)
      message += fmt::format("\n  rank {} needs {} of device memory and has {}: {} short", kind.first_rank,
                             format_bytes(needed), format_bytes(capacity), format_bytes(needed - capacity));
  }
  for (const Division::NodeKind& kind : plan.division->node_kinds) {
    const int64_t needed = plan.node_bytes(kind.first_node);
    const int64_t capacity = job.hardware.node_memory[kind.first_node];
    if (needed > capacity)
      message += fmt::format("\n  node {} needs {} of host memory and has {}: {} short", kind.first_node,
                             format_bytes(needed), format_bytes(capacity), format_bytes(needed - capacity));
    const int64_t on_disk = plan.disk_bytes(kind.first_node);
    if (const int64_t room = job.hardware.ranks[kind.first_rank].disk_capacity; on_disk > room)
      message += fmt::format("\n  node {} needs {} in offload.folder and has {}: {} short", kind.first_node,
                             format_bytes(on_disk), format_bytes(room), format_bytes(on_disk - room));
  }
  const std::vector<std::string> found = remedies(job);
  message += found.empty() ? "\nNo single change makes it fit: it needs a smaller model, or both more and larger nodes."
                           : "\nAny one of these makes it fit:";
  for (const std::string& remedy : found) message += "\n  - " + remedy;
  if (job.model.mixtures() > 0 && plan.device_shortfall > 0)
    message += "\nGathering fewer experts at once may be enough too: see experts_per_unit in docs/experts.md.";
  throw Error(ExitStatus::does_not_fit, message);
}

std::optional<double> gain_over_even_split(const Job& job, const Plan& plan) {
  const auto are_equal = [](const std::vector<double>& shares) {
    return std::ranges::min(shares) == std::ranges::max(shares);
  };
  if (!plan.fits() || (are_equal(plan.division->batch_shares) && are_equal(plan.division->state_shares))) return {};
  Job even = job;
  even.config.tuning.batch_shares = even.config.tuning.state_shares = std::vector<double>(job.hardware.ranks.size(), 1);
  const Plan even_plan = make_plan(even);
  return even_plan.fits() ? even_plan.step_seconds / plan.step_seconds : std::numeric_limits<double>::infinity();
}

std::string margin_notice(const Job& job, const Plan& plan) {
  if (!plan.fits() || plan.keeps_margin()) return "";
  const auto spare = [&](int rank) {
    return job.hardware.ranks[rank].device_capacity - plan.buffers_of(rank).device_bytes();
  };
  const int rank = std::ranges::max(plan.division->kinds, {}, [&](const Division::Kind& kind) {
                     return job.hardware.margin_bytes(kind.first_rank) - spare(kind.first_rank);
                   }).first_rank;
  return fmt::format(
      "The job fits only without the usual margin: rank {} has {} of its GPU to spare, in place of {}. It may run out "
      "of memory if the GPU's libraries take more than is planned.",
      rank, format_bytes(spare(rank)), format_bytes(job.hardware.margin_bytes(rank)));
}

std::string retune_hint(const Job& job, const Plan& plan) {
  Job free = job;
  free.config.tuning = {};
  const double gain = plan.step_seconds / make_plan(free).step_seconds;
  return gain < 1.1 ? "" : fmt::format("--retune would make it about {:.1f} times as fast (an estimate).", gain);
}

}  // namespace ballast
