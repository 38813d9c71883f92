// Turns a part's declared buffers into sizes and places. The plan adds up the sizes, and the step uses the places.
#pragma once

#include <vector>

#include "trainer/kernels/matrix.h"
#include "trainer/layers/declarations.h"

namespace ballast {

struct BufferSizes {
  int64_t tokens = 0;  // in the largest micro-batch
  int64_t tile = 0;
  int64_t chunk = 0;
  NumberType compute_type = NumberType::fp32;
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

  // In the order of their declaration.
  std::vector<BoundBuffer> bind(Bytes saved, Bytes scratch) const;

 private:
  struct Place {
    int64_t offset, rows, columns;
    NumberType type;
    bool is_saved, has_every_token;
  };

  std::vector<Place> places_;
  int64_t saved_bytes_ = 0;
  int64_t scratch_bytes_ = 0;
};

}  // namespace ballast
