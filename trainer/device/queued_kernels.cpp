#include "trainer/device/queued_kernels.h"

#include "io/error.h"
#include "trainer/kernels/cpu_kernels.h"

namespace ballast {
namespace {

template <typename T>
Access access_of(std::span<T> operand) {
  return {std::as_bytes(operand), !std::is_const_v<T>};
}

template <typename Byte>
Access access_of(MatrixView<Byte> operand) {
  return access_of(operand.bytes());
}

template <typename Setting>
Access access_of(const Setting& /*setting*/) {
  return {};
}

class QueuedKernels final : public Kernels {
 public:
  QueuedKernels(Device& device, Stream stream, const Processor& processor)
      : device_(device), stream_(stream), processor_(processor) {}

  void convert(ConstMatrix from, Matrix to) override { queue(&Kernels::convert, from, to); }
  void dequantize(Quantization format, ConstBytes blocks, Matrix to) override {
    queue(&Kernels::dequantize, format, blocks, to);
  }
  void matmul(ConstMatrix a, ConstMatrix b, Matrix c, Product product) override {
    require_compute_type({a, b});
    if (c.type != a.type && c.type != NumberType::fp32) refuse("a product of another type than its inputs or fp32");
    queue(&Kernels::matmul, a, b, c, product);
  }
  void add_bias(ConstMatrix bias, Matrix y) override { queue(&Kernels::add_bias, bias, y); }
  void add_bias_backward(ConstMatrix dy, Matrix d_bias) override { queue(&Kernels::add_bias_backward, dy, d_bias); }
  void gather_rows(ConstMatrix table, Indices indices, Matrix rows) override {
    queue(&Kernels::gather_rows, table, indices, rows);
  }
  void scatter_rows(ConstMatrix rows, Indices indices, Matrix table, int32_t skipped) override {
    queue(&Kernels::scatter_rows, rows, indices, table, skipped);
  }
  void norm(ConstMatrix x, ConstMatrix weight, ConstMatrix bias, Matrix y, NormSpec spec) override {
    queue(&Kernels::norm, x, weight, bias, y, spec);
  }
  void norm_backward(ConstMatrix x, ConstMatrix weight, ConstMatrix dy, Matrix dx, Matrix d_weight, Matrix d_bias,
                     NormSpec spec) override {
    queue(&Kernels::norm_backward, x, weight, dy, dx, d_weight, d_bias, spec);
  }
  void rotate(Matrix heads, ConstMatrix table, Indices positions, RotarySpec spec) override {
    queue(&Kernels::rotate, heads, table, positions, spec);
  }
  void activate(ConstMatrix gate, ConstMatrix up, Matrix y, Activation activation) override {
    queue(&Kernels::activate, gate, up, y, activation);
  }
  void activate_backward(Matrix gate, Matrix up, ConstMatrix dy, Activation activation) override {
    queue(&Kernels::activate_backward, gate, up, dy, activation);
  }
  void dropout(ConstMatrix x, Indices token_keys, Matrix y, DropoutSpec spec) override {
    queue(&Kernels::dropout, x, token_keys, y, spec);
  }
  void attention(ConstMatrix q, ConstMatrix k, ConstMatrix v, Matrix y, Matrix log_sums, Bytes workspace,
                 const AttentionSpec& spec) override {
    require_compute_type({q, k, v, y});
    queue(&Kernels::attention, q, k, v, y, log_sums, workspace, spec);
  }
  void attention_backward(ConstMatrix q, ConstMatrix k, ConstMatrix v, ConstMatrix y, ConstMatrix log_sums,
                          ConstMatrix dy, Matrix dq, Matrix dk, Matrix dv, Bytes workspace,
                          const AttentionSpec& spec) override {
    require_compute_type({q, k, v, y, dy, dq, dk, dv});
    queue(&Kernels::attention_backward, q, k, v, y, log_sums, dy, dq, dk, dv, workspace, spec);
  }
  void cross_entropy(ConstMatrix logits, Indices targets, Matrix d_logits, std::span<double> totals,
                     float scale) override {
    queue(&Kernels::cross_entropy, logits, targets, d_logits, totals, scale);
  }
  void sum_squares(ConstMatrix x, std::span<double> total) override { queue(&Kernels::sum_squares, x, total); }
  void adamw(std::span<const float> gradient, std::span<float> weights, std::span<float> first, std::span<float> second,
             Matrix copy, AdamWSpec spec) override {
    queue(&Kernels::adamw, gradient, weights, first, second, copy, spec);
  }
  void adamw_8bit(std::span<const float> gradient, std::span<float> weights, std::span<uint8_t> first,
                  std::span<float> first_scales, std::span<uint8_t> second, std::span<float> second_scales, Matrix copy,
                  AdamWSpec spec) override {
    queue(&Kernels::adamw_8bit, gradient, weights, first, first_scales, second, second_scales, copy, spec);
  }
  void factored_sums(std::span<const float> gradient, std::span<float> sums, FactoredSpec spec) override {
    queue(&Kernels::factored_sums, gradient, sums, spec);
  }
  void factored_norm(std::span<const float> gradient, std::span<const float> factors, std::span<double> total,
                     FactoredSpec spec) override {
    queue(&Kernels::factored_norm, gradient, factors, total, spec);
  }
  void factored_update(std::span<const float> gradient, std::span<const float> factors, std::span<float> weights,
                       Matrix copy, FactoredSpec spec, float decay, float step_size) override {
    queue(&Kernels::factored_update, gradient, factors, weights, copy, spec, decay, step_size);
  }

 private:
  template <typename Kernel, typename... Operands>
  void queue(Kernel kernel, const Operands&... operands) {
    device_.submit(stream_, {access_of(operands)...}, [=, this] { (cpu_.*kernel)(operands...); });
  }

  void require_compute_type(std::initializer_list<ConstMatrix> operands) const {
    for (const ConstMatrix& operand : operands) {
      if (operand.type != operands.begin()->type) refuse("operands of different types");
      if (operand.type == NumberType::bf16 && !processor_.has_bf16) refuse("bf16 arithmetic");
    }
  }

  [[noreturn]] void refuse(std::string_view what) const {
    throw Failure("The simulated {} was asked for {}, which is a bug in Ballast.", processor_.name, what);
  }

  Device& device_;
  Stream stream_;
  const Processor& processor_;
  CpuKernels cpu_;
};

}  // namespace

std::unique_ptr<Kernels> make_queued_kernels(Device& device, Stream stream, const Processor& processor) {
  return std::make_unique<QueuedKernels>(device, stream, processor);
}

}  // namespace ballast
