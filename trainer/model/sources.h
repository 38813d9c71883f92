#pragma once

#include "io/config/config.h"
#include "io/data/prepared.h"
#include "io/hub/hub.h"
#include "trainer/model/architecture.h"
#include "trainer/model/model_files.h"

// Gets from a job's config to its model: finds or downloads the files, and applies the config's added tokens and
// adapter.
namespace ballast {

// Where a config's model is on this machine.
struct ModelSources {
  fs::path model;
  fs::path adapter;  // empty without lora_model_dir
};

// Throws InputError if base_model is a folder on this machine whose config.json Ballast can't train. It downloads
// nothing. It is meant for ConfigSource::check_model.
void check_local_model(const Config& config);

// Downloads whichever of the model's `parts` are missing. The weights come last, so that a model which can't be trained
// is refused first.
ModelSources fetch_model(const Config& config, hub::Parts parts);

// Reads the model's config.json, and grows the vocabulary for the tokens that the job adds. If the job starts from a
// saved adapter, this also completes the job's config from that adapter.
Architecture describe_model(Config& config, const ModelSources& sources);

// The ids of the tokens that the config adds. Their rows of the embedding and the head start as the mean of the other
// rows, even where the model's files have spare rows for them.
std::vector<int32_t> rows_to_reset(const Architecture& model, const Config& config);

// The ids from rows_to_reset that a saved adapter wasn't trained with, judging by the adapter's own tokenizer. An
// adapter without a tokenizer keeps all its rows.
std::vector<int32_t> adapter_rows_to_reset(const Architecture& model, const Config& config,
                                           const fs::path& adapter_folder);

// Calls prepare_data, and throws InputError if the data has new tokens whose rows the config would leave untrained.
PreparedData prepare_data_for(const Architecture& model, const Config& config, const ModelSources& sources,
                              hub::Lookup lookup = hub::Lookup::latest);

// The model's config, tokenizer and template files, with the changes that the job's config makes to them.
ModelFiles files_to_carry(const Architecture& model, const Config& config, const ModelSources& sources);

}  // namespace ballast
