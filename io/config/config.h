#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/files.h"
#include "io/quantization.h"
#include "io/rules.h"

// A job's settings, as load_config reads them from its YAML file. Most members are named after their keys, which
// docs/config.md describes. The keys follow those of Axolotl, another trainer.
namespace ballast {

// A setting that may be `auto`. An empty one is left for Ballast to choose, usually in the memory plan.
template <typename T>
using Auto = std::optional<T>;

// Axolotl's user-defined instruction format, which a data set gives as a mapping under `type`. An empty member has
// Axolotl's default.
struct PromptFormat {
  std::string system_prompt;
  std::string system_format;
  std::string field_system;
  std::string field_instruction;
  std::string field_input;
  std::string field_output;
  std::string format;
  std::string no_input_format;
  // For preference data.
  std::string field_prompt, field_chosen, field_rejected, field_completion, field_label;
  std::string prompt_format, chosen_format, rejected_format, completion_format;

  bool operator==(const PromptFormat&) const = default;
};

struct DatasetConfig {
  // With `rl` (preference training), a data set that has no type holds records in the TRL library's format, and not
  // tokens. chatml and llama3 are only for `rl`.
  enum class Type { pretokenized, chat_template, sharegpt, alpaca, dolly, completion, custom, chatml, llama3 };
  enum class FileType { json, csv, parquet, text, arrow };
  // Which end-of-turn tokens are trained: those of the trained turns, all, only the last one, or none.
  enum class TrainOnEos { turn, all, last, none };

  fs::path path;  // a file, a folder, a pattern, or a name on the hub
  Type type = Type::pretokenized;
  std::string field_messages = "messages";
  std::string field_tools = "tools";
  std::string message_field_role = "role";
  std::string message_field_content = "content";
  std::vector<std::string> roles_to_train = {"assistant"};
  TrainOnEos train_on_eos = TrainOnEos::turn;
  // From here on, an empty member has its default.
  std::string chat_template;                   // a name, as in DataConfig; also `conversation`
  std::string chat_template_jinja;             // the template's text
  std::map<std::string, std::string> role_of;  // `roles`: from a name in the records to the role that it means
  std::optional<bool> drop_system_message;
  std::string field;  // the field that holds a completion's text
  PromptFormat prompt;
  std::vector<std::string> data_files;  // files or patterns, within `path`
  std::optional<FileType> file_type;    // ds_type
  std::string name;                     // the subset of a data set that has several
  std::string revision;
  std::string split;  // such as "train[:20%]"
  std::string field_system;
  std::string message_field_training;
  std::string message_field_training_detail;
  std::map<std::string, std::string> message_fields;  // maps a template's name for a turn's field to the records' name
  std::optional<TrainOnEos> train_on_eot;
  std::string chat_template_kwargs;  // a JSON object
  std::string field_thinking;
  std::string template_thinking_key;
  std::optional<bool> split_thinking;  // true or empty, and never false
  std::string variant;                 // of a type of preference data, such as the `ultra` of `chatml.ultra`
  std::string field_chosen, field_rejected;
  bool trains_last_turn = false;  // only the last of the trained roles' turns is trained
  std::optional<double> weight;   // the share of the records that is used; below 1 if it is set
  std::optional<int64_t> shards, shard_index;

  bool operator==(const DatasetConfig&) const = default;
};

using TrainOnEos = DatasetConfig::TrainOnEos;

// What a job changes in the model's tokenizer. New ids go first to `special`, then to `added`, and then to
// `additional_special`.
struct TokenChanges {
  std::map<std::string, std::string> special;  // by name, such as pad_token
  std::vector<std::string> additional_special;
  std::vector<std::string> added;  // `tokens`

  bool operator==(const TokenChanges&) const = default;
};

// The kind of preference training: the key `rl`.
enum class Preference { dpo, ipo, orpo, simpo, kto };

struct DataConfig {
  enum class Excess { drop, truncate, raise };  // what happens to a sample that is longer than sequence_len

