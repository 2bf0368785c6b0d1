// The float accumulator of dq in global memory, to which many blocks add in a fixed order.
//
// A tile of kRows x kPaddedDim is two halves, one for each consumer warpgroup. A half is 64 x kDqColumns values, thread
// by thread as they were computed, and then its rows' sums of dlogits (centring.cuh). A tile's semaphore holds 1 + the
// last key tile that added to it. The first to come stores instead of adding, so the accumulator needs no clearing, and
// a semaphore of 0 means that the tile is 0.
#pragma once

#include "attention/problem.cuh"
#include "common/hopper/pipeline.cuh"

namespace oajax {

template <typename C>
struct alignas(128) DqAccumulatorHalf {
  static constexpr int kHalves = 2;
  static_assert(C::kRows * C::kPaddedDim == kHalves * kWarpgroupRows * kAtomColumns);

  static constexpr int kRuns = C::kDqColumns / 8;  // of 8 columns

  float values[kWarpgroupThreads][kRuns][4];
  float row_sums[kWarpgroupRows];

  // The two warpgroups divide a tile by rows or by columns.
  static DEVICE int row_atom(int warpgroup) { return C::kRows == kWarpgroupRows ? 0 : warpgroup; }
  static DEVICE int column_atom(int warpgroup) { return C::kRows == kWarpgroupRows ? warpgroup : 0; }

  // Where a thread's values of a run lie, so that eight neighbouring threads meet no bank conflict.
  static DEVICE int place_of(int run, int thread) { return run ^ thread % 8 / (8 / kRuns); }

  DEVICE void store(const AtomAndSums& half) {
    const int thread = threadIdx.x % kWarpgroupThreads;
    UNROLL for (int run = 0; run < kRuns; ++run) {
      const float* four = &half.atom.fragment[0][run / 2].value[run % 2 * 4];
      store_vector<4>(values[thread][place_of(run, thread)], {four[0], four[1], four[2], four[3]});
    }
    if (thread % 4 == 0) store_vector<2>(row_sums + thread / 4 * 2, {half.sum(0), half.sum(1)});
  }

  static DEVICE int row_of(int quad, int slot) { return quad / 8 * 16 + quad % 8 + 8 * slot; }

  // Eight columns of the two rows that one quad of threads computed.
  DEVICE Array<Floats<8>, 2> load(int quad, int run) const {
    Array<Floats<8>, 2> rows;
    UNROLL for (int lane = 0; lane < 4; ++lane) {
      const int thread = 4 * quad + lane;
      const auto four = load_vector<4>(values[thread][place_of(run, thread)]);
      UNROLL for (int i = 0; i < 4; ++i) rows[i / 2][2 * lane + i % 2] = four[i];
    }
    return rows;
  }
};

}  // namespace oajax
