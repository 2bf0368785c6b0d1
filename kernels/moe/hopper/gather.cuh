// Loads rows from anywhere into swizzled tiles, which TMA cannot do. Eight threads copy each 128 bytes.
#pragma once

#include "common/warpgroup.cuh"

namespace oajax {

constexpr int kGatherThreads = 2 * kWarpSize;

// The sources of a thread's rows of a tile of 64: every eighth, so that all have the same swizzle.
struct RowSources {
  static constexpr int kStride = kGatherThreads / 8;
  uint32 routes[kGroupRows / kStride];

  static DEVICE int first_row() { return threadIdx.x % kGatherThreads / 8; }

  // Of rows [first, first + 64). Those outside `valid` repeat the nearest one inside, which saves a test for each copy.
  static DEVICE RowSources look_up(const int* route_of_row, int first, Span valid) {
    RowSources sources;
    UNROLL for (int i = 0; i < kGroupRows / kStride; ++i) {
      sources.routes[i] = route_of_row[clamp(first + first_row() + i * kStride, valid.first, valid.end - 1)];
    }
    return sources;
  }

  // Starts copying their columns from `first` on, with zeros past the `width` of the tokens.
  template <typename Tile>
  DEVICE void start_copies(Tile& tile, const typename Tile::Element* tokens, uint32 slots, int width, int first) const {
    static_assert(Tile::kRows == kGroupRows);
    const int right = threadIdx.x % 8 * 8;
    UNROLL for (int i = 0; i < kGroupRows / kStride; ++i) {
      const auto* from = row_of(tokens + first + right, routes[i] / slots, width);
      UNROLL for (int panel = 0; panel < Tile::kColumns; panel += kPanelColumns) {
        auto* to = &view_as<char>(tile.at(i * kStride, panel, first_row(), right));
        copy_async<16>(to, from + panel, first + right + panel < width);
      }
    }
  }
};

}  // namespace oajax
