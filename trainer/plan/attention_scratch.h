#pragma once

#include <cstdint>

#include "io/weights/number_type.h"

// Predicts the temporary memory that LibTorch's attention operators allocate on a GPU. The plan reserves that memory,
// and the attention kernels split their work into calls that fit in it.
namespace ballast {

enum class AttentionOperator { flash, efficient };

// The sizes of an attention, and the operator that will compute it on a GPU of the given compute capability.
struct AttentionShape {
  AttentionShape(int64_t query_heads, int64_t key_head_count, int64_t size, NumberType number_type, int capability,
                 bool deterministic);

  bool suits_cudnn() const { return kind == AttentionOperator::flash && !copied && padded_size <= 128; }

  int64_t heads;
  int64_t key_heads;
  int64_t padded_size;  // a head's size, rounded up to the multiple of 8 that the operators need
  NumberType type;
  AttentionOperator kind;
  bool copied;  // the operands must be copied first, as when their heads need padding
};

// The samples that one call of an operator covers.
struct AttentionCall {
  int64_t tokens;  // of all the samples together
  int64_t samples;
  int64_t longest;  // the tokens of the longest sample
};

// The bytes that the call's backward pass needs. The forward pass needs fewer.
int64_t attention_scratch_bytes(const AttentionShape& shape, AttentionCall call);

}  // namespace ballast
