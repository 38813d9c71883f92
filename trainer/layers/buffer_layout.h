// Turns the buffers that a part of the model (the embedding, a block or the head) has declared into sizes and places.
// The plan adds up the sizes, and the step uses the places.
#pragma once

#include <vector>

#include "trainer/kernels/matrix.h"
#include "trainer/layers/declarations.h"

namespace ballast {

struct BufferSizes {
  int64_t tokens = 0;  // in the largest micro-batch
  int64_t tile = 0;    // the tokens that a tiled layer, such as an MLP, sees at once
  int64_t chunk = 0;   // the tokens whose logits the head holds at once
  NumberType compute_type = NumberType::fp32;
  int64_t cache_slots = 0;  // the samples that are generated at once
};

// The adapters of one part.
struct AdapterUse {
  std::vector<int64_t> ranks;  // for each product, the sum of its adapters' ranks
  bool has_dropout = false;
  bool has_magnitudes = false;
};

// A buffer with room for the largest micro-batch.
struct BoundBuffer {
  Matrix matrix;
  bool has_every_token;  // each in its own row; otherwise the tokens at hand start at the first row
};

class BufferLayout {
 public:
  // A recomputed block saves only a tile's worth of what its tiled layers need.
  BufferLayout(const Declared& declared, const AdapterUse& adapters, BufferSizes sizes, bool is_recomputed);

  int64_t saved_bytes() const { return saved_bytes_; }
  int64_t scratch_bytes() const { return scratch_bytes_; }
  int64_t cached_bytes() const { return cached_bytes_; }

  // Places the buffers in this memory, and returns them in the order of their declaration.
  std::vector<BoundBuffer> bind(Bytes saved, Bytes scratch, Bytes cached = {}) const;

 private:
  struct Place {
    int64_t offset, rows, columns;
    NumberType type;
    bool is_saved, has_every_token, is_cached;
  };

  std::vector<Place> places_;
  int64_t saved_bytes_ = 0;
  int64_t scratch_bytes_ = 0;
  int64_t cached_bytes_ = 0;
};

}  // namespace ballast
