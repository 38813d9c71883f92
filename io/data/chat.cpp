#include <algorithm>
#include <array>
#include <set>

#include "io/data/encoder.h"
#include "io/data/prepared.h"
#include "io/data/turns.h"
#include "io/error.h"

namespace ballast {
namespace {

std::vector<jinja::Span> trained_spans(const std::vector<Turn>& turns, TrainOnEos train_on_eos) {
  std::vector<jinja::Span> spans;
  for (const Turn& turn : turns) {
    const bool with_closing =
        train_on_eos == TrainOnEos::last ? &turn == &turns.back() : train_on_eos != TrainOnEos::none;
    const jinja::Span span{turn.trained ? turn.begin : turn.closing, with_closing ? turn.end : turn.closing};
    if (span.begin < span.end) spans.push_back(span);
  }
  return spans;
}

// A token is trained if it has any part of a span, but for a header's token that has only swallowed white space.
void label(std::span<const Token> tokens, std::string_view text, jinja::Span span, std::vector<int32_t>& labels) {
  const auto first = std::ranges::partition_point(
      tokens, [&](const Token& token) { return token.begin < span.begin && token.end <= span.begin; });
  for (auto token = first; token != tokens.end() && token->begin < span.end; ++token) {
    const auto is_blank = [&](size_t begin, size_t end) {
      return without_leading_space(text.substr(begin, end - begin)).empty();
    };
    if (token->begin < span.begin && is_blank(span.begin, token->end) && !is_blank(token->begin, span.begin)) continue;
    labels[token - tokens.begin()] = token->id;
  }
}

class ChatEncoder {
 public:
  ChatEncoder(DatasetConfig dataset, const DataConfig& data, ChatFormat format, Tokenizer tokenizer, int64_t vocab_size)
      : dataset_(std::move(dataset)),
        sequence_len_(data.sequence_len),
        vocab_size_(vocab_size),
        format_(std::move(format)),
        tokenizer_(std::move(tokenizer)) {
    for (const std::string& role : dataset_.roles_to_train) roles_.insert(standard_role(role, dataset_));
    if (!data.train_on_inputs) finder_.emplace(format_, tokenizer_);
  }

  EncodedSample operator()(Json record) const {
    const Conversation conversation = read_conversation(std::move(record), dataset_);
    if (conversation.messages.empty()) return {};
    if (!finder_ && !conversation.unweighted.empty()) {
      throw InputError("a message has `weight: 0`, and train_on_inputs trains them all. Remove one or the other.");
    }
    const jinja::Rendered rendered = format_.render(conversation.messages, conversation.tools, false);
    // The template writes whatever special tokens the model needs, BOS included.
    const std::vector<Token> tokens = tokenizer_.encode(rendered.text, false);
    EncodedSample sample{.ids = ids_of(tokens, tokenizer_, vocab_size_)};
    if (!finder_ || std::ssize(tokens) > sequence_len_) {  // one that is too long is about to be dropped
      sample.labels = sample.ids;
      return sample;
    }
    sample.labels.assign(tokens.size(), untrained_label);
    const std::vector<Turn> turns = turns_of(conversation, rendered);
    for (const jinja::Span span : trained_spans(turns, dataset_.train_on_eos)) {
      label(tokens, rendered.text, span, sample.labels);
    }
    sample.lost_reasoning = std::ranges::any_of(turns, &Turn::lost_reasoning);
    sample.unknown_role = unknown_role_in(conversation);
    return sample;
  }

 private:
  std::string unknown_role_in(const Conversation& conversation) const {
    constexpr std::array usual = {"system", "developer", "user", "assistant", "tool", "ipython"};
    for (const Json& message : conversation.messages) {
      const auto& role = message["role"].get_ref<const std::string&>();
      if (std::ranges::find(usual, role) == usual.end() && !roles_.contains(role)) return fmt::format("{:?}", role);
    }
    return "";
  }

  std::vector<Turn> turns_of(const Conversation& conversation, const jinja::Rendered& rendered) const {
    const bool all_turns = dataset_.train_on_eos == TrainOnEos::all;
    if (!rendered.generation.empty() && !all_turns && roles_.size() == 1 && roles_.contains("assistant") &&
        conversation.unweighted.empty()) {
      return finder_->of_generation(rendered);
    }
    std::vector<bool> trained;
    for (const Json& message : conversation.messages) {
      trained.push_back(roles_.contains(message["role"].get_ref<const std::string&>()));
    }
    for (const size_t index : conversation.unweighted) trained[index] = false;
    return finder_->find(conversation, rendered.text, trained, all_turns);
  }

  DatasetConfig dataset_;
  int64_t sequence_len_;
  int64_t vocab_size_;
  ChatFormat format_;
  Tokenizer tokenizer_;
  std::set<std::string> roles_;
  std::optional<TurnFinder> finder_;  // empty if every token is trained
};

}  // namespace

Encoder chat_encoder(const DatasetConfig& dataset, const DataConfig& data, const fs::path& model_folder,
                     const Tokenizer& tokenizer, int64_t vocab_size) {
  return ChatEncoder(dataset, data, ChatFormat(model_folder, template_for(dataset, data, model_folder), tokenizer),
                     tokenizer, vocab_size);
}

}  // namespace ballast
