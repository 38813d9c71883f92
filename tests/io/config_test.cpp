#include "io/config/config.h"

#include <fmt/format.h>

#include <set>
#include <utility>

#include "io/config/keys.h"
#include "tests/support/support.h"

namespace ballast {
namespace {

using test::refusal;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using Overrides = std::vector<std::string>;

// Sets every member of Config to other than its default.
constexpr std::string_view everything = R"(revision_of_model: "1.10"
output_dir: 'out: "x" #1'
seed: 9007199254740993
deterministic: yes
reference_fallback: true
tf32: true
fp16: True
adapter: lora
load_in_8bit: true
lora_r: 8
lora_alpha: 16.5
lora_dropout: .05
peft_use_rslora: on
lora_target_modules: [v_proj, all-linear, q_proj]
lora_model_dir: someone/adapter
datasets:
  - path: a.jsonl
    type: chat_template
    ds_type: json
    split: train
    field_messages: turns
    field_tools: "null"
    message_property_mappings: {role: from, content: value, reasoning_content: thought}
    field_system: persona
    message_field_training: good
    message_field_training_detail: spans
    roles_to_train: [gpt, tool]
    train_on_eos: none
  - path: b.jsonl
sequence_len: 1_024
sample_packing: true
eval_sample_packing: NO
shuffle_merged_datasets: false
val_set_size: 0.1
train_on_inputs: true
chat_template_jinja: |
  {{ "é\n" }}
  	x
dataset_prepared_path: cache
dataset_processes: 3
optimizer: paged_adamw_8bit
learning_rate: "2e-5"
adam_beta1: 0.8
adam_beta2: 0.95
adam_epsilon: 1e-6
weight_decay: 0.01
max_grad_norm: 0
lr_scheduler: linear
cosine_min_lr_ratio: 0.25
warmup_ratio: 0.1
num_epochs: 2.5
max_steps: 1e3
global_batch_size: 64
gradient_accumulation_steps: 2
logging_steps: 5
evals_per_epoch: 4
save_steps: 0.25
save_total_limit: 2
save_seconds: 900
recovery_save_seconds: 0
load_best_model_at_end: true
early_stopping_patience: 3
resume_from_checkpoint: old/checkpoint-9
lora_modules_to_save: [lm_head]
snapshot_to_host: false
micro_batch_size: 4
wave_size: 3
sharding: replicate_frozen
gradient_checkpointing: false
keep_gathered: true
offload: {parameters: cpu, optimizer: none}
activation_offloading: true
mlp_tile_tokens: 256
batch_shares: [3, 1]
state_shares: [0, 1.5]
device: simulated
device_memory: [23GiB, 24GB, 1.5 gib, 64G, 300001]
simulated_gpu: [v100-16gb, h100-80gb]
cluster:
  nodes:
    - &big {count: 2, gpus: 8, gpu: a100-80gb, host_memory: 512GiB}
    - {gpus: 4, <<: *big, cpus: 32, partition: p, constraint: "a|b", gres: "gpu:a100:4"}
  setup: module load cuda
  env: {NCCL_IB_HCA: "mlx5,x: y", TOKENIZERS_PARALLELISM: false}
  launcher: mpirun
  launcher_args: [--mca, a b]
  rank_wrapper: nsys
slurm: {time: 12:00:00, mail_type: [END, FAIL], --exclusive: Yes, requeue: false}
elastic: {min_nodes: 2, max_restarts: 0, stall_seconds: 90, silence_seconds: 30}
)";

constexpr std::string_view lora = "adapter: lora\nlora_r: 8\nlora_alpha: 8\nlora_target_linear: true\n";

class ConfigTest : public testing::Test {
 protected:
  Config load_text(std::string_view text, const Overrides& overrides = {}, ConfigUse use = ConfigUse::plan) const {
    return load_config({folder.write("job.yaml", text), overrides}, use);
  }

