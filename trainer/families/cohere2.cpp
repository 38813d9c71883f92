// Cohere 2, as in Command R7B: attention and the MLP read one layer norm side by side. Only the sliding layers have
// positions, and neighbouring dimensions turn together.
#include "trainer/families/common.h"

namespace ballast::families {
namespace {

// Released configs have these fields, which describe the family. transformers reads none of them.
void check_description(const ModelConfig& config, int64_t period) {
  const auto require = [&](const char* key, bool is_usual) {
    if (!is_usual) config.refuse(key, "asks for arithmetic that isn't supported. Restore the file from the original");
  };
  for (const char* key : {"use_gated_activation", "use_parallel_block"}) require(key, config.flag(key, true));
  for (const auto& [key, usual] : {std::pair("position_embedding_type", "rope_gptj"),
                                   std::pair("order_of_interleaved_layers", "local_attn_first")})
    require(key, config.text(key, usual) == usual);
  require("rotary_pct", config.positive("rotary_pct", 1) == 1);
  require("use_qk_norm", !config.is_on("use_qk_norm"));
  require("layer_switch", config.size("layer_switch", period) == period || config.has("layer_types"));
  config.note_as_read("use_embedding_sharing use_parallel_embedding _sliding_window_pattern");
}

}  // namespace

Design cohere2(const ModelConfig& given) {
  const ModelConfig config = given.assuming(R"({"sliding_window": 4096, "max_position_embeddings": 8192,
    "pad_token_id": 0, "tie_word_embeddings": true})");
  const int64_t period = config.size("sliding_window_pattern", 4);
  check_description(config, period);
  const auto usually_slides = [&](int64_t layer) { return (layer + 1) % period != 0; };
  const auto windows = layer_windows(config, config.size("sliding_window"), usually_slides);
  AttentionSettings usual = llama_attention(config);
  usual.rotary->interleaved = true;
  const MlpSettings mlp = llama_mlp(config);
  const NormStyle norm{NormKind::layer, static_cast<float>(config.positive("layer_norm_eps", 1e-5))};

  Design model = llama_ends(config, norm);
  model.head.scale = static_cast<float>(config.positive("logit_scale", 0.0625));
  for (int64_t layer = 0; layer < std::ssize(windows); ++layer) {
    AttentionSettings attention = usual;
    attention.window = windows[layer];
    if (!slides(config, layer, usually_slides(layer))) attention.rotary.reset();
    model.blocks.push_back({Parallel(PreNorm({"input_layernorm", norm}, Attention(attention)),
                                     Tiled(PreNorm({"input_layernorm", norm}, Mlp(mlp))))});
  }
  return model;
}

}  // namespace ballast::families
