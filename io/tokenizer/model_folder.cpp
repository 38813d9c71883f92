// transformers 5 doesn't always run tokenizer.json as it stands. For some values of tokenizer_class it keeps only the
// vocabulary, the merges and the post-processor, and for all of them it adds the tokens that the other files name. A
// model must be trained on the ids that it will be served with, so the same is done here.

#include <algorithm>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>

#include "io/error.h"
#include "io/json.h"
#include "io/tokenizer/description.h"

namespace ballast::tokenizer {
namespace {

enum class Family { as_saved, llama, gpt2, gpt_neox, qwen2 };

constexpr std::array named_token_keys{"bos_token", "eos_token", "unk_token", "sep_token",
                                      "pad_token", "cls_token", "mask_token"};

// A JSON file in the folder. One that is missing reads as empty.
struct Settings {
  fs::path file;
  Json values;

  explicit Settings(fs::path path)
      : file(std::move(path)), values(fs::exists(file) ? read_json_object(file) : Json::object()) {}

  void expect(bool holds, std::string_view key, std::string_view expected) const {
    if (!holds) throw InputError("{}: {} must be {}. Mend it there.", text_of(file), key, expected);
  }

  // A null counts as absent.
  const Json* find(const char* key) const {
    const auto found = values.find(key);
    return found == values.end() || found->is_null() ? nullptr : &*found;
  }
  bool flag_or(const char* key, bool fallback) const {
    const Json* value = find(key);
    expect(value == nullptr || value->is_boolean(), key, "true or false");
    return value != nullptr ? value->get<bool>() : fallback;
  }
  std::string text_or(const char* key, const std::string& fallback) const {
    const Json* value = find(key);
    expect(value == nullptr || value->is_string(), key, "a string");
    return value != nullptr ? value->get<std::string>() : fallback;
  }

