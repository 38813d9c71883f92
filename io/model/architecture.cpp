#include "io/model/architecture.h"

#include <algorithm>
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

// What transformers assumes of a family where config.json is silent, and what it ignores.
struct LlamaVariant {
  std::optional<int64_t> kv_heads;
  std::optional<int64_t> head_size;
  std::optional<bool> input_bias;  // of the queries, keys and values
  std::optional<bool> output_bias;
  std::optional<bool> mlp_bias;
};

Architecture llama_like(const JsonSettings& config, int64_t sequence_len, const LlamaVariant& usual) {
  Architecture model;
  model.hidden_size = config.size("hidden_size");
  model.layers = layer_count(config, "num_hidden_layers");
  model.heads = config.size("num_attention_heads");
  model.kv_heads =
      config.size("num_key_value_heads",
                  config.mentions("num_key_value_heads") ? model.heads : usual.kv_heads.value_or(model.heads));
  model.head_size = config.size("head_dim", usual.head_size.value_or(model.hidden_size / model.heads));
  if (model.heads % model.kv_heads != 0) config.refuse("num_key_value_heads", "must divide num_attention_heads");
  if (model.head_size % 2 != 0 || model.head_size == 0 || model.head_size > 1024)
    config.refuse(config.has("head_dim") ? "head_dim" : "hidden_size", "must give an even head size, at most 1024");
  if (config.text("hidden_act", "silu") != "silu") config.refuse("hidden_act", "isn't supported: only silu is");
  if (config.is_on("rope_interleaved")) config.refuse("rope_interleaved", "isn't supported for this family");
  refuse_dropout(config, {"attention_dropout"});
  model.norm_epsilon = static_cast<float>(config.positive("rms_norm_eps", 1e-6));
  if (rotary_share(config, 1) != 1)
    config.refuse("partial_rotary_factor", "isn't supported for this family. Use a model without it");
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
  const bool attention_bias = usual.input_bias.value_or(config.flag("attention_bias", false));
  const bool output_bias = usual.output_bias.value_or(config.flag("attention_bias", false));
  const bool mlp_bias = usual.mlp_bias.value_or(config.flag("mlp_bias", false));
  model.projections = {.query = {"self_attn.q_proj", queries, hidden, attention_bias},
                       .key = {"self_attn.k_proj", keys, hidden, attention_bias},
                       .value = {"self_attn.v_proj", keys, hidden, attention_bias},
                       .output = {"self_attn.o_proj", hidden, queries, output_bias},
                       .gate = {"mlp.gate_proj", inner, hidden, mlp_bias},
                       .up = {"mlp.up_proj", inner, hidden, mlp_bias},
                       .down = {"mlp.down_proj", hidden, inner, mlp_bias}};
  return model;
}

Architecture llama(const JsonSettings& config, int64_t sequence_len) { return llama_like(config, sequence_len, {}); }

// A null means none, and an absent key doesn't.
std::optional<int64_t> sliding_window(const JsonSettings& config) {
  if (config.mentions("sliding_window") && !config.has("sliding_window")) return {};
  return config.size("sliding_window", 4096);
}

Architecture mistral(const JsonSettings& config, int64_t sequence_len) {
  Architecture model = llama_like(config, sequence_len, {8, {}, false, false, false});
  if (config.is_on("layer_types")) config.refuse("layer_types", "isn't supported for this family");
  model.window = sliding_window(config);
  return model;
}

std::optional<int64_t> qwen_window(const JsonSettings& config, int64_t layers, int64_t sequence_len) {
  const std::optional<int64_t> window =
      config.flag("use_sliding_window", false) ? sliding_window(config) : std::nullopt;
  const std::vector<std::string> types = config.texts("layer_types");
  const int64_t full_layers = types.empty() ? static_cast<int64_t>(config.number("max_window_layers", 28))
                                            : std::ranges::count(types, "full_attention");
  if (!window || full_layers >= layers || *window >= sequence_len) return {};
  if (full_layers > 0)
    config.refuse("use_sliding_window",
                  "gives only some layers a window, which isn't supported. Keep sequence_len within sliding_window");
  return window;
}

Architecture qwen2(const JsonSettings& config, int64_t sequence_len) {
  Architecture model = llama_like(config, sequence_len, {32, {}, true, false, false});
  model.window = qwen_window(config, model.layers, sequence_len);
  return model;
}

