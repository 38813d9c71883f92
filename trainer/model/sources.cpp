#include "trainer/model/sources.h"

#include <nlohmann/json.hpp>
#include <ranges>

#include "io/data/vocabulary.h"
#include "io/error.h"
#include "io/json.h"
#include "io/tokenizer/tokenizer.h"
#include "trainer/model/adapter.h"
#include "trainer/model/adapter_variants.h"
#include "trainer/model/config_fields.h"
#include "trainer/plan/limits.h"

namespace ballast {
namespace {

bool has_tokenizer(const fs::path& folder) {
  return fs::exists(folder / "tokenizer.json") || fs::exists(folder / "tokenizer.model") ||
         fs::exists(folder / "vocab.json");
}

bool changes_vocabulary(const Config& config) {
  return config.data.tokens != TokenChanges() || config.rounds_vocabulary;
}

// The first token of the data that is one of the `untrained`.
std::optional<int32_t> first_among(const std::set<int32_t>& untrained, const Split& data,
                                   std::span<const int32_t> Sample::* member) {
  for (int64_t index = 0; !untrained.empty() && index < data.sample_count(); ++index) {
    const Sample sample = data.sample(index);
    for (const int32_t id : sample.*member)
      if (id >= *untrained.begin() && untrained.contains(id)) return id;
  }
  return {};
}

}  // namespace

void check_local_model(const Config& config) {
  if (std::error_code missing;
      !config.base_model.empty() && fs::exists(fs::path(config.base_model) / "config.json", missing))
    read_architecture(config.base_model, config.data.sequence_len, config.model_overrides);
}

ModelSources fetch_model(const Config& config, hub::Parts parts) {
  const hub::Parts description = changes_vocabulary(config) ? hub::Parts::tokenizer : hub::Parts::config;
  ModelSources sources{hub::model_folder(config.base_model, config.revision_of_model, description)};
  if (config.lora && !config.lora->start_from.empty()) sources.adapter = hub::adapter_folder(config.lora->start_from);
  if (parts == hub::Parts::config) return sources;
  Config completed = config;
  const Architecture model = describe_model(completed, sources);
  adapter_shapes(model, completed);
  trained_tokens(model, completed);
  saved_modules(model, completed);
  sources.model = hub::model_folder(config.base_model, config.revision_of_model, parts);
  return sources;
}

Architecture describe_model(Config& config, const ModelSources& sources) {
  Architecture model = read_architecture(sources.model, config.data.sequence_len, config.model_overrides);
  if (config.data.rules != Rules::first_release) check_config_fields(sources.model, config);
  // A plan needs only config.json, and a few rows make no difference to it.
  if (has_tokenizer(sources.model)) model.new_tokens = new_tokens(config.data.tokens, sources.model);
  if (!model.new_tokens.empty()) model.grow_vocabulary(model.new_tokens.rbegin()->first + 1);
  if (config.rounds_vocabulary)
    model.grow_vocabulary(round_up(has_tokenizer(sources.model)
                                       ? Tokenizer::of_model(sources.model, config.data.tokens).size()
                                       : model.vocab_size(),
                                   32));
  if (model.design().has_fixed_vocabulary && model.vocab_size() > model.stored_vocab_size())
    throw InputError(
        "{}: this model's embeddings for each layer can't grow, so its vocabulary must stay at {} tokens. "
        "Use tokens that it has, such as its unused ones.",
        text_of(config.file), model.stored_vocab_size());
  if (config.lora) choose_head_name(config.lora->saved_modules, model);
  if (!sources.adapter.empty()) adopt_adapter(config, model, sources.adapter);
  return model;
}

std::vector<int32_t> rows_to_reset(const Architecture& model, const Config& config) {
  if (config.data.rules == Rules::first_release) return {};
  const auto ids = model.new_tokens | std::views::keys;
  return {ids.begin(), ids.end()};
}

std::vector<int32_t> adapter_rows_to_reset(const Architecture& model, const Config& config,
                                           const fs::path& adapter_folder) {
  std::vector<int32_t> ids = rows_to_reset(model, config);
  const bool trains_rows = !config.lora->saved_modules.empty() || !config.lora->trained_tokens.empty();
  if (ids.empty() || !trains_rows || !fs::exists(adapter_folder / "tokenizer.json")) return {};
  const Tokenizer theirs = Tokenizer::of_model(adapter_folder);
  std::erase_if(ids, [&](int32_t id) {
    const std::string& token = model.new_tokens.at(id);
    const std::optional<int32_t> trained_as = theirs.id_of(token);
    if (trained_as && *trained_as != id)
      throw InputError(
          "{}: the added token {:?} gets id {}, and the adapter in {} was trained with it as {}. List the adapter's "
          "tokens first, in its order.",
          text_of(config.file), token, id, text_of(adapter_folder), *trained_as);
    return trained_as.has_value();
  });
  return ids;
}

PreparedData prepare_data_for(const Architecture& model, const Config& config, const ModelSources& sources,
                              hub::Lookup lookup) {
  PreparedData data = prepare_data(config, sources.model, model.vocab_size(), lookup);
  const bool has_rows = config.lora && !config.lora->trained_tokens.empty();
  for (const std::string& module : {model.embedding_module(), model.head_module()}) {
    std::set<int32_t> untrained;
    for (const int32_t id : model.new_tokens | std::views::keys)
      if (!trains_row(model, config, module, id)) untrained.insert(id);
    // A job that names the rows to train may have a token that the model only reads.
    const bool only_as_label = has_rows && module == model.head_module();
    const std::optional<int32_t> id =
        first_among(untrained, data.train, only_as_label ? &Sample::labels : &Sample::ids);
    if (!id) continue;
    throw InputError(
        "{}: the data has the added token {:?}, whose rows of the embedding and the head {} would leave untrained. "
        "Add `{}`{}.",
        text_of(config.file), model.new_tokens.at(*id), config.lora ? "LoRA" : "this job",
        setting_to_train_rows(model, config),
        config.lora
            ? fmt::format(
                  ", or train only its rows with `peft_trainable_token_indices: {{{1}: [{0}], lm_head: [{0}]}}`", *id,
                  model.design().embedding.module)
            : "");
  }
  return data;
}

ModelFiles files_to_carry(const Architecture& model, const Config& config, const ModelSources& sources) {
  ModelFiles files = trained_model_files(config.data, sources.model);
  files.merge(read_model_files(sources.model));
  if (!changes_vocabulary(config) && config.model_overrides.empty()) return files;
  Json changed = overridden_config(sources.model, config.model_overrides);
  const auto text_model_of = [&](Json& all) -> Json& {
    return model.design().other_models.empty() ? all : all["text_config"];
  };
  text_model_of(changed)["vocab_size"] = model.vocab_size();
  // Not pad_token_id, with which transformers would freeze a row that this run has trained.
  for (const std::string name : {"bos_token", "eos_token"}) {
    if (!config.data.tokens.special.contains(name)) continue;
    const int32_t id = *Tokenizer::of_model(sources.model, config.data.tokens).id_of_named(name);
    text_model_of(changed)[name + "_id"] = id;
    changed[name + "_id"] = id;
  }
  files["config.json"] = changed.dump(2) + "\n";
  return files;
}

}  // namespace ballast