  // The settings start on line 2.
  Config load(std::string_view settings, const Overrides& overrides = {}, ConfigUse use = ConfigUse::plan) const {
    return load_text(fmt::format("base_model: org/model\n{}", settings), overrides, use);
  }

  std::string notice_of(std::string_view settings) const {
    take_messages();
    load(settings);
    return take_messages();
  }

  static std::string take_messages() {
    std::string messages = testing::internal::GetCapturedStderr();
    testing::internal::CaptureStderr();
    return messages;
  }

  void SetUp() override { testing::internal::CaptureStderr(); }
  void TearDown() override { testing::internal::GetCapturedStderr(); }

  test::TempFolder folder;
  test::ScopedEnv no_defaults{"BALLAST_DEFAULTS", std::nullopt};
};

TEST_F(ConfigTest, ReadsEveryMember) {
  const Config config = load(everything);
  const Config top{folder / "job.yaml",
                   "org/model",
                   "1.10",
                   "out: \"x\" #1",
                   9007199254740993,
                   true,
                   true,
                   true,
                   Precision::fp16,
                   Quantization::int8,
                   config.lora,
                   config.data,
                   config.optimizer,
                   config.loop,
                   config.tuning,
                   config.hardware,
                   config.launch};
  EXPECT_EQ(config, top);
  EXPECT_EQ(config.lora, (LoraConfig{8, 16.5, 0.05, true, true, {"v_proj", "q_proj"}, {"lm_head"}, "someone/adapter"}));
  DatasetConfig chats{
      "a.jsonl",       DatasetConfig::Type::chat_template, "turns", "null", "from", "value", {"gpt", "tool"},
      TrainOnEos::none};
  chats.file_type = DatasetConfig::FileType::json;
  chats.split = "train";
  chats.field_system = "persona";
  chats.message_field_training = "good";
  chats.message_field_training_detail = "spans";
  chats.message_fields = {{"reasoning_content", "thought"}};
  EXPECT_EQ(
      config.data,
      (DataConfig{{chats, {"b.jsonl"}}, 1024, true, false, 0.1, true, false, "{{ \"é\\n\" }}\n\tx\n", "cache", 3}));
  EXPECT_EQ(config.optimizer, (OptimizerConfig{OptimizerConfig::Kind::adamw_8bit, 2e-5, 0.8, 0.95, 1e-6, 0.01, 0,
                                               OptimizerConfig::Schedule::linear, 0.25, std::nullopt, 0.1}));
  EXPECT_EQ(config.loop, (LoopConfig{2.5,
                                     1000,
                                     64,
                                     2,
                                     {},
                                     {.steps = 5},
                                     {.per_epoch = 4},
                                     {.steps = 0.25},
                                     900,
                                     2,
                                     0,
                                     true,
                                     3,
                                     "old/checkpoint-9"}));
  EXPECT_EQ(config.tuning, (TuningConfig{4,
                                         3,
                                         Sharding::replicate_frozen,
                                         false,
                                         true,
                                         Offload{Offload::all},
                                         Offload(),
                                         Offload{Offload::all},
                                         {},
                                         false,
                                         256,
                                         {3, 1},
                                         {0, 1.5}}));
  EXPECT_EQ(config.hardware, (HardwareConfig{DeviceKind::simulated,
                                             {23LL << 30, 24'000'000'000, 3LL << 29, 64LL << 30, 300001},
                                             {"v100-16gb", "h100-80gb"},
                                             {{2, 8, "a100-80gb", 512LL << 30},
                                              {2, 4, "a100-80gb", 512LL << 30, 32, "p", "a|b", "gpu:a100:4"}}}));
  EXPECT_EQ(
      config.launch,
      (LaunchConfig{{"module load cuda"},
                    {{"NCCL_IB_HCA", "mlx5,x: y"}, {"TOKENIZERS_PARALLELISM", "false"}},
                    Launcher::mpirun,
                    {"--mca", "a b"},
                    {"nsys"},
                    {{"time", "12:00:00"}, {"mail-type", "END,FAIL"}, {"exclusive", "true"}, {"requeue", "false"}},
                    2,
                    0,
                    90,
                    30}));
}

TEST_F(ConfigTest, NullAndAutoLeaveTheDefaults) {
  EXPECT_EQ(load("adapter:\nseed: ~\ndeepspeed: ''\nbf16: auto\noffload:\nmax_steps: -1\nsave_steps: 0\nold_key:\n"
                 "device_memory: Auto\nspecial_tokens: {pad_token: }\ntokens: []\ntensor_parallel_size: 1\n"),
            (Config{.file = folder / "job.yaml", .base_model = "org/model"}));
}

TEST_F(ConfigTest, ReadsBackWhatItWrites) {
  for (const std::string_view settings :
       {everything, lora, std::string_view(""), std::string_view("bf16: false\nsave_strategy: no\nwarmup_steps: 0"),
        std::string_view(
            "adapter: qlora\nlora_model_dir: a/b\nbf16: true\ndatasets: [{path: 'yes', roles_to_train: []}]")}) {
    const Config config = load(settings);
    EXPECT_EQ(load_text(to_yaml(config)), config) << settings;
  }
}

TEST_F(ConfigTest, ReadsAFileAsWindowsSavesIt) {
  std::string saved = "\xEF\xBB\xBF---\r\nbase_model: org/model\r\n\r\n";
  for (const char c : everything) saved += c == '\n' ? "\r\n" : std::string(1, c);
  EXPECT_EQ(load_text(saved), load(everything));
}

TEST_F(ConfigTest, SpellingsMeanTheSame) {
  const std::vector<std::pair<const char*, const char*>> pairs = {
      {"bf16: false\nfp16: false\nfloat16: true", "fp16: true"},
      {"bf16: auto\nfp16: true", "fp16: true"},
      {"bfloat16: true", "bf16: true"},
      {"bf16: true\nfp16: true", "bf16: true"},
      {"bf16: false\nfp16: false", "bf16: false"},
      {"float32: true", "bf16: false"},
      {"fp16: false", ""},
      {"optimizer: paged_adamw_32bit", "optimizer: adamw_torch_fused"},
      {"optimizer: adamw_8bit", "optimizer: adamw_bnb_8bit"},
      {"save_strategy: epoch", "saves_per_epoch: 1"},
      {"save_strategy: steps", "save_steps: 500"},
      {"save_strategy: false", "save_strategy: 'no'"},
      {"evaluation_strategy: steps\nlogging_steps: 7", "eval_steps: 7\nlogging_steps: 7"},
      {"shuffle: false\nshuffle_merged_datasets: no", "shuffle: false"},
      {"common: &c {seed: 1, num_epochs: 2}\n<<: [{seed: 3}, *c]", "seed: 3\nnum_epochs: 2"},
      {"gradient_checkpointing: offload", "gradient_checkpointing: true"},
      {"learning_rate: !!float 1e-4", "learning_rate: 0.0001"},
      {"adapter: qlora\nlora_model_dir: a/b", "adapter: lora\nload_in_4bit: true\nlora_model_dir: a/b"},
  };
  for (const auto& [one, other] : pairs) EXPECT_EQ(load(one), load(other)) << one;
  EXPECT_EQ(load("bf16: true").precision, Precision::bf16);
  EXPECT_EQ(load("bf16: false").precision, Precision::fp32);
  EXPECT_EQ(load(lora, {"adapter=qlora"}).quantization, Quantization::nf4);
  EXPECT_TRUE(load("eval_strategy: no").loop.evaluation.never);
}

TEST_F(ConfigTest, OverridesReplaceAddAndRemove) {
  const Config config = load(everything, {"datasets.0.path=c=d.jsonl", "datasets.2={path: e}", "offload.optimizer=cpu",
                                          "cluster.nodes.1.count=5", "batch_shares=[1, 2]", "max_steps=null", "seed="});
  ASSERT_EQ(config.data.datasets.size(), 3);
  EXPECT_EQ(config.data.datasets[0].path, "c=d.jsonl");
  EXPECT_EQ(config.data.datasets[0].field_messages, "turns");
  EXPECT_EQ(config.data.datasets[2].path, "e");
  EXPECT_EQ(config.tuning.offload_optimizer, Offload{.host = Offload::all});
  EXPECT_EQ(config.tuning.offload_parameters, Offload{.host = Offload::all});
  EXPECT_EQ(config.hardware.nodes[0].count, 2);
  EXPECT_EQ(config.hardware.nodes[1].count, 5);
  EXPECT_THAT(config.tuning.batch_shares, ElementsAre(1, 2));
  EXPECT_EQ(config.loop.max_steps, std::nullopt);
  EXPECT_EQ(config.seed, 42);
  EXPECT_EQ(load("zebra: 1", {"zebra=null"}), load(""));
}

TEST_F(ConfigTest, AnOverrideBeatsARivalKey) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"warmup_ratio: 0.1", "warmup_steps=3"},
      {"warmup_steps: 3", "warmup_ratio=0"},
      {"warmup_steps: 0.1", "warmup_ratio=0.2"},
      {"warmup_ratio: 0.2", "warmup_steps=0.1"},
      {"saves_per_epoch: 2", "save_steps=3"},
      {"save_steps: 3", "save_strategy=no"},
      {"eval_strategy: no", "evals_per_epoch=2"},
      {"bf16: true", "fp16=true"},
      {"shuffle_merged_datasets: true", "shuffle=false"},
      {"offload: {activations: cpu}", "activation_offloading=false"},
      {"chat_template_jinja: '{{ x }}'", "chat_template=tokenizer_default"}};
  for (const auto& [setting, assignment] : cases)
    EXPECT_EQ(load(setting, {assignment}), load("", {assignment})) << setting;
}

