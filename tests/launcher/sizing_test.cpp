#include "launcher/submit/sizing.h"

#include "tests/support/support.h"
#include "trainer/model/sources.h"

namespace ballast::test {
namespace {

// All of Llama 2 7B, on the given nodes.
Job job_on(const std::string& nodes, const std::string& more = "") {
  const TempFolder folder;
  folder.write("config.json", R"({"model_type": "llama", "vocab_size": 32000, "num_hidden_layers": 32,
    "hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "max_position_embeddings": 4096})");
  const std::string yaml = "base_model: " + text_of(folder.path()) +
                           "\nsequence_len: 2048\nmicro_batch_size: 1\ncluster: {nodes: [" + nodes + "]}\n" + more;
  Config config = load_config({.file = folder.write("job.yaml", yaml)}, ConfigUse::plan);
  const Architecture model = describe_model(config, fetch_model(config, hub::Parts::config));
  return {config, model, cluster_hardware(config)};
}

// The job as it finds itself under the limits that it asked for. Each group has one node.
Job in_allocation(Job job) {
  job.hardware.node_memory = size_job(job, make_plan(job), job.config.hardware.nodes).host_memory;
  return job;
}

TEST(Sizing, EachPartOfAMixedJobHasRoomForItsSnapshot) {
  const Job job =
      job_on("{gpus: 8, gpu: a100-40gb, host_memory: 512GiB}, {gpus: 4, gpu: h100-80gb, host_memory: 512GiB}",
             "elastic: {min_nodes: 2}");
  const Job inside = in_allocation(job);
  ASSERT_TRUE(make_plan(job).settings.snapshot_to_host);
  EXPECT_EQ(to_yaml(resolved_config(inside, make_plan(inside))), to_yaml(resolved_config(job, make_plan(job))));
  EXPECT_THAT(inside.hardware.node_memory, testing::Each(testing::Lt(job.hardware.node_memory[0] / 4)));
}

TEST(Sizing, LeavesRoomToOffloadFromGpusThatHaveLessFree) {
  const Job job = job_on("{gpus: 4, gpu: a100-40gb, host_memory: 400GiB}", "snapshot_to_host: false");
  Job inside = in_allocation(job);
  for (int percent = 1; percent <= 10; ++percent) {
    for (RankHardware& rank : inside.hardware.ranks)
      rank.device_capacity = job.hardware.ranks[0].device_capacity / 100 * (100 - percent);
    const Plan plan = make_plan(inside);
    EXPECT_TRUE(plan.fits() && plan.keeps_margin()) << percent;
  }
  // The smaller GPUs must have needed that room, though they offload only some of their units.
  EXPECT_GT(make_plan(inside).node_bytes(0), make_plan(job).node_bytes(0) + (int64_t{4} << 30));
}

}  // namespace
}  // namespace ballast::test
