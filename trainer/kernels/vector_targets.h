#pragma once

// The instruction sets that Highway leaves out, in every file that uses it. On x86 that leaves SSE2, AVX2 and AVX-512.
// The kernels keep vectors in arrays, which those of a size unknown at compile time don't allow.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_ALL_SVE | HWY_RVV)