Architecture qwen3(const JsonSettings& config, int64_t sequence_len) {
  Architecture model = llama_like(config, sequence_len, {32, 128, {}, {}, false});
  model.window = qwen_window(config, model.layers, sequence_len);
  model.query_norm_module = "self_attn.q_norm";
  model.key_norm_module = "self_attn.k_norm";
  return model;
}

Activation gelu_of(const JsonSettings& config, const std::string& key, const std::string& usual) {
  const std::string name = config.text(key, usual);
  if (name == "gelu") return Activation::gelu_erf;
  if (name != "gelu_new" && name != "gelu_fast" && name != "gelu_pytorch_tanh")
    config.refuse(key, "isn't supported: gelu, gelu_new, gelu_fast and gelu_pytorch_tanh are");
  return Activation::gelu_tanh;
}

Architecture gpt_neox(const JsonSettings& config, int64_t sequence_len) {
  Architecture model;
  model.hidden_size = config.size("hidden_size");
  model.layers = layer_count(config, "num_hidden_layers");
  model.heads = model.kv_heads = config.size("num_attention_heads");
  model.head_size = model.hidden_size / model.heads;
  if (model.hidden_size % model.heads != 0) config.refuse("num_attention_heads", "must divide hidden_size");
  const double share = rotary_share(config, config.positive("rotary_pct", 0.25));
  const auto turning = static_cast<int64_t>(static_cast<double>(model.head_size) * std::min(share, 2.0));
  if (turning % 2 != 0 || turning == 0 || turning > model.head_size)
    config.refuse("rotary_pct", "must give an even part of a head");
  refuse_dropout(config, {"attention_dropout", "hidden_dropout"});
  model.norm = NormKind::layer;
  model.norm_epsilon = static_cast<float>(config.positive("layer_norm_eps", 1e-5));
  model.activation = gelu_of(config, "hidden_act", "gelu");
  model.rotary = read_rotary(config, turning, sequence_len, config.positive("rotary_emb_base", 10000));
  model.parallel_block = config.flag("use_parallel_residual", true);

  model.embedding_module = "gpt_neox.embed_in";
  model.blocks_module = "gpt_neox.layers";
  model.attention_norm_module = "input_layernorm";
  model.mlp_norm_module = "post_attention_layernorm";
  model.final_norm_module = "gpt_neox.final_layer_norm";
  model.head_module = "embed_out";
  const int64_t hidden = model.hidden_size;
  const int64_t inner = config.size("intermediate_size");
  const bool bias = config.flag("attention_bias", true);
  model.projections = {.fused = {"attention.query_key_value", 3 * hidden, hidden, bias},
                       .query = {"", hidden, hidden},
                       .key = {"", hidden, hidden},
                       .value = {"", hidden, hidden},
                       .output = {"attention.dense", hidden, hidden, bias},
                       .up = {"mlp.dense_h_to_4h", inner, hidden, true},
                       .down = {"mlp.dense_4h_to_h", hidden, inner, true}};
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
  refuse_dropout(config, {"attn_pdrop", "embd_pdrop", "resid_pdrop"});
  model.norm = NormKind::layer;
  model.norm_epsilon = static_cast<float>(config.positive("layer_norm_epsilon", 1e-5));
  model.activation = gelu_of(config, "activation_function", "gelu_new");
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
  const std::map<std::string, decltype(&llama)> families{{"llama", llama}, {"mistral", mistral},
                                                         {"qwen2", qwen2}, {"qwen3", qwen3},
                                                         {"gptj", gptj},   {"gpt_neox", gpt_neox}};
  const auto family = families.find(config.text("model_type"));
  if (family == families.end())
    config.refuse("model_type", "isn't a supported family: llama, mistral, qwen2, qwen3, gptj and gpt_neox are");
  if (config.is_on("quantization_config"))
    config.refuse("quantization_config",
                  "marks weights that are quantised already. Use the original model, with `adapter: qlora`");

  Architecture model = family->second(config, sequence_len);
  model.vocab_size = model.stored_vocab_size = config.size("vocab_size");
  model.tied_embeddings = config.flag("tie_word_embeddings", false);
  model.weight_type = weight_type(config);
  return model;
}

}  // namespace ballast
