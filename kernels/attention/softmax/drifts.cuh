// The drift of the slopes (centring.cuh) where warps own keys, so that a row is a column of each warp's scores.
#pragma once

#include "common/warp_tile.cuh"

namespace oajax {

// Lives in shared memory. With several kParts, each run of kWarps / kParts warps has kRows rows of its own.
template <int kWarps, int kRows, int kParts = 1>
struct Drifts {
  static constexpr int kPerLane = kRows / 4;
  using OfLane = Floats<kPerLane>;

  float of_warp[kWarps][kRows];

  // Within an OfLane.
  static DEVICE int index_of(Place place) { return 4 * place.n + place.i / 4 * 2 + place.i % 2; }

  // Sums over the eight lanes that share columns. Every exchange halves what a lane holds, down to a pair.
  DEVICE void store(OfLane sums) {
    int first = 0;
    UNROLL for (int bit = 16, kept = kPerLane / 2; bit >= 4; bit /= 2, kept /= 2) {
      if (kept < 2) {
        UNROLL for (int i = 0; i < 2; ++i) sums[i] += __shfl_xor_sync(kAllLanes, sums[i], bit);
        continue;
      }
      const bool keeps_second = lane_index() & bit;
      UNROLL for (int i = 0; i < kept; ++i) {
        const float lower = sums[i], upper = sums[kept + i];  // A choice between elements would index memory.
        const float mine = keeps_second ? upper : lower, theirs = keeps_second ? lower : upper;
        sums[i] = mine + __shfl_xor_sync(kAllLanes, theirs, bit);
      }
      first += keeps_second * kept;
    }
    UNROLL for (int i = 0; i < greater(kPerLane / 8, 2); i += 2) {
      store_vector<2>(of_warp[warp_index()] + 4 * (first + i) + Fragment::column(0), {sums[i], sums[i + 1]});
    }
  }

  // The same sums a fragment at a time, which takes four registers. Call it for every place in turn.
  DEVICE void add_and_store(Floats<4>& sums, Place place, float term) {
    sums[index_of(place) % 4] += term;
    if (place.i < 7) return;
    auto exchange = [](float lower, float upper, int bit) {
      const bool keeps_upper = lane_index() & bit;
      return (keeps_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, keeps_upper ? lower : upper, bit);
    };
    const float half = exchange(exchange(sums[0], sums[2], 16), exchange(sums[1], sums[3], 16), 8);
    const int column = lane_index() / 16 * 8 + Fragment::column(0) + lane_index() / 8 % 2;
    // Two lanes store each sum. A condition would take more registers.
    of_warp[warp_index()][16 * place.n + column] = half + __shfl_xor_sync(kAllLanes, half, 4);
    sums = {};
  }

  DEVICE float total(int row) const {
    float sum = 0;
    const int part = kParts > 1 ? row / kRows : 0;
    UNROLL for (int warp = 0; warp < kWarps / kParts; ++warp) {
      sum += of_warp[part * (kWarps / kParts) + warp][row - part * kRows];
    }
    return sum;
  }
};

}  // namespace oajax
