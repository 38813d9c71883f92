#pragma once

#include "io/json.h"

namespace ballast {

// transformers 5 saves the rotary settings only as `rope_parameters`, which 4.56 ignores. This adds the settings to a
// config.json in the older spelling (`rope_theta` and `rope_scaling`), which both releases read. It writes the values
// that Ballast's read_rotary takes from the config, and makes every other spelling there agree.
void spell_rotary_both_ways(Json& config);

// Call it before applying `overrides` to a config.json. It removes the config's other spellings of the rotary settings
// that `overrides` replace, since those would contradict the new values.
void make_way_for_rotary(Json& config, const Json& overrides);

}  // namespace ballast
