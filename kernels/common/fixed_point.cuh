// Sums of floats to which any thread may add at any time, with the same bits on every run.
//
// Integer additions commute, so terms are added in 64-bit fixed point. The caller bounds the sum of their sizes to
// choose the exponent. Infinities and NaN go to a float instead, where their order does not matter either.
#pragma once

#include "common/batched.cuh"
#include "common/vector.cuh"

namespace oajax {

struct FixedPointSums {
  Batched<int64> fixed;    // [copies, size]: blocks that add to the same few sums would otherwise wait for each other
  Batched<float> special;  // becomes the whole sum in fixed_point.cu
  Batched<const int> exponent;
  uint32 copies;
  int64 size;

  struct OfBatch {
    uint64* fixed;
    float* special;
    int exponent;

    DEVICE void add(int place, float term) const {
      if (fabsf(term) < kInfinity) {
        atomicAdd(fixed + place, uint64(__float2ll_rn(scaled(term, exponent))));
      } else {
        atomicAdd(special + place, term);
      }
    }
  };

  // Blocks that run together should differ in `block`.
  DEVICE OfBatch of(int64 batch, uint32 block) const {
    return {reinterpret_cast<uint64*>(fixed[batch]) + block % copies * size, special[batch], *exponent[batch]};
  }

  // x 2^power, in two steps because 2^power itself may not be a float.
  static DEVICE float scaled(float x, int power) {
    return x * __uint_as_float(127 + power / 2 << 23) * __uint_as_float(127 + power - power / 2 << 23);
  }
};

}  // namespace oajax
