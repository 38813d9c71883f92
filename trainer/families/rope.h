// Reads the rotary position embeddings (RoPE) of a config.json, in all the ways that releases of transformers have
// spelt them. Below, `dimensions` is the number of a head's dimensions that rotate, and theta is the base of the
// frequencies.
#pragma once

#include "trainer/families/family.h"

namespace ballast {

Rotary plain_rotary(int64_t dimensions, double theta);

// Reads `rope_theta` and `rope_scaling`, or `rope_parameters`, which replaces both in transformers 5. `usual_theta` is
// for a config without rope_theta.
Rotary read_rotary(const ModelConfig& config, int64_t dimensions, double usual_theta);
JsonSettings rope_section(const JsonSettings& config);  // `rope_scaling` if it is on, or else `rope_parameters`

// For a family whose sliding-window layers and full-attention layers have separate settings, and whose `rope_scaling`
// applies only to the full ones. `theta_key` is the field in which older configs have theta for this kind of layer.
Rotary rotary_of_layers(const ModelConfig& config, bool sliding, int64_t dimensions, const std::string& theta_key,
                        double usual_theta);

// For Phi-3, whose scaling is LongRoPE or none.
Rotary long_rotary(const ModelConfig& config, int64_t dimensions);

// The fraction of a head's dimensions that rotate. `usual` is for a config without partial_rotary_factor.
double rotary_share(const JsonSettings& config, double usual);
// The number of a head's dimensions that rotate. Throws an InputError that names `key` unless the number is even, above
// 0 and at most `head_size`.
int64_t turning_size(const JsonSettings& config, int64_t head_size, double usual_share,
                     const std::string& key = "partial_rotary_factor");

// Refuses a config that gives one rotary setting two values, as releases of transformers would choose differently.
void check_rotary_spellings(const JsonSettings& config, bool is_neox);

}  // namespace ballast
