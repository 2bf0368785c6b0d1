// A GEMM's operands as TMA loads them, one step along K at a time. One thread starts all the copies, for
// the step that comes after `done` of a tile's K.
#pragma once

#include "common/hopper/pipeline.cuh"
#include "gemm/scheduler.cuh"

namespace oajax {

// Each tile lies as its operand does in memory. a has one for each warpgroup, which is square where it is transposed.
template <typename C>
using StageOfA = Array<SwizzledTile<typename C::Math, kWarpgroupRows, C::kTileK>, C::kRows / kWarpgroupRows>;
template <typename C, int kColumns>
using ColumnsOfB = Select<kColumns == kAtomColumns / 2, HalfAtomTile<typename C::Math, C::kTileK>,
                          SwizzledTile<typename C::Math, C::kTileK, kColumns>>;
template <typename C>
using StageOfB =
    Select<C::kTransposeB, SwizzledTile<typename C::Math, C::kColumns, C::kTileK>, ColumnsOfB<C, C::kColumns>>;

// In a weight gradient, a group's last step must not read the next group's rows: 0 times a NaN there would be NaN.
// TMA fills in zeros only outside an axis, so those tensor maps have an extra axis, a window of 64 rows that
// starts at any row. A step of n rows starts 64 - n rows before its window, and gets zeros for those.
template <typename C>
DEVICE int place_in_window(const OutputTile& tile, int done) {
  static_assert(C::kTileK == kWarpgroupRows || !C::kTransposeA);
  return lesser(tile.k_length - done - C::kTileK, 0);
}

template <typename C>
struct TmaA {
  using Stage = StageOfA<C>;
  static constexpr bool kGathers = false;

  TmaArray array;

  static DEVICE int bytes(const OutputTile& tile) {
    return ceil_div(tile.rows, kWarpgroupRows) * C::kBoxRows * C::kTileK * sizeof(typename C::Math);
  }

  DEVICE void start(Stage& stage, const OutputTile& tile, int done, Barrier& full) const {
    for (int half = 0; half < ceil_div(tile.rows, kWarpgroupRows); ++half) {
      const int row = tile.row + half * kWarpgroupRows, k = tile.k_first + done;
      if constexpr (C::kTransposeA) {
        start_tile(stage[half], array, tile.batch, k, place_in_window<C>(tile, done), full, row);
      } else {
        start_tile(stage[half], array, tile.batch, 0, row, full, k);
      }
    }
  }
};

template <typename C>
struct TmaB {
  using Stage = StageOfB<C>;
  static constexpr bool kGathers = false;

  TmaArray array;
  int section_width = 0;

  static DEVICE int bytes(const OutputTile&) { return sizeof(Stage); }

  DEVICE void start(Stage& stage, const OutputTile& tile, int done, Barrier& full) const {
    const int k = tile.k_first + done;
    if constexpr (C::kTransposeA) {
      start_tile(stage, array, tile.batch, k, place_in_window<C>(tile, done), full, tile.column);
    } else if constexpr (C::kTransposeB) {
      start_tile(stage, array, tile.batch, tile.group, tile.column, full, k);
    } else {
      auto* sections = &view_as<ColumnsOfB<C, kTileWidth<C>>>(&stage);
      UNROLL for (int section = 0; section < C::kSections; ++section) {
        start_tile(sections[section], array, tile.batch, tile.group, k, full, section * section_width + tile.column);
      }
    }
  }
};

}  // namespace oajax
