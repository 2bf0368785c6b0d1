// Which weights dropout keeps. oajax/reference/dropout.py defines it.
#pragma once

#include "attention/masking/pair_arrays.cuh"

namespace oajax {

struct Dropout {
  const uint32* seeds;  // [N, 2]
  uint32 threshold;

  // The bytes of four weights: those of this pair, and of the query and the key 8 places later.
  DEVICE uint32 hash(const Pair& corner) const {
    const uint32* seed = seeds + 2 * corner.head;
    uint32 x = seed[0] + corner.query * 0x9E3779B1u + corner.key * 0x85EBCA77u;
    x = (x ^ x >> 16) * 0x7FEB352Du;
    x = (x ^ x >> 15 ^ (seed[1] + corner.query * 0xC2B2AE3Du)) * 0x846CA68Bu;
    return x ^ x >> 16;
  }

  // The lower bytes cannot change a comparison with a multiple of 2^24, so they need no masking.
  DEVICE bool keeps(uint32 hash, bool is_later_query, bool is_later_key) const {
    return hash << (24 - 16 * is_later_query - 8 * is_later_key) >= threshold << 24;
  }
};

}  // namespace oajax