TEST_F(ConfigTest, AFractionOfWarmupStepsIsTheirRatio) {
  EXPECT_EQ(load("warmup_steps: 0.1"), load("warmup_ratio: 0.1"));
  EXPECT_EQ(load("warmup_steps: 1").optimizer.warmup_steps, 1);
  EXPECT_THAT(refusal([&] { load("warmup_steps: 1.5"); }), HasSubstr("share between 0 and 1"));
}

TEST_F(ConfigTest, DefaultsLieBelowTheFile) {
  const fs::path site =
      folder.write("site.yaml", "seed: 1\nnum_epochs: 3\nwarmup_ratio: 0.5\noffload: {optimizer: cpu}\n");
  const Config expected = load("seed: 2\nnum_epochs: 3\nwarmup_steps: 4\noffload: {optimizer: cpu, parameters: none}");
  const test::ScopedEnv defaults("BALLAST_DEFAULTS", text_of(site));
  EXPECT_EQ(load("seed: 2\nnum_epochs:\nwarmup_steps: 4\noffload: {parameters: none}"), expected);
  folder.write("site.yaml", "\nsed: 1");
  EXPECT_THAT(refusal([&] { load(""); }), HasSubstr("site.yaml:2: sed"));
  fs::remove(site);
  EXPECT_THAT(refusal([&] { load(""); }), HasSubstr("BALLAST_DEFAULTS"));
}

