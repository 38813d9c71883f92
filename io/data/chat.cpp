#include <algorithm>

#include "io/data/conversation_audit.h"
#include "io/data/encoder.h"
#include "io/data/prepared.h"
#include "io/data/turn_ends.h"
#include "io/data/white_space.h"
#include "io/error.h"

namespace ballast {
namespace {

// A conversation's tokens, each trained or not.
class Labels {
 public:
  Labels(std::string_view text, std::span<const Token> tokens, std::vector<int32_t>& labels)
      : text_(text), tokens_(tokens), labels_(labels) {}

  // A token is trained if it has any part of a span, but for a header's token that has only swallowed white space.
  void train(jinja::Span span) {
    for (const Token& token : touching(span)) {
      if (token.begin < span.begin && blank(span.begin, token.end) && !blank(token.begin, span.begin)) continue;
      labels_[&token - tokens_.data()] = token.id;
    }
  }

  // A token that has only white space of the span, and more outside it, belongs to its neighbour.
  void exclude(jinja::Span span) {
    for (const Token& token : touching(span)) {
      const bool is_inside = token.begin >= span.begin && token.end <= span.end;
      if (is_inside || !blank(std::max<size_t>(token.begin, span.begin), std::min<size_t>(token.end, span.end))) {
        labels_[&token - tokens_.data()] = untrained_label;
      }
    }
  }

 private:
  std::span<const Token> touching(jinja::Span span) const {
    const auto first = std::ranges::partition_point(
        tokens_, [&](const Token& token) { return token.begin < span.begin && token.end <= span.begin; });
    return {first, std::find_if(first, tokens_.end(), [&](const Token& token) { return token.begin >= span.end; })};
  }

  bool blank(size_t begin, size_t end) const { return is_blank(text_.substr(begin, end - begin)); }

  std::string_view text_;
  std::span<const Token> tokens_;
  std::vector<int32_t>& labels_;
};

// The texts of a message that is otherwise trained, which its marks keep out of training.
std::vector<TurnPart> untrained_parts(const Marks& marks, bool usually, size_t index) {
  std::vector<TurnPart> parts;
  for (const TurnPart& part : marks.parts) {
    if (marks.trains(part, usually)) continue;
    if (part.field == "tool_calls") {
      throw InputError(
          "message {}: its marks train some of it, but not a tool call, which can't be told from the rest. Give the "
          "call a message of its own.",
          index + 1);
    }
    parts.push_back(part);
  }
  return parts;
}

class ChatEncoder {
 public:
  ChatEncoder(DatasetConfig dataset, const DataConfig& data, ChatFormat format, Tokenizer tokenizer, int64_t vocab_size)
      : dataset_(std::move(dataset)),
        default_system_(data.default_system_message),
        sequence_len_(longest_kept(data)),
        vocab_size_(vocab_size),
        format_(std::move(format)),
        tokenizer_(std::move(tokenizer)),
        roles_(dataset_, format_),
        eot_tokens_(data.eot_tokens),
        ends_(dataset_, data, tokenizer_) {
    if (!data.train_on_inputs) finder_.emplace(format_, tokenizer_, eot_tokens_, data.rules);
  }

  EncodedSample operator()(Fields& record, Account& account) const {
    Conversation conversation = read_conversation(record, dataset_, roles_, account);
    if (conversation.messages.empty()) return {};
    add_default_system(conversation, default_system_);
    if (dataset_.trains_last_turn) unmark_earlier_turns(conversation);
    const jinja::Rendered rendered = format_.render(conversation.messages, conversation.tools, false);
    if (const int64_t count = overlong_count({rendered.text}, tokenizer_, sequence_len_))
      return {.overlong_count = count};
    // The template writes whatever special tokens the model needs, BOS included.
    const std::vector<Token> tokens = tokenizer_.encode(rendered.text, false);
    EncodedSample sample{.ids = ids_of(tokens, tokenizer_, vocab_size_)};
    sample.labels = sample.ids;
    if (std::ssize(tokens) > sequence_len_) return sample;  // it is about to be dropped

    Labels labels(rendered.text, tokens, sample.labels);
    if (finder_) {
      std::ranges::fill(sample.labels, untrained_label);
      for (const jinja::Span span : ends_.trained_spans(turns_of(conversation, rendered), tokens, account)) {
        labels.train(span);
      }
      sample.unknown_role = unknown_role_in(conversation);
    } else {
      for (const Turn& turn : untrained_answers(conversation, rendered.text)) labels.exclude({turn.begin, turn.end});
    }
    for (const jinja::Span span : find_parts(format_, conversation, rendered.text, excluded_parts(conversation))) {
      labels.exclude(span);
    }
    audit_conversation(std::move(conversation), dataset_, roles_, format_, account);
    return sample;
  }

