#pragma once

#include <array>

#include "trainer/layers/attention_core.h"
#include "trainer/layers/linear.h"
#include "trainer/layers/norm.h"

namespace ballast {

struct AttentionSettings : AttentionCoreSettings {
  std::optional<Rotary> rotary;
  std::optional<Rotary> query_rotary;        // set only if the queries rotate differently from the keys
  std::optional<Norm> query_norm, key_norm;  // both or neither; they come before the rotation

  bool has_input_bias = false;
  bool has_output_bias = false;
  // The names of the modules that give the queries, the keys and the values; or of one module that gives all three, in
  // that order.
  std::vector<std::string> input_modules{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
  bool is_fused_by_head = false;  // the single module gives each head's query, key and value in turn
  std::string output_module = "self_attn.o_proj";
};

// Causal attention within each sample, including its input and output projections. Several query heads may share a key
// head.
class Attention final : public Layer {
 public:
  explicit Attention(AttentionSettings settings) : settings_(std::move(settings)) {}

  void declare(Declarations declarations) override;
  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override;

 private:
  // The queries, keys and values lie side by side in the first buffer. If they are fused by head, each has its own.
  using HeadBuffers = std::array<BufferHandle, 3>;

  int64_t query_size() const { return settings_.query_size(); }
  int64_t key_size() const { return settings_.key_size(); }
  void declare_projections(const Declarations& declarations);
  Heads heads_in(const Pass& pass, const HeadBuffers& buffers) const;
  Heads normed_heads(const Pass& pass) const;
  void regroup(const Pass& pass, const Heads& heads, bool backward) const;
  void rotate(const Pass& pass, const Heads& heads, bool backward) const;
  void attend(const Pass& pass, ConstMatrix x) const;

  AttentionSettings settings_;
  Linear input_, output_;
  AttentionCore core_;
  Handle<Rotary> query_table_, key_table_;
  HeadBuffers projected_, d_projected_;
  BufferHandle fused_, normed_;
};

}  // namespace ballast
