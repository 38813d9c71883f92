#include "trainer/inference/decoder.h"

#include <cmath>
#include <numeric>

#include "io/random.h"
#include "trainer/kernels/vector_math.h"

namespace ballast {

Decoder::Decoder(const Job& job, Passes& passes, int64_t rows_at_once, Decoding decoding,
                 std::deque<Question> questions)
    : job_(job),
      passes_(passes),
      tokens_at_once_(rows_at_once * job.config.data.sequence_len),
      decoding_(std::move(decoding)),
      waiting_(std::move(questions)),
      free_slots_(static_cast<size_t>(job.inference.value().cache_slots)) {
  std::iota(free_slots_.begin(), free_slots_.end(), 0);
}

// A pass that reads prompts makes all the answers wait, so it isn't made for each single slot.
void Decoder::admit() {
  if (free_slots_.size() * 8 < active_.size()) return;
  for (; !free_slots_.empty() && !waiting_.empty(); free_slots_.pop_back(), waiting_.pop_front())
    active_.push_back({std::move(waiting_.front()), free_slots_.back()});
}

void Decoder::extend(Active& it, std::span<float> logits) {
  if (const float cap = job_.model.head().cap(); cap > 0)
    vector::cap(logits.data(), cap, logits.data(), std::ssize(logits));
  if (!std::isfinite(vector::sum(logits.data(), std::ssize(logits)))) {
    has_overflowed_ = true;
    return;
  }
  std::vector<int32_t>& ids = it.question.ids;
  const int64_t length = std::ssize(ids);
  ids.push_back(choose_token(logits, decoding_.sampling, mix(it.question.key, length - it.question.prompt_tokens)));
  it.is_finished = std::ranges::count(decoding_.stop_ids, ids.back()) > 0 ||
                   length + 1 - it.question.prompt_tokens == decoding_.max_tokens;
  // A sample that has just become a long one turns by other frequencies, so all its keys must be found again.
  it.is_cached = first_position(job_.model, length) == first_position(job_.model, length + 1);
}

std::vector<Question> Decoder::advance() {
  admit();
  const bool only_last = std::ranges::all_of(active_, &Active::is_cached);
  std::vector<Active*> chosen;
  std::vector<Unfinished> samples;
  for (int64_t room = tokens_at_once_; Active& it : active_) {
    const int64_t tokens = only_last ? 1 : std::ssize(it.question.ids);
    if (it.is_cached != only_last || tokens > room) continue;
    room -= tokens;
    chosen.push_back(&it);
    samples.push_back({it.question.ids, it.slot});
  }
  passes_.predict(samples, only_last, [&](int64_t index, std::span<float> logits) { extend(*chosen[index], logits); });

  std::vector<Question> finished;
  for (Active& it : active_) {
    if (!it.is_finished) continue;
    finished.push_back(std::move(it.question));
    free_slots_.push_back(it.slot);
  }
  std::erase_if(active_, [](const Active& it) { return it.is_finished; });
  return finished;
}

}  // namespace ballast
