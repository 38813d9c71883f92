// Tokenises preference data as TRL's trainers do. Those of ORPO and SimPO add BOS and EOS by other rules than the rest.
#include <nlohmann/json.hpp>

#include "io/data/encoder.h"
#include "io/data/preference_format.h"
#include "io/data/prepared.h"
#include "io/error.h"

namespace ballast {
namespace {

class PreferenceEncoder {
 public:
  PreferenceEncoder(PreferenceFormat format, const DataConfig& data, Tokenizer tokenizer, int64_t vocab_size)
      : format_(std::move(format)),
        tokenizer_(std::move(tokenizer)),
        vocab_size_(vocab_size),
        longest_(longest_kept(data)),
        insists_on_both_(data.preference == Preference::orpo || data.preference == Preference::simpo),
        bos_(tokenizer_.id_of_named("bos_token")),
        eos_(tokenizer_.id_of_named("eos_token")) {
    if (!eos_)
      throw InputError(
          "the tokenizer has no eos_token to end an answer with. Set `special_tokens: {{eos_token: ...}}`.");
  }

  EncodedSample operator()(Fields& record, Account& account) const {
    const JudgedTexts texts = format_.read(record, account);
    std::optional<std::vector<int32_t>> prompt;
    EncodedSample all;
    for (const auto& [whole, is_good] : texts.answers) {
      EncodedSample& sample = all.answers.emplace_back();
      sample.overlong_count = overlong_count({whole}, tokenizer_, longest_);
      if (sample.overlong_count > 0) continue;
      if (!prompt) prompt = started(texts.prompt, texts.is_complete);
      sample.ids = ended(whole, texts.is_complete);
      if (sample.ids.empty()) continue;
      // The prompt's last token may merge with the answer's first, and then belongs to the answer.
      const auto shared = std::ranges::mismatch(*prompt, sample.ids).in1 - prompt->begin();
      if (!whole.starts_with(texts.prompt))
        account.remark(
            "The chat template changes the prompt once an answer follows, so the answer is scored from there");
      sample.labels = sample.ids;
      std::fill_n(sample.labels.begin(), shared, untrained_label);
      sample.labels.front() = is_good ? untrained_label : rejected_mark;
    }
    return all;
  }

 private:
  std::vector<int32_t> started(const std::string& text, bool is_complete) const {
    const std::vector<Token> tokens = tokenizer_.encode(text, !is_complete && !insists_on_both_);
    const bool repeats_bos = tokens.size() > 1 && tokens[0].end == 0 && tokens[0].id == bos_ && tokens[1].id == bos_;
    std::vector<int32_t> ids = ids_of(std::span(tokens).subspan(repeats_bos ? 1 : 0), tokenizer_, vocab_size_);
    if (insists_on_both_ && bos_ && (ids.empty() || ids.front() != bos_)) ids.insert(ids.begin(), checked(*bos_));
    return ids;
  }

  std::vector<int32_t> ended(const std::string& text, bool is_complete) const {
    const std::string& eos = tokenizer_.named_tokens().at("eos_token");
    const bool adds_text = !is_complete && !insists_on_both_ && !text.ends_with(eos);
    std::vector<int32_t> ids = started(adds_text ? text + eos : text, is_complete);
    if (insists_on_both_ && (ids.empty() || ids.back() != eos_)) ids.push_back(checked(*eos_));
    return ids;
  }

  int32_t checked(int32_t id) const { return ids_of(std::array{Token{id, 0, 0}}, tokenizer_, vocab_size_).front(); }

  PreferenceFormat format_;
  Tokenizer tokenizer_;
  int64_t vocab_size_;
  int64_t longest_;
  bool insists_on_both_;  // on BOS and on EOS, whatever the tokenizer and the template add
  std::optional<int32_t> bos_, eos_;
};

}  // namespace

Encoder preference_encoder(const DatasetConfig& dataset, const DataConfig& data, const fs::path& model_folder,
                           const Tokenizer& tokenizer, int64_t vocab_size) {
  return accounting(data.rules,
                    PreferenceEncoder({dataset, data, model_folder, tokenizer}, data, tokenizer, vocab_size));
}

}  // namespace ballast
