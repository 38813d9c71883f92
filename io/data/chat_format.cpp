#include "io/data/chat_format.h"

#include <nlohmann/json.hpp>

#include "io/error.h"

namespace ballast {
namespace {

Json read_if_present(const fs::path& path) { return fs::exists(path) ? read_json_object(path) : Json::object(); }

// What transformers' classes supply where no file names the token.
std::map<std::string, std::string> default_tokens(const Json& config) {
  const auto found = config.find("tokenizer_class");
  const std::string name = found != config.end() && found->is_string() ? found->get<std::string>() : "";
  const std::string end = "<|endoftext|>";
  if (name.starts_with("Llama")) return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
  if (name.starts_with("GPT")) return {{"bos_token", end}, {"eos_token", end}, {"unk_token", end}};
  if (name.starts_with("Qwen2")) return {{"eos_token", end}, {"unk_token", end}, {"pad_token", end}};
  return {};
}

void overlay_tokens(const Json& settings, std::map<std::string, std::string>& tokens) {
  if (!settings.is_object()) return;
  for (const auto& [key, value] : settings.get_ref<const Json::object_t&>()) {
    if (!key.ends_with("_token")) continue;
    const Json& content = value.contains("content") ? value["content"] : value;
    if (content.is_string()) tokens[key] = content.get<std::string>();
    if (content.is_null()) tokens.erase(key);
  }
}

std::map<std::string, std::string> read_special_tokens(const fs::path& folder, const Json& config) {
  std::map<std::string, std::string> tokens = default_tokens(config);
  overlay_tokens(config, tokens);
  if (config.contains("extra_special_tokens")) overlay_tokens(config["extra_special_tokens"], tokens);
  if (!config.contains("added_tokens_decoder")) {
    overlay_tokens(read_if_present(folder / "special_tokens_map.json"), tokens);
  }
  return tokens;
}

// `chat_template` in a JSON file is the default template's text, or a list of names and texts.
std::optional<jinja::Template> template_in(const Json& settings, const fs::path& file, const std::string& name) {
  const auto found = settings.find("chat_template");
  if (found == settings.end() || found->is_null()) return std::nullopt;
  const Json listed = found->is_array() ? *found : Json::array({{{"name", "default"}, {"template", *found}}});
  for (const Json& entry : listed) {
    if (!entry.contains("name") || !entry.contains("template") || !entry["template"].is_string()) {
      throw InputError("{}: chat_template must be a string, or a list of `name` and `template`. Mend it there.",
                       text_of(file));
    }
    if (entry["name"] == name) {
      return jinja::Template(entry["template"].get<std::string>(), "the chat_template in " + text_of(file));
    }
  }
  return std::nullopt;
}

std::optional<jinja::Template> find_template(const fs::path& folder, const Json& config, const std::string& name) {
  const fs::path main_file = folder / "chat_template.jinja";
  const fs::path file = name == "default" ? main_file : folder / "additional_chat_templates" / (name + ".jinja");
  if (fs::exists(file)) return jinja::Template(read_text(file), text_of(file));
  if (fs::exists(main_file)) return std::nullopt;  // it replaces all that the JSON files hold
  if (auto found = template_in(config, folder / "tokenizer_config.json", name)) return found;
  return template_in(read_if_present(folder / "chat_template.json"), folder / "chat_template.json", name);
}

}  // namespace

ChatFormat::ChatFormat(const fs::path& model_folder, const std::string& template_text) {
  const Json config = read_if_present(model_folder / "tokenizer_config.json");
  special_tokens_ = read_special_tokens(model_folder, config);
  if (!template_text.empty()) {
    default_.emplace(template_text, "chat_template_jinja");
    return;
  }
  default_ = find_template(model_folder, config, "default");
  tool_use_ = find_template(model_folder, config, "tool_use");
  if (!default_) {
    throw InputError("the model in {} has no chat template. Use its instruct version, or set chat_template_jinja.",
                     text_of(model_folder));
  }
}

jinja::Rendered ChatFormat::render(const Json& messages, const Json& tools, bool add_generation_prompt) const {
  Json variables = Json::object();
  variables.get_ref<Json::object_t&>().reserve(special_tokens_.size() + 4);  // growing would copy the messages
  for (const auto& [name, token] : special_tokens_) variables[name] = token;
  variables["messages"] = messages;
  variables["tools"] = tools;
  variables["documents"] = nullptr;
  variables["add_generation_prompt"] = add_generation_prompt;
  return (tool_use_ && !tools.is_null() ? tool_use_ : default_)->render(variables);
}

std::string ChatFormat::eos_token() const {
  const auto found = special_tokens_.find("eos_token");
  return found == special_tokens_.end() ? "" : found->second;
}

}  // namespace ballast
