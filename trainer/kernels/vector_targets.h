#pragma once

// The instruction sets that the Highway SIMD library is to leave out, in every file that uses it. On x86, SSE2, AVX2
// and AVX-512 remain. SVE and RVV are left out because the kernels keep vectors in arrays, which needs a vector's size
// to be known at compile time.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_ALL_SVE | HWY_RVV)
