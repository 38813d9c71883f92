#pragma once

#include "trainer/layers/layer.h"

namespace ballast {

struct NormStyle {
  NormKind kind = NormKind::rms;
  float epsilon = 0;
  float weight_offset = 0;  // is added to the weight: Gemma multiplies by 1 + w
  bool has_bias = false;
};

// Normalises each row. If `width` is given, it instead normalises each run of that many columns, such as a head.
class Norm final : public Layer {
 public:
  Norm(std::string module, NormStyle style, int64_t width = 0)
      : module_(std::move(module)), style_(style), width_(width) {}

  // An RMS norm that has no weight, and multiplies by `factor` instead.
  static Norm weightless(float epsilon, int64_t width = 0, float factor = 1) {
    return {"", {NormKind::rms, epsilon, factor}, width};
  }
  // A norm whose weight is a plain parameter called `name`, which transformers and PEFT don't treat as a norm's weight.
  static Norm with_parameter(std::string name, NormStyle style) {
    Norm norm("", style);
    norm.parameter_ = std::move(name);
    return norm;
  }

  void declare(Declarations declarations) override {
    const int64_t width = width_ > 0 ? width_ : declarations.hidden_size();
    if (!module_.empty()) {
      weight_ = declarations.tensor(module_ + ".weight", {width}, DeclaredTensor::Kind::norm);
    } else if (!parameter_.empty()) {
      weight_ = declarations.tensor(parameter_, {width}, DeclaredTensor::Kind::parameter);
    } else {
      zeros_ = declarations.scratch({.columns = width, .rows = 1});
    }
    if (style_.has_bias) bias_ = declarations.tensor(module_ + ".bias", {width}, DeclaredTensor::Kind::norm);
    declarations.setting("norm", fmt::format("{} {}", fmt::underlying(style_.kind), style_.weight_offset));
    declarations.setting("epsilon", style_.epsilon);
  }

  void forward(const Pass& pass, ConstMatrix x, Matrix y, Write write) const override {
    pass.kernels().norm(x, weight(pass), pass.values(bias_), y, spec(write));
  }

  void backward(const Pass& pass, ConstMatrix x, ConstMatrix dy, Matrix dx, Write write) const override {
    pass.kernels().norm_backward(x, weight(pass), dy, dx, pass.gradient(weight_), pass.gradient(bias_), spec(write));
  }

 private:
  ConstMatrix weight(const Pass& pass) const {
    if (weight_) return pass.values(weight_);
    pass.workplace().zero(pass.whole(zeros_).bytes());
    return pass.whole(zeros_);
  }
  NormSpec spec(Write write) const { return {style_.kind, style_.epsilon, write, style_.weight_offset}; }

  std::string module_, parameter_;
  NormStyle style_;
  int64_t width_;
  TensorHandle weight_, bias_;
  BufferHandle zeros_;
};

}  // namespace ballast
