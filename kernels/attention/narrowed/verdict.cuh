// Whether a tile of a narrowed derivative can stay (sizes.cuh).
//
// Weights and dlogits that are subnormal in float16 leave an error in their sum whose size does not depend on that
// sum. A result well above that floor is as accurate as in TF32. One that overflowed has no finite channel.
#pragma once

#include "attention/problem.cuh"

namespace oajax {

// The size above which a sum can be trusted, if its terms are float16 numbers times values of up to `largest`.
DEVICE float floor_of_sum(Span terms, float largest) {
  return 0x1p-16f * sqrtf(greater(terms.end - terms.first, 0)) * largest;
}

// Whether the first `count` tokens of `memory` are finite, and one of every 16 reaches floor_at(token). With
// `judges_each`, every one must. A token whose floor is 0 is left out. Called by a whole block.
template <int kWidth, int kThreads, typename Memory, typename FloorAt, typename Shared>
DEVICE bool can_stay(Memory memory, int count, FloorAt floor_at, Shared& shared, bool judges_each = false) {
  bool stays = true;
  for (int first = 16 * warp_index(); first < count; first += kThreads / 2) {
    const int token = lesser(first + lane_index() / 2, count - 1);
    auto size_at = [&](int column) {
      return size_of(load_columns<8, kWidth>(memory(token), column + lane_index() % 2 * 8));
    };
    float size = size_at(0);
    const float floor = floor_at(token);
    stays &= !__any_sync(kAllLanes, !(size < kInfinity));
    // The first columns nearly always settle it.
    for (int column = 16; stays; column += 16) {
      const bool reaches = reduce_lanes<Max, 2>(size) >= floor, is_proof = reaches && floor > 0;
      if (!__any_sync(kAllLanes, !reaches) || (!judges_each && __any_sync(kAllLanes, is_proof))) break;
      stays = column < kWidth;
      size = fmaxf(size, size_at(column));
    }
  }
  auto& of_warp = view_as<Array<bool, kThreads / kWarpSize>>(&shared);
  if (lane_index() == 0) of_warp[warp_index()] = stays;
  __syncthreads();
  UNROLL for (bool of_other : of_warp.items) stays &= of_other;
  __syncthreads();
  return stays;
}

}  // namespace oajax
