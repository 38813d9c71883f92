#pragma once

#include <cstdint>
#include <span>

namespace ballast {

struct Sampling {
  double temperature = 0;  // 0 always takes the likeliest token
  double top_p = 1;        // only the likeliest tokens that together have this probability may be drawn
  uint64_t seed = 42;
};

// Chooses a token by its finite logits. The draw depends only on `key`, so a small change in the logits, such as
// another device's rounding makes, rarely changes the token.
int32_t choose_token(std::span<const float> logits, const Sampling& sampling, uint64_t key);

}  // namespace ballast
