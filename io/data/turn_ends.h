#pragma once

#include <optional>
#include <span>
#include <vector>

#include "io/data/account.h"
#include "io/data/turns.h"

namespace ballast {

// The ids of `eot_tokens`, in their order. Refuses a text that isn't one token.
std::vector<int32_t> eot_ids(const DataConfig& data, const Tokenizer& tokenizer);

// Decides which of the tokens that end turns are trained: `train_on_eos`, `train_on_eot` and `eot_tokens`.
class TurnEnds {
 public:
  // Refuses settings that contradict each other.
  TurnEnds(const DatasetConfig& dataset, const DataConfig& data, const Tokenizer& tokenizer);

  // Whether turns that aren't trained must be located too.
  bool needs_all_turns() const { return on_eos_ == TrainOnEos::all || on_eot_ == TrainOnEos::all; }

  // Whether train_on_eos and train_on_eot differ, and both apply to the EOS token.
  bool both_decide_eos() const { return eos_is_eot_ && on_eos_ != on_eot_; }

  // The trained turns, and the trained ends of any turns.
  std::vector<jinja::Span> trained_spans(const std::vector<Turn>& turns, std::span<const Token> tokens,
                                         Account& account) const;

 private:
  struct Choice {
    bool eot;
    bool eos;
  };

  // Returns whether the turn ends with one of `eot_tokens`. `tokens` stop before the next turn.
  bool add_end(const Turn& turn, Choice trains, std::span<const Token> tokens, std::vector<jinja::Span>& spans) const;

  TrainOnEos on_eos_;
  TrainOnEos on_eot_;
  std::vector<int32_t> listed_;
  std::optional<int32_t> eos_;
  bool eos_is_eot_;
};

}  // namespace ballast
