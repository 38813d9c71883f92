#pragma once

#include "trainer/families/family.h"

// Each is a config's model_type, and the name of the function in this folder that reads such a config.
// clang-format off
#define BALLAST_FAMILIES(FAMILY) \
  FAMILY(cohere2) \
  FAMILY(gemma2) \
  FAMILY(gemma3) \
  FAMILY(gemma3_text) \
  FAMILY(gemma4) \
  FAMILY(gemma4_text) \
  FAMILY(gemma4_unified) \
  FAMILY(gemma4_unified_text) \
  FAMILY(glm4) \
  FAMILY(gpt_neox) \
  FAMILY(gpt_oss) \
  FAMILY(gptj) \
  FAMILY(granite) \
  FAMILY(granitemoe) \
  FAMILY(llama) \
  FAMILY(ministral) \
  FAMILY(ministral3) \
  FAMILY(mistral) \
  FAMILY(mistral3) \
  FAMILY(mixtral) \
  FAMILY(olmo2) \
  FAMILY(olmo3) \
  FAMILY(phi) \
  FAMILY(phi3) \
  FAMILY(qwen2) \
  FAMILY(qwen3) \
  FAMILY(qwen3_5) \
  FAMILY(qwen3_5_moe) \
  FAMILY(qwen3_5_moe_text) \
  FAMILY(qwen3_5_text) \
  FAMILY(qwen3_moe) \
  FAMILY(qwen3_next) \
  FAMILY(seed_oss) \
  FAMILY(smollm3)
// clang-format on

namespace ballast::families {

#define BALLAST_DECLARE(name) Design name(const ModelConfig& given);
BALLAST_FAMILIES(BALLAST_DECLARE)
#undef BALLAST_DECLARE

}  // namespace ballast::families
