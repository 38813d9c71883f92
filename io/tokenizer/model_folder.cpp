// transformers 5 doesn't always run tokenizer.json as it stands. For some values of tokenizer_class it keeps only the
// vocabulary, the merges and the post-processor, and for all of them it adds the tokens that the other files name. A
// model must be trained on the ids that it will be served with, so the same is done here.

#include <algorithm>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>

#include "io/config/config.h"
#include "io/error.h"
#include "io/json.h"
#include "io/tokenizer/description.h"
#include "io/tokenizer/sentencepiece.h"

namespace ballast::tokenizer {
namespace {

enum class Family { as_saved, llama, gemma, gpt2, gpt_neox, qwen2, qwen3_5, cohere };

// Rather than bytes.
bool has_pieces(Family family) { return family == Family::llama || family == Family::gemma; }

bool is_qwen(Family family) { return family == Family::qwen2 || family == Family::qwen3_5; }

constexpr const char* space_mark = "\u2581";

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
  if (is_one_of({"mistral", "mistral3", "ministral", "ministral3", "mixtral", "phi3", "gpt_bigcode", "granite",
                 "granitemoe", "olmo2", "olmo3"}))
    return Family::as_saved;
  if (model_type == "qwen2") return Family::qwen2;

  const Settings& naming = config.find("tokenizer_class") != nullptr ? config : model;
  const std::string stated = naming.text_or("tokenizer_class", "");
  const std::string name = stated.ends_with("Fast") ? stated.substr(0, stated.size() - 4) : stated;
  const bool unnamed = name.empty();
  if (name == "LlamaTokenizer") return Family::llama;
  if (name == "GemmaTokenizer" || (unnamed && is_one_of({"gemma", "gemma2", "gemma3", "gemma3_text"})))
    return Family::gemma;
  if (name == "GPT2Tokenizer" || name == "CodeGenTokenizer" ||
      (unnamed && is_one_of({"gpt2", "gptj", "gpt_neo", "phi"})))
    return Family::gpt2;
  if (name == "GPTNeoXTokenizer" || (unnamed && model_type == "gpt_neox")) return Family::gpt_neox;
  if (name == "Qwen2Tokenizer" || (unnamed && is_one_of({"qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"})))
    return Family::qwen2;
  if (name == "Qwen3_5Tokenizer" || (unnamed && is_one_of({"qwen3_5", "qwen3_5_text", "qwen3_5_moe"})))
    return Family::qwen3_5;
  if (name == "CohereTokenizer" || (unnamed && model_type == "cohere2")) return Family::cohere;
  if (unnamed || name == "PreTrainedTokenizer" || name == "TokenizersBackend") return Family::as_saved;
  throw InputError(
      "{}: tokenizer_class {:?} isn't supported. To use tokenizer.json as it stands, set it to "
      "\"PreTrainedTokenizerFast\".",
      text_of(naming.file), stated);
}

// The classes' steps are spelt as in tokenizer.json, so that a result can be saved with the very ones that were run.
Json replacing(const char* text, const char* replacement) {
  return {{"type", "Replace"}, {"pattern", {{"String", text}}}, {"content", replacement}};
}

Json sequence(const char* key, const std::vector<Json>& steps) { return {{"type", "Sequence"}, {key, steps}}; }

Json byte_level(bool add_prefix_space, bool use_regex) {
  return {
      {"type", "ByteLevel"}, {"add_prefix_space", add_prefix_space}, {"trim_offsets", true}, {"use_regex", use_regex}};
}

std::vector<Json> piece_decoders() {
  return {replacing(space_mark, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}};
}

void rebuild_as_llama(const Settings& config, Description& description) {
  const bool prefix = config.flag_or("add_prefix_space", true);
  const char* scheme = config.flag_or("legacy", false) ? "always" : "first";
  std::vector<Json> decoders = piece_decoders();
  if (prefix) decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  const Json marking{{"type", "Metaspace"},
                     {"replacement", space_mark},
                     {"prepend_scheme", prefix ? scheme : "never"},
                     {"split", false}};
  description.model.options = {.byte_fallback = true};
  replace_steps(Json{{"pre_tokenizer", marking}, {"decoder", sequence("decoders", decoders)}}.dump(), description);
}

// Its class also splits the text at spaces, of which none is left by then.
void rebuild_as_gemma(Description& description) {
  description.model.options = {.byte_fallback = true};
  replace_steps(
      Json{{"normalizer", replacing(" ", space_mark)}, {"decoder", sequence("decoders", piece_decoders())}}.dump(),
      description);
}

void rebuild_as_byte_level(Family family, const Settings& config, Description& description) {
  Json stages{{"pre_tokenizer", byte_level(config.flag_or("add_prefix_space", false), !is_qwen(family))},
              {"decoder", byte_level(true, true)}};
  if (family != Family::gpt2) stages["normalizer"] = {{"type", "NFC"}};
  if (is_qwen(family)) {
    // Qwen3.5 keeps combining marks with their letters.
    const bool marks = family == Family::qwen3_5;
    const std::string words = fmt::format(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{}+|\p{{N}}|)"
                                          R"( ?[^\s\p{{L}}{}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
                                          marks ? R"([\p{L}\p{M}])" : R"(\p{L})", marks ? R"(\p{M})" : "");
    const Json split{{"type", "Split"}, {"pattern", {{"Regex", words}}}, {"behavior", "Isolated"}, {"invert", false}};
    stages["pre_tokenizer"] = sequence("pretokenizers", {split, stages["pre_tokenizer"]});
  } else if (family == Family::cohere) {
    const Json digits{{"type", "Digits"}, {"individual_digits", true}};
    stages["pre_tokenizer"] = sequence("pretokenizers", {digits, stages["pre_tokenizer"]});
  }
  description.model.options = {};
  replace_steps(stages.dump(), description);
  if (family != Family::gpt_neox) return;
  description.ids_before = description.ids_after = {};
  description.stages.erase("post_processor");
}

