// The portable tier's float accumulator for one tile of dq, to which the key tiles of a chain add in turn
// (backward_scheduler.cuh).
//
// A tile's semaphore holds 1 + the last key tile that added to it. The first to come stores instead of adding, so the
// accumulator needs no clearing, and a semaphore of 0 means that the tile is 0.
#pragma once

#include "attention/portable/tiles.cuh"

namespace oajax {

template <typename C>
struct DqAccumulator {
  using Math = typename C::Math;
  static constexpr int kDown = C::kRows / 16, kAcross = Tiles<C>::kDim / 16;
  // The warps of a block form a grid over the fragments.
  static constexpr int kWarpsAcross = C::kWarpsAcross, kWarpsDown = C::kWarps / kWarpsAcross;
  using OfWarp = WarpTile<16 * ceil_div(kDown, kWarpsDown), 16 * ceil_div(kAcross, kWarpsAcross)>;

  float fragments[kDown][kAcross][8][kWarpSize];  // as they lie in registers
  // Of the rounded dlogits, less the drift (centring.cuh). Each column of warps sums a slice of the keys.
  float row_sums[kWarpsAcross][C::kRows];

  // Adds dlogits k, from the transposed dlogits. Called by a whole block.
  template <typename Dlogits, typename Key, typename Drift>
  DEVICE void add(const Dlogits& dlogits, const Key& key, const Drift* drifts, bool is_first) {
    const int column_of_warps = warp_index() % kWarpsAcross;
    const int top = warp_index() / kWarpsAcross * OfWarp::kDown, left = column_of_warps * OfWarp::kAcross;
    if (kWarpsDown > kDown && top >= kDown) return;
    auto exists = [&](int n) { return kAcross % kWarpsAcross == 0 || left + n < kAcross; };

    // Each column of warps starts at its own slice of the keys, so that no branch keeps the loads from running ahead.
    constexpr int kSlice = C::kKeys / kWarpsAcross;
    OfWarp acc{};
    Fragment sums[OfWarp::kDown] = {};  // The tensor cores round for these as they do for the GEMM with the keys.
    ProductChain<Math> chains[OfWarp::kDown][OfWarp::kAcross], of_sums[OfWarp::kDown];
    UNROLL for (int step = 0; step < C::kKeys; step += 16) {
      const int k = (step / kSlice ^ column_of_warps) * kSlice + step % kSlice;
      Operand<Math> rows[OfWarp::kDown];
      UNROLL for (int m = 0; m < OfWarp::kDown; ++m) {
        rows[m] = load_operand<Math, Side::kLeft, true>(dlogits, 16 * (top + m), k);
        if (step < kSlice) of_sums[m].add(sums[m], rows[m], Operand<Math>(Fragment{1, 1, 1, 1, 1, 1, 1, 1}));
      }
      UNROLL for (int n = 0; n < OfWarp::kAcross; ++n) {
        const auto columns = load_operand<Math, Side::kRight, true>(key, exists(n) ? 16 * (left + n) : 0, k);
        UNROLL for (int m = 0; m < OfWarp::kDown; ++m) chains[m][n].add(acc.fragment[m][n], rows[m], columns);
      }
    }
    UNROLL for (int m = 0; m < OfWarp::kDown; ++m) {
      of_sums[m].finish(sums[m]);
      UNROLL for (int n = 0; n < OfWarp::kAcross; ++n) chains[m][n].finish(acc.fragment[m][n]);
    }

    auto for_each_term = [&](auto put) {
      OfWarp::for_each_place([&](Place at) {
        if (exists(at.n)) put(&fragments[top + at.m][left + at.n][at.i][lane_index()], acc[at]);
      });
      UNROLL for (int slot = 0; slot < OfWarp::kSlots; ++slot) {
        const int row = 16 * top + OfWarp::row_of(slot);
        const float drift = drifts && column_of_warps == 0 ? drifts->total(row) : 0;
        const float sum = sums[slot / 2].value[Fragment::index(slot % 2, 0)] - drift;
        if (lane_index() % 4 == 0) put(&row_sums[column_of_warps][row], sum);
      }
    };
    if (is_first) {
      for_each_term([](float* sum, float term) { *sum = term; });
    } else {
      for_each_term([](float* sum, float term) { start_adding(sum, term); });
    }
  }
};

}  // namespace oajax
