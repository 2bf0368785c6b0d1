// The products of ragged_dot, whose rows come in E consecutive groups. Each is out = a b:
//
//                 a        b         out        the groups cut
//   forward       lhs      rhs[e]    [M, F]     the rows
//   dlhs          dout     rhs[e]ᵀ   [M, D]     the rows          kTransposeB
//   drhs[e]       lhsᵀ     dout      [D, F]     the sum           kTransposeA
//
// One block owns a tile of `out` and its whole sum. cut_groups.cu turns the sizes into tiles, on the device.
// `linear` has one group, and needs no such launch.
#pragma once

#include "common/batched.cuh"
#include "common/warp_tile.cuh"

namespace oajax {

// Rows [first, end) of a group. Group E is the rows past all groups.
struct alignas(16) Cut {
  int group, first, end, unused;
};

struct alignas(16) OutputTile {
  int batch, group, row, column;
  int rows;           // 0 if there is no such tile
  int first, length;  // of its sum
};

template <typename C>
struct GroupedProduct {
  const int* cuts = nullptr;  // a Cut for each row tile, or with kTransposeA for each group
  Batched<typename C::Out> out;
  int groups, cuts_per_batch;
  uint32 row_tiles, band = 1;
  int height, width, depth;  // out is [height, width], or E of those; `depth` is the whole length of the summed axis

  // A band of row tiles goes through the columns together, so that neighbours share both operands in L2.
  DEVICE OutputTile locate(uint32 index) const {
    const uint32 band_start = index / (band * ceil_div(width, C::kColumns)) * band;
    index -= band_start * ceil_div(width, C::kColumns);
    uint32 down = band_start + (band == 1 ? 0 : take_coordinate(index, lesser(band, row_tiles - band_start)));
    const int column = index * C::kColumns;
    const int row = C::kTransposeA ? take_coordinate<uint32>(down, ceil_div(height, C::kRows)) * C::kRows : 0;
    const Cut cut = cuts ? view_as<const Cut>(cuts + 4 * int64(down)) : of_one_group(down % cuts_per_batch);
    const int batch = down / cuts_per_batch, size = cut.end - cut.first;
    if (C::kTransposeA) return {batch, cut.group, row, column, lesser(height - row, C::kRows), cut.first, size};
    return {batch, cut.group, cut.first, column, size, 0, cut.group < groups ? depth : 0};
  }

  DEVICE Cut of_one_group(int tile) const {
    return C::kTransposeA ? Cut{0, 0, depth} : Cut{0, tile * C::kRows, lesser((tile + 1) * C::kRows, height)};
  }

  DEVICE auto* corner(const OutputTile& tile, int down) const {
    return out[tile.batch] + (int64(C::kTransposeA ? tile.group : 0) * height + tile.row + down) * width + tile.column;
  }

  // From registers straight to rows [down, down + kRows) of the tile.
  template <int kRows>
  DEVICE void store(const WarpTile<kRows, C::kColumns>& sums, const OutputTile& tile, int down) const {
    UNROLL for (int slot = 0; slot < sums.kSlots; ++slot) {
      const int row = down + sums.row_of(slot);
      auto* memory = corner(tile, row);
      const int columns = row < tile.rows ? width - tile.column : 0;
      UNROLL for (int pair = 0; pair < C::kColumns / 8; ++pair) {
        const int i = pair % 2 * 4 + slot % 2 * 2, column = pair / 2 * 16 + Patch::column(i);
        const float* x = &sums.patch[slot / 2][pair / 2].value[i];
        if constexpr (C::kEvenWidth) {
          if (column < columns) store_vector<2>(memory + column, {x[0], x[1]});
        } else {
          if (column < columns) store_vector<1>(memory + column, {x[0]});
          if (column + 1 < columns) store_vector<1>(memory + column + 1, {x[1]});
        }
      }
    }
  }
};

}  // namespace oajax
