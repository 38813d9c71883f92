#pragma once

#include <array>
#include <cstdint>

#include "trainer/kernels/kernels.h"

// Vectorised loops over `count` floats, for the CPU's kernels. Each is compiled for several instruction sets, of which
// one is chosen at run time. An output may be the same array as an input.
namespace ballast::vector {

void widen(const std::byte* from, NumberType type, float* to, int64_t count);
void narrow(const float* from, std::byte* to, NumberType type, int64_t count);

float sum(const float* x, int64_t count);
float max(const float* x, int64_t count);
float dot(const float* x, const float* y, int64_t count);

void affine(const float* x, float scale, float shift, float* y, int64_t count);  // y = x * scale + shift
void add_scaled(const float* x, float scale, float* y, int64_t count);           // y += x * scale
void multiply(const float* a, const float* b, float* y, int64_t count);          // y = a * b
void add_product(const float* a, const float* b, float* y, int64_t count);       // y += a * b

// y = exp(x - shift). Returns the sum of y.
float exponentiate(const float* x, float shift, float* y, int64_t count);

// Replaces `scores` by their softmax, exp(score - log_sum), and the softmax's `gradient` by the scores' gradient.
// `mean` is the mean of the given gradient, weighted by the softmax.
void softmax_backward(float* scores, float log_sum, float* gradient, float mean, int64_t count);

// Turns each pair (a, b) by its angle, forwards if `direction` is 1 and backwards if it is -1.
void turn(float* a, float* b, const float* cosines, const float* sines, float direction, int64_t count);

// y = limit * tanh(x / limit)
void cap(const float* x, float limit, float* y, int64_t count);
// Multiplies the gradient by the slope of `cap`, which follows from its result.
void cap_backward(const float* y, float limit, float* gradient, int64_t count);

// One step of a recurrence, such as the delta rule. With ' for the transpose, the dense matrix M becomes decay * M plus
// each term scale[i] * left[i] right[i]'. Each reading[i] then gets M' probe[i]. There are two terms and one probe, or,
// if left[1] is null, one term and two probes.
struct Advance {
  float* matrix;
  int64_t rows, columns;
  float decay;
  std::array<float, 2> scale;
  std::array<const float*, 2> left, right, probe;
  std::array<float*, 2> reading;
};
void advance(const Advance& step);

// These do the same as the Kernels of the same names, on one array.
void activate(Activation kind, const float* gate, const float* up, float* y, int64_t count);
void activate_backward(Activation kind, float* gate, float* up, float* dy, int64_t count);
void dropout(const float* x, uint64_t key, float probability, float* y, int64_t count);
void adamw(const float* gradient, float* weights, float* first, float* second, const AdamWSpec& spec, int64_t count);

}  // namespace ballast::vector