  // A token is written as a string, or as an object with its settings.
  AddedToken token(const Json& value, std::string_view key, bool special_by_default) const {
    if (value.is_string()) return {.content = value.get<std::string>(), .special = true};
    expect(value.contains("content") && value["content"].is_string(), key, "a token: a string, or have a \"content\"");
    const auto flag = [&](const char* name, bool fallback) {
      if (!value.contains(name)) return fallback;
      expect(value[name].is_boolean(), fmt::format("{}.{}", key, name), "true or false");
      return value[name].get<bool>();
    };
    const bool special = flag("special", special_by_default);
    return {.content = value["content"].get<std::string>(),
            .special = special,
            .normalized = flag("normalized", !special),
            .lstrip = flag("lstrip", false),
            .rstrip = flag("rstrip", false),
            .single_word = flag("single_word", false)};
  }
};

Family choose_family(const Settings& model, const Settings& config) {
  const std::string model_type = model.text_or("model_type", "");
  const auto is_one_of = [&](std::initializer_list<std::string_view> types) {
    return std::ranges::find(types, model_type) != types.end();
  };
  // For these, the class that the files name is overruled.
  if (is_one_of({"mistral", "ministral", "mixtral", "phi3", "gpt_bigcode", "granite"})) return Family::as_saved;
  if (model_type == "qwen2") return Family::qwen2;

  const Settings& naming = config.find("tokenizer_class") != nullptr ? config : model;
  const std::string stated = naming.text_or("tokenizer_class", "");
  const std::string name = stated.ends_with("Fast") ? stated.substr(0, stated.size() - 4) : stated;
  const bool unnamed = name.empty();
  if (name == "LlamaTokenizer") return Family::llama;
  if (name == "GPT2Tokenizer" || (unnamed && is_one_of({"gpt2", "gptj", "gpt_neo", "phi"}))) return Family::gpt2;
  if (name == "GPTNeoXTokenizer" || (unnamed && model_type == "gpt_neox")) return Family::gpt_neox;
  if (name == "Qwen2Tokenizer" || (unnamed && is_one_of({"qwen2_moe", "qwen3", "qwen3_moe"}))) return Family::qwen2;
  if (unnamed || name == "PreTrainedTokenizer" || name == "TokenizersBackend") return Family::as_saved;
  throw InputError(
      "{}: tokenizer_class {:?} isn't supported. To use tokenizer.json as it stands, set it to "
      "\"PreTrainedTokenizerFast\".",
      text_of(naming.file), stated);
}

void rebuild_as_llama(const Settings& config, Description& description) {
  const std::string mark = "\u2581";
  const bool prefix = config.flag_or("add_prefix_space", true);
  const PrependScheme scheme = config.flag_or("legacy", false) ? PrependScheme::always : PrependScheme::first;
  description.model.options = {.byte_fallback = true};
  description.normalizers.clear();
  description.pre_tokenizers = {pre_tokenizers::metaspace(mark, prefix ? scheme : PrependScheme::never, false)};
  description.decoders = {decoders::replace(Pattern::literal(mark), " "), decoders::byte_fallback(), decoders::fuse(),
                          decoders::strip(" ", prefix ? 1 : 0, 0)};
}

void rebuild_as_byte_level(Family family, const Settings& config, Description& description) {
  description.model.options = {.byte_level = true};
  description.normalizers.clear();
  if (family != Family::gpt2) description.normalizers.push_back(normalizers::unicode(true, false));
  description.pre_tokenizers.clear();
  if (family == Family::qwen2) {
    const Pattern words = Pattern::regex(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|)"
                                         R"( ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)");
    description.pre_tokenizers.push_back(pre_tokenizers::split(words, SplitBehavior::isolated, false));
  }
  description.pre_tokenizers.push_back(
      pre_tokenizers::byte_level(config.flag_or("add_prefix_space", false), family != Family::qwen2));
  description.decoders = {decoders::byte_level()};
  if (family == Family::gpt_neox) description.ids_before = description.ids_after = {};
}

// The token that a class supplies when no file has the key, or none.
std::string_view default_token(Family family, std::string_view key) {
  if (family == Family::as_saved) return "";
  const bool llama = family == Family::llama;
  constexpr std::string_view end = "<|endoftext|>";
  if (key == "eos_token") return llama ? "</s>" : end;
  if (key == "unk_token") return llama ? "<unk>" : end;
  if (key == "bos_token" && family != Family::qwen2) return llama ? "<s>" : end;
  if (key == "pad_token" && family == Family::qwen2) return end;
  return key == "pad_token" && family == Family::gpt_neox ? "<|padding|>" : "";
}

// Special tokens, in the order in which they would get new ids.
struct SpecialTokens {
  std::vector<AddedToken> named;
  std::vector<AddedToken> extra;
};

std::vector<AddedToken> read_named_tokens(Family family, const Settings& config, const Settings* map) {
  std::vector<AddedToken> tokens;
  for (const char* key : named_token_keys) {
    const Settings& source = map != nullptr && map->values.contains(key) ? *map : config;
    if (const Json* value = source.find(key)) {
      tokens.push_back(source.token(*value, key, true));
    } else if (!source.values.contains(key)) {
      tokens.push_back({.content = std::string(default_token(family, key)), .special = true});
    }
  }
  for (const auto& [key, value] : config.values.items()) {
    const bool own_name = key.ends_with("_token") && std::ranges::find(named_token_keys, key) == named_token_keys.end();
    if (own_name && value.is_string()) tokens.push_back(config.token(value, key, true));
  }
  return tokens;
}

SpecialTokens read_special_tokens(Family family, const Settings& config, const Settings* map) {
  SpecialTokens tokens{.named = read_named_tokens(family, config, map)};
  const auto read_list = [&](const Settings& source, const char* key) {
    const Json* list = source.find(key);
    if (list == nullptr) return false;
    source.expect(list->is_structured(), key, "a list of tokens");
    auto& into = list->is_array() ? tokens.extra : tokens.named;
    for (const Json& value : *list) into.push_back(source.token(value, key, true));
    return list->is_array();
  };
  // The newer name of the list hides the older one.
  bool listed = read_list(
      config, config.values.contains("extra_special_tokens") ? "extra_special_tokens" : "additional_special_tokens");
  if (map != nullptr) listed |= read_list(*map, "extra_special_tokens");
  if (map != nullptr && !listed) read_list(*map, "additional_special_tokens");
  return tokens;
}

bool names(const std::vector<AddedToken>& tokens, const std::string& content) {
  return std::ranges::find(tokens, content, &AddedToken::content) != tokens.end();
}

std::map<int32_t, AddedToken> read_added_tokens_decoder(const Settings& config) {
  const Json& listed = config.values["added_tokens_decoder"];
  config.expect(listed.is_object(), "added_tokens_decoder", "an object");
  std::map<int32_t, AddedToken> tokens;
  for (const auto& [key, value] : listed.items()) {
    const std::string place = "added_tokens_decoder." + key;
    int32_t id = -1;
    const char* end = key.data() + key.size();
    config.expect(std::from_chars(key.data(), end, id).ptr == end && id >= 0, place, "listed under its id");
    tokens[id] = config.token(value, place, false);
  }
  return tokens;
}

// Before added_tokens_decoder, added tokens had a file of their own.
std::map<int32_t, AddedToken> read_older_added_tokens(const Settings& listed, const SpecialTokens& special,
                                                      const std::vector<AddedToken>& saved) {
  std::map<int32_t, AddedToken> tokens;
  for (const auto& [content, id] : listed.values.items()) {
    listed.expect(id.is_number_unsigned() && id.get<uint64_t>() <= INT32_MAX, content, "an id");
    const bool is_special = names(special.named, content) || names(special.extra, content);
    tokens[id.get<int32_t>()] = {.content = content, .special = is_special, .normalized = !is_special};
  }
  for (const AddedToken& token : saved) tokens[*token.stated_id] = token;
  return tokens;
}

void add_tokens(const fs::path& folder, Family family, const Settings& config, std::vector<AddedToken>& tokens) {
  const bool modern = config.find("added_tokens_decoder") != nullptr;
  const auto map = modern ? std::nullopt : std::optional(Settings(folder / "special_tokens_map.json"));
  const SpecialTokens special = read_special_tokens(family, config, map ? &*map : nullptr);
  auto listed = modern ? read_added_tokens_decoder(config)
                       : read_older_added_tokens(Settings(folder / "added_tokens.json"), special, tokens);
  if (family != Family::as_saved) tokens.clear();
  for (auto& [id, token] : listed) {
    token.stated_id = id;
    token.special |= names(special.named, token.content);
    tokens.push_back(std::move(token));
  }
  for (const auto* group : {&special.named, &special.extra}) {
    for (const AddedToken& token : *group) {
      if (family == Family::qwen2) {
        tokens.push_back({.content = token.content, .special = true});  // this class resets their settings
      } else if (!names(tokens, token.content)) {
        tokens.push_back(token);
      }
    }
  }
}

}  // namespace

