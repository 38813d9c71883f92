// Runs a layer alone, on the CPU's kernels, and holds its weights as LibTorch's variables too.
#pragma once

#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include <deque>
#include <map>

#include "io/random.h"
#include "trainer/kernels/cpu_kernels.h"
#include "trainer/kernels/tensors.h"
#include "trainer/layers/pass.h"

namespace ballast::test {

struct Manner {
  bool has_adapters;
  bool is_recomputed;
  bool lies_end_to_end;  // so that products are merged
};

class LayerRig {
 public:
  static constexpr int64_t hidden = 12;
  static constexpr int64_t count = 29;
  static constexpr int64_t rank = 3;
  static constexpr float lora_scale = 1.5F;
  static constexpr std::array<int32_t, 4> edges{0, 19, 20, count};

  explicit LayerRig(Manner manner) : manner_(manner) {
    for (size_t sample = 1; sample < edges.size(); ++sample)
      for (int32_t position = 0; position < edges.at(sample) - edges.at(sample - 1); ++position)
        positions.push_back(position);
    tokens = {.ids = positions,
              .positions = positions,
              .dropout_keys = positions,
              .sample_edges = {edges.begin(), edges.end()}};
  }

  Declarations declarations() { return {declared_, {hidden, 20, rotaries_, carried_}, ""}; }

  // Makes all that has been declared. Each buffer starts as NaN.
  Pass start() {
    for (const DeclaredTensor& tensor : declared_.tensors)
      weights_.push_back({.base = make(tensor.name, tensor.shape)});
    AdapterUse use{std::vector<int64_t>(declared_.products.size())};
    if (manner_.has_adapters) add_adapters(use);
    for (const Rotary& rotary : rotaries_) {
      const Matrix table = random(20, rotary.table_columns());
      rotary.write_table(0, as_span<float>(table.bytes()));
      workplace_.rotary_tables.emplace_back(table);
    }
    const BufferLayout layout(declared_, use, workplace_.sizes, manner_.is_recomputed);
    saved_.resize(layout.saved_bytes(), not_a_number);
    scratch_.resize(layout.scratch_bytes(), not_a_number);
    buffers_ = layout.bind(saved_, scratch_);
    return {workplace_, weights_, buffers_, tokens, manner_.is_recomputed};
  }

  // As other blocks would between the two passes.
  void spoil_shared_buffers() {
    std::ranges::fill(scratch_, not_a_number);
    if (manner_.is_recomputed) std::ranges::fill(saved_, not_a_number);
  }

  Matrix random(int64_t rows, int64_t columns) {
    std::vector<float>& numbers = matrices_.emplace_back(rows * columns);
    for (float& number : numbers) number = draw();
    return {std::as_writable_bytes(std::span(numbers)), NumberType::fp32, rows, columns};
  }

  static at::Tensor copy_of(ConstMatrix matrix) { return tensor_of(matrix).to(at::kDouble); }
  bool has(const std::string& name) const { return variables_.contains(name); }
  const at::Tensor& operator[](const std::string& name) const { return variables_.at(name).first; }

  static void expect_near(ConstMatrix found, const at::Tensor& expected, const std::string& what) {
    const auto error = copy_of(found).sub(expected).abs().max().item<double>();
    EXPECT_LT(error, 1e-5 * std::max(1.0, expected.abs().max().item<double>())) << what;
  }
  void expect_gradients_of_autograd() const {
    for (const auto& [name, it] : variables_) expect_near(it.second, it.first.grad(), name);
  }

  std::vector<int32_t> positions;
  Tokens tokens;

 private:
  static constexpr std::byte not_a_number{0xFF};

  float draw() { return uniform(0, draws_++) - 0.5F; }

  Weight make(const std::string& name, const std::vector<int64_t>& shape) {
    const int64_t rows = shape.size() == 2 ? shape.front() : 1;
    const int64_t first = used_ + (manner_.lies_end_to_end ? 0 : 1);
    used_ = first + rows * shape.back();
    for (int64_t index = first; index < used_; ++index) values_.at(index) = draw();
    const auto own = [&](std::vector<float>& all) {
      return Matrix(std::as_writable_bytes(std::span(all).subspan(first)), NumberType::fp32, rows, shape.back());
    };
    variables_[name] = {copy_of(own(values_)).requires_grad_(), own(gradients_)};
    return {.bytes = own(values_).bytes(), .rows = rows, .columns = shape.back(), .gradient = own(gradients_)};
  }

  // Every projection gets one but the queries', so that a product may have both kinds.
  void add_adapters(AdapterUse& use) {
    for (size_t product = 0; product < declared_.products.size(); ++product) {
      for (const bool is_a : {true, false}) {
        for (const TensorHandle handle : declared_.products[product].weights) {
          const DeclaredTensor& tensor = declared_.tensors[handle.index];
          if (tensor.kind != DeclaredTensor::Kind::projection || tensor.module().ends_with("q_proj")) continue;
          if (is_a) {
            weights_[handle.index].lora_a = make(tensor.module() + ".A", {rank, tensor.shape[1]});
            weights_[handle.index].lora_scale = lora_scale;
            use.ranks[product] += rank;
          } else {
            weights_[handle.index].lora_b = make(tensor.module() + ".B", {tensor.shape[0], rank});
          }
        }
      }
    }
  }

  Manner manner_;
  Declared declared_;
  std::vector<Rotary> rotaries_;
  std::vector<CarriedBuffer> carried_;
  CpuKernels kernels_;
  Workplace workplace_{.kernels = kernels_,
                       .zero = [](Bytes bytes) { std::ranges::fill(bytes, std::byte{0}); },
                       .sizes = {count, 11, 7}};
  std::vector<float> values_ = std::vector<float>(1 << 14);
  std::vector<float> gradients_ = std::vector<float>(1 << 14);
  int64_t used_ = 0;
  uint64_t draws_ = 0;
  std::deque<std::vector<float>> matrices_;
  std::map<std::string, std::pair<at::Tensor, Matrix>> variables_;  // each with the layer's gradient
  std::vector<Weights> weights_;
  std::vector<std::byte> saved_, scratch_;
  std::vector<BoundBuffer> buffers_;
};

}  // namespace ballast::test
