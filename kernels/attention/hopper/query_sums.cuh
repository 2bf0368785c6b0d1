// Float sums of dq, to which many blocks add in a fixed order.
//
// A tile is kRows x kPaddedDim, two panels of 64 x 64 in the order of the registers that produce them. Its
// flag holds 1 + the last key tile that added to it. The first to come stores instead of adding, so the sums
// need no clearing, and a flag of 0 means that the tile is 0.
#pragma once

#include "attention/problem.cuh"
#include "common/pipeline.cuh"

namespace oajax {

template <typename C>
struct QuerySums {
  static constexpr int kThreads = 2 * kGroupThreads, kTileSize = C::kRows * C::kPaddedDim;
  using Part = WarpTile<16, kPanelColumns>;
  static_assert(kTileSize == 2 * kGroupRows * kPanelColumns);

  // The two warpgroups divide a tile by rows or by columns.
  static DEVICE int row_panel(int group) { return C::kRows == kGroupRows ? 0 : group; }
  static DEVICE int column_panel(int group) { return C::kRows == kGroupRows ? group : 0; }

  static DEVICE void store(float* tile, const Part& part) {
    UNROLL for (int i = 0; i < 8; ++i) {
      const float* four = &part.patch[0][i / 2].value[i % 2 * 4];
      store_vector<4>(tile + 4 * (i * kThreads + threadIdx.x), {four[0], four[1], four[2], four[3]});
    }
  }

  static DEVICE Part load(const float* tile) {
    Part part;
    UNROLL for (int i = 0; i < 8; ++i) {
      const auto four = load_vector<4>(tile + 4 * (i * kThreads + threadIdx.x));
      UNROLL for (int j = 0; j < 4; ++j) part.patch[0][i / 2].value[i % 2 * 4 + j] = four[j];
    }
    return part;
  }
};

}  // namespace oajax