Description read_model_folder(const fs::path& folder) {
  const fs::path file = folder / "tokenizer.json";
  if (std::error_code error; !fs::exists(file, error)) {
    throw InputError(
        "{} has no tokenizer.json. If it has tokenizer.model or vocab.json, transformers can write one: "
        "AutoTokenizer.from_pretrained(folder).save_pretrained(folder).",
        text_of(folder));
  }
  const Settings config(folder / "tokenizer_config.json");
  for (const char* key : {"split_special_tokens", "fix_mistral_regex"}) {
    if (!config.flag_or(key, false)) continue;
    throw InputError("{}: {} isn't supported. Remove it to use tokenizer.json as it stands.", text_of(config.file),
                     key);
  }
  Family family = choose_family(Settings(folder / "config.json"), config);
  Description description = read_tokenizer_json(file);
  // A class for the other kind of vocabulary would give nonsense. transformers exempts such models by their names.
  if ((family == Family::llama) == description.model.options.byte_level) family = Family::as_saved;

  if (family == Family::llama) {
    rebuild_as_llama(config, description);
  } else if (family != Family::as_saved) {
    rebuild_as_byte_level(family, config, description);
  }
  add_tokens(folder, family, config, description.added_tokens);
  return description;
}

}  // namespace ballast::tokenizer
