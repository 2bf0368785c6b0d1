// Long float32 calls run on the float16 kernels, since float16 has the mantissa of TF32. This file says where its range
// is enough too. A token's size is its largest magnitude.
//
// narrow.cu rounds the queries, keys and values as they are, and makes a token 0 if its size does not fit. Cotangents
// come in any size, so each row is first divided by its unit, the power of two that takes it to the top of the range.
// The kernels of either tier then run on these copies, and write floats. Last, a repair kernel redoes in TF32 what they
// may have got wrong. On usual inputs each of its blocks ends at once.
#pragma once

#include "common/reduce.cuh"

namespace oajax {

// float16 is subnormal below 2^-14, where it errs by up to 2^-25 whatever the value.
constexpr float kSmallestSize = 0x1p-12f, kLargestSize = 0x1p15f;
// Weights are raised to the top of that range. They are at most 16 in the forward pass, and 1 in the backward pass.
constexpr float kForwardGain = 0x1p11f, kBackwardGain = 0x1p15f;

// The size, or infinity if it does not fit.
DEVICE float fitted(float size, float largest, float smallest = kSmallestSize) {
  return size == 0 || (size >= smallest && size < largest) ? size : kInfinity;
}

template <int kSize>
DEVICE float size_of(const Floats<kSize>& values) {
  float size = 0;
  UNROLL for (float x : values.items) size = max_or_nan(size, fabsf(x));
  return size;
}

DEVICE float power_of_two_within(float size) { return __uint_as_float(__float_as_uint(size) & 0x7f800000); }
// Of a power of two between 2^-126 and 2^126.
DEVICE float inverse_of(float power) { return __uint_as_float(0x7f000000 - __float_as_uint(power)); }

// Of some tokens' sizes that are not 0. Both members are integer maxima that start at 0.
struct SizeRange {
  static constexpr int kInfinityBits = 0x7f800000;
  int of_largest, of_smallest;

  DEVICE void include(float size) {
    const int bits = __float_as_uint(size);
    of_largest = greater(of_largest, bits);
    of_smallest = greater(of_smallest, bits ? kInfinityBits - bits : 0);
  }

  template <int kLanes>
  DEVICE SizeRange across_lanes() const {
    return {reduce_lanes<Greatest, kLanes>(of_largest), reduce_lanes<Greatest, kLanes>(of_smallest)};
  }

  DEVICE float largest() const { return __uint_as_float(of_largest); }
  DEVICE bool has_misfit() const { return of_largest == kInfinityBits; }
  // A misfit passes any ratio. From the default on, a large value may matter although its weight is subnormal.
  DEVICE bool is_wide(float ratio = 0x1p16f) const {
    return largest() >= __uint_as_float(kInfinityBits - of_smallest) * ratio;
  }
};

// Of the tokens in use of one key head, and of its query heads.
struct HeadSizes {
  SizeRange query, key, value, unit;
  int live_queries;       // Later ones have no cotangent.
  int has_faint_channel;  // of the queries or keys, which float16 gives too few digits for a gradient

  DEVICE bool may_spoil_outputs() const { return query.has_misfit() || key.has_misfit() || value.is_wide(); }
  DEVICE bool spoils_derivatives() const { return may_spoil_outputs() || unit.is_wide(0x1p100f) || has_faint_channel; }
};

}  // namespace oajax
