#include "io/data/vocabulary.h"

#include <algorithm>

#include "io/data/chat_format.h"
#include "io/data/conversation.h"
#include "io/data/generation_config.h"

namespace ballast {
namespace {

// The config's template, unless every conversation was trained with another: then that of the first. Empty for the
// model's own.
std::string trained_template(const DataConfig& data, const fs::path& model_folder) {
  std::string general = template_for({}, data, model_folder).text;
  std::vector<std::string> used;
  for (const DatasetConfig& dataset : data.datasets)
    if (may_hold_conversations(dataset, data, model_folder))
      used.push_back(template_for(dataset, data, model_folder).text);
  if (used.empty() || std::ranges::count(used, general) > 0) return general;
  return used.front();
}

}  // namespace

std::map<int32_t, std::string> new_tokens(const TokenChanges& changes, const fs::path& model_folder) {
  if (changes == TokenChanges()) return {};
  return Tokenizer::of_model(model_folder, changes).new_tokens();
}

std::map<std::string, std::string> trained_model_files(const DataConfig& data, const fs::path& model_folder) {
  std::map<std::string, std::string> files;
  if (data.tokens != TokenChanges()) files = Tokenizer::of_model(model_folder, data.tokens).changed_files();
  if (const std::string text = trained_template(data, model_folder); !text.empty()) {
    files["chat_template.jinja"] = text;
    std::error_code absent;
    for (const fs::path& named : fs::directory_iterator(model_folder / "additional_chat_templates", absent))
      if (named.extension() == ".jinja") files[named.lexically_relative(model_folder)] = text;
  }
  if (std::string text = generation_config(data, model_folder); !text.empty())
    files["generation_config.json"] = std::move(text);
  return files;
}

}  // namespace ballast
