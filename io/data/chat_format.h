#pragma once

#include <map>
#include <optional>
#include <string>

#include "io/files.h"
#include "io/jinja/template.h"
#include "io/json.h"

namespace ballast {

// A model's chat template, with the variables that transformers' apply_chat_template gives it. Thread-safe.
class ChatFormat {
 public:
  // Uses `template_text` if it isn't empty, else the folder's own template, and refuses a folder that has none.
  ChatFormat(const fs::path& model_folder, const std::string& template_text);

  // `tools` is null if there are none.
  jinja::Rendered render(const Json& messages, const Json& tools, bool add_generation_prompt) const;

  std::string eos_token() const;  // may be empty

 private:
  std::map<std::string, std::string> special_tokens_;
  std::optional<jinja::Template> default_;
  std::optional<jinja::Template> tool_use_;  // a few models have a second template, for conversations with tools
};

}  // namespace ballast
