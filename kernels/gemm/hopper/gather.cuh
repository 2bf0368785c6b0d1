// Loads rows from anywhere into swizzled tiles, which TMA cannot do. Eight threads copy each 128 bytes.
#pragma once

#include "common/hopper/warpgroup.cuh"

namespace oajax {

constexpr int kGatherThreads = 2 * kWarpSize;

// A thread copies from every eighth row of a tile of 64, so that all of its rows have the same swizzle. The eight
// threads that share those rows look up one each.
struct RowSources {
  int route;
  int rows;  // that are needed, from the top

  static DEVICE int first_row() { return threadIdx.x % kGatherThreads / 8; }

  // Of rows [first, first + 64). Those outside `valid` repeat the nearest one inside, which saves a test for each copy.
  static DEVICE RowSources look_up(const int* route_of_row, int first, Span valid) {
    return {route_of_row[clamp(first + first_row() + lane_index() % 8 * 8, valid.first, valid.end - 1)],
            valid.end - first};
  }

  // Starts copying their columns from `first` on, with zeros past the `width` of the tokens.
  template <typename Tile>
  DEVICE void start_copies(Tile& tile, const typename Tile::Element* tokens, uint32 slots, int width, int first) const {
    static_assert(Tile::kRows == kWarpgroupRows);
    const int right = lane_index() % 8 * 8, my_token = uint32(route) / slots;
    const typename Tile::Element* from[8];
    UNROLL for (int i = 0; i < 8; ++i) {
      from[i] = row_of(tokens + first + right, __shfl_sync(kAllLanes, my_token, lane_index() / 8 * 8 + i), width);
    }
    UNROLL for (int i = 0; i < 8; ++i) {
      // Many blocks reading one row 64 times over would make a decoding step half as fast.
      // The test is made only after 0, 8, 16 and 32 rows.
      if ((i & (i - 1)) == 0 && 8 * i >= rows) return;
      UNROLL for (int atom = 0; atom < Tile::kColumns; atom += kAtomColumns) {
        auto* to = &view_as<char>(tile.at(8 * i, atom, first_row(), right));
        copy_partly_async<256>(to, from[i] + atom, first_row() < rows && first + right + atom < width ? 16 : 0);
      }
    }
  }
};

}  // namespace oajax