  std::vector<DatasetConfig> datasets;
  int64_t sequence_len = 512;
  bool sample_packing = false;
  bool shuffle = true;
  double val_set_size = 0;  // below 1, a share of the samples; otherwise their number
  bool train_on_inputs = false;
  std::optional<bool> eval_sample_packing;  // empty follows sample_packing
  std::string chat_template_jinja;          // the template's text; empty is the model's own
  fs::path prepared_path;                   // empty is the default cache
  std::optional<int64_t> processes;         // empty is every core
  std::string chat_template;                // one of Axolotl's names; empty is tokenizer_default
  std::vector<DatasetConfig> test_datasets;
  TokenChanges tokens;
  Rules rules = Rules::current;  // how inputs are read; a resumed run keeps the rules that it began under
  std::vector<std::string> eot_tokens;
  std::string chat_template_kwargs;      // a JSON object, or empty
  std::optional<Preference> preference;  // empty for supervised training
  bool deduplicates = false;
  bool packs_in_order = false;
  int64_t min_sample_len = 0;
  Excess excess = Excess::drop;
  std::string default_system_message;

  // Whether samples come in pairs, of a chosen and a rejected answer. A pair is never split between the rows of a
  // batch, and each of its two samples may have sequence_len tokens.
  bool has_pairs() const { return preference && preference != Preference::kto; }
  int64_t row_tokens() const { return has_pairs() ? 2 * sequence_len : sequence_len; }
  bool has_validation() const { return val_set_size > 0 || !test_datasets.empty(); }

  bool operator==(const DataConfig&) const = default;
};

// The settings of a preference objective. An empty member has the default of the TRL library.
struct PreferenceConfig {
  enum class Loss { sigmoid, sigmoid_norm, hinge, ipo, robust, apo_zero, apo_down, sft };

  std::optional<double> beta;
  std::vector<Loss> losses;  // DPO's terms
  std::vector<double> loss_weights;
  std::optional<double> label_smoothing;
  std::optional<double> simpo_gamma, cpo_alpha;
  std::optional<double> desirable_weight, undesirable_weight;

  bool operator==(const PreferenceConfig&) const = default;
};

// Regular expressions for the ends of modules' names, each with a value. The first that matches counts.
using ModulePatterns = std::vector<std::pair<std::string, double>>;

struct LoraConfig {
  int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool rank_stabilized = false;             // peft_use_rslora
  bool target_linear = false;               // every projection in the blocks
  std::vector<std::string> target_modules;  // ends of module names, or regular expressions for whole ones
  std::vector<std::string> saved_modules;   // lora_modules_to_save: trained whole
  std::string start_from;                   // lora_model_dir: a folder or a name on the hub
  // Ends of parameter names, such as mlp.experts.down_proj.
  std::vector<std::string> target_parameters;
  bool has_magnitudes = false;  // DoRA
  ModulePatterns rank_patterns, alpha_patterns;
  std::vector<int64_t> layers;  // the blocks whose modules are adapted; empty means all
  // The ids of the tokens whose rows are trained, under the end of the embedding's or the head's name. "" stands for
  // the embedding.
  std::map<std::string, std::vector<int64_t>> trained_tokens;

  bool operator==(const LoraConfig&) const = default;
};

struct OptimizerConfig {
  enum class Kind { adamw, adamw_8bit, adafactor, adamw_4bit };
  enum class Schedule { constant, constant_with_warmup, linear, cosine, warmup_stable_decay };
  // The arguments of transformers' warm-up, stable, decay schedule.
  struct Phases {
    enum class Curve { linear, cosine, root };

    int64_t decay_steps = 0;
    std::optional<int64_t> stable_steps;  // if empty, all the steps that warm-up and decay leave
    Curve warmup = Curve::linear;
    Curve decay = Curve::cosine;
    double min_lr_ratio = 0;

    bool operator==(const Phases&) const = default;
  };

  Kind kind = Kind::adamw;
  std::optional<double> learning_rate;  // only `train` needs it
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  double max_grad_norm = 1;  // 0 doesn't clip
  Schedule schedule = Schedule::cosine;
  double cosine_min_lr_ratio = 0;
  std::optional<int64_t> warmup_steps;
  std::optional<double> warmup_ratio;
  // DeepSpeed's schedules, which count steps in their own way, and never fall below the rate that they start from.
  enum class Warmup { deepspeed_linear, deepspeed_log };
  std::optional<Warmup> warmup_type;
  std::optional<double> warmup_min_lr;
  std::optional<double> cosine_constant_lr_ratio;
  std::optional<Phases> phases;
  std::optional<double> loraplus_lr_ratio, embedding_lr, embedding_lr_scale;