// Special tokens, in the order in which they would get new ids.
struct SpecialTokens {
  std::vector<AddedToken> named;
  std::vector<AddedToken> extra;
  std::map<std::string, std::string> by_name;

  void add_named(const std::string& name, AddedToken token) {
    if (token.content.empty()) return;
    by_name[name] = token.content;
    named.push_back(std::move(token));
  }
};

// What holds where no settings file has the key.
struct Defaults {
  std::map<std::string, std::string> named;
  std::optional<std::vector<AddedToken>> extra;
};

std::map<std::string, std::string> tokens_of_class(Family family) {
  const std::string end = "<|endoftext|>";
  if (family == Family::as_saved) return {};
  if (family == Family::llama) return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
  if (family == Family::gemma)
    return {{"bos_token", "<bos>"},
            {"eos_token", "<eos>"},
            {"unk_token", "<unk>"},
            {"pad_token", "<pad>"},
            {"mask_token", "<mask>"}};
  if (family == Family::cohere)
    return {{"bos_token", "<BOS_TOKEN>"},  {"eos_token", "<|END_OF_TURN_TOKEN|>"},
            {"unk_token", "<UNK>"},        {"sep_token", "<SEP>"},
            {"pad_token", "<PAD>"},        {"cls_token", "<CLS>"},
            {"mask_token", "<MASK_TOKEN>"}};
  std::map<std::string, std::string> tokens{{"eos_token", end}, {"unk_token", end}};
  tokens[is_qwen(family) ? "pad_token" : "bos_token"] = end;
  if (family == Family::gpt_neox) tokens["pad_token"] = "<|padding|>";
  return tokens;
}

SpecialTokens read_named_tokens(const Defaults& defaults, const Settings& config, const Settings* map) {
  SpecialTokens tokens;
  for (const char* key : named_token_keys) {
    const Settings& source = map != nullptr && map->values.contains(key) ? *map : config;
    if (const Json* value = source.find(key)) {
      tokens.add_named(key, source.token(*value, key, true));
    } else if (!source.values.contains(key) && defaults.named.contains(key)) {
      tokens.add_named(key, {.content = defaults.named.at(key), .special = true});
    }
  }
  for (const Settings* source : {&config, map}) {
    if (source == nullptr) continue;
    for (const auto& [key, value] : source->values.items()) {
      if (!key.ends_with("_token") || std::ranges::find(named_token_keys, key) != named_token_keys.end()) continue;
      if (value.is_string() || value.contains("content")) tokens.add_named(key, source->token(value, key, true));
    }
  }
  return tokens;
}

