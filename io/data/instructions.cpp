// The formats that need no chat template: an instruction with its response, and plain text. As in Axolotl, a prompt and
// its response are tokenised apart, so no token spans the two.

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "io/data/encoder.h"
#include "io/data/prepared.h"
#include "io/error.h"

namespace ballast {
namespace {

// A text with fields in braces, as for Python's str.format.
class Form {
 public:
  Form(std::string_view key, std::string_view text, const std::vector<std::string_view>& fields) {
    while (!text.empty()) {
      if (text.starts_with("{{") || text.starts_with("}}")) {
        parts_.back().text += text.front();
        text.remove_prefix(2);
      } else if (text.starts_with('{') || text.starts_with('}')) {
        const auto field = std::ranges::find_if(
            fields, [&](std::string_view name) { return text.starts_with(fmt::format("{{{}}}", name)); });
        if (field == fields.end()) {
          throw InputError("the `{}` in a data set's `type` has {:?}. It may use {{{}}}; write other braces twice.",
                           key, text.substr(0, std::min<size_t>(text.find('}'), 40) + 1), fmt::join(fields, "} and {"));
        }
        parts_.back().field = field - fields.begin();
        parts_.emplace_back();
        text.remove_prefix(field->size() + 2);
      } else {
        parts_.back().text += text.front();
        text.remove_prefix(1);
      }
    }
  }

  // `values` are in the order of the fields.
  std::string filled(std::initializer_list<std::string_view> values) const {
    std::string text;
    for (const Part& part : parts_) {
      text += part.text;
      if (part.field) text += std::data(values)[*part.field];
    }
    return text;
  }

  bool uses(size_t field) const {
    return std::ranges::any_of(parts_, [&](const Part& part) { return part.field == field; });
  }

 private:
  struct Part {
    std::string text;
    std::optional<size_t> field;  // the one that follows it
  };

  std::vector<Part> parts_{1};
};

// Null is empty, because that is how a table's empty cell arrives.
std::optional<std::string> text_in(const Json& record, const std::string& key) {
  const auto found = key.empty() ? record.end() : record.find(key);
  if (found == record.end()) return std::nullopt;
  if (found->is_string()) return found->get<std::string>();
  if (found->is_null()) return "";
  if (found->is_number()) return found->dump();
  throw InputError("`{}` is of type {}. Make it a string.", key, found->type_name());
}

std::string required_text(const Json& record, const std::string& key, std::string_view remedy) {
  if (auto text = text_in(record, key)) return *std::move(text);
  throw InputError("the record has no `{}`, only {}. {}", key, keys_of(record), remedy);
}

// Puts BOS and EOS around the parts of a sample.
class TextEncoder {
 public:
  TextEncoder(Tokenizer tokenizer, int64_t vocab_size)
      : tokenizer_(std::move(tokenizer)),
        vocab_size_(vocab_size),
        bos_(tokenizer_.id_of_named("bos_token")),
        eos_(tokenizer_.id_of_named("eos_token")) {
    if (!eos_) {
      throw InputError(
          "the tokenizer has no eos_token to end a sample with. Set `special_tokens: {{eos_token: ...}}`.");
    }
  }

  // With what the tokenizer puts around a text, but for a BOS that the text has already.
  std::vector<Token> start(std::string_view text) const {
    std::vector<Token> tokens = tokenizer_.encode(text, true);
    if (tokens.size() > 1 && tokens[0].end == 0 && tokens[0].id == bos_ && tokens[1].id == bos_) {
      tokens.erase(tokens.begin());
    }
    return tokens;
  }

  std::vector<Token> continuation(std::string_view text) const {
    std::vector<Token> tokens = tokenizer_.encode(text, false);
    if (tokens.size() > 1 && tokens[0].id == bos_) tokens.erase(tokens.begin());
    return tokens;
  }

  std::vector<int32_t> ended(std::vector<Token> tokens) const {
    if (!tokens.empty() && tokens.back().id != eos_) tokens.push_back({*eos_, 0, 0});
    return ids(tokens);
  }

  std::vector<int32_t> ids(const std::vector<Token>& tokens) const { return ids_of(tokens, tokenizer_, vocab_size_); }

