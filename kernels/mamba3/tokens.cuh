// What the recurrence needs of each token, per head. prepare.cu writes it.
#pragma once

#include "common/batched.cuh"
#include "common/reduce.cuh"

namespace oajax {

// Arrays have room for `capacity` tokens. No kernel reads those past a sequence's length, and padding.cu clears them.
struct Lengths {
  Batched<const int> given;  // within [0, capacity]
  int capacity;
  // A call with documents has a second pass, for the sequences that the first one finds faulty (documents.cu).
  Batched<int> is_faulty;
  int pass;

  DEVICE explicit operator bool() const { return bool(given); }
  DEVICE int of(int64 batch) const { return given ? *given[batch] : capacity; }
  DEVICE bool skips(int64 batch) const { return is_faulty && pass > 0 && !*is_faulty[batch]; }
};

DEVICE bool is_finite(float x) { return fabsf(x) < kInfinity; }

// Below this a decay is 0 in float32, and -inf would make differences of sums NaN.
constexpr float kLowestLogDecay = -100;

// The running sum of log2 α. Two floats keep the digits of a short difference late in a long sequence.
struct alignas(8) DecaySum {
  float high, low;

  DEVICE float log_since(DecaySum earlier) const { return (high - earlier.high) + (low - earlier.low); }
  DEVICE float decay_since(DecaySum earlier) const { return fast_exp2(log_since(earlier)); }
};

struct alignas(16) TokenWeights {
  DecaySum decay;
  float onward;  // s = γ + the next token's δ: the weight with which later tokens see this one
  float own;     // γ: the weight with which it sees itself
};

// Sums each of the values over the warp. Lane i gets the sum of value i % kSize.
template <int kSize>
DEVICE float sum_each_in_its_lane(Floats<kSize> values) {
  UNROLL for (int bit = kSize / 2; bit > 0; bit /= 2) {
    UNROLL for (int i = 0; i < kSize / 2; ++i) {  // Bounded by `bit`, it would not be unrolled for 16 values.
      if (i < bit) values[i] = sum_one_of(values[i], values[i + bit], bit);
    }
  }
  return reduce_lanes<Sum, kWarpSize / kSize, kSize>(values[0]);
}

// An angle in units of 2^-32 turns. Sums wrap exactly, so θ loses nothing with length.
using Phase = uint32;
constexpr float kPhasePerRadian = 0x1p32 / 6.283185307179586;

DEVICE void turn_pair(float& first, float& second, float cos, float sin) {
  const float turned = first * cos - second * sin;
  second = first * sin + second * cos;
  first = turned;
}

// The gradient of the angle by which the pair x was turned, from the gradient g of x.
DEVICE float torque(float x_first, float x_second, float g_first, float g_second) {
  return g_second * x_first - g_first * x_second;
}

}  // namespace oajax