TEST_F(ConfigTest, RetuneKeepsTheGlobalBatch) {
  const fs::path file = load(everything).file;
  const Config config = load_config({file, {"global_batch_size=null"}, true}, ConfigUse::plan);
  EXPECT_EQ(config.tuning, TuningConfig{});
  EXPECT_EQ(config.loop.gradient_accumulation_steps, 8);
  EXPECT_EQ(load_config({file, {}, true}, ConfigUse::plan).loop, load(everything).loop);
}

TEST_F(ConfigTest, FindsInputsFromTheWorkingFolderAndThenTheConfigs) {
  const test::TempFolder working;
  const test::ScopedEnv home("HOME", text_of(working.path()));
  for (const auto* place : {&working, &std::as_const(folder)}) place->write("both.jsonl", "");
  folder.write("beside.jsonl", "");
  folder.write("chat.jinja", "\xEF\xBB\xBF{{ a }}\r\n");
  fs::create_directories(folder / "org/model");
  fs::create_directories(working / "adapter");
  folder.write("job.yaml",
               "base_model: org/model\nadapter: lora\nlora_model_dir: adapter\noutput_dir: ~/out\n"
               "chat_template_jinja: chat.jinja\ndatasets: [{path: both.jsonl}, {path: ./beside.jsonl}]");
  const fs::path before = fs::current_path();
  fs::current_path(working.path());
  Config config;
  EXPECT_NO_THROW(config = load_config({folder / "job.yaml"}, ConfigUse::prepare));
  fs::current_path(before);
  EXPECT_EQ(config.base_model, folder / "org/model");
  EXPECT_EQ(config.lora.value().start_from, fs::canonical(working / "adapter"));
  EXPECT_EQ(config.output_dir, working / "out");
  EXPECT_EQ(config.data.chat_template_jinja, "{{ a }}\n");
  EXPECT_EQ(config.data.datasets.at(0).path, fs::canonical(working / "both.jsonl"));
  EXPECT_EQ(config.data.datasets.at(1).path, folder / "beside.jsonl");
}

