#include "trainer/plan/estimate.h"

#include <algorithm>

namespace ballast {
namespace {

constexpr double share_of_peak = 0.55;
constexpr double host_optimizer_rate = 15e9;
constexpr double optimizer_bytes_per_weight = 30;
constexpr double exposed_share = 0.15;  // of the work that overlaps with the longest

double real(int64_t count) { return static_cast<double>(count); }
double weights_of(const Projection& projection) { return real(projection.inputs * projection.outputs); }

}  // namespace

StepModel::StepModel(const Job& job) : job_(job) {
  for (const Segment& segment : job.parameters.segments) {
    if (segment.trainable) {
      trainable_elements_ += real(segment.elements);
    } else {
      frozen_bytes_ += real(segment.format.bytes_of(segment.elements));
    }
  }
}

double StepModel::compute_seconds(const Settings& settings, int rank, const Workload& workload) const {
  if (workload.rows == 0) return 0;
  const Architecture& model = job_.model;
  const RankHardware& hardware = job_.hardware.ranks[rank];
  const bool on_cpu = job_.hardware.kind == DeviceKind::cpu;
  const bool fp32 = job_.compute_type(rank) == NumberType::fp32;
  const double peak =
      (fp32 ? hardware.processor->fp32_flops : hardware.processor->half_flops) * (on_cpu ? hardware.threads : 1);
  // A product on few tokens is bound by reading its weights, all the more if they are expanded first.
  const double ramp = (on_cpu ? 16 : 256) * (job_.config.quantization == Quantization::none ? 1 : 2);
  const auto product_seconds = [&](double weights, int64_t tokens) {
    return 2 * weights * (1 + ramp / real(tokens)) / (peak * share_of_peak);
  };

  const int64_t length = job_.config.data.sequence_len;
  const int64_t tokens = workload.micro_batch_rows * length;
  const int64_t tile = std::min(tokens, settings.mlp_tile_tokens);
  const auto& shapes = model.projections;
  const double projections = product_seconds(2 * weights_of(shapes.query) + 2 * weights_of(shapes.key), tokens);
  const double inner = product_seconds(weights_of(shapes.gate) + weights_of(shapes.up), tile);
  const double down = product_seconds(weights_of(shapes.down), tile);
  const double attention = product_seconds(real(length * shapes.query.outputs), tokens);
  const double head = product_seconds(real(model.vocab_size * model.hidden_size), tile);
  const double passes = job_.config.lora ? 2 : 3;
  const double each_token = real(model.layers) * (passes * (projections + inner + down) + 3.5 * attention) +
                            real(settings.recomputed_blocks) * (projections + inner + attention) + passes * head;
  return each_token * real(workload.paced_rows * length);
}

double StepModel::seconds(const Settings& settings, int rank, const ShardGroups& groups,
                          const Workload& workload) const {
  const Processor& processor = *job_.hardware.ranks[rank].processor;
  const double waves = real(workload.waves);
  const double weight_bytes = trainable_elements_ * real(size_of(job_.storage_type));
  const double gradient_bytes = trainable_elements_ * sizeof(float);
  const double gathers = settings.keep_gathered ? 1 : 2 * waves;
  const double frozen_gathers = settings.keep_gathered ? 0 : gathers;
  const auto exchange = [&](const ShardGroup& group, double bytes) {
    return group.size() == 1 ? 0 : bytes / (group.spans_nodes() ? processor.network_rate : processor.peer_link_rate);
  };

  double network = exchange(groups.frozen, frozen_gathers * frozen_bytes_) +
                   exchange(groups.trainable, gathers * weight_bytes + waves * gradient_bytes);
  if (groups.trainable.size() < job_.hardware.rank_count()) network += 2 * gradient_bytes / processor.network_rate;

  const double own = groups.trainable.fraction();
  double bus_bytes = 0;
  if (settings.offload_parameters)
    bus_bytes += frozen_gathers * frozen_bytes_ * groups.frozen.fraction() + gathers * weight_bytes * own;
  if (settings.offload_optimizer) bus_bytes += (2 * waves - 1) * gradient_bytes * own;
  if (settings.offload_parameters != settings.offload_optimizer) bus_bytes += weight_bytes * own;
  if (settings.offload_activations)
    bus_bytes += 2 * real(workload.rows * job_.config.data.sequence_len * job_.model.layers * job_.model.hidden_size *
                          size_of(job_.compute_type(rank)));
  const double bus = bus_bytes / processor.host_link_rate;

  const double compute = compute_seconds(settings, rank, workload);
  const double longest = std::max({compute, network, bus});
  const double optimizer = trainable_elements_ * own * optimizer_bytes_per_weight /
                           (settings.offload_optimizer ? host_optimizer_rate : processor.memory_rate);
  return longest + exposed_share * (compute + network + bus - longest) + optimizer;
}

}  // namespace ballast
