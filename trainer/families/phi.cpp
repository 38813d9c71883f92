// Phi-1, 1.5 and 2: attention and the MLP read one layer norm side by side, and every projection has a bias.
#include "trainer/families/common.h"

namespace ballast::families {

Design phi(const ModelConfig& given) {
  refuse_dropout(given, {"embd_pdrop", "resid_pdrop"});
  if (given.is_on("qk_layernorm")) given.refuse("qk_layernorm", "isn't supported. Use a model without it");
  AttentionSettings attention = llama_heads(given);
  attention.has_input_bias = attention.has_output_bias = true;
  attention.output_module = "self_attn.dense";
  attention.rotary = read_rotary(given, turning_size(given, attention.head_size, 0.5), 10000);
  check_rotary_spellings(given, false);
  const MlpSettings mlp{
      given.size("intermediate_size"), gelu_of(given, "hidden_act", "gelu_new"), true, {"mlp.fc1"}, "mlp.fc2"};
  const NormStyle norm{NormKind::layer, static_cast<float>(given.positive("layer_norm_eps", 1e-5)), 0, true};

  Design model = llama_ends(given, norm);
  model.final_norm_module = "final_layernorm";
  model.head.has_bias = true;
  for (size_t left = layer_windows(given, {}, {}).size(); left > 0; --left)
    model.blocks.push_back({Parallel(PreNorm({"input_layernorm", norm}, Attention(attention)),
                                     Tiled(PreNorm({"input_layernorm", norm}, Mlp(mlp))))});
  return model;
}

}  // namespace ballast::families