TEST_F(ConfigTest, EachCommandAsksForWhatItNeeds) {
  EXPECT_THAT(refusal([&] { load_text(""); }), HasSubstr("job.yaml: base_model: is missing"));
  EXPECT_THAT(refusal([&] { load("datasets: []", {}, ConfigUse::prepare); }),
              AllOf(HasSubstr("datasets: is missing"), Not(HasSubstr("learning_rate"))));
  EXPECT_THAT(refusal([&] { load("datasets: [{path: gone.jsonl}]", {}, ConfigUse::train); }),
              AllOf(HasSubstr(":2: datasets.0.path: cannot find gone.jsonl"), HasSubstr("learning_rate: is missing")));
}

TEST_F(ConfigTest, RefusesEachMistakeOnceWithItsLineAndRemedy) {
  std::string bomb = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n";
  for (int i = 1; i < 30; ++i) bomb += fmt::format("a{0}: &a{0} [*a{1}, *a{1}, *a{1}, *a{1}]\n", i, i - 1);
  const std::string adapter(lora);
  const std::vector<std::pair<std::string, const char*>> cases = {
      {"learning_rat: 1", ":2: learning_rat: is not a key. Did you mean `learning_rate`?"},
      {"Sequence-Len: 9", "`sequence_len`?"},
      {"lr: 1", "`learning_rate`?"},
      {"ofload: {optimizer: cpu}", "`offload`?"},
      {"offload:\n  optimiser: cpu", ":3: offload.optimiser: is not a key. Did you mean `offload.optimizer`?"},
      {"datasets:\n  - paht: a", ":3: datasets.0.paht: is not a key. Did you mean `path`?"},
      {"learning_rat: &rate 1", "`learning_rate`?"},
      {"zebra: 1", "is not a key here"},
      {"offload.optimizer: cpu", "Nest the keys"},
      {"offload: cpu", "`offload: {parameters: ...}`"},
      {"seed: 1\nseed: 2", ":3: seed: is set twice, first at"},
      {"shuffle: true\nshuffle_merged_datasets: false", "disagrees with shuffle"},
      {"sequence_len: 2,048", "cannot be `2,048`. Use a whole number"},
      {"sequence_len: 1e30", "whole number"},
      {"seed: 042", "octal"},
      {"learning_rate: nan", "Use a number"},
      {"learning_rate: -1e-4", "at least 0"},
      {"sample_packing: [true]", "cannot be a list. Use true or false"},
      {"micro_batch_size: 0", "at least 1. It may also be auto"},
      {"val_set_size: 2.5", "share between 0 and 1"},
      {"logging_steps: 0", "Use 1 or more"},
      {"device_memory: 24", "such as 23GiB"},
      {"device_memory: 24 gigs", "such as 23GiB"},
      {"batch_shares: [0, 0]", "Give some rank a share"},
      {"optimizer: lion_8bit", "adamw_torch, adamw_bnb_8bit, adafactor"},
      {"datasets: a.jsonl", "`- path: ...`"},
      {"datasets:\n  - type: chat_template", ":3: datasets.0.path: is missing"},
      {"datasets: [{path: a, type: oasst}]", "one of chat_template, sharegpt, alpaca"},
      {"datasets: [{path: a, type: {fromat: x}}]", "`fromat` is not one of"},
      {"special_tokens: {pad: x}", "`pad` is not a special token"},
      {"chat_template: llama3\nchat_template_jinja: '{{ a }}'", "contradicts"},
      {"val_set_size: 0.1\ntest_datasets: [{path: a}]", "contradicts"},
      {"deepspeed: gone.json", "a DeepSpeed file that exists"},
      {"deepspeed: {zero_optimization: {stag: 3}}", "Did you mean `zero_optimization.stage`?"},
      {"deepspeed: {optimizer: {type: Lamb}}", "optimizer.type: cannot be `Lamb`"},
      {"deepspeed: {amp: {enabled: true}}", "amp: is not supported"},
      {"fsdp: [full_shrad]", "full_shard"},
      {"warmup_type: deepspeed_log", "needs `lr_scheduler: linear`"},
      {"chat_template: jinja", "chat_template_jinja: is missing"},
      {"chat_template_jinja: gone.jinja", "a file that exists"},
      {"peft_layer_replication: [[0, 2]]", "not supported"},
      {"plugins: [axolotl.integrations.kd.KDPlugin]", "no plugin is run"},
      {"expert_parallel_token_capacity: 1024", "no token is dropped"},
      {"nvfp4_merge_aware: true", "not supported"},
      {"quantize_moe_experts: some", "true or false"},
      {"model_quantization_config: FineGrainedFP8Config", "Use Mxfp4Config"},
      {"model_quantization_config_kwargs: {bits: 2}", "`bits` isn't an option"},
      {"bnb_config_kwargs: {bnb_4bit_use_double_quant: false}", "`bnb_4bit_use_double_quant` can't be changed"},
      {"bnb_config_kwargs: {bnb_4bit_quant_type: fp4}", "`bnb_4bit_quant_type` can't be changed"},
      {"lora_target_parameters: experts.down_proj", ":2: lora_target_parameters: needs an adapter"},
      {adapter + "lora_target_parameters: experts.down_proj\nlora_dropout: 0.1", ":7: lora_dropout: must be 0"},
      {"cluster: {setup: [export A=hf_0123456789abcdefghijABCDEFGHIJ0123]}",
       "cluster.setup: holds what looks like a secret"},
      {"cluster: {env: {HF_TOKEN: x}}", "cluster.env: HF_TOKEN looks like a secret"},
      {"cluster: {env: {'A;B': x}}", "cluster.env: `A;B` can't name a variable"},
      {"cluster: {rank_wrapper: apptainer exec a.sif}", "one item for each word"},
      {"slurm: {'time x': 1}", "slurm: `time x` isn't an option"},
      {"slurm: {array: 1-4}", "slurm: `array` doesn't suit"},
      {"cluster: {nodes: [{gpu: a10}]}", "cluster.nodes.0.host_memory: is missing"},
      {"load_in_4bit: true", "Add `adapter: lora`"},
      {"lora_model_dir: a/b", "Add `adapter: lora`"},
      {"adapter: lroa\nload_in_4bit: true", "lora, qlora"},
      {"adapter: lora\nlora_r: 8\nlora_alpha: 8", "has no targets"},
      {"adapter: lora\nlora_r: 8\nlora_alpha: 8\nlora_target_module: [q_proj]", "`lora_target_modules`?"},
      {"adapter: lora\nlora_r: 8\nlora_target_modules: q_proj", "lora_alpha: is missing"},
      {"adapter: qlora\nlora_model_dir: a/b\nload_in_4bit: false", "use `adapter: lora`"},
      {adapter + "lora_target_modules: '(.*_proj'", "isn't a regular expression"},
      {adapter + "unfrozen_parameters: [.+lm_head]", "without an adapter"},
      {"unfrozen_parameters: ['lm_head.weight[:100]']", "range of rows"},
      {"unfrozen_parameters: ['(lm_head']", "isn't a regular expression"},
      {"model_config: [rope_theta]", "a mapping"},
      {adapter + "load_in_4bit: true\nload_in_8bit: true", ":7: load_in_8bit: contradicts load_in_4bit"},
      {"warmup_steps: 5\nwarmup_ratio: 0.1", "contradicts warmup_ratio"},
      {"save_steps: 5\nsave_strategy: epoch", "contradicts save_strategy"},
      {"eval_strategy: steps", "eval_steps: is missing"},
      {"offload:\n\tparameters: cpu", ":3: this line is indented with a tab"},
      {"offload:\n  parameters: cpu\n \toptimizer: cpu", ":4: this line is indented with a tab"},
      {"offload:\n\u00a0\u00a0parameters: cpu", ":3: this line has a no-break space"},
      {"output_dir: \"out\nseed: 1\n", "Close the quote"},
      {"seed: 1\n  num_epochs: 2", ":3: this is not valid YAML"},
      {"---\nseed: 1", ":3: a second YAML document"},
      {"output_dir: !env OUT", "the tag `!env` is not supported"},
      {"tokens: &a [*a]", "inside its own anchor"},
      {"tokens: " + std::string(99, '[') + std::string(99, ']'), "nested over 32 deep"},
      {std::string("seed: \0", 7), "not a text file"},
      {bomb, "aliases expanded"},
  };
  for (const auto& one : cases) {
    SCOPED_TRACE(one.first);
    EXPECT_THAT(refusal([&] { load(one.first); }),
                AllOf(HasSubstr("job.yaml"), HasSubstr(one.second), Not(HasSubstr("\n"))));
  }
  EXPECT_THAT(refusal([&] { load_text("- a"); }), HasSubstr("not a config"));
  EXPECT_THAT(refusal([&] { load_text(",\n"); }), HasSubstr("not valid YAML"));
}