  bool operator==(const OptimizerConfig&) const = default;
};

// How often something is done. At most one member is set.
struct Interval {
  std::optional<double> steps;  // below 1, a share of all the steps
  std::optional<int64_t> per_epoch;
  bool never = false;

  bool operator==(const Interval&) const = default;
};

struct LoopConfig {
  double num_epochs = 1;
  std::optional<int64_t> max_steps;  // in place of num_epochs
  std::optional<int64_t> global_batch_size;
  int64_t gradient_accumulation_steps = 1;
  std::optional<int64_t> tensor_parallel_size;  // this many ranks count as one in the default global batch
  Interval logging;
  Interval evaluation;
  Interval saving;
  std::optional<double> save_seconds;
  int64_t save_total_limit = 4;
  double recovery_save_seconds = 60;  // the shortest time between automatic saves; 0 makes none
  bool load_best_model_at_end = false;
  std::optional<int64_t> early_stopping_patience;
  std::string resume_from;  // resume_from_checkpoint
  std::optional<double> loss_watchdog_threshold;
  int64_t loss_watchdog_patience = 3;
  bool use_tensorboard = true;

  bool operator==(const LoopConfig&) const = default;
};

enum class DeviceKind { cpu, cuda, simulated };
enum class Precision { fp32, bf16, fp16 };
// Which ranks divide one copy of the weights and the optimizer's state among them: all the ranks, or those of each
// node. replicate_frozen is `full` for what is trained, and gives every rank all the frozen weights.
enum class Sharding { full, node, replicate_frozen };

// How many of a model's units keep one kind of state in host memory, and how many on a disk. The rest keep it on the
// device. A unit is the embedding, a block, a group of experts or the head. A count may be larger than the number of
// units in the model.
struct Offload {
  static constexpr int64_t all = 1'000'000'000;

  int64_t units() const { return host + disk; }
  bool operator==(const Offload&) const = default;

  int64_t host = 0;
  int64_t disk = 0;
};

// As a config spells it: none, cpu, nvme, or counts such as cpu:12+nvme:40.
std::string text_of(Offload offload);

// The settings that affect only memory and speed. `--retune` resets them.
struct TuningConfig {
  Auto<int64_t> micro_batch_size;
  Auto<int64_t> wave_size;  // micro-batches that share one gather of the weights
  Auto<Sharding> sharding;
  Auto<bool> gradient_checkpointing;
  Auto<bool> keep_gathered;  // gathered weights stay until the step ends
  Auto<Offload> offload_parameters;
  Auto<Offload> offload_optimizer;
  Auto<Offload> offload_activations;
  Auto<int64_t> context_parallel_size;  // ranks that share each row
  Auto<bool> snapshot_to_host;          // a save copies the device's state to the host, and writes it from there
  Auto<int64_t> mlp_tile_tokens;        // tokens that pass through an MLP at once
  std::vector<double> batch_shares;     // one for each rank; empty is auto
  std::vector<double> state_shares;

  bool operator==(const TuningConfig&) const = default;
};

// An item of `cluster.nodes`: `count` nodes that are alike.
struct NodeGroup {
  int64_t count = 1;
  int64_t gpus = 1;
  std::string gpu;
  int64_t host_memory = 0;  // bytes
  std::optional<int64_t> cpus;
  std::string partition;
  std::string constraint;
  std::string gres;
  std::string time;
  std::optional<int64_t> local_disk;     // bytes free in offload.folder
  std::optional<int64_t> device_memory;  // each GPU's bytes, if they differ from the usual size for `gpu`

  bool operator==(const NodeGroup&) const = default;
};

struct HardwareConfig {
  Auto<DeviceKind> device;
  std::vector<int64_t> device_memory;                      // bytes: none (auto), one for all, or one for each rank
  std::vector<std::string> simulated_gpu = {"a100-80gb"};  // one for all, or one for each rank
  std::vector<NodeGroup> nodes;                            // cluster.nodes
  std::string offload_folder;  // on each node's own disk, before its variables are expanded; empty if there is none
  std::optional<int64_t> disk_rate;     // of that disk, in bytes a second
  std::optional<int64_t> network_rate;  // between nodes, in bytes a second

