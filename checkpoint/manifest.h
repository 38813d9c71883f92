#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "io/error.h"
#include "io/rules.h"
#include "io/weights/safetensors.h"

// What a checkpoint records besides its arrays: which run it belongs to, and how far that run had got.
namespace ballast::checkpoint {

// A checkpoint's file is missing, cut short, changed or another's. An older checkpoint may still be whole.
class Damage : public InputError {
 public:
  Damage(const fs::path& file, std::string_view what)
      : InputError("{} {}. Copy it again, or use another checkpoint.", text_of(file), what) {}
};

enum class ElementType { f32, u8 };

constexpr int64_t element_bytes(ElementType type) { return type == ElementType::f32 ? 4 : 1; }

// One flat array of a tensor's state: its master weights ("weight"), or a part of the optimizer's ("exp_avg").
struct Array {
  std::string tensor;
  std::string field;
  ElementType type = ElementType::f32;
  int64_t elements = 0;  // on all ranks together; not always the tensor's own count
};

inline const std::string weight_field = "weight";

// A trainable tensor, under the name that it has in a Hugging Face model's or a PEFT adapter's safetensors file.
struct TensorInfo {
  std::string name;
  Shape shape;
};

// What PEFT's adapter_config.json needs.
struct AdapterInfo {
  int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool rank_stabilized = false;
  std::vector<std::string> target_modules;
  std::vector<std::string> saved_modules;      // trained whole
  std::vector<std::string> target_parameters;  // whole names
  bool has_magnitudes = false;                 // DoRA
  // By whole name: the ranks and alphas of projections that don't use `rank` and `alpha`, and the ids of the rows that
  // are trained in an embedding or a head.
  std::map<std::string, int64_t> ranks;
  std::map<std::string, double> alphas;
  std::map<std::string, std::vector<int64_t>> trained_tokens;
};

// What a run is. It is the same in all its checkpoints.
struct RunInfo {
  std::string id;          // random, drawn when the run first starts
  std::string base_model;  // a name on the hub, or an absolute path
  std::string base_revision;
  std::string base_fingerprint;  // WeightFiles::fingerprint
  NumberType base_type = NumberType::fp32;
  std::string base_quantization;  // "", "nf4" or "int8"
  std::string data_fingerprint;
  int64_t global_batch_size = 0;
  std::map<std::string, std::string> settings;  // result_settings
  std::optional<AdapterInfo> adapter;
  std::vector<TensorInfo> tensors;
  Rules rules = Rules::current;
  std::vector<int32_t> reset_rows;  // the rows of the embedding and the head that started as the mean row
  // Release 0.1.0 saved neither of these.
  std::map<std::string, std::string> base_checksums;  // WeightFiles::checksums
  std::map<std::string, std::string> data_files;      // PreparedData::files
  bool is_partial = false;  // it has no adapter, and yet a result needs some of the base model's tensors
  int64_t file_layout = 0;  // of the base model, and so of a result: a place in its family's Design::file_layouts
};

// Where the run stood. The position in the data and the learning rate follow from the step.
struct RunPosition {
  int64_t step = 0;
  int64_t total_steps = 0;
  double loss_scale = 1;
  int64_t steps_since_overflow = 0;
  std::optional<double> eval_loss;       // if it was measured at this step
  std::optional<double> best_eval_loss;  // of all the steps so far
  int64_t evaluations_since_best = 0;
  bool owes_evaluation = false;  // a stop interrupted this step's evaluation
};

// The resume_from_checkpoint that a run last started from.
struct Source {
  std::string path;   // empty if there was none
  int64_t step = -1;  // -1 once a launch has run without resume_from_checkpoint
};

struct Manifest {
  RunInfo run;
  RunPosition position;
  bool requested = true;  // false for an automatic recovery save
  Source resumed_from;
};

}  // namespace ballast::checkpoint