TEST_F(ConfigTest, ReportsAllProblemsInOrder) {
  const std::string message = refusal([&] {
    load("load_in_8bit: true\nsed: 1\ndatasets: [{path: a}]\nrl: grpo",
         {"max_steps", "datasets.5.path=b", "tokens=[a", "base_model.x=1", "lora_drpout=null", "seed=x"});
  });
  size_t at = 0;
  for (const char* part :
       {"9 problems", ":2: load_in_8bit", ":3: sed", ":5: rl", "--set: `max_steps` is not key=value", "from 0 to 1",
        "--set: tokens: the value is not valid YAML", "Set it as a whole", "`lora_dropout`?", "--set: seed"}) {
    at = message.find(part, at);
    ASSERT_NE(at, std::string::npos) << part << " in " << message;
  }
}

TEST_F(ConfigTest, NamesTheSettingsWithoutEffectInOneNotice) {
  EXPECT_EQ(notice_of("flash_attention: true\ntf32: false\nwandb_name:\ncomet_api_key: secret\nliger_rope: true"),
            "These settings have no effect here: flash_attention, comet_api_key, liger_rope.\n");
  EXPECT_EQ(notice_of(to_yaml(load("")).substr(std::string_view("base_model: org/model\n").size())), "");
  EXPECT_THAT(notice_of("lora_r: 8"), HasSubstr("all the weights are trained"));
  EXPECT_THAT(notice_of("lr_scheduler: constant\nwarmup_steps: 9"), HasSubstr("constant_with_warmup"));
  EXPECT_THAT(notice_of("global_batch_size: 8\ngradient_accumulation_steps: 2"), HasSubstr("gradient_accumulation"));
  EXPECT_THAT(notice_of("eval_steps: 2"), HasSubstr("val_set_size"));
}

