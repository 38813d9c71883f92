#pragma once

#include "trainer/layers/attention.h"

namespace ballast {

struct SplitAttentionSettings : AttentionSettings {
  // Blocks may share keys and values. The first such block `gives` them. Each later one `takes` them, and has no
  // weights for keys and values of its own. The last is `takes_last`, as its backward pass starts their gradient's sum.
  enum class Sharing { none, gives, takes, takes_last };

  bool has_gate = false;  // a gate follows each head's query, and its sigmoid multiplies the head's output
  std::optional<Norm> value_norm;
  bool has_keys_as_values = false;  // the keys' projection gives the values too, before their norms
  Sharing sharing = Sharing::none;
  std::string shared_name;  // blocks that share keys and values give the same name
};

// Attention that computes its queries in a matrix product of their own. The queries can therefore have a gate beside
// them, or attend to another block's keys and values. The settings must have a norm over each head for the queries and
// for the keys, and one `rotary` for both.
class SplitAttention final : public Layer {
 public:
  explicit SplitAttention(SplitAttentionSettings settings) : settings_(std::move(settings)) {}

  void declare(Declarations declarations) override;
  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override;

 private:
  using Sharing = SplitAttentionSettings::Sharing;

  bool has_own_keys() const { return settings_.sharing == Sharing::none || settings_.sharing == Sharing::gives; }
  void declare_keys(Declarations declarations);
  Matrix by_head(Matrix queries) const { return reshaped(queries, settings_.head_size); }
  Matrix projected_part(const Pass& pass, int64_t part) const;  // 0 for queries, 1 for gates; a head to a row
  Heads side_by_side(Matrix queries, Matrix keys_and_values) const;
  Heads heads(const Pass& pass) const;
  void rotate(const Pass& pass, Matrix heads, bool backward) const;
  void attend(const Pass& pass, ConstMatrix x) const;
  void find_keys_gradient(const Pass& pass, ConstMatrix x, const Heads& d_heads) const;

  SplitAttentionSettings settings_;
  Linear query_input_, key_input_, output_;
  AttentionCore core_;
  Handle<Rotary> table_;
  BufferHandle projected_queries_, projected_keys_, queries_, keys_, gated_, d_queries_, d_keys_, d_input_;
  CarriedHandle shared_, d_shared_;
};

}  // namespace ballast
