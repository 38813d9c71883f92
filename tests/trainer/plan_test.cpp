#include <gmock/gmock.h>

#include <list>

#include "tests/support/support.h"
#include "trainer/plan/attention_scratch.h"
#include "trainer/plan/balancer.h"
#include "trainer/plan/machine.h"

namespace ballast::test {
namespace {

using testing::ElementsAre;
using Ids = std::vector<std::string>;
constexpr int64_t gibibyte = int64_t{1} << 30;

TEST(AssignGpus, Pitfall31RanksChooseAmongWhatTheySee) {
  const Ids four{"e", "f", "g", "h"};  // as with CUDA_VISIBLE_DEVICES=4,5,6,7
  EXPECT_THAT(assign_gpus({four, four, four, four}, false), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(assign_gpus({{"a"}, {"b"}, {"c"}}, false), ElementsAre(0, 0, 0));
  EXPECT_THAT(assign_gpus({{"a", "b"}, {"c", "d"}, {"a", "b"}, {"d", "c"}}, false), ElementsAre(0, 0, 1, 0));
  EXPECT_THAT(assign_gpus({{"a", "b"}, {"a"}}, false), ElementsAre(1, 0));
}

TEST(AssignGpus, Pitfall31TwoRanksShareAGpuOnlyIfAsked) {
  const Ids two{"a", "b"};
  EXPECT_THAT(assign_gpus({two, two, two}, false), ElementsAre(0, 1, std::nullopt));
  EXPECT_THAT(assign_gpus({{"a"}, {"a"}}, false), ElementsAre(0, std::nullopt));
  EXPECT_THAT(assign_gpus({two, two, two, two}, true), ElementsAre(0, 1, 0, 1));
  EXPECT_THAT(assign_gpus({{}, two}, true), ElementsAre(std::nullopt, 0));
}

TEST(Gpus, AreKnownByNameAndSize) {
  const auto name_for = [](const char* name, int capability, int64_t gibibytes) {
    return processor_of({"", name, capability, gibibytes * gibibyte})->name;
  };
  EXPECT_EQ(name_for("Tesla V100-SXM2-32GB", 70, 32), "v100-32gb");
  EXPECT_EQ(name_for("NVIDIA A100-PCIE-40GB", 80, 40), "a100-40gb");
  EXPECT_EQ(name_for("NVIDIA H100 80GB HBM3", 90, 79), "h100-80gb");
  EXPECT_EQ(name_for("NVIDIA GeForce RTX 4090", 89, 24), "rtx4090");
  EXPECT_EQ(name_for("NVIDIA A10", 86, 22), "a10");
  EXPECT_EQ(name_for("NVIDIA RTX A6000", 86, 47), "a6000");
  EXPECT_EQ(name_for("Tesla T4", 75, 15), "t4");
  const Processor* other = processor_of({"", "TITAN RTX", 75, 24 * gibibyte});
  EXPECT_EQ(other->name, "TITAN RTX");
  EXPECT_FALSE(other->has_bf16());
}

TEST(Gpus, RunTheCodeOfTheirGenerationOrEarlierPtx) {
  for (const int capability : {75, 80, 89, 90, 120}) EXPECT_TRUE(runs_on("7.5 8.0 9.0+PTX", capability));
  EXPECT_FALSE(runs_on("7.5 8.0 9.0+PTX", 70));
  EXPECT_FALSE(runs_on("8.6 9.0", 80));
  EXPECT_FALSE(runs_on("8.6 9.0", 120));
  EXPECT_TRUE(runs_on("", 70));
  EXPECT_TRUE(runs_on("Ampere", 80));
}

TEST(AttentionShape, TakesFlashAttentionOnlyWhereItHasKernels) {
  const auto is_flash = [](int64_t size, NumberType type, int capability, bool deterministic) {
    return AttentionShape(8, 2, size, type, capability, deterministic).kind == AttentionOperator::flash;
  };
  EXPECT_TRUE(is_flash(128, NumberType::bf16, 80, false));
  EXPECT_TRUE(is_flash(256, NumberType::fp16, 90, false));
  EXPECT_FALSE(is_flash(128, NumberType::fp16, 70, false));
  EXPECT_FALSE(is_flash(128, NumberType::fp32, 90, false));
  EXPECT_FALSE(is_flash(264, NumberType::bf16, 90, false));
  EXPECT_FALSE(is_flash(128, NumberType::bf16, 90, true));
}

bool observe(Balancer& balancer, const std::vector<double>& speeds, int steps) {
  bool changed = false;
  for (int step = 0; step < steps; ++step) changed = balancer.observe(speeds) || changed;
  return changed;
}

TEST(Balancer, RelievesAStragglerAndGivesItsRowsBack) {
  Balancer balancer({{1, 1}, 2}, {4, 4}, 16);
  EXPECT_FALSE(observe(balancer, {300, 100}, 2));
  EXPECT_TRUE(observe(balancer, {300, 100}, 1));
  EXPECT_THAT(balancer.split().shares, ElementsAre(12, 4));
  EXPECT_EQ(balancer.split().waves, 4);
  EXPECT_FALSE(observe(balancer, {300, 100}, 20));
  EXPECT_TRUE(observe(balancer, {300, 300}, 6));
  EXPECT_THAT(balancer.split().shares, ElementsAre(8, 8));
}

TEST(Balancer, IgnoresNoiseAndOneSlowStep) {
  Balancer balancer({{1, 1}, 1}, {8, 8}, 16);
  for (const double speed : {95, 105, 90, 20, 100, 100, 20, 25, 100, 92, 91, 93})
    EXPECT_FALSE(observe(balancer, {100, speed}, 1)) << speed;
}

TEST(Balancer, TriesAnIdleRankAgain) {
  Balancer balancer({{1, 1}, 1}, {2, 2}, 4);
  ASSERT_TRUE(observe(balancer, {100, 5}, 3));
  EXPECT_THAT(balancer.split().shares, ElementsAre(4, 0));
  EXPECT_TRUE(observe(balancer, {100, 0}, 400));
  EXPECT_GT(balancer.split().shares[1], 0);
}

TEST(Balancer, NeverOverfillsARanksBuffers) {
  const std::vector<int64_t> capacities{3, 0, 1, 6, 2};
  Balancer balancer({{3, 0, 1, 6, 2}, 4}, capacities, 47);
  int changes = 0;
  for (int round = 0; round < 200; ++round) {
    std::vector<double> speeds;
    for (const int stride : {3, 5, 7, 11, 13}) speeds.push_back(1 + round * stride % 17);
    changes += observe(balancer, speeds, 3) ? 1 : 0;
    for (const int64_t batch : {47, 20, 1}) {
      const std::vector<int64_t> rows = divide_rows(batch, balancer.split().shares);
      for (size_t rank = 0; rank < rows.size(); ++rank)
        ASSERT_LE(rows_in_wave(rows[rank], balancer.split().waves, 0), capacities[rank]);
    }
  }
  EXPECT_GT(changes, 100);
}

TEST(Machine, Pitfall24HostMemoryIsTheTightestLimitAboveTheProcess) {
  const TempFolder root;
  root.write("proc/meminfo", "MemTotal: 900000000 kB\nMemAvailable: 8388608 kB\n");
  EXPECT_EQ(usable_host_memory(root.path()), 8 * gibibyte);
  root.write("proc/self/cgroup", "0::/slurm/job_7/step_0\n");
  root.write("sys/fs/cgroup/slurm/job_7/step_0/memory.max", "max\n");
  root.write("sys/fs/cgroup/slurm/job_7/memory.max", "2147483648\n");
  EXPECT_EQ(usable_host_memory(root.path()), 2 * gibibyte);
  root.write("proc/self/cgroup", "5:cpu:/other\n4:memory:/slurm/job_8\n");
  root.write("sys/fs/cgroup/memory/slurm/job_8/memory.limit_in_bytes", "1073741824\n");
  EXPECT_EQ(usable_host_memory(root.path()), gibibyte);
}

// On n2, which has 8 GiB and no cgroups. The names lack their "SLURM_".
int64_t gibibytes_with(const std::map<std::string, std::string>& variables, const std::string& node = "n2") {
  const TempFolder root;
  root.write("proc/meminfo", "MemAvailable: 8388608 kB\n");
  std::list<ScopedEnv> scopes;
  scopes.emplace_back("SLURMD_NODENAME", node);
  for (const auto& [name, value] : variables) scopes.emplace_back("SLURM_" + name, value);
  return usable_host_memory(root.path()) / gibibyte;
}

TEST(Machine, HostMemoryIsAtMostWhatSlurmGave) {
  EXPECT_EQ(gibibytes_with({{"MEM_PER_NODE", "2048"}}), 2);
  EXPECT_EQ(gibibytes_with({{"MEM_PER_CPU", "1024"}, {"CPUS_ON_NODE", "3"}}), 3);
  EXPECT_EQ(gibibytes_with({{"MEM_PER_GPU", "2048"}, {"GPUS_ON_NODE", "2"}, {"CPUS_ON_NODE", "3"}}), 4);
  for (const char* no_limit : {"0", "16384", "", "lots", "-1", "99999999999999999999"})
    EXPECT_EQ(gibibytes_with({{"MEM_PER_NODE", no_limit}}), 8) << no_limit;
  EXPECT_EQ(gibibytes_with({{"MEM_PER_GPU", "2048"}}), 8);
  EXPECT_EQ(gibibytes_with({{"MEM_PER_NODE", "2048"}}, ""), 8);  // salloc's shell, on a login node
}

TEST(Machine, ANodeOfAMixedJobHasItsOwnComponentsMemory) {
  std::map<std::string, std::string> job{{"HET_SIZE", "2"},
                                         {"MEM_PER_NODE", "1024"},
                                         {"JOB_NODELIST_HET_GROUP_0", "n1"},
                                         {"MEM_PER_NODE_HET_GROUP_0", "1024"},
                                         {"JOB_NODELIST_HET_GROUP_1", "n[2-3]"}};
  EXPECT_EQ(gibibytes_with(job), 8);  // --mem=0 sets no variable
  job["MEM_PER_NODE_HET_GROUP_1"] = "4096";
  EXPECT_EQ(gibibytes_with(job), 4);
  EXPECT_EQ(gibibytes_with(job, "n1"), 1);
  EXPECT_EQ(gibibytes_with(job, "n4"), 8);
  job["JOB_NODELIST_HET_GROUP_0"] = "n[1-2]";
  EXPECT_EQ(gibibytes_with(job), 5);
}

}  // namespace
}  // namespace ballast::test
