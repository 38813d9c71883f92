// Each of transformers' tokenizer classes changes tokenizer.json as it loads it, and differently in releases 4 and 5.
// So a result names the one class that changes nothing, and its tokenizer.json holds what the base's class made of it.

#include "io/tokenizer/standalone.h"

#include <algorithm>

#include "io/config/config.h"
#include "io/error.h"
#include "io/log.h"
#include "io/tokenizer/added_token_lists.h"
#include "io/tokenizer/sentencepiece.h"
#include "io/tokenizer/tokenizer.h"

namespace ballast::tokenizer {
namespace {

using Files = std::map<std::string, std::string>;

// The tokenizer that was run, with its added tokens under the ids that they got.
struct Trained {
  Tokenizer tokenizer;
  Description description;
  std::map<int32_t, AddedToken> added;

  explicit Trained(const fs::path& folder)
      : tokenizer(Tokenizer::of_model(folder)), description(read_model_folder(folder, {})) {
    for (const AddedToken& token : description.added_tokens)
      if (!token.content.empty()) added[tokenizer.id_of(token.content).value()] = token;
  }

  std::vector<int32_t> ids_of_named(const std::string& name) const {
    const auto id = tokenizer.id_of_named(name);
    return id ? std::vector{*id} : std::vector<int32_t>();
  }
  std::vector<int32_t> ids_before() const {
    return description.adds_bos ? ids_of_named("bos_token") : description.ids_before;
  }
  std::vector<int32_t> ids_after() const {
    return description.adds_eos ? ids_of_named("eos_token") : description.ids_after;
  }
};

std::string json_text(const std::string& text) { return Json(text).dump(); }

// Only a tokenizer that had no tokenizer.json needs one made, and that adds at most its BOS and its EOS.
Json new_post_processor(const Trained& trained) {
  Json special = Json::object();
  const auto around = [&](const char* text, int type) {
    Json items = Json::array();
    const auto add = [&](const std::vector<int32_t>& ids) {
      for (const int32_t id : ids) {
        const std::string& token = trained.added.at(id).content;
        items.push_back({{"SpecialToken", {{"id", token}, {"type_id", type}}}});
        special[token] = {{"id", token}, {"ids", Json::array({id})}, {"tokens", Json::array({token})}};
      }
    };
    add(trained.ids_before());
    items.push_back({{"Sequence", {{"id", text}, {"type_id", type}}}});
    add(trained.ids_after());
    return items;
  };
  const Json single = around("A", 0);
  Json pair = single;
  for (const Json& item : around("B", 1)) pair.push_back(item);
  return {{"type", "TemplateProcessing"}, {"single", single}, {"pair", pair}, {"special_tokens", special}};
}

// The two long lists are written as text, as a Json object takes quadratic time to fill.
void append_model(const BpeDescription& model, std::string& text) {
  const BpeOptions& options = model.options;
  text += fmt::format(R"({{"type":"BPE","dropout":null,"unk_token":{},"continuing_subword_prefix":null,)"
                      R"("end_of_word_suffix":null,"fuse_unk":{},"byte_fallback":{},"ignore_merges":{},"vocab":{{)",
                      options.unk_token ? json_text(*options.unk_token) : "null", options.fuse_unk,
                      options.byte_fallback, options.ignore_merges);
  const char* separator = "\n";
  for (const auto& [token, id] : model.vocabulary)
    text += fmt::format("{}{}:{}", std::exchange(separator, ",\n"), json_text(token), id);
  text += "},\n\"merges\":[";
  // Every release of `tokenizers` reads "a b", but takes any other space for the gap, and "#version" for a comment.
  const bool as_pairs = std::ranges::any_of(model.merges, [](const auto& merge) {
    return (merge.first + merge.second).find(' ') != std::string::npos || merge.first.starts_with("#version");
  });
  separator = "\n";
  for (const auto& [left, right] : model.merges) {
    text += std::exchange(separator, ",\n");
    text += as_pairs ? fmt::format("[{},{}]", json_text(left), json_text(right))
                     : json_text(fmt::format("{} {}", left, right));
  }
  text += "]}";
}

std::string tokenizer_json(const Trained& trained) {
  std::map<std::string, std::string> stages = trained.description.stages;
  if (!stages.contains("post_processor")) stages["post_processor"] = new_post_processor(trained).dump();
  std::string text = fmt::format("{{\"version\":\"1.0\",\"truncation\":null,\"padding\":null,\n\"added_tokens\":{},\n",
                                 AddedTokenLists(trained.added).listed.dump(2));
  for (const auto& [key, stage] : stages) text += fmt::format("\"{}\":{},\n", key, stage);
  text += "\"model\":";
  append_model(trained.description.model, text);
  text += "}\n";
  return text;
}

Json special_tokens(const Description& description) {
  Json tokens = description.named_tokens;
  if (!description.extra_tokens.empty()) tokens["additional_special_tokens"] = description.extra_tokens;
  return tokens;
}

void name_special_tokens(const Description& description, Json& config) {
  std::map<std::string, std::string> other_names = description.named_tokens;
  for (const char* key : named_token_keys) {
    config.erase(key);
    other_names.erase(key);
  }
  for (const char* key : {"additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens"})
    config.erase(key);
  // transformers 5 gives a Qwen2 model its class whatever is named, and with it tokens for the keys that are absent.
  for (const char* key : {"bos_token", "eos_token", "unk_token", "pad_token"}) config[key] = nullptr;
  config.update(special_tokens(description));
  if (!other_names.empty()) config["extra_special_tokens"] = other_names;  // from here, 4.56 shows them to a template
}

Json tokenizer_config(const Trained& trained, Json config) {
  const Json former_class = config.value("tokenizer_class", Json());
  for (const char* pads_left : {"LlamaTokenizer", "LlamaTokenizerFast", "GemmaTokenizer", "GemmaTokenizerFast",
                                "CohereTokenizer", "CohereTokenizerFast"})
    if (former_class == pads_left) config.emplace("padding_side", "left");
  config["tokenizer_class"] = "PreTrainedTokenizerFast";
  config["model_input_names"] = {"input_ids", "attention_mask"};  // 4.56 adds token_type_ids, which generate() refuses
  config.erase("from_slow");
  config["added_tokens_decoder"] = AddedTokenLists(trained.added).by_id;
  name_special_tokens(trained.description, config);

  // transformers 4.56 overwrites the file's setting with this one.
  const Json first_step = Json::parse(trained.description.stages.at("pre_tokenizer"));
  if (first_step.contains("add_prefix_space")) config["add_prefix_space"] = first_step["add_prefix_space"];
  // llama.cpp goes by these two.
  const auto state = [&](const std::string& name, const std::vector<int32_t>& ids) {
    config["add_" + name] = !ids.empty();
    if (!ids.empty() && ids != trained.ids_of_named(name)) config.erase("add_" + name);
  };
  state("bos_token", trained.ids_before());
  state("eos_token", trained.ids_after());
  return config;
}

// Added tokens don't count: the other files list them, and may give a reserved piece another text.
bool has_trained_vocabulary(const BpeDescription& other, const Trained& trained) {
  const auto is_ordinary = [&](const auto& entry) { return !trained.added.contains(entry.second); };
  const auto agrees = [&](const auto& entry) {
    return !is_ordinary(entry) || trained.tokenizer.id_of(entry.first) == entry.second;
  };
  const BpeDescription& model = trained.description.model;
  return other.options.byte_level == model.options.byte_level && std::ranges::all_of(other.vocabulary, agrees) &&
         std::ranges::count_if(other.vocabulary, is_ordinary) == std::ranges::count_if(model.vocabulary, is_ordinary);
}

// llama.cpp prefers tokenizer.model to tokenizer.json, so one that was left over from another vocabulary does harm.
void drop_untrue_vocabularies(const fs::path& folder, const Trained& trained, Files& files) {
  const auto keep_if = [&](std::initializer_list<const char*> names, const auto& is_true) {
    const auto present = std::ranges::count_if(names, [&](const char* name) { return files.contains(name); });
    if (present == 0) return;
    bool kept = false;
    try {
      kept = present == std::ssize(names) && is_true();
    } catch (const InputError&) {
      kept = false;  // it is damaged, or of another kind
    }
    if (kept) return;
    for (const char* name : names) {
      if (files.erase(name) > 0)
        log::info("The result leaves out the base model's {}, which isn't the vocabulary that was trained with.", name);
    }
  };
  keep_if({"tokenizer.model"},
          [&] { return has_trained_vocabulary(read_sentencepiece(folder / "tokenizer.model").model, trained); });
  keep_if({"vocab.json", "merges.txt"}, [&] {
    const BpeDescription other = read_vocabulary_and_merges(folder);
    return other.merges == trained.description.model.merges && has_trained_vocabulary(other, trained);
  });
}

// The older vocabularies end before these.
std::string added_tokens_json(const Trained& trained) {
  std::map<int32_t, AddedToken> beyond = trained.added;
  for (const auto& [token, id] : trained.description.model.vocabulary) beyond.erase(id);
  return beyond.empty() ? "" : AddedTokenLists(beyond).ids.dump(2) + "\n";
}

Json object_in(const fs::path& file) { return fs::exists(file) ? read_json_object(file) : Json::object(); }

}  // namespace

void make_standalone(const fs::path& folder, Files& files) {
  const Trained trained(folder);
  if (!trained.description.model.options.byte_level &&
      object_in(folder / "config.json").value("model_type", Json()) == "qwen2") {
    log::warning(
        "The AutoTokenizer of transformers 5 misreads the tokenizer of a qwen2 model that isn't byte-level. Load the "
        "result's with PreTrainedTokenizerFast.");
  }
  files["tokenizer_config.json"] =
      tokenizer_config(trained, object_in(folder / "tokenizer_config.json")).dump(2) + "\n";
  files["tokenizer.json"] = tokenizer_json(trained);
  if (files.contains("special_tokens_map.json"))
    files["special_tokens_map.json"] = special_tokens(trained.description).dump(2) + "\n";
  drop_untrue_vocabularies(folder, trained, files);
  const bool had_list = files.erase("added_tokens.json") > 0;
  if (!had_list && !files.contains("tokenizer.model") && !files.contains("vocab.json")) return;
  if (std::string list = added_tokens_json(trained); !list.empty()) files["added_tokens.json"] = std::move(list);
}

}  // namespace ballast::tokenizer
