#include "trainer/plan/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "io/json.h"
#include "io/progress.h"
#include "trainer/plan/advice.h"
#include "trainer/plan/disk.h"
#include "trainer/plan/mirror.h"
#include "trainer/plan/placement.h"

namespace ballast {
namespace {

std::string_view name_of(Sharding sharding) {
  if (sharding == Sharding::full) return "full";
  return sharding == Sharding::node ? "node" : "replicate_frozen";
}

std::string_view farthest_place(Offload offload) {
  if (offload.disk > 0) return "nvme";
  return offload.host > 0 ? "cpu" : "none";
}

// What a day of training writes to a node's disk, which wears it out.
double written_each_day(const Job& job, const Plan& plan, int node) {
  const StepModel step_model(job);
  const Division& division = *plan.division;
  double bytes = 0;
  for (const int index : division.node_kinds[division.kind_of_node[node]].rank_kinds) {
    const Division::Kind& kind = division.kinds[index];
    bytes += step_model.disk_traffic(plan.settings, kind, division.workload(plan.settings, kind.first_rank)).written;
  }
  return bytes * 86400 / plan.step_seconds;
}

std::vector<double> normalized(std::vector<double> shares) {
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (double& share : shares) share /= total;
  return shares;
}

std::string describe_job(const Job& job) {
  const int64_t trainable = job.parameters.count(true);
  const auto count = [](int64_t weights) {
    const auto real = static_cast<double>(weights);
    return real < 1e9 ? fmt::format("{:.1f}M", real / 1e6) : fmt::format("{:.1f}B", real / 1e9);
  };
  std::string method = job.config.lora ? "LoRA" : "full fine-tune";
  if (job.config.lora && job.config.lora->has_magnitudes) method = "DoRA";
  if (!job.config.lora && job.parameters.count(false) > 0) method = "partial fine-tune";
  if (job.config.quantization != Quantization::none)
    method += job.config.quantization == Quantization::nf4 ? " on NF4" : " on int8";
  return fmt::format("{}, {} of {} weights trained, {} row{} of {}{} tokens a step", method, count(trainable),
                     count(trainable + job.parameters.count(false)), job.global_batch_size(),
                     job.global_batch_size() == 1 ? "" : "s", job.config.data.has_pairs() ? "2 x " : "",
                     job.config.data.sequence_len);
}

std::string usage(int64_t needed, int64_t capacity) {
  return fmt::format("{} of {}, {} {}", format_bytes(needed), format_bytes(capacity),
                     format_bytes(std::abs(capacity - needed)), needed <= capacity ? "left" : "SHORT");
}

std::string rank_table(const Job& job, const Plan& plan, const Division::Kind& kind) {
  const int rank = kind.first_rank;
  const RankHardware& hardware = job.hardware.ranks[rank];
  const RankBuffers& buffers = plan.buffers_of(rank);
  std::string text = fmt::format("\n{} x {}{} in {}, from rank {}: each has {:.1f}% of the state and {} of the rows\n",
                                 kind.count, job.hardware.kind == DeviceKind::simulated ? "simulated " : "",
                                 hardware.processor->name, name_of(job.compute_type(rank)), rank,
                                 100 * kind.groups.trainable.fraction(), plan.division->rows[rank]);
  if (const RowShare& share = kind.row_share; share.ranks > 1)
    text += fmt::format(
        "  It shares those rows with {} more, and takes {:.1f}% of their tokens and {:.1f}% of the heads.\n",
        share.ranks - 1, 100 * static_cast<double>(share.weight) / static_cast<double>(share.total_weight),
        100 * share.heads_fraction);
  std::vector<BufferList::Line> lines = buffers.list.lines();
  std::ranges::stable_sort(lines, {}, [](const auto& line) { return std::pair(line.place, -line.bytes); });
  for (const BufferList::Line& line : lines)
    text += fmt::format("  {:<8}{:<26}{:>12}\n", name_of(line.place), line.name, format_bytes(line.bytes));
  return text + fmt::format("  device peak: {}\n  host peak: {}\n",
                            usage(buffers.device_bytes(), hardware.device_capacity),
                            format_bytes(buffers.host_bytes()));
}

Json settings_json(const Job& job, const Settings& settings) {
  Json farthest;
  Json placement;
  for (const StateKind& kind : state_kinds) {
    farthest[kind.name] = farthest_place(settings.*kind.chosen);
    placement[kind.name] = text_of(kind.spelt(job, settings.*kind.chosen));
  }
  return {{"device", name_of(job.hardware.kind)},
          {"storage_type", name_of(job.storage_type)},
          {"global_batch_size", job.global_batch_size()},
          {"micro_batch_size", settings.micro_batch_size},
          {"wave_size", settings.wave_size},
          {"sharding", name_of(settings.sharding)},
          {"gradient_checkpointing", settings.recomputed_blocks > 0},
          {"recomputed_blocks", settings.recomputed_blocks},
          {"keep_gathered", settings.keep_gathered},
          {"mlp_tile_tokens", settings.mlp_tile_tokens},
          {"snapshot_to_host", settings.snapshot_to_host},
          {"context_parallel_size", settings.row_ranks},
          {"offload", std::move(farthest)},
          {"placement", std::move(placement)}};
}

Json ranks_json(const Job& job, const Plan& plan) {
  const std::vector<double> state = normalized(plan.division->state_shares);
  const std::vector<double> batch = normalized(plan.division->batch_shares);
  Json ranks = Json::array();
  for (int rank = 0; rank < job.hardware.rank_count(); ++rank) {
    const RankBuffers& buffers = plan.buffers_of(rank);
    const RankHardware& hardware = job.hardware.ranks[rank];
    Json lines = Json::array();
    for (const BufferList::Line& line : buffers.list.lines())
      lines.push_back({{"name", line.name}, {"place", name_of(line.place)}, {"bytes", line.bytes}});
    ranks.push_back({{"rank", rank},
                     {"node", hardware.node},
                     {"processor", hardware.processor->name},
                     {"compute_type", name_of(job.compute_type(rank))},
                     {"device_bytes", buffers.device_bytes()},
                     {"device_capacity_bytes", hardware.device_capacity},
                     {"device_margin_bytes", job.hardware.margin_bytes(rank)},
                     {"host_bytes", buffers.host_bytes()},
                     {"state_share", state[rank]},
                     {"batch_share", batch[rank]},
                     {"rows", plan.division->rows[rank]},
                     {"buffers", std::move(lines)}});
  }
  return ranks;
}

}  // namespace

std::string describe_settings(const Job& job, const Plan& plan) {
  const Settings& it = plan.settings;
  std::string offloaded;
  for (const StateKind& kind : state_kinds) {
    const std::string places = text_of(kind.spelt(job, it.*kind.chosen));
    if (places != "none")
      offloaded +=
          fmt::format("{}{}{}", offloaded.empty() ? "" : " + ", kind.name, places == "cpu" ? "" : " (" + places + ")");
  }
  std::string text = fmt::format("sharding {}, offload {}, {} of {} blocks recomputed, micro-batch {}, wave {}",
                                 name_of(it.sharding), offloaded.empty() ? "none" : offloaded, it.recomputed_blocks,
                                 job.model.layers(), it.micro_batch_size, it.wave_size);
  if (it.mlp_tile_tokens < it.micro_batch_size * job.config.data.row_tokens())
    text += fmt::format(", MLP tiles of {}", it.mlp_tile_tokens);
  if (it.row_ranks > 1) text += fmt::format(", {} ranks to a row", it.row_ranks);
  return it.keep_gathered ? text + ", gathered weights kept" : text;
}

std::string plan_table(const Job& job, const Plan& plan, std::optional<int64_t> steps) {
  std::string text = fmt::format("Job: {}\nSettings: {}\n", describe_job(job), describe_settings(job, plan));
  const Division& division = *plan.division;
  for (const Division::Kind& kind : division.kinds) text += rank_table(job, plan, kind);
  text += "\n";
  for (size_t kind = 0; kind < division.node_kinds.size(); ++kind) {
    const int node = division.node_kinds[kind].first_node;
    text += fmt::format("{} x node, from node {}: host memory {}\n", std::ranges::count(division.kind_of_node, kind),
                        node, usage(plan.node_bytes(node), job.hardware.node_memory[node]));
    if (plan.disk_bytes(node) > 0)
      text += fmt::format(
          "  offload.folder: {}; about {:.3g} TB is written to it each day\n",
          usage(plan.disk_bytes(node), job.hardware.ranks[division.node_kinds[kind].first_rank].disk_capacity),
          written_each_day(job, plan, node) / 1e12);
  }
  if (const std::vector<int64_t> mirror = mirror_bytes(job, plan); !mirror.empty()) {
    text += fmt::format("Mirror: up to {} more on a node, in /dev/shm\n", format_bytes(std::ranges::max(mirror)));
  } else if (job.config.launch.mirror_steps != 0 && plan.fits()) {
    text += "Mirror: none, for lack of host memory; a failure repeats the steps since the last save\n";
  }
  const DiskNeeds disk = disk_needs(job, plan);
  text += fmt::format("Disk: {} in about {} files for each checkpoint; {} for {} at once and the result\n",
                      format_bytes(disk.each_bytes), disk.each_files, format_bytes(disk.total_bytes()), disk.at_once);
  if (!plan.fits()) return text + "It doesn't fit.\n";
  const int64_t counted = steps.value_or(1000);
  text += fmt::format("Estimate, from {} rates: {:.3g} s a step, {:.2f} hours for {} {} steps\n",
                      job.hardware.calibrated ? "the doctor's" : "nominal", plan.step_seconds,
                      plan.step_seconds * static_cast<double>(counted) / 3600, steps ? "all" : "each", counted);
  if (needs_reference(job.config))
    text += "Before that, the reference is scored once, in about a third of the time of the first epoch.\n";
  if (const std::optional<double> gain = gain_over_even_split(job, plan))
    text += std::isinf(*gain)
                ? "With equal shares it wouldn't fit.\n"
                : fmt::format("The shares make it {:.1f} times as fast as equal ones (an estimate).\n", *gain);
  if (!plan.keeps_margin()) text += margin_notice(job, plan) + "\n";
  const std::string hint = retune_hint(job, plan);
  return text + "It fits." + (hint.empty() ? "" : " " + hint) + "\n";
}

std::string plan_json(const Job& job, const Plan& plan, std::optional<int64_t> steps) {
  const std::vector<int64_t> mirror = mirror_bytes(job, plan);
  Json nodes = Json::array();
  for (int node = 0; node < std::ssize(job.hardware.node_memory); ++node)
    nodes.push_back(
        {{"node", node},
         {"host_bytes", plan.node_bytes(node)},
         {"mirror_bytes", mirror.empty() ? 0 : mirror[node]},
         {"host_capacity_bytes", job.hardware.node_memory[node]},
         {"disk_bytes", plan.disk_bytes(node)},
         {"disk_capacity_bytes",
          job.hardware.ranks[plan.division->node_kinds[plan.division->kind_of_node[node]].first_rank].disk_capacity},
         {"disk_bytes_written_each_day", plan.disk_bytes(node) > 0 ? written_each_day(job, plan, node) : 0}});
  const DiskNeeds disk = disk_needs(job, plan);
  const std::optional<double> gain = gain_over_even_split(job, plan);
  const Json hours = steps ? Json(plan.step_seconds * static_cast<double>(*steps) / 3600) : Json();
  const Json report = {{"fits", plan.fits()},
                       {"keeps_margin", plan.keeps_margin()},
                       {"device_shortfall_bytes", plan.device_shortfall},
                       {"host_shortfall_bytes", plan.host_shortfall},
                       {"disk_shortfall_bytes", plan.disk_shortfall},
                       {"remedies", plan.fits() ? std::vector<std::string>() : remedies(job)},
                       {"settings", settings_json(job, plan.settings)},
                       {"estimate",
                        {{"step_seconds", plan.step_seconds},
                         {"total_hours", hours},
                         {"calibrated", job.hardware.calibrated},
                         {"gain_over_even_split", gain && !std::isinf(*gain) ? Json(*gain) : Json()}}},
                       {"disk",
                        {{"checkpoint_bytes", disk.each_bytes},
                         {"checkpoint_files", disk.each_files},
                         {"total_bytes", disk.total_bytes()}}},
                       {"nodes", std::move(nodes)},
                       {"ranks", ranks_json(job, plan)}};
  return report.dump(2) + "\n";
}

}  // namespace ballast
