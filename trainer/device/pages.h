#pragma once

#include <functional>

#include "trainer/kernels/matrix.h"

namespace ballast {

// Memory straight from the kernel, of an exact size. It is filled at once, so that a lack of it shows at the start.
class Pages {
 public:
  Pages(int64_t size, std::byte fill);
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  Bytes bytes() const { return bytes_; }
  void set_accessible(bool accessible) const;

 private:
  Bytes bytes_;
};

inline bool lies_within(ConstBytes part, ConstBytes whole) {
  return std::less_equal()(whole.data(), part.data()) &&
         std::less_equal()(part.data() + part.size(), whole.data() + whole.size());
}

}  // namespace ballast