 private:
  Tokenizer tokenizer_;
  int64_t vocab_size_;
  std::optional<int32_t> bos_;
  std::optional<int32_t> eos_;
};

std::string either(const std::string& setting, const std::string& fallback) {
  return setting.empty() ? fallback : setting;
}

PromptFormat with_defaults(const PromptFormat& own) {
  // Axolotl would pass over such a format, in silence, for every record that has no input.
  const bool serves_both = !own.format.empty() && !Form("format", own.format, {"instruction", "input"}).uses(1);
  return {.system_prompt = own.system_prompt,
          .system_format = either(own.system_format, "{system}"),
          .field_system = either(own.field_system, "system"),
          .field_instruction = either(own.field_instruction, "instruction"),
          .field_input = either(own.field_input, "input"),
          .field_output = either(own.field_output, "output"),
          .format = either(own.format, "{instruction} {input} "),
          .no_input_format = either(own.no_input_format, serves_both ? own.format : "{instruction} ")};
}

PromptFormat format_of(const DatasetConfig& dataset) {
  if (dataset.type == DatasetConfig::Type::custom) return with_defaults(dataset.prompt);
  const auto prompt = [](std::string_view pairing, std::string_view input) {
    return fmt::format(
        "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
        "\n\n### Instruction:\n{{instruction}}\n\n{}### Response:\n",
        pairing, input);
  };
  const bool dolly = dataset.type == DatasetConfig::Type::dolly;
  return {.field_instruction = "instruction",
          .field_input = dolly ? "context" : "input",
          .field_output = dolly ? "response" : "output",
          .format = dolly ? prompt("", "Input:\n{input}\n\n")
                          : prompt(", paired with an input that provides further context", "### Input:\n{input}\n\n"),
          .no_input_format = prompt("", "")};
}

class InstructionEncoder {
 public:
  InstructionEncoder(const DatasetConfig& dataset, bool train_on_inputs, TextEncoder encoder)
      : format_(format_of(dataset)),
        system_("system_format", format_.system_format, {"system"}),
        with_input_("format", format_.format, {"instruction", "input"}),
        without_input_("no_input_format", format_.no_input_format, {"instruction"}),
        ending_(dataset.type == DatasetConfig::Type::dolly ? "\n\n### End" : ""),
        train_on_inputs_(train_on_inputs),
        encoder_(std::move(encoder)) {}

  EncodedSample operator()(const Json& record) const {
    constexpr std::string_view remedy =
        "Choose the `type` that fits, or make it a mapping with field_instruction, field_output and format.";
    const std::string instruction = required_text(record, format_.field_instruction, remedy);
    const std::string response = required_text(record, format_.field_output, remedy);
    const std::string input = text_in(record, format_.field_input).value_or("");
    const std::string system = text_in(record, format_.field_system).value_or(format_.system_prompt);
    const std::string prompt =
        (system.empty() ? "" : system_.filled({system})) +
        (input.empty() ? without_input_.filled({instruction}) : with_input_.filled({instruction, input}));

    EncodedSample sample{.ids = encoder_.ids(encoder_.start(prompt))};
    const size_t untrained = train_on_inputs_ ? 0 : sample.ids.size();
    if (!response.empty()) {
      const std::vector<int32_t> answer = encoder_.ended(encoder_.continuation(response + ending_));
      sample.ids.insert(sample.ids.end(), answer.begin(), answer.end());
    }
    sample.labels = sample.ids;
    std::fill_n(sample.labels.begin(), untrained, untrained_label);
    return sample;
  }

 private:
  PromptFormat format_;
  Form system_;
  Form with_input_;
  Form without_input_;
  std::string ending_;  // of each response
  bool train_on_inputs_;
  TextEncoder encoder_;
};

}  // namespace

Encoder instruction_encoder(const DatasetConfig& dataset, const DataConfig& data, const Tokenizer& tokenizer,
                            int64_t vocab_size) {
  return InstructionEncoder(dataset, data.train_on_inputs, TextEncoder(tokenizer, vocab_size));
}

Encoder completion_encoder(const DatasetConfig& dataset, const Tokenizer& tokenizer, int64_t vocab_size) {
  return [field = either(dataset.field, "text"), encoder = TextEncoder(tokenizer, vocab_size)](const Json& record) {
    const std::string text = required_text(record, field, "Set `field` to the key of its text.");
    EncodedSample sample{.may_be_cut = true};
    if (!text.empty()) sample.labels = sample.ids = encoder.ended(encoder.start(text));
    return sample;
  };
}

}  // namespace ballast
