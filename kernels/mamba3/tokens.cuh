// What the recurrence needs of each token, per head. prepare.cu writes it.
#pragma once

#include "common/batched.cuh"
#include "common/reduce.cuh"

namespace oajax {

// Below this a decay is 0 in float32, and -inf would make differences of sums NaN.
constexpr float kLowestLogDecay = -100;

// The running sum of log2 α. Two floats keep the digits of a short difference late in a long sequence.
struct alignas(8) DecaySum {
  float high, low;

  DEVICE float decay_since(DecaySum earlier) const { return fast_exp2((high - earlier.high) + (low - earlier.low)); }
};

struct alignas(16) TokenWeights {
  DecaySum decay;
  float onward;  // s = γ + the next token's δ: the weight with which later tokens see this one
  float own;     // γ: the weight with which it sees itself
};

// An angle in units of 2^-32 turns. Sums wrap exactly, so θ loses nothing with length.
using Phase = uint32;
constexpr float kPhasePerRadian = 0x1p32 / 6.283185307179586;

}  // namespace oajax
