// Loads rows from anywhere into a swizzled tile, which TMA cannot do. A whole warp uses each.
#pragma once

#include "common/warpgroup.cuh"

namespace oajax {

// The sources of 64 rows. A lane looks up two of them, and shares them as they are needed.
struct RowSources {
  int mine[2];  // -1 outside `valid`
  Span valid;

  template <typename Source>
  static DEVICE RowSources look_up(Span valid, Source source_of) {
    auto of_row = [&](int row) { return row >= valid.first && row < valid.end ? source_of(row) : -1; };
    return {{of_row(lane_index()), of_row(lane_index() + kWarpSize)}, valid};
  }

  // Starts copying their columns from `first` on, with zeros above the valid rows and past the matrix's `width`.
  // Eight lanes copy each 128 bytes. Below the valid rows, the tile keeps garbage.
  template <typename Tile>
  DEVICE void start_copies(Tile& tile, const typename Tile::Element* matrix, int width, int first) const {
    static_assert(Tile::kRows == kGroupRows);
    const int down = lane_index() / 8, right = lane_index() % 8 * 8;
    UNROLL for (int row = 0; row < kGroupRows; row += 4) {
      if (row % 16 == 0 && row >= valid.end) break;
      const int source = __shfl_sync(kAllLanes, mine[row / kWarpSize], row % kWarpSize + down);
      const auto* from = matrix + int64(greater(source, 0)) * width + first + right;
      UNROLL for (int panel = 0; panel < Tile::kColumns; panel += kPanelColumns) {
        auto* to = &view_as<char>(tile.at(row / 8 * 8, panel, row % 8 + down, right));
        copy_async<16>(to, from + panel, source >= 0 && first + right + panel < width);
      }
    }
  }
};

}  // namespace oajax
