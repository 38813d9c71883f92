#include "io/data/batches.h"

#include <algorithm>
#include <stdexcept>

#include "io/data/permutation.h"

namespace ballast {

Batches::Batches(int64_t row_count, int64_t global_batch_size, bool shuffle, int64_t seed)
    : row_count_(row_count), batch_size_(global_batch_size), shuffle_(shuffle), seed_(seed) {
  if (row_count < 0 || global_batch_size < 1) throw std::invalid_argument("a batch needs at least one row");
}

int64_t Batches::steps_per_epoch() const { return (row_count_ + batch_size_ - 1) / batch_size_; }

std::vector<int64_t> Batches::rows_of(int64_t step) const {
  if (step < 1 || row_count_ == 0) throw std::out_of_range("steps count from 1, and need rows");
  const Permutation order(row_count_, seed_, Permutation::Purpose::epoch, (step - 1) / steps_per_epoch());
  const int64_t first = (step - 1) % steps_per_epoch() * batch_size_;
  const int64_t end = std::min(first + batch_size_, row_count_);
  std::vector<int64_t> rows;
  rows.reserve(end - first);
  for (int64_t place = first; place < end; ++place) rows.push_back(shuffle_ ? order(place) : place);
  return rows;
}

}  // namespace ballast
