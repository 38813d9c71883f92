#include "io/data/vocabulary.h"

#include "io/data/generation_config.h"
#include "io/error.h"

namespace ballast {

std::map<int32_t, std::string> new_tokens(const TokenChanges& changes, const fs::path& model_folder) {
  if (changes == TokenChanges()) return {};
  throw InputError("{}: its tokenizer can't be changed in this version.", text_of(model_folder));
}

std::map<std::string, std::string> trained_model_files(const DataConfig& data, const fs::path& model_folder) {
  std::map<std::string, std::string> files;
  if (!data.chat_template_jinja.empty()) files["chat_template.jinja"] = data.chat_template_jinja;
  if (std::string text = generation_config(data, model_folder); !text.empty())
    files["generation_config.json"] = std::move(text);
  return files;
}

}  // namespace ballast
