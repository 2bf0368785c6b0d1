// A GEMM's operands as TMA loads them, one step along K at a time. One thread starts all the copies.
#pragma once

#include "common/hopper/pipeline.cuh"
#include "gemm/scheduler.cuh"

namespace oajax {

// Each tile lies as its operand does in memory. a has one for each warpgroup, which is square where it is transposed.
template <typename C>
using StageOfA = Array<SwizzledTile<typename C::Math, kWarpgroupRows, C::kTileK>, C::kRows / kWarpgroupRows>;
template <typename C>
using StageOfB = Select<C::kTransposeB, SwizzledTile<typename C::Math, C::kColumns, C::kTileK>,
                        SwizzledTile<typename C::Math, C::kTileK, C::kColumns>>;

struct LoadStep {
  const OutputTile& tile;
  int done;       // of its K
  bool shares_b;  // with the other block of the cluster
  Barrier& full;
};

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

  DEVICE void start(Stage& stage, const LoadStep& step) const {
    const OutputTile& tile = step.tile;
    const int k = tile.k_first + step.done;
    for (int half = 0; half * kWarpgroupRows < tile.rows; ++half) {
      const int row = tile.row + half * kWarpgroupRows;
      if constexpr (C::kTransposeA) {
        start_tile(stage[half], array, tile.batch, k, place_in_window<C>(tile, step.done), step.full, row);
      } else {
        start_tile(stage[half], array, tile.batch, 0, row, step.full, k);
      }
    }
  }
};

// Where both blocks of a cluster need the same b, each multicasts half of its boxes.
template <typename C>
struct TmaB {
  using Stage = StageOfB<C>;
  static constexpr bool kGathers = false;
  static constexpr int kBoxesInAtom = C::kTransposeB ? C::kCluster : 1, kBoxRows = Stage::kRows / kBoxesInAtom;

  TmaArray array;
  int section_width = 0;

  static DEVICE int bytes(const OutputTile&) { return sizeof(Stage); }

  DEVICE void start(Stage& stage, const LoadStep& step) const {
    const OutputTile& tile = step.tile;
    const int k = tile.k_first + step.done, batch = array.batch(tile.batch);
    UNROLL for (int box = 0; box < Stage::kAtoms * kBoxesInAtom; ++box) {
      const int atom = box / kBoxesInAtom, down = box % kBoxesInAtom * kBoxRows, right = atom * kAtomColumns;
      auto load = [&](int column, int head, int row) {
        void* to = stage.atoms[atom][down];
        if (!step.shares_b) {
          load_box(to, array.map, column, head, row, batch, step.full);
        } else if (box % C::kCluster == blockIdx.x % C::kCluster) {
          multicast_box(to, array.map, column, head, row, batch, step.full);
        }
      };
      if constexpr (C::kTransposeA) {
        load(tile.column + right, k, place_in_window<C>(tile, step.done));
      } else if constexpr (C::kTransposeB) {
        load(k + right, tile.group, tile.column + down);
      } else {
        load(right / kTileWidth<C> * section_width + tile.column + right % kTileWidth<C>, tile.group, k);
      }
    }
  }
};

}  // namespace oajax