TEST_F(ConfigTest, NamesTheSettingsForExpertsThatHaveNoEffect) {
  const std::string quantised = std::string(lora) + "load_in_4bit: true\n";
  for (const std::string setting :
       {"quantize_moe_experts: true", "expert_parallel_size: 4", "experts_implementation: grouped_mm",
        "use_scattermoe: true", "gemma4_hybrid_attn_impl: true", "model_quantization_config: Mxfp4Config",
        "model_quantization_config_kwargs: {dequantize: true}", "bnb_config_kwargs: {bnb_4bit_use_double_quant: true}",
        "plugins: [axolotl.integrations.kernels.KernelsPlugin, a.ExpertParallelPlugin]"}) {
    EXPECT_EQ(notice_of(quantised + setting),
              fmt::format("These settings have no effect here: {}.\n", setting.substr(0, setting.find(':'))));
    EXPECT_EQ(load(quantised + setting), load(quantised)) << setting;
  }
  EXPECT_THAT(notice_of(quantised + "quantize_moe_experts: false"), HasSubstr("any experts are quantised"));
  EXPECT_EQ(notice_of("quantize_moe_experts: false"), "");
}

TEST_F(ConfigTest, AnAdapterMayTargetParametersAlone) {
  const std::string adapter = "adapter: lora\nlora_r: 8\nlora_alpha: 8\nlora_target_parameters: ";
  EXPECT_THAT(load(adapter + "experts.down_proj").lora.value().target_parameters, ElementsAre("experts.down_proj"));
  const Config config = load(adapter + "[b.c, a]");
  EXPECT_EQ(load_text(to_yaml(config)), config);
  EXPECT_EQ(result_settings(config).at("lora_target_parameters"), "[a, b.c]");
  // A checkpoint that lacks a setting has it as null.
  EXPECT_EQ(result_settings(load(lora)).at("lora_target_parameters"), "null");
}

