#pragma once

#include <deque>

#include "trainer/inference/sampling.h"
#include "trainer/step/passes.h"

namespace ballast {

// A prompt, with as much of its answer as there is so far.
struct Question {
  int64_t number;  // among all the ranks' questions
  uint64_t key;    // decides its random draws
  std::vector<int32_t> ids;
  int64_t prompt_tokens = std::ssize(ids);
};

struct Decoding {
  Sampling sampling;
  int64_t max_tokens;
  std::vector<int32_t> stop_ids;
};

// Answers one rank's questions, as many at once as the cache has slots. A question takes a slot as soon as that is
// free, so a long answer doesn't hold up the others.
class Decoder {
 public:
  Decoder(const Job& job, Passes& passes, int64_t rows_at_once, Decoding decoding, std::deque<Question> questions);

  bool is_done() const { return waiting_.empty() && active_.empty(); }
  bool has_overflowed() const { return has_overflowed_; }  // some logit wasn't finite

  // Makes one pass over the model, which reads some new prompts or adds a token to each answer. It returns the
  // questions that this has finished. It is collective, so a rank that is done must go on calling it.
  std::vector<Question> advance();

 private:
  struct Active {
    Question question;
    int64_t slot;
    bool is_cached = false;  // all its tokens but the last are in the cache
    bool is_finished = false;
  };

  void admit();
  void extend(Active& it, std::span<float> logits);

  const Job& job_;
  Passes& passes_;
  int64_t tokens_at_once_;
  Decoding decoding_;
  std::deque<Question> waiting_;
  std::vector<Active> active_;
  std::vector<int64_t> free_slots_;
  bool has_overflowed_ = false;
};

}  // namespace ballast
