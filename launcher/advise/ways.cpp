#include "launcher/advise/ways.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "io/error.h"
#include "launcher/submit/request.h"
#include "slurm/lists.h"
#include "trainer/plan/calibration.h"
#include "trainer/plan/report.h"

namespace ballast {
namespace {

constexpr double least_gain = 1.25;  // for which twice the GPUs are worth listing
constexpr int64_t most_gpus = 512;

// Doubles the GPUs within one node, and then the nodes.
std::vector<NodeGroup> sizes_of(const Offer& offer, const Config& config) {
  std::vector<NodeGroup> sizes;
  NodeGroup size = offer.most;
  // A group's `gres` replaces the one in `slurm`, so it must include that.
  const auto own = config.launch.slurm.find("gres");
  const std::string other_gres = own != config.launch.slurm.end() && own->second != "false" ? "," + own->second : "";
  size.count = config.launch.min_nodes;
  // A `gres` of the user's names its own count.
  if (size.gres.empty()) size.gpus = 1;
  while (size.count <= offer.most.count && (sizes.empty() || size.count * size.gpus <= most_gpus)) {
    if (!offer.gres_type.empty()) size.gres = fmt::format("gpu:{}:{}{}", offer.gres_type, size.gpus, other_gres);
    sizes.push_back(size);
    if (size.gpus < offer.most.gpus) {
      size.gpus = std::min(2 * size.gpus, offer.most.gpus);
    } else {
      size.count = std::max(size.count + 1, std::min(2 * size.count, offer.most.count));
    }
  }
  return sizes;
}

// The job as `submit` would plan it on those nodes.
Job job_on(const NodeGroup& nodes, Config config, const Architecture& model) {
  config.hardware.nodes = {nodes};
  Hardware hardware = settle_hardware(config, node_groups_of(config));
  apply_calibration(read_calibration(), hardware);
  return {config, model, hardware};
}

int64_t steps_of(const Job& job, const RunLength& length) {
  if (!length.rows) return length.steps.value_or(1000);
  const auto each_epoch = static_cast<double>(divide_up(*length.rows, job.global_batch_size()));
  return std::llround(std::ceil(job.config.loop.num_epochs * each_epoch));
}

// Half as long again as the estimate, in quarters of an hour, and one more to start in. A run that needs longer than
// the partition allows goes on in a later job.
std::string time_for(const Way& way, const Offer& offer, const Config& config, const RunLength& length) {
  const auto& options = config.launch.slurm;
  const std::string given = way.nodes.time.empty() && options.contains("time") ? options.at("time") : way.nodes.time;
  const double needed = slurm::seconds_in(given).value_or(900 * (std::ceil(1.5 * way.seconds() / 900) + 1));
  const std::optional<double> limit = slurm::seconds_in(offer.time_limit);
  if (limit && (needed > *limit || (!slurm::seconds_in(given) && (!given.empty() || !length.is_known()))))
    return offer.time_limit;
  if (!given.empty() || !length.is_known()) return way.nodes.time;
  const int64_t minutes = std::llround(needed / 60);
  return fmt::format("{}:{:02}:00", minutes / 60, minutes % 60);
}

void ask_slurm(Way& way, const Job& job, const Plan& plan) {
  Sizing sizing = size_job(job, plan, {way.nodes});
  sizing.fewest_nodes = way.nodes.count;  // the guess is for the whole job, though it may start on fewer nodes
  const slurm::BatchScript script{sbatch_options(job.config, {way.nodes}, sizing, 0)};
  const Finished answer = slurm::try_submitting(script.arguments() + Words{"--wrap=true"});
  way.wait = slurm::seconds_to_start(answer);
  // Without a Slurm at hand, nothing is known either way.
  if (!answer.is_success && !slurm::show({"config"}).empty()) way.refusal = answer.text();
}

std::vector<Way> shortlist(const std::vector<Way>& all) {
  std::vector<Way> ways;
  std::ranges::copy_if(all, std::back_inserter(ways), [](const Way& it) { return it.refusal.empty(); });
  if (ways.size() > 3) ways = {ways.front(), ways[ways.size() / 2], ways.back()};
  const auto refused = std::ranges::find_if(all, [](const Way& it) { return !it.refusal.empty(); });
  if (refused != all.end()) ways.push_back(*refused);
  return ways;
}

}  // namespace

std::vector<Way> ways_on(const Offer& offer, const Config& config, const Architecture& model, const RunLength& length,
                         std::vector<std::string>& notes) {
  std::vector<Way> ways;
  std::string obstacle = fmt::format("elastic.min_nodes is {}.", config.launch.min_nodes);
  const auto seconds_a_row = [](const Way& it) { return it.step_seconds / static_cast<double>(it.global_batch_size); };
  for (const NodeGroup& nodes : sizes_of(offer, config)) {
    try {
      const Job job = job_on(nodes, config, model);
      obstacle =
          fmt::format("it doesn't fit {} of them. With them in cluster.nodes, `ballast plan` says what would help.",
                      nodes.count * nodes.gpus);
      if (!can_fit(job)) continue;
      const Plan plan = make_plan(job);
      Way way{nodes, describe_settings(job, plan), job.global_batch_size(), steps_of(job, length), plan.step_seconds};
      if (!ways.empty() && seconds_a_row(ways.back()) < least_gain * seconds_a_row(way)) continue;
      way.nodes.time = time_for(way, offer, config, length);
      ask_slurm(way, job, plan);
      ways.push_back(std::move(way));
    } catch (const InputError& error) {
      obstacle = error.what();  // a setting that suits only some sizes, or some GPUs
    }
  }
  if (ways.empty())
    notes.push_back(fmt::format("The job can't run on the {} GPUs{}: {}", offer.most.gpu,
                                offer.most.partition.empty() ? "" : " of " + offer.most.partition, obstacle));
  return shortlist(ways);
}

const Way* best_of(const std::vector<Way>& ways) {
  constexpr double never = std::numeric_limits<double>::infinity();
  const auto end_of = [](const Way& it) { return it.refusal.empty() ? it.wait.value_or(0) + it.seconds() : never; };
  const double soonest = ways.empty() ? never : end_of(std::ranges::min(ways, {}, end_of));
  if (soonest == never) return nullptr;
  const double bearable = soonest + std::max(0.1 * soonest, 600.0);
  return &*std::ranges::min_element(ways, {},
                                    [&](const Way& it) { return end_of(it) <= bearable ? it.gpu_seconds() : never; });
}

}  // namespace ballast