SpecialTokens read_special_tokens(const Defaults& defaults, const Settings& config, const Settings* map) {
  SpecialTokens tokens = read_named_tokens(defaults, config, map);
  const auto read_list = [&](const Settings& source, const char* key) {
    const Json* list = source.find(key);
    if (list == nullptr) return false;
    source.expect(list->is_structured(), key, "a list of tokens");
    for (const auto& [name, value] : list->items()) {
      if (list->is_array()) tokens.extra.push_back(source.token(value, key, true));
      if (list->is_object()) tokens.add_named(name, source.token(value, key, true));
    }
    return list->is_array();
  };
  // The newer name of the list hides the older one.
  bool listed = read_list(
      config, config.values.contains("extra_special_tokens") ? "extra_special_tokens" : "additional_special_tokens");
  if (map != nullptr) listed |= read_list(*map, "extra_special_tokens");
  if (!listed && defaults.extra) tokens.extra = *defaults.extra;
  if (!listed && !defaults.extra && map != nullptr) read_list(*map, "additional_special_tokens");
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

void add_tokens(Family family, const Defaults& defaults, const Settings& config, Description& description) {
  const fs::path folder = config.file.parent_path();
  std::vector<AddedToken>& tokens = description.added_tokens;
  const bool modern = config.find("added_tokens_decoder") != nullptr;
  const auto map = modern ? std::nullopt : std::optional(Settings(folder / "special_tokens_map.json"));
  const SpecialTokens special = read_special_tokens(defaults, config, map ? &*map : nullptr);
  description.named_tokens = special.by_name;
  for (const AddedToken& token : special.extra) description.extra_tokens.push_back(token.content);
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

// In the order in which Axolotl gives them ids.
void apply_changes(const TokenChanges& changes, Description& description) {
  const auto add = [&](const std::string& content, bool special) {
    if (content.empty() || !is_utf8(content)) {
      throw InputError("special_tokens or tokens has {:?}, which can't be a token. Remove it.", content);
    }
    description.added_tokens.push_back({.content = content, .special = special, .from_config = true});
  };
  for (const auto& [name, content] : changes.special) {
    add(content, true);
    description.named_tokens[name] = content;
  }
  for (const std::string& content : changes.added) add(content, false);
  for (const std::string& content : changes.additional_special) add(content, true);
  if (!changes.additional_special.empty()) description.extra_tokens = changes.additional_special;
}

// Models reserve pieces, to which their settings give a text later.
void rename_pieces(const std::map<int32_t, AddedToken>& listed, BpeDescription& model) {
  auto& pieces = model.vocabulary;
  for (const auto& [id, token] : listed) {
    if (id >= std::ssize(pieces) || pieces[id].first == token.content) continue;
    const auto texts = std::views::keys(pieces);
    if (std::ranges::find(texts, token.content) == texts.end()) pieces[id].first = token.content;
  }
}

// With no class of its own, transformers only marks the spaces, and puts none before the text.
Description convert_sentencepiece(const fs::path& file, Family family, const Settings& config, Defaults& defaults) {
  SentencePieceModel source = read_sentencepiece(file);
  defaults.extra = std::move(source.symbols);
  Description description{.file = file, .model = std::move(source.model)};
  if (family == Family::llama) return description;
  if (family != Family::as_saved || source.has_character_map) {
    throw InputError("{} can't be converted, because of its {}. Fetch the model's tokenizer.json.", text_of(file),
                     source.has_character_map ? "normaliser" : "tokenizer_class");
  }
  defaults.named = std::move(source.named_tokens);
  rename_pieces(config.find("added_tokens_decoder") != nullptr
                    ? read_added_tokens_decoder(config)
                    : read_older_added_tokens(Settings(file.parent_path() / "added_tokens.json"), {}, {}),
                description.model);
  const Json stages{{"normalizer", replacing(" ", space_mark)}, {"decoder", sequence("decoders", piece_decoders())}};
  replace_steps(stages.dump(), description);
  return description;
}

// For a folder that has no tokenizer.json.
Description convert_older_files(const fs::path& folder, Family family, const Settings& config, Defaults& defaults) {
  Description description;
  if (family != Family::as_saved && !has_pieces(family) && fs::exists(folder / "vocab.json")) {
    description = {.file = folder / "vocab.json", .model = read_vocabulary_and_merges(folder)};
  } else if (fs::exists(folder / "tokenizer.model")) {
    description = convert_sentencepiece(folder / "tokenizer.model", family, config, defaults);
  } else {
    throw InputError(
        "{} has no tokenizer.json or tokenizer.model, nor vocab.json with a tokenizer_class that reads it. Copy the "
        "model's tokenizer there: data in text, special_tokens and tokens all need it.",
        text_of(folder));
  }
  description.adds_bos = config.flag_or("add_bos_token", false);
  description.adds_eos = config.flag_or("add_eos_token", false);
  return description;
}

}  // namespace

Description read_model_folder(const fs::path& folder, const TokenChanges& changes) {
  const Settings config(folder / "tokenizer_config.json");
  for (const char* key : {"split_special_tokens", "fix_mistral_regex"}) {
    if (!config.flag_or(key, false)) continue;
    throw InputError("{}: {} isn't supported. Remove it to use tokenizer.json as it stands.", text_of(config.file),
                     key);
  }
  Family family = choose_family(Settings(folder / "config.json"), config);
  Defaults defaults{.named = tokens_of_class(family)};
  const fs::path file = folder / "tokenizer.json";
  Description description =
      fs::exists(file) ? read_tokenizer_json(file) : convert_older_files(folder, family, config, defaults);
  // A class for the other kind of vocabulary would give nonsense. transformers exempts such models by their names.
  if (family != Family::as_saved && has_pieces(family) == description.model.options.byte_level) {
    family = Family::as_saved;
    defaults = {};
  }

  if (family == Family::llama) {
    rebuild_as_llama(config, description);
  } else if (family == Family::gemma) {
    rebuild_as_gemma(description);
  } else if (family != Family::as_saved) {
    rebuild_as_byte_level(family, config, description);
  }
  add_tokens(family, defaults, config, description);
  apply_changes(changes, description);
  return description;
}

}  // namespace ballast::tokenizer