 private:
  void unmark_earlier_turns(Conversation& conversation) const {
    Marks* latest = nullptr;
    for (size_t index = 0; index < conversation.marks.size(); ++index) {
      if (!conversation.marks[index].trains_any(roles_.is_trained(conversation.messages[index]["role"]))) continue;
      if (latest != nullptr) *latest = {.turn = false};
      latest = &conversation.marks[index];
    }
  }

  std::string unknown_role_in(const Conversation& conversation) const {
    for (const Json& message : conversation.messages) {
      const auto& role = message["role"].get_ref<const std::string&>();
      if (roles_.is_unknown(role)) return fmt::format("{:?}", role);
    }
    return "";
  }

  bool is_usually_trained(const Json& message) const { return !finder_ || roles_.is_trained(message["role"]); }

  std::vector<Turn> turns_of(const Conversation& conversation, const jinja::Rendered& rendered) const {
    const bool all_turns = ends_.needs_all_turns();
    std::vector<bool> trained;
    bool is_as_usual = true;
    for (size_t index = 0; index < conversation.messages.size(); ++index) {
      const bool usually = is_usually_trained(conversation.messages[index]);
      trained.push_back(conversation.marks[index].trains_any(usually));
      is_as_usual &= trained.back() == usually;
      // Runs that the first release began rely on this, which gives the same labels but for white space.
      is_as_usual &= dataset_.type != DatasetConfig::Type::sharegpt || conversation.marks[index].turn != false;
    }
    if (!rendered.generation.empty() && !all_turns && roles_.trains_only_answers() && is_as_usual) {
      return finder_->of_generation(rendered);
    }
    return finder_->find(conversation, rendered.text, trained, all_turns);
  }

  // For train_on_inputs. The finder is made only here, because data without marks may have a template that it refuses.
  std::vector<Turn> untrained_answers(const Conversation& conversation, std::string_view text) const {
    std::vector<bool> sought(conversation.messages.size());
    for (size_t index = 0; index < sought.size(); ++index) {
      sought[index] =
          conversation.messages[index]["role"] == "assistant" && !conversation.marks[index].trains_any(true);
    }
    if (std::ranges::find(sought, true) == sought.end()) return {};
    return TurnFinder(format_, tokenizer_, eot_tokens_).find(conversation, text, sought, false);
  }

  // What the marks take out of the turns that are labelled so far.
  std::vector<std::vector<TurnPart>> excluded_parts(const Conversation& conversation) const {
    std::vector<std::vector<TurnPart>> parts(conversation.messages.size());
    for (size_t index = 0; index < parts.size(); ++index) {
      const Json& message = conversation.messages[index];
      const Marks& marks = conversation.marks[index];
      const bool usually = is_usually_trained(message);
      if (marks.trains_any(usually)) {
        parts[index] = untrained_parts(marks, usually, index);
      } else if (!finder_ && message["role"] != "assistant") {
        if (!message["content"].is_string()) {
          throw InputError("message {}: train_on_inputs can leave out only a text. Make its content a string.",
                           index + 1);
        }
        parts[index] = {{.field = "content", .end = message["content"].get_ref<const std::string&>().size()}};
      }
    }
    return parts;
  }

  DatasetConfig dataset_;
  std::string default_system_;
  int64_t sequence_len_;
  int64_t vocab_size_;
  ChatFormat format_;
  Tokenizer tokenizer_;
  Roles roles_;
  std::vector<std::string> eot_tokens_;
  TurnEnds ends_;
  std::optional<TurnFinder> finder_;  // empty with train_on_inputs
};

}  // namespace

Encoder chat_encoder(const DatasetConfig& dataset, const DataConfig& data, const fs::path& model_folder,
                     const Tokenizer& tokenizer, int64_t vocab_size) {
  ChatFormat format = format_for(dataset, data, model_folder, tokenizer);
  return accounting(data.rules, ChatEncoder(dataset, data, std::move(format), tokenizer, vocab_size));
}

}  // namespace ballast
