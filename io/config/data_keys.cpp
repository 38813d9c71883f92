// The keys that say what the data is, and how it becomes tokens. One that affects the result writes nothing while it
// has its default, unless it always has, so that the settings of an older checkpoint still match.
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "io/config/keys.h"

namespace ballast::config {
namespace {

using enum Role;
using Kind = Value::Kind;
using Type = DatasetConfig::Type;

constexpr std::array<std::pair<std::string_view, std::string PromptFormat::*>, 17> prompt_members{{
    {"system_prompt", &PromptFormat::system_prompt},
    {"system_format", &PromptFormat::system_format},
    {"field_system", &PromptFormat::field_system},
    {"field_instruction", &PromptFormat::field_instruction},
    {"field_input", &PromptFormat::field_input},
    {"field_output", &PromptFormat::field_output},
    {"format", &PromptFormat::format},
    {"no_input_format", &PromptFormat::no_input_format},
    {"field_prompt", &PromptFormat::field_prompt},
    {"field_chosen", &PromptFormat::field_chosen},
    {"field_rejected", &PromptFormat::field_rejected},
    {"field_completion", &PromptFormat::field_completion},
    {"field_label", &PromptFormat::field_label},
    {"prompt_format", &PromptFormat::prompt_format},
    {"chosen_format", &PromptFormat::chosen_format},
    {"rejected_format", &PromptFormat::rejected_format},
    {"completion_format", &PromptFormat::completion_format},
}};

// A mapping on one line, from values that are YAML already.
std::string flow(const std::map<std::string, std::string>& pairs) {
  std::string all;
  for (const auto& [name, value] : pairs)
    all += fmt::format("{}{}: {}", all.empty() ? "{" : ", ", write_string(name), value);
  return all.empty() ? all : all + "}";
}

PromptFormat read_prompt(const Value& mapping) {
  PromptFormat prompt;
  for (const Value& item : mapping.items) {
    if (item.is(Kind::null) || item.key == "field") continue;  // which Axolotl accepts here, and uses for nothing
    const auto* member = std::ranges::find(prompt_members, item.key, [](const auto& it) { return it.first; });
    if (member == prompt_members.end())
      throw BadValue(
          fmt::format("`{:.60}` is not one of system_prompt, system_format, field_system, field_instruction, "
                      "field_input, field_output, format and no_input_format; nor of those in "
                      "docs/preferences.md.",
                      item.key));
    prompt.*member->second = read_string(item);
  }
  return prompt;
}

struct PreferenceType {
  std::string_view name;
  Type type;
  std::string_view variants;
};

constexpr std::string_view fixed_variants = "default argilla argilla_chat icr intel prompt_pairs ultra";
constexpr auto preference_types = std::to_array<PreferenceType>({
    {"chat_template", Type::chat_template, "default argilla argilla_chat"},
    {"chatml", Type::chatml, fixed_variants},
    {"llama3", Type::llama3, fixed_variants},
    {"passthrough", Type::pretokenized, "default"},
});

// Returns whether the value names a type of preference data, such as `chatml.ultra`.
bool read_preference_type(const Value& value, DatasetConfig& set) {
  const std::string text = lower_case(value.text);
  const size_t dot = text.find('.');
  const auto* found = std::ranges::find(preference_types, text.substr(0, dot), &PreferenceType::name);
  if (found == preference_types.end() || text == "chat_template") return false;
  set.type = found->type;
  set.variant = dot == std::string::npos ? "default" : text.substr(dot + 1);
  if (std::ranges::count(words_of(found->variants), set.variant) == 0)
    reject(value, fmt::format("`{}.` and then one of {}", found->name, fmt::join(words_of(found->variants), ", ")));
  return true;
}

Binding dataset_type(DatasetConfig& set) {
  const Codec<int> named = choice_by_index({"chat_template", "sharegpt", "alpaca", "dolly", "completion"});
  const auto read = [&set, named](const Value& value) {
    if (read_preference_type(value, set)) return;
    if (value.is(Kind::mapping)) set.prompt = read_prompt(value);
    set.type = value.is(Kind::mapping) ? Type::custom : static_cast<Type>(1 + named.read(value));
  };
  const auto write = [&set, named] {
    if (!set.variant.empty())
      return fmt::format("{}.{}", std::ranges::find(preference_types, set.type, &PreferenceType::type)->name,
                         set.variant);
    if (set.type == Type::pretokenized) return std::string();
    if (set.type != Type::custom) return named.write(static_cast<int>(set.type) - 1);
    std::map<std::string, std::string> pairs;
    for (const auto& [name, member] : prompt_members)
      if (!(set.prompt.*member).empty()) pairs[std::string(name)] = write_string(set.prompt.*member);
    return pairs.empty() ? "{}" : flow(pairs);
  };
  return {read, write, named.form + ", a mapping with a `format`, or a type of [preference data](preferences.md#data)"};
}

// Whether there is such a template is for the data's preparation to say.
Codec<std::string> template_name() {
  Codec<std::string> codec = text();
  codec.read = [](const Value& value) { return lower_case(read_string(value)); };
  return codec;
}

// `type: sharegpt` has older spellings.
std::string newer_role(const std::string& role) {
  if (role == "input") return "user";
  return role == "output" ? "assistant" : role;
}

Binding roles(std::map<std::string, std::string>& role_of) {
  const auto read = [&role_of](const Value& value) {
    if (!value.is(Kind::mapping)) reject(value, "a mapping like `{user: [human], assistant: [gpt]}`");
    for (const Value& role : value.items) {
      std::vector<std::string> names;
      if (!role.is(Kind::null)) listed_in(names, text(), "").read(role);
      for (const std::string& name : names)
        if (name != role.key) role_of[name] = newer_role(role.key);
    }
  };
  const auto write = [&role_of] {
    std::map<std::string, std::string> lists;
    for (const auto& [name, role] : role_of) lists[role] += (lists[role].empty() ? "[" : ", ") + write_string(name);
    for (auto& entry : lists) entry.second += "]";
    return flow(lists);
  };
  return {read, write, "mapping like `{user: [human]}`"};
}

// Unlike the role and the content, these have no key of their own.
Binding message_field(std::map<std::string, std::string>& fields, const std::string& name) {
  const auto read = [&fields, name](const Value& value) {
    if (const std::string own = read_string(value); own != name) fields[name] = own;
  };
  return {read, [&fields, name] { return fields.contains(name) ? write_string(fields.at(name)) : ""; }, "name"};
}

Binding special_tokens(TokenChanges& changes) {
  const auto additional = [&changes] { return listed_in(changes.additional_special, text(), ""); };
  const auto read = [&changes, additional](const Value& value) {
    if (!value.is(Kind::mapping)) reject(value, "a mapping like `{pad_token: </s>}`");
    const std::vector<std::string_view> names =
        words_of("bos_token eos_token pad_token unk_token sep_token cls_token mask_token");
    for (const Value& item : value.items) {
      if (item.is(Kind::null)) continue;
      if (item.key == "additional_special_tokens") {
        additional().read(item);
      } else if (std::ranges::count(names, item.key) > 0) {
        changes.special[item.key] = read_string(item);
      } else {
        throw BadValue(
            fmt::format("`{:.60}` is not a special token. Use bos_token, eos_token, pad_token, unk_token or "
                        "additional_special_tokens.",
                        item.key));
      }
    }
  };
  const auto write = [&changes, additional] {
    std::map<std::string, std::string> pairs;
    for (const auto& [name, token] : changes.special) pairs[name] = write_string(token);
    if (!changes.additional_special.empty()) pairs["additional_special_tokens"] = additional().write();
    return flow(pairs);
  };
  return {read, write, "mapping like `{pad_token: </s>}`"};
}

// It writes nothing while the member has its default, which is 0 or the first of an enumeration.
template <typename T>
Binding unless_default(T& member, const Codec<T>& codec) {
  Binding binding = held_in(member, codec);
  binding.write = [&member, write = codec.write] { return member == T() ? "" : write(member); };
  return binding;
}

// The data's own fingerprint covers the keys that say where it is.
void add_source_keys(Keys& keys, DatasetConfig& set) {
  add(keys, "path", honoured, held_in(set.path, data_path()),
      "A file, a folder, a pattern, or a name on the hub. Required.");
  add(keys, "data_files", honoured, listed_in(set.data_files, text(), ""), "Files or patterns within it.");
  add(keys, "ds_type", honoured,
      held_in(set.file_type, choice<DatasetConfig::FileType>({"json jsonl", "csv", "parquet", "text", "arrow"})),
      "The format of the files, if their names don't tell.");
  add(keys, "name", honoured, held_in(set.name, text()), "The subset of a data set that has several.");
  add(keys, "revision", honoured, held_in(set.revision, text()), "Its branch, tag or commit on the hub.");
  add(keys, "split", honoured, held_in(set.split, text()), "Such as `train`, or `train[:20%]`.");
  add(keys, "shards", result, or_neutral(held_in(set.shards, integer(1)), "1"),
      "Deals the records into this many equal parts, by the seed, and uses one.");
  add(keys, "shards_idx", result, held_in(set.shard_index, integer(0)), "That part, counted from 0.");
  add(keys, "weight", result, or_neutral(held_in(set.weight, number({positive.lowest, 1, "above 0, up to 1"})), "1"),
      "Uses only this share of the records, chosen by the seed.");
}

Keys dataset_keys(DatasetConfig& set) {
  Keys keys;
  add_source_keys(keys, set);
  add(keys, "type", result, dataset_type(set), "Without one, records hold `input_ids` and `labels`.");
  add(keys, "field", result, held_in(set.field, text()), "The field with a completion's text, in place of `text`.");
  add(keys, "field_messages", result, held_in(set.field_messages, text()), "The field with a record's turns.");
  add(keys, "field_chosen", result, held_in(set.field_chosen, text()), "The field with a pair's better answer.");
  add(keys, "field_rejected", result, held_in(set.field_rejected, text()), "The field with its worse one.");
  add(keys, "field_tools", result, held_in(set.field_tools, text()), "The field with its tools.");
  add(keys, "message_field_role message_property_mappings.role", result, held_in(set.message_field_role, text()),
      "The field with a turn's speaker.");
  add(keys, "message_field_content message_property_mappings.content", result,
      held_in(set.message_field_content, text()), "The field with a turn's text.");
  for (const std::string_view key : {"message_property_mappings.reasoning_content",
                                     "message_property_mappings.thinking", "message_property_mappings.tool_calls",
                                     "message_property_mappings.tool_call_id", "message_property_mappings.name"}) {
    add(keys, key, result, message_field(set.message_fields, std::string(key.substr(key.find('.') + 1))),
        "What the records call this field of a turn.");
  }
  add(keys, "field_thinking", result, held_in(set.field_thinking, text()),
      "The field with a turn's reasoning, in place of `reasoning_content`.");
  add(keys, "template_thinking_key", result, held_in(set.template_thinking_key, text()),
      "The field in which the template looks for it, such as gpt-oss's `thinking`.");
  add(keys, "split_thinking", result, held_in(set.split_thinking, flag()),
      "Takes an answer's reasoning out of its text, from between tags such as `<think>`.");
  add(keys, "message_field_training", result, held_in(set.message_field_training, text()),
      "The field that says whether a turn is trained.");
  add(keys, "message_field_training_detail", result, held_in(set.message_field_training_detail, text()),
      "The field that says which of its characters are.");
  add(keys, "field_system", result, held_in(set.field_system, text()),
      "The field with a conversation's system prompt, in place of `system`.");
  add(keys, "roles", result, roles(set.role_of), "What the records call each role.");
  add(keys, "roles_to_train", result, listed_in(set.roles_to_train, text(), "[]"), "Whose turns are learnt.");
  add(keys, "turns_to_train", result, unless_default(set.trains_last_turn, choice<bool>({"all", "last"})),
      "`last` learns only the last of those turns in each conversation.");
  add(keys, "train_on_eos", result, held_in(set.train_on_eos, choice<TrainOnEos>({"turn", "all", "last", "none"})),
      "Which end-of-turn tokens are learnt.");
  add(keys, "train_on_eot", result, held_in(set.train_on_eot, choice<TrainOnEos>({"turn", "all", "last", "none"})),
      "Which of the end-of-turn tokens other than EOS are learnt. Follows `train_on_eos`.");
  add(keys, "chat_template_kwargs", result, held_in(set.chat_template_kwargs, free_mapping()),
      "Variables for this data set's template, over the general ones of the same name.");
  add(keys, "drop_system_message", result, held_in(set.drop_system_message, flag()), "Leaves out a first system turn.");
  add(keys, "chat_template conversation", result, held_in(set.chat_template, template_name()),
      "The chat template, by name, for this data set alone.");
  add(keys, "chat_template_jinja", result, held_in(set.chat_template_jinja, template_or_its_file()),
      "The chat template's text, for this data set alone.");
  add_other_keys(keys, Scope::dataset);
  return keys;
}

}  // namespace

void add_data_keys(Keys& keys, Draft& draft) {
  DataConfig& data = draft.config.data;
  add_list(keys, "datasets", data.datasets, dataset_keys, "What to train on. `plan` does without.");
  add_list(keys, "test_datasets", data.test_datasets, dataset_keys, "What to evaluate on, with the same keys.");
  add(keys, "sequence_len", result, held_in(data.sequence_len, integer(2)),
      "Tokens a row. Longer samples are dropped, and longer completions cut into several.");
  add(keys, "excess_length_strategy", result,
      or_neutral(unless_default(data.excess, choice<DataConfig::Excess>({"drop", "truncate", "raise"})), "drop"),
      "`truncate` keeps the start of a longer sample, and `raise` refuses the data.");
  add(keys, "min_sample_len", result, or_neutral(unless_default(data.min_sample_len, integer(0))),
      "Drops the samples that have fewer tokens.");
  add(keys, "dataset_exact_deduplication", result, new_flag(data.deduplicates),
      "Drops a sample whose tokens and labels are those of an earlier one, in any data set.");
  add(keys, "sample_packing", result, held_in(data.sample_packing, flag()), "Fills each row with several samples.");
  add(keys, "sample_packing_sequentially", result, new_flag(data.packs_in_order),
      "Packs the samples in file order. The rows are still shuffled.");
  add(keys, "eval_sample_packing", honoured, held_in(data.eval_sample_packing, flag()),
      "Whether evaluation samples are packed. Follows `sample_packing`.");
  add(keys, "shuffle shuffle_merged_datasets", result, held_in(data.shuffle, flag()), "False keeps file order.");
  add(keys, "val_set_size", result, held_in(data.val_set_size, count_or_share()), "Samples kept for evaluation.");
  add(keys, "train_on_inputs", result, held_in(data.train_on_inputs, flag()), "Learns the prompts too.");
  add(keys, "chat_template", result, held_in(data.chat_template, template_name()),
      "One of Axolotl's, in place of the model's own, which is `tokenizer_default`.");
  add(keys, "chat_template_jinja", result, held_in(data.chat_template_jinja, template_or_its_file()),
      "Replaces the model's own template.");
  add(keys, "chat_template_kwargs", result, held_in(data.chat_template_kwargs, free_mapping()),
      "Variables for the template, such as `{enable_thinking: false}`.");
  add(keys, "default_system_message", result, or_neutral(held_in(data.default_system_message, text())),
      "The system turn of each conversation that has none.");
  add(keys, "eot_tokens", result, listed_in(data.eot_tokens, text(), ""),
      "Tokens that end a turn, beside those found in the template. Each must be one token.");
  add(keys, "special_tokens", result, special_tokens(data.tokens), "Sets them, and adds those that are new.");
  add(keys, "tokens", result, listed_in(data.tokens.added, text(), ""),
      "Adds ordinary tokens. The embeddings grow as needed.");
  add(keys, "dataset_prepared_path", honoured, held_in(data.prepared_path, output_path()),
      "Where prepared data is kept, in place of the user's cache.");
  add(keys, "dataset_num_proc dataset_processes", honoured, held_in(data.processes, integer(1, 4096)),
      "Threads that prepare data; every core if unset.");
}

}  // namespace ballast::config
