#include "io/data/formats.h"

#include <algorithm>

#include "io/data/prepared.h"

namespace ballast {

bool needs_tokenizer(const DataConfig& data) {
  return std::ranges::any_of(
      data.datasets, [](const DatasetConfig& dataset) { return dataset.type != DatasetConfig::Type::pretokenized; });
}

std::vector<Encoder> encoders_for(const std::vector<DatasetConfig>& datasets, const DataConfig& data,
                                  const fs::path& model_folder, int64_t vocab_size) {
  std::optional<Tokenizer> tokenizer;
  if (needs_tokenizer(data)) tokenizer = Tokenizer::of_model(model_folder);
  std::vector<Encoder> encoders;
  encoders.reserve(datasets.size());
  for (const DatasetConfig& dataset : datasets) {
    encoders.push_back(dataset.type == DatasetConfig::Type::pretokenized
                           ? pretokenized_encoder(vocab_size)
                           : chat_encoder(dataset, data, model_folder, *tokenizer, vocab_size));
  }
  return encoders;
}

void add_formats(Fingerprint& key, const DataConfig& data, const fs::path& model_folder) {
  for (const DatasetConfig& dataset : data.datasets) {
    key.add(static_cast<int64_t>(dataset.type));
    key.add(dataset.field_messages).add(dataset.field_tools);
    key.add(dataset.message_field_role).add(dataset.message_field_content);
    key.add(static_cast<int64_t>(dataset.train_on_eos)).add(std::ssize(dataset.roles_to_train));
    for (const std::string& role : dataset.roles_to_train) key.add(role);
  }
  if (!needs_tokenizer(data)) return;
  key.add(data.train_on_inputs).add(data.chat_template_jinja);
  for (const char* name :
       {"tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
        "config.json", "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"}) {
    if (fs::exists(model_folder / name)) key.add(name).add_contents(model_folder / name);
  }
}

}  // namespace ballast
