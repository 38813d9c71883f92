// Seed-OSS: Llama, with one setting for the biases of the queries, keys and values, and another for the output's.
#include "trainer/families/common.h"

namespace ballast::families {

Design seed_oss(const ModelConfig& given) {
  const ModelConfig config = given.assuming(R"({"num_key_value_heads": 8, "head_dim": 128, "attention_bias": true,
    "attention_dropout": 0.1, "residual_dropout": 0.1, "max_position_embeddings": 524288, "pad_token_id": 1})");
  refuse_dropout(config, {"residual_dropout"});
  AttentionSettings attention = llama_attention(config);
  attention.has_output_bias = config.flag("attention_out_bias", false);
  return llama_like(config, attention, llama_mlp(config, config.flag("mlp_bias", false)));
}

}  // namespace ballast::families
