// Sums of floats to which any thread may add at any time, with the same bits on every run.
//
// Integer additions commute, so a term is added as a 64-bit count of units. The unit lies `digits` binary places below
// a ceiling, which depends on no other sum's terms. Usually a sum has a bin for every 8 of a float's exponents, and the
// ceiling is that of the term's bin. Where bins would take too much memory, a first run measures each sum's ceiling.
//
// Infinities and NaN go to a float instead, where their order does not matter either.
#pragma once

#include "common/batched.cuh"
#include "common/vector.cuh"

namespace oajax {

struct FixedPointSums {
  static constexpr int kBins = 32, kBinWidth = 256 / kBins;

  Batched<int64> fixed;    // [copies, bins, size]: blocks that add to the same few sums would otherwise wait in turn
  Batched<float> special;  // becomes the whole sum in fixed_point.cu
  Batched<int> ceilings;   // [size], in place of the bins: the largest exponent field among each sum's terms
  uint32 copies;
  int size, digits;
  bool measures = false;

  DEVICE int bins() const { return ceilings ? 1 : kBins; }

  // The power of two that is the unit under a ceiling. It and its inverse are normal floats.
  static DEVICE int unit_under(int ceiling, int digits) { return greater(ceiling - digits, 0) - 126; }
  static DEVICE int ceiling_of(int bin) { return bin * kBinWidth + kBinWidth - 1; }
  static DEVICE float power_of_two(int power) { return __uint_as_float(127 + power << 23); }

  struct OfBatch {
    uint64* fixed;
    float* special;
    int* ceilings;
    bool has_bins, measures;
    int size, digits;

    DEVICE void add(int place, float term) const {
      const int exponent = __float_as_uint(term) << 1 >> 24;
      if (exponent == 255) {
        atomicAdd(special + place, term);
      } else if (measures) {
        if (!has_bins) atomicMax(ceilings + place, exponent);
      } else {
        const int bin = has_bins ? exponent / kBinWidth : 0;
        const int unit = unit_under(has_bins ? ceiling_of(bin) : ceilings[place], digits);
        atomicAdd(fixed + (bin * size + place), uint64(__float2ll_rn(term * power_of_two(-unit))));
      }
    }
  };

  // Blocks that run together should differ in `block`.
  DEVICE OfBatch of(int64 batch, uint32 block) const {
    uint64* copy = reinterpret_cast<uint64*>(fixed[batch]) + int64(block % copies) * bins() * size;
    return {copy, special[batch], ceilings[batch], !ceilings, measures, size, digits};
  }
};

}  // namespace oajax
