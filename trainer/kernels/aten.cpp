#include "trainer/kernels/aten.h"

#include <ATen/Parallel.h>

namespace ballast::aten {

void set_thread_count(int threads) { at::set_num_threads(threads); }

int64_t free_threads() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& work) {
  at::parallel_for(0, count, grain, work);
}

}  // namespace ballast::aten
