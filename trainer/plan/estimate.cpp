#include "trainer/plan/estimate.h"

#include <algorithm>
#include <ranges>

#include "trainer/plan/moments.h"

namespace ballast {
namespace {

constexpr double share_of_peak = 0.55;
constexpr double host_optimizer_rate = 15e9;
constexpr double optimizer_bytes_per_weight = 30;
constexpr int64_t usual_disk_rate = int64_t{2} << 30;
constexpr double backward_share = 0.6;  // of a wave's arithmetic
constexpr double exposed_share = 0.15;  // of the work that overlaps with the longest

double real(int64_t count) { return static_cast<double>(count); }

double network_rate(const Job& job, const Processor& processor) {
  const std::optional<int64_t> given = job.config.hardware.network_rate;
  return given ? static_cast<double>(*given) : processor.network_rate;
}

}  // namespace

bool may_update_early(const Job& job) {
  const OptimizerConfig& optimizer = job.config.optimizer;
  return optimizer.max_grad_norm == 0 && optimizer.kind != OptimizerConfig::Kind::adafactor && !job.scales_loss();
}

StepModel::StepModel(const Job& job)
    : job_(job), flops_(job), updates_early_(may_update_early(job)), ranks_on_node_(job.hardware.node_memory.size()) {
  for (const Unit& unit : std::views::reverse(job.parameters.units)) {
    double& frozen = frozen_bytes_.emplace_back(frozen_bytes_.back());
    double& trainable = trainable_elements_.emplace_back(trainable_elements_.back());
    for (const int index : unit.segments) {
      const Segment& segment = job.parameters.segments[index];
      (segment.trainable ? trainable : frozen) +=
          real(segment.trainable ? segment.elements : segment.format.bytes_of(segment.elements));
    }
  }
  for (const Declared& part : job.model.parts())
    for (const DeclaredAttention& it : part.attentions)
      head_columns_ += real(2 * (it.heads + it.key_heads) * it.head_size);
  for (const RankHardware& rank : job.hardware.ranks) ++ranks_on_node_[rank.node];
}

double StepModel::compute_seconds(const Settings& settings, const Division::Kind& kind,
                                  const Workload& workload) const {
  if (workload.rows == 0) return 0;

  const int rank = kind.first_rank;
  const RankHardware& hardware = job_.hardware.ranks[rank];
  const bool on_cpu = job_.hardware.kind == DeviceKind::cpu;
  const bool fp32 = job_.compute_type(rank) == NumberType::fp32;
  const double peak =
      (fp32 ? hardware.processor->fp32_flops : hardware.processor->half_flops) * (on_cpu ? hardware.threads : 1);
  // A product on few tokens is bound by reading its weights, all the more if they are expanded first.
  const double ramp = (on_cpu ? 16 : 256) * (job_.config.quantization == Quantization::none ? 1 : 2);
  const auto product_seconds = [&](double flops, int64_t tokens) {
    return flops * (1 + ramp / real(tokens)) / (peak * share_of_peak);
  };

  const int64_t length = job_.config.data.row_tokens();
  const int64_t sample = job_.config.data.sequence_len;
  const int64_t tokens = kind.row_share.most_tokens(workload.micro_batch_rows * length);
  const double own = real(kind.row_share.weight) / real(kind.row_share.total_weight);
  const int64_t tile = std::min(tokens, settings.mlp_tile_tokens);
  const double attention = flops_.attention_forward(sample) / real(sample) * kind.row_share.heads_fraction;
  const double repeated = real(settings.recomputed_blocks) / real(job_.model.layers());
  // An expert gets only a share of a tile, so more of its time goes to reading its weights.
  const double of_experts = flops_.of_experts.training + repeated * flops_.of_experts.forward;
  const double sparseness = of_experts * ramp * (1 / flops_.experts_share - 1) / real(tile) / (peak * share_of_peak);
  // Attention's backward pass finds the scores again.
  const double each_token =
      own * sparseness +
      product_seconds(own * (flops_.whole.training + repeated * flops_.whole.forward) + (3.5 + repeated) * attention,
                      tokens) +
      own * product_seconds(
                flops_.tiled.training + flops_.head.training + repeated * (flops_.tiled.forward - flops_.unrepeated),
                tile);
  // Preference training scores the answers before it knows their weights. KTO also scores mismatched ones.
  double scoring = job_.config.data.preference ? own * flops_.head.forward : 0;
  if (job_.config.data.preference == Preference::kto)
    scoring += own * (flops_.whole.forward + flops_.tiled.forward + flops_.head.forward) + attention;
  return (each_token + product_seconds(scoring, tile)) * real(workload.paced_rows * length);
}

// Nothing overlaps the trade of tokens for heads. The heads cross once going forward, and twice going back.
double StepModel::sharing_seconds(const Settings& settings, const Division::Kind& kind,
                                  const Workload& workload) const {
  const RowShare& share = kind.row_share;
  if (share.ranks == 1) return 0;
  const RankHardware& hardware = job_.hardware.ranks[kind.first_rank];
  const bool spans_nodes = ranks_on_node_[hardware.node] % share.ranks != 0;
  const double crossings = 3 + real(settings.recomputed_blocks) / real(job_.model.layers());
  const double bytes =
      real(workload.rows * job_.config.data.row_tokens() * size_of(job_.compute_type(kind.first_rank))) *
      head_columns_ * crossings * share.heads_fraction;
  return bytes / (spans_nodes ? network_rate(job_, *hardware.processor) : hardware.processor->peer_link_rate);
}

double StepModel::gathered_bytes(const Settings& settings, const ShardGroups& groups, const Workload& workload,
                                 int64_t units) const {
  const double trainable = trainable_elements_[units] * real(size_of(job_.storage_type)) * groups.trainable.fraction();
  if (settings.keep_gathered) return trainable;
  return 2 * real(workload.waves) * (trainable + frozen_bytes_[units] * groups.frozen.fraction());
}

double StepModel::input_bytes(const Division::Kind& kind, const Workload& workload) const {
  return real(kind.row_share.most_tokens(workload.rows * job_.config.data.row_tokens()) * job_.model.hidden_size() *
              size_of(job_.compute_type(kind.first_rank)));
}

DiskTraffic StepModel::disk_traffic(const Settings& settings, const Division::Kind& kind,
                                    const Workload& workload) const {
  using enum OptimizerConfig::Kind;
  const OptimizerConfig::Kind rule = job_.config.optimizer.kind;
  const double own = kind.groups.trainable.fraction();
  const int64_t with_weights = settings.offload_parameters.disk;
  const int64_t with_state = settings.offload_optimizer.disk;
  const double waves = real(workload.waves);
  const double gradients = own * trainable_elements_[with_state] * sizeof(float);
  // In multiples of the gradients' size: the masters and the moments; and how often the update reads the gradients.
  const double state = gradients * real(optimizer_state_bytes(rule, 1024)) / (1024 * sizeof(float));
  const double gradient_reads = rule == adafactor ? 3 : 1;
  // Weights in fp32 are their own masters.
  const double own_masters =
      job_.storage_type == NumberType::fp32 ? trainable_elements_[std::min(with_weights, with_state)] : 0;
  const double weights = own * (trainable_elements_[with_weights] - own_masters) * real(size_of(job_.storage_type));
  const double inputs = real(settings.offload_activations.disk) * input_bytes(kind, workload);
  return {gathered_bytes(settings, kind.groups, workload, with_weights) + (2 * waves - 1) * gradients + 2 * inputs,
          gradient_reads * gradients + 2 * state + weights, waves * gradients + inputs + state + weights};
}

double StepModel::rank_seconds(const Settings& settings, const Division::Kind& kind, const Workload& workload) const {
  const RankHardware& hardware = job_.hardware.ranks[kind.first_rank];
  const Processor& processor = *hardware.processor;
  const ShardGroups& groups = kind.groups;
  const double waves = real(workload.waves);
  const double weight_size = real(size_of(job_.storage_type));
  const double trainable = trainable_elements_.back();
  const double gathers = settings.keep_gathered ? 1 : 2 * waves;
  const auto exchange = [&](const ShardGroup& group, double bytes) {
    return group.size() == 1 ? 0
                             : bytes / (group.spans_nodes() ? network_rate(job_, processor) : processor.peer_link_rate);
  };

  double network = exchange(groups.frozen, settings.keep_gathered ? 0 : gathers * frozen_bytes_.back()) +
                   exchange(groups.trainable, trainable * (gathers * weight_size + waves * sizeof(float)));
  if (groups.trainable.size() < job_.hardware.rank_count())
    network += 2 * trainable * sizeof(float) / network_rate(job_, processor);

  const double own = groups.trainable.fraction();
  const double on_host = own * trainable_elements_[settings.offload_optimizer.units()];
  const double crossing = std::abs(on_host - own * trainable_elements_[settings.offload_parameters.units()]);
  const double bus = (gathered_bytes(settings, groups, workload, settings.offload_parameters.units()) +
                      (2 * waves - 1) * on_host * sizeof(float) + crossing * weight_size +
                      2 * real(settings.offload_activations.units()) * input_bytes(kind, workload)) /
                     processor.host_link_rate;

  const DiskTraffic traffic = disk_traffic(settings, kind, workload);
  const double disk_rate =
      real(job_.config.hardware.disk_rate.value_or(usual_disk_rate)) / ranks_on_node_[hardware.node];
  const double disk = traffic.in_passes / disk_rate;

  const double compute = compute_seconds(settings, kind, workload);
  const double longest = std::max({compute, network, bus, disk});
  const double host_update =
      std::max(on_host * optimizer_bytes_per_weight / host_optimizer_rate, traffic.in_update / disk_rate);
  const double device_update = (own * trainable - on_host) * optimizer_bytes_per_weight / processor.memory_rate;
  const bool overlaps = updates_early_ && job_.hardware.kind != DeviceKind::cpu && traffic.in_update == 0;
  const double hidden = overlaps ? (1 - exposed_share) * std::min(host_update, backward_share * compute / waves) : 0;
  return longest + exposed_share * (compute + network + bus + disk - longest) +
         sharing_seconds(settings, kind, workload) + host_update - hidden + device_update;
}

double StepModel::seconds(const Settings& settings, const Division& division) const {
  double slowest = 0;
  for (const Division::Kind& kind : division.kinds)
    slowest = std::max(slowest, rank_seconds(settings, kind, division.workload(settings, kind.first_rank)));
  return slowest;
}

}  // namespace ballast