  bool operator==(const HardwareConfig&) const = default;
};

enum class Launcher { srun, mpirun };

struct LaunchConfig {
  std::vector<std::string> setup;
  std::map<std::string, std::string> env;
  Auto<Launcher> launcher;
  std::vector<std::string> launcher_args;
  std::vector<std::string> rank_wrapper;
  // sbatch's options. The value "true" gives an option that has no value, and "false" leaves the option out.
  std::map<std::string, std::string> slurm;
  int64_t min_nodes = 1;
  int64_t max_restarts = 10;
  Auto<double> stall_seconds;
  double silence_seconds = 7;
  Auto<int64_t> mirror_steps;  // between copies of the state in memory, for recovery; 0 makes none
  bool grow = true;
  double gather_seconds = 600;

  bool operator==(const LaunchConfig&) const = default;
};

struct Config {
  fs::path file;  // where it was read from
  std::string base_model;
  std::string revision_of_model;
  fs::path output_dir = "model-out";
  int64_t seed = 42;
  bool deterministic = false;
  bool reference_fallback = false;
  Auto<bool> tf32 = false;    // auto is true where the GPU has it
  Auto<Precision> precision;  // from `bf16` and `fp16`
  Quantization quantization = Quantization::none;
  std::optional<LoraConfig> lora;  // empty for a full fine-tune
  DataConfig data;
  OptimizerConfig optimizer;
  LoopConfig loop;
  TuningConfig tuning;
  HardwareConfig hardware;
  LaunchConfig launch;
  std::vector<fs::path> included_files;          // the templates and the DeepSpeed config that were read with it
  std::string model_overrides;                   // `model_config`: a JSON object, or empty
  std::vector<std::string> unfrozen_parameters;  // as Axolotl writes them; empty trains all the weights
  std::optional<bool> rounds_vocabulary;         // resize_token_embeddings_to_32x; true or empty, never false
  PreferenceConfig preference;                   // for data.preference
  std::optional<double> neftune_noise_alpha;

  // The adapters' dropout in training. Preference training has none, as in TRL.
  double dropout() const { return lora && !data.preference ? lora->dropout : 0; }

  bool operator==(const Config&) const = default;
};

// Whether the objective compares the model with itself as it was at the start.
inline bool needs_reference(const Config& config) {
  const std::optional<Preference> kind = config.data.preference;
  return kind && kind != Preference::orpo && kind != Preference::simpo;
}

// The command that a config is read for. `plan` needs neither data nor a learning rate, and `prepare` needs no learning
// rate.
enum class ConfigUse { plan, prepare, train };

// Where load_config finds a config, and how it reads it.
struct ConfigSource {
  fs::path file;
  std::vector<std::string> overrides;  // each "dotted.key=YAML value"
  bool retune = false;                 // resets the TuningConfig, and keeps the global batch
  bool is_quiet = false;               // logs no notices, as another process gives them
  fs::path copied_from;                // what messages call the config, if `file` is a frozen copy
  Rules rules = Rules::current;
  // Throws InputError for a model that can't be trained. load_config calls it only when the keys have problems, so that
  // the user doesn't mend those only to learn that the model is refused.
  std::function<void(const Config&)> check_model;
};

// Whether one of lora_target_modules is a plain name, rather than a regular expression.
bool is_module_name(std::string_view name);

// The regular expression that Axolotl makes of one of unfrozen_parameters.
std::string unfreezing_regex(std::string_view pattern);

// Reads the file that BALLAST_DEFAULTS names, then the source's file, then its overrides. Throws one InputError that
// lists all the problems. Input paths that exist are made absolute. Logs one notice that names the settings without
// effect.
Config load_config(const ConfigSource& source, ConfigUse use);

// Every setting in force, as YAML that load_config reads back to the same values.
std::string to_yaml(const Config& config);

// The settings that affect what is learnt, by key, as text. A resumed run must have the same ones. An unset setting is
// "null". The run's length, the global batch, and the places of the model and the data are left out, because the
// trainer checks them itself.
std::map<std::string, std::string> result_settings(const Config& config);

}  // namespace ballast
