#pragma once

#include "io/model/architecture.h"
#include "io/model/json_settings.h"

namespace ballast {

Rotary plain_rotary(int64_t dimensions, double theta);

// From `rope_theta` and `rope_scaling`, or from `rope_parameters`, which replaces both in transformers 5.
Rotary read_rotary(const JsonSettings& config, int64_t dimensions, int64_t sequence_len);

}  // namespace ballast
