#pragma once

#include "trainer/layers/expert_linear.h"
#include "trainer/layers/router.h"

namespace ballast {

struct ExpertsSettings {
  // How many groups the experts are split into, or 0 if they aren't split.
  int groups() const {
    return group_size > 0 && group_size < router.experts
               ? static_cast<int>((router.experts + group_size - 1) / group_size)
               : 0;
  }

  RouterSettings router;
  std::string module = "mlp.experts";
  int64_t inner_size = 0;
  Activation activation = Activation::swiglu;
  // gpt-oss stores its matrices transposed, with biases, and with each gate beside the number that it gates.
  bool is_gpt_oss = false;
  std::optional<Norm> norm;        // of the experts' input, and not of the router's
  std::optional<AnyLayer> shared;  // a shared expert, which every token passes through as well
  int64_t group_size = 0;          // the most experts whose weights are gathered at once; 0 for all
};

// A mixture of experts. Each token is copied to a row for each expert that it chooses, and the rows are sorted by
// expert. Every buffer has room for the worst routing, and no size depends on the routing. So no token is dropped, and
// the host never waits to learn the routing from the device.
//
// The router's weight for a choice multiplies the expert's inner activation, and not the expert's output. The result is
// the same, but the weight's gradient then doesn't need the output, so the output is neither saved nor recomputed.
class Experts final : public Layer {
 public:
  explicit Experts(ExpertsSettings settings) : settings_(std::move(settings)), router_(settings_.router) {}

  void declare(Declarations declarations) override;
  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override;
  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override;

 private:
  struct Work;

  Work sort(const Pass& pass) const;
  void spread_input(const Pass& pass, const Work& work, ConstMatrix x) const;
  void activate(const Pass& pass, const Work& work) const;
  void find_inner_gradient(const Pass& pass, const Work& work, ConstMatrix dy) const;
  bool runs_shared(const Pass& pass) const { return settings_.shared && pass.turn().group == 0; }

  ExpertsSettings settings_;
  Router router_;
  ExpertShape shape_{};
  ExpertLinear input_, output_;
  BufferHandle places_, edges_, row_weights_, ones_, sorted_, inner_, activated_, normed_;
  BufferHandle d_activated_, d_row_weights_, d_weights_, d_input_;
};

}  // namespace ballast
