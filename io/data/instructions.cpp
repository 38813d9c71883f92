// The formats that need no chat template: an instruction with its response, and plain text. As in Axolotl, a prompt and
// its response are tokenised apart, so no token spans the two.

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "io/data/audit.h"
#include "io/data/encoder.h"
#include "io/data/form.h"
#include "io/data/prepared.h"
#include "io/error.h"

namespace ballast {
namespace {

std::string required_text(Fields& record, const std::string& key, std::string_view remedy, Account& account) {
  return text_in(record.take_required(key, remedy), key, account);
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
    if (repeats_bos(tokens)) tokens.erase(tokens.begin());
    return tokens;
  }

  // The ids of ended(start(text)), a few thousand at a time.
  void encode_whole(std::string_view text, const IdSink& take) const {
    std::optional<int32_t> last;
    tokenizer_.encode_in_parts(text, true, [&](std::span<const Token> tokens) {
      take(ids(tokens.subspan(!last && repeats_bos(tokens) ? 1 : 0)));
      last = tokens.back().id;
    });
    if (last && last != eos_) take(ids(std::array{Token{*eos_, 0, 0}}));
  }

  const Tokenizer& tokenizer() const { return tokenizer_; }

  std::vector<Token> continuation(std::string_view text) const {
    std::vector<Token> tokens = tokenizer_.encode(text, false);
    if (tokens.size() > 1 && tokens[0].id == bos_) tokens.erase(tokens.begin());
    return tokens;
  }

  std::vector<int32_t> ended(std::vector<Token> tokens) const {
    if (!tokens.empty() && tokens.back().id != eos_) tokens.push_back({*eos_, 0, 0});
    return ids(tokens);
  }

  std::vector<int32_t> ids(std::span<const Token> tokens) const { return ids_of(tokens, tokenizer_, vocab_size_); }

 private:
  bool repeats_bos(std::span<const Token> tokens) const {
    return tokens.size() > 1 && tokens[0].end == 0 && tokens[0].id == bos_ && tokens[1].id == bos_;
  }

  Tokenizer tokenizer_;
  int64_t vocab_size_;
  std::optional<int32_t> bos_;
  std::optional<int32_t> eos_;
};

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
  InstructionEncoder(const DatasetConfig& dataset, const DataConfig& data, TextEncoder encoder)
      : format_(format_of(dataset)),
        system_("system_format", format_.system_format, {"system"}),
        with_input_("format", format_.format, {"instruction", "input"}),
        without_input_("no_input_format", format_.no_input_format, {"instruction"}),
        ending_(dataset.type == DatasetConfig::Type::dolly ? "\n\n### End" : ""),
        usual_input_(dataset.type == DatasetConfig::Type::dolly ? "context" : "input"),
        has_lone_format_(!dataset.prompt.format.empty() && dataset.prompt.no_input_format.empty() &&
                         with_input_.uses(1)),
        train_on_inputs_(data.train_on_inputs),
        sequence_len_(longest_kept(data)),
        encoder_(std::move(encoder)) {}

  EncodedSample operator()(Fields& record, Account& account) const {
    constexpr std::string_view remedy =
        "Choose the `type` that fits, or make it a mapping with field_instruction, field_output and format.";
    Texts texts{.instruction = required_text(record, format_.field_instruction, remedy, account),
                .system = format_.system_prompt};
    const std::string response = required_text(record, format_.field_output, remedy, account);
    if (Json* input = record.take_named("field_input", format_.field_input, usual_input_)) {
      texts.input = text_in(*input, format_.field_input, account);
    }
    if (Json* system = format_.field_system.empty()
                           ? nullptr
                           : record.take_named("field_system", format_.field_system, "system")) {
      const bool keeps_prompt = system->is_null() && !format_.system_prompt.empty() &&
                                account.corrects("use system_prompt where the field is null");
      if (!keeps_prompt) texts.system = text_in(*system, format_.field_system, account);
      if (texts.system.get<std::string_view>().empty() && !format_.system_prompt.empty())
        account.remark("An empty system field takes the place of system_prompt");
    }
    if (has_lone_format_ && texts.input.get<std::string_view>().empty()) {
      account.remark("For want of an input and a no_input_format, the instruction stands without the `format`");
    }

    const std::string prompt = prompt_of(texts);
    if (const int64_t count = overlong_count({prompt, response}, encoder_.tokenizer(), sequence_len_))
      return {.overlong_count = count};
    EncodedSample sample{.ids = encoder_.ids(encoder_.start(prompt))};
    audit(std::move(texts), account);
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
  struct Texts {  // of a prompt; each is a string
    Json instruction;
    Json input = "";
    Json system;
  };

  std::string prompt_of(const Texts& texts) const {
    const auto instruction = texts.instruction.get<std::string_view>();
    const auto input = texts.input.get<std::string_view>();
    const auto system = texts.system.get<std::string_view>();
    return (system.empty() ? "" : system_.filled({system})) +
           (input.empty() ? without_input_.filled({instruction}) : with_input_.filled({instruction, input}));
  }

  void audit(Texts texts, Account& account) const {
    Audit audit;
    audit.add_all(texts.instruction, {fmt::format("the field `{}`", format_.field_instruction)});
    audit.add_all(texts.input, {fmt::format("the field `{}`", format_.field_input)});
    audit.add_all(texts.system, {"the system prompt"});
    std::move(audit).check([&] { return prompt_of(texts); }, "format", account);
  }

  PromptFormat format_;
  Form system_;
  Form with_input_;
  Form without_input_;
  std::string ending_;  // of each response
  std::string usual_input_;
  bool has_lone_format_;  // it needs an input, and the config has none for records without one
  bool train_on_inputs_;
  int64_t sequence_len_;
  TextEncoder encoder_;
};

}  // namespace

Encoder instruction_encoder(const DatasetConfig& dataset, const DataConfig& data, const Tokenizer& tokenizer,
                            int64_t vocab_size) {
  return accounting(data.rules, InstructionEncoder(dataset, data, TextEncoder(tokenizer, vocab_size)));
}

Encoder completion_encoder(const DatasetConfig& dataset, Rules rules, const Tokenizer& tokenizer, int64_t vocab_size) {
  const TextEncoder encoder(tokenizer, vocab_size);
  return accounting(rules, [field = either(dataset.field, "text"), encoder](Fields& record, Account& account) {
    std::string text = required_text(record, field, "Set `field` to the key of its text.", account);
    if (text.empty()) return EncodedSample();
    // A huge text is tokenised as it is stored, which only one thread does at a time.
    constexpr size_t huge_bytes = size_t{4} << 20;
    if (text.size() > huge_bytes) {
      return EncodedSample{
          .plain_text = [encoder, text = std::move(text)](const IdSink& take) { encoder.encode_whole(text, take); }};
    }
    std::vector<int32_t> ids;
    encoder.encode_whole(text, [&](std::span<const int32_t> part) { ids.insert(ids.end(), part.begin(), part.end()); });
    return EncodedSample{.plain_text = [ids = std::move(ids)](const IdSink& take) { take(ids); }};
  });
}

}  // namespace ballast
