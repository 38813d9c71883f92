#include "io/model/architecture.h"

#include <map>

#include "io/model/json_settings.h"
#include "io/model/rotary.h"

namespace ballast {
namespace {

void refuse_dropout(const JsonSettings& config, std::initializer_list<const char*> keys) {
  for (const char* key : keys)
    if (config.is_on(key)) config.refuse(key, "isn't supported. Set it to 0 in a copy of the model's folder");
}

int64_t layer_count(const JsonSettings& config, const std::string& key) {
  const int64_t layers = config.size(key);
  if (layers > 4096) config.refuse(key, "is past the limit of 4096 layers");
  return layers;
}

Architecture llama(const JsonSettings& config, int64_t sequence_len) {
  Architecture model;
  model.hidden_size = config.size("hidden_size");
  model.layers = layer_count(config, "num_hidden_layers");
  model.heads = config.size("num_attention_heads");
  model.kv_heads = config.size("num_key_value_heads", model.heads);
  model.head_size = config.size("head_dim", model.hidden_size / model.heads);
  if (model.heads % model.kv_heads != 0) config.refuse("num_key_value_heads", "must divide num_attention_heads");
  if (model.head_size % 2 != 0 || model.head_size == 0 || model.head_size > 1024)
    config.refuse(config.has("head_dim") ? "head_dim" : "hidden_size", "must give an even head size, at most 1024");
  if (config.text("hidden_act", "silu") != "silu") config.refuse("hidden_act", "isn't supported: only silu is");
  if (config.is_on("rope_interleaved")) config.refuse("rope_interleaved", "isn't supported for this family");
  refuse_dropout(config, {"attention_dropout"});
  model.norm_epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6));
  model.rotary = read_rotary(config, model.head_size, sequence_len);
  if (config.has("pad_token_id")) {
    const int64_t id = config.integer("pad_token_id");
    model.padding_id = static_cast<int32_t>(id < 0 ? id + config.size("vocab_size") : id);
  }

  model.embedding_module = "model.embed_tokens";
  model.blocks_module = "model.layers";
  model.attention_norm_module = "input_layernorm";
  model.mlp_norm_module = "post_attention_layernorm";
  model.final_norm_module = "model.norm";
  const int64_t hidden = model.hidden_size;
  const int64_t queries = model.heads * model.head_size;
  const int64_t keys = model.kv_heads * model.head_size;
  const int64_t inner = config.size("intermediate_size");
  const bool attention_bias = config.flag("attention_bias", false);
  const bool mlp_bias = config.flag("mlp_bias", false);
  model.projections = {.query = {"self_attn.q_proj", queries, hidden, attention_bias},
                       .key = {"self_attn.k_proj", keys, hidden, attention_bias},
                       .value = {"self_attn.v_proj", keys, hidden, attention_bias},
                       .output = {"self_attn.o_proj", hidden, queries, attention_bias},
                       .gate = {"mlp.gate_proj", inner, hidden, mlp_bias},
                       .up = {"mlp.up_proj", inner, hidden, mlp_bias},
                       .down = {"mlp.down_proj", hidden, inner, mlp_bias}};
  return model;
}

Architecture mistral(const JsonSettings& config, int64_t sequence_len) {
  // transformers gives Mistral other defaults than Llama, and a window even where the key is absent.
  for (const char* key : {"num_key_value_heads", "sliding_window"})
    if (!config.mentions(key)) config.refuse(key, "is missing. Add it");
  Architecture model = llama(config, sequence_len);
  if (config.has("sliding_window")) model.window = config.size("sliding_window");
  return model;
}

Architecture gptj(const JsonSettings& config, int64_t /*sequence_len*/) {
  Architecture model;
  model.hidden_size = config.size("n_embd");
  model.layers = layer_count(config, "n_layer");
  model.heads = model.kv_heads = config.size("n_head");
  model.head_size = model.hidden_size / model.heads;
  if (model.hidden_size % model.heads != 0) config.refuse("n_head", "must divide n_embd");
  const int64_t turning = config.size("rotary_dim", 64);
  if (turning % 2 != 0 || turning > model.head_size) config.refuse("rotary_dim", "must be even, and fit in a head");
  if (config.text("activation_function", "gelu_new") != "gelu_new")
    config.refuse("activation_function", "isn't supported: only gelu_new is");
  refuse_dropout(config, {"attn_pdrop", "embd_pdrop", "resid_pdrop"});
  model.norm = NormKind::layer;
  model.norm_epsilon = static_cast<float>(config.positive("layer_norm_epsilon", 1e-5));
  model.activation = Activation::gelu_tanh;
  model.rotary = plain_rotary(turning, 10000);
  model.rotary.interleaved = true;
  model.parallel_block = true;
  model.head_bias = true;

  model.embedding_module = "transformer.wte";
  model.blocks_module = "transformer.h";
  model.attention_norm_module = "ln_1";
  model.final_norm_module = "transformer.ln_f";
  const int64_t hidden = model.hidden_size;
  const int64_t inner = config.size("n_inner", 4 * hidden);
  model.projections = {.query = {"attn.q_proj", hidden, hidden},
                       .key = {"attn.k_proj", hidden, hidden},
                       .value = {"attn.v_proj", hidden, hidden},
                       .output = {"attn.out_proj", hidden, hidden},
                       .up = {"mlp.fc_in", inner, hidden, true},
                       .down = {"mlp.fc_out", hidden, inner, true}};
  return model;
}

NumberType weight_type(const JsonSettings& config) {
  const std::string name = config.text("dtype", config.text("torch_dtype", "float32"));
  if (name == "bfloat16") return NumberType::bf16;
  return name == "float16" ? NumberType::fp16 : NumberType::fp32;
}

}  // namespace

Architecture read_architecture(const fs::path& model_folder, int64_t sequence_len) {
  const JsonSettings config(model_folder / "config.json");
  const std::map<std::string, decltype(&llama)> families{{"llama", llama}, {"mistral", mistral}, {"gptj", gptj}};
  const auto family = families.find(config.text("model_type"));
  if (family == families.end()) config.refuse("model_type", "isn't a supported family: llama, mistral and gptj are");
  if (config.is_on("quantization_config"))
    config.refuse("quantization_config",
                  "marks weights that are quantised already. Use the original model, with `adapter: qlora`");

  Architecture model = family->second(config, sequence_len);
  model.vocab_size = config.size("vocab_size");
  model.tied_embeddings = config.flag("tie_word_embeddings", false);
  model.weight_type = weight_type(config);
  return model;
}

}  // namespace ballast
