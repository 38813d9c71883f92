#pragma once

#include <optional>
#include <string>

#include "checkpoint/reader.h"

namespace ballast::checkpoint {

struct ConsolidateOptions {
  fs::path source;  // a checkpoint, or a run's folder for its newest whole one
  fs::path output;  // must not exist, or be an empty folder
  bool merge = false;
  std::string base_model;                    // where to find the base model, if not where the run found it
  std::optional<NumberType> type;            // by default fp32 for an adapter, and the base model's for a model
  Rounding rounding = Rounding::stochastic;  // of the tensors that were trained
};

// Writes a PEFT adapter or a Hugging Face model, in bounded memory. The output appears whole or not at all.
void consolidate(const ConsolidateOptions& options);

// Writes adapter_config.json and adapter_model.safetensors into a folder that exists.
void write_adapter(Reader& reader, const fs::path& folder, NumberType type, Rounding rounding = Rounding::stochastic);

// The file in every output that names the run and the step that the output comes from.
inline const std::string origin_file = "ballast.json";

}  // namespace ballast::checkpoint
