// A router's scores, and the order in which experts are chosen.
#pragma once

#include "common/reduce.cuh"

namespace oajax {

// What softmax needs of a token's other logits.
struct alignas(8) Normalizer {
  float largest, inverse_sum;
};

// Each has the score of a logit, and its slope in terms of that score, with the normalizer held fixed.
struct SoftmaxScore {
  static DEVICE float of(float logit, Normalizer row) { return shifted_exp(logit, row.largest) * row.inverse_sum; }
  static DEVICE float slope(float score) { return score; }
};
struct SigmoidScore {
  static DEVICE float of(float logit, Normalizer) { return sigmoid(logit); }
  static DEVICE float slope(float score) { return score * (1 - score); }
};
struct GivenScore {
  static DEVICE float slope(float) { return 1; }
};

// An integer that orders like its float, with NaN below -inf, and room below that for what may not be chosen.
using Rank = int;
constexpr Rank kExcluded = -0x7fffffff - 1, kRankOfNan = -0x7fffffff;

DEVICE int flip_negative(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }
DEVICE Rank rank_of(float x) { return x == x ? flip_negative(__float_as_uint(x + 0.f)) : kRankOfNan; }
DEVICE float value_of(Rank rank) { return __uint_as_float(flip_negative(rank)); }

struct Highest {
  static DEVICE int combine(int a, int b) { return greater(a, b); }
};
struct Lowest {
  static DEVICE int combine(int a, int b) { return lesser(a, b); }
};

}  // namespace oajax