TEST_F(ConfigTest, ResultSettingsHoldWhatAffectsLearningAndNothingElse) {
  const auto settings = result_settings(load(everything));
  EXPECT_EQ(settings.at("lora_r"), "8");
  EXPECT_EQ(settings.at("warmup_steps"), "null");
  for (const char* change :
       {"seed=1", "bf16=true", "load_in_4bit=true", "lora_alpha=1", "lora_target_modules=[q_proj]", "sequence_len=8",
        "shuffle=true", "val_set_size=3", "chat_template_jinja='{{ b }}'", "datasets.0.train_on_eos=all",
        "datasets.1.type=chat_template", "learning_rate=1", "warmup_steps=1"}) {
    EXPECT_NE(result_settings(load(everything, {change})), settings) << change;
  }
  for (const char* change : {"base_model=a/b", "datasets.0.path=c", "output_dir=d", "max_steps=5", "num_epochs=9",
                             "global_batch_size=2", "micro_batch_size=1", "save_steps=1", "device=cpu", "offload={}",
                             "lora_target_modules=[q_proj, v_proj, all-linear]", "optimizer=adamw_8bit"}) {
    EXPECT_EQ(result_settings(load(everything, {change})), settings) << change;
  }
}

TEST(ConfigKeys, EachNameStandsOnce) {
  config::Draft draft;
  std::set<std::string_view> names;
  for (const config::Key& key : config::key_table(draft)) {
    for (const std::string_view name : config::words_of(key.names)) EXPECT_TRUE(names.insert(name).second) << name;
  }
}

}  // namespace
}  // namespace ballast
