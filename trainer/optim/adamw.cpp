#include <cmath>

#include "trainer/kernels/nibbles.h"
#include "trainer/optim/update_rule.h"
#include "trainer/plan/moments.h"

namespace ballast {

static_assert(nibble_block_elements == nibbles::block_elements, "the plan and the kernels must agree");

namespace {

using checkpoint::ElementType;

// With its moments in fp32, or in blocks of 8-bit or 4-bit codes.
class AdamW final : public UpdateRule {
 public:
  explicit AdamW(RankState& rank) : rank_(rank), coding_(moment_coding(rank.job.config.optimizer.kind)) {
    for (const Shard& shard : rank.shards) {
      const SegmentBuffers& it = shard.buffers;
      for (const Buffer& buffer : {it.first_moment, it.second_moment, it.first_scales, it.second_scales})
        if (buffer.place != Place::disk)
          rank.device.zero(shard.optimizer_stream(), rank.memory[buffer]);  // a disk starts as zeros
    }
  }

  bool joins_tensors() const override { return true; }

  void apply(const Piece& piece, const Update& update, float decay, Matrix copy) override {
    const OptimizerConfig& config = rank_.job.config.optimizer;
    const auto step = static_cast<double>(update.step);
    const AdamWSpec spec{.gradient_scale = static_cast<float>(update.gradient_scale),
                         .decay = decay,
                         .beta1 = static_cast<float>(config.beta1),
                         .beta2 = static_cast<float>(config.beta2),
                         .step_size = static_cast<float>(update.learning_rate / (1 - std::pow(config.beta1, step))),
                         .second_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(config.beta2, step))),
                         .epsilon = static_cast<float>(config.epsilon),
                         .one_minus_beta1 = static_cast<float>(1 - config.beta1),
                         .one_minus_beta2 = static_cast<float>(1 - config.beta2)};
    Kernels& kernels = rank_.device.kernels(piece.shard.optimizer_stream());
    if (coding_) {
      (kernels.*(coding_->codes_per_byte == 1 ? &Kernels::adamw_8bit : &Kernels::adamw_4bit))(
          piece.gradient(), piece.masters(), codes(piece, first_moment), scales(piece, first_scales),
          codes(piece, second_moment), scales(piece, second_scales), copy, spec);
    } else {
      kernels.adamw(piece.gradient(), piece.masters(), piece.of<float>(first_moment), piece.of<float>(second_moment),
                    copy, spec);
    }
  }

  std::vector<HeldArray> state(const Piece& piece) const override {
    const std::string& name = piece.tensor.name;
    const int64_t elements = piece.tensor.elements();
    std::vector<HeldArray> arrays;
    const auto add = [&](const std::string& field, OptimizerArray values, OptimizerArray block_scales) {
      if (!coding_) {
        arrays.push_back({{name, field, ElementType::f32, elements},
                          piece.own.in_tensor,
                          std::as_writable_bytes(piece.of<float>(values))});
        return;
      }
      const auto [per_byte, block] = *coding_;
      arrays.push_back({{name, field, ElementType::u8, divide_up(elements, per_byte)},
                        piece.own.in_tensor / per_byte,
                        std::as_writable_bytes(codes(piece, values))});
      arrays.push_back({{name, field + "_scale", ElementType::f32, divide_up(elements, block)},
                        piece.own.in_tensor / block,
                        std::as_writable_bytes(scales(piece, block_scales))});
    };
    add("exp_avg", first_moment, first_scales);
    add("exp_avg_sq", second_moment, second_scales);
    return arrays;
  }

 private:
  std::span<uint8_t> codes(const Piece& piece, OptimizerArray array) const {
    return piece.of<uint8_t>(array, coding_->codes_per_byte);
  }
  std::span<float> scales(const Piece& piece, OptimizerArray array) const {
    return piece.of<float>(array, coding_->block_elements);
  }

  RankState& rank_;
  std::optional<MomentCoding> coding_;
};

}  // namespace

std::unique_ptr<UpdateRule> make_adamw(RankState& rank) { return std::make_unique<AdamW>(rank); }

}  // namespace ballast
