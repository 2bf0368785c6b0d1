// The products of ragged_dot, whose rows come in E consecutive groups. Each is out = a b:
//
//                 a        b         out        the groups cut
//   forward       lhs      rhs[e]    [M, F]     the rows
//   dlhs          dout     rhs[e]ᵀ   [M, D]     the rows          kTransposeB
//   drhs[e]       lhsᵀ     dout      [D, F]     the sum           kTransposeA
//
// One block owns a tile of `out` and its whole sum. cut_groups.cu turns the sizes into tiles, on the device.
// `linear` has one group, and needs no such launch.
//
// For moe_experts, the rows of an operand may be gathered from the tokens as they are loaded (kGatherA, kGatherB), the
// sums may start from a bias, and an epilogue of activation.cuh may take the place of the plain store.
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

// Where a piece of a tile lies in an array whose rows are `parts` times as wide as the result's.
struct Columns {
  int first = 0;  // within the tile
  int part = 0, parts = 1;
};

template <typename C>
struct GroupedProduct {
  // A tile takes the same columns of each of b's kParts parts, which are the gate and the linear half.
  static constexpr int kParts = C::kParts, kTileWidth = C::kColumns / kParts;
  static constexpr int kSavedParts = 0;  // that an epilogue reads

  const int* cuts = nullptr;  // a Cut for each row tile, or with kTransposeA for each group
  Batched<typename C::Out> out;
  Batched<const float> bias;  // [E, kParts, width]
  Batched<const int> routes;  // of each row
  int groups, cuts_per_batch, slots;
  uint32 row_tiles, band = 1;
  int height, width, depth;  // out is [height, width], or E of those; `depth` is the whole length of the summed axis

  // A band of row tiles goes through the columns together, so that neighbours share both operands in L2.
  DEVICE OutputTile locate(uint32 index) const {
    const uint32 band_start = index / (band * ceil_div(width, kTileWidth)) * band;
    index -= band_start * ceil_div(width, kTileWidth);
    uint32 down = band_start + (band == 1 ? 0 : take_coordinate(index, lesser(band, row_tiles - band_start)));
    const int column = index * kTileWidth;
    const int row = C::kTransposeA ? take_coordinate<uint32>(down, ceil_div(height, C::kRows)) * C::kRows : 0;
    const Cut cut = cuts ? view_as<const Cut>(cuts + 4 * int64(down)) : of_one_group(down % cuts_per_batch);
    const int batch = down / cuts_per_batch, size = cut.end - cut.first;
    if (C::kTransposeA) return {batch, cut.group, row, column, lesser(height - row, C::kRows), cut.first, size};
    return {batch, cut.group, cut.first, column, size, 0, cut.group < groups ? depth : 0};
  }

  DEVICE Cut of_one_group(int tile) const {
    return C::kTransposeA ? Cut{0, 0, depth} : Cut{0, tile * C::kRows, lesser((tile + 1) * C::kRows, height)};
  }

  DEVICE int token_of(int batch, int row) const { return uint32(routes[batch][row]) / uint32(slots); }

  // Of b, for a column of the tile. Past a part's end it is that part's last run, whose products go nowhere.
  DEVICE int column_of(const OutputTile& tile, int column, int run) const {
    return column / kTileWidth * width + lesser(tile.column + column % kTileWidth, width - run);
  }

  // A branch around these loads would make the compiler serialise Hopper's products.
  template <typename Sums>
  DEVICE void load_bias(Sums& sums, const OutputTile& tile) const {
    const float* mine = bias[tile.batch] + int64(lesser(tile.group, groups - 1)) * kParts * width;
    sums.for_each([&](float& sum, int, int column) {
      const float value = mine[column_of(tile, column, 1)];
      sum = tile.group < groups ? value : 0;
    });
  }

  template <typename T>
  DEVICE T* corner(const Batched<T>& array, const OutputTile& tile, int down, Columns at) const {
    return array[tile.batch] +
           ((int64(C::kTransposeA ? tile.group : 0) * height + tile.row + down) * at.parts + at.part) * width +
           tile.column + at.first;
  }

  // From registers straight to rows [down, down + kRows) of the tile.
  template <int kRows, int kColumns, typename T>
  DEVICE void store(const WarpTile<kRows, kColumns>& sums, const Batched<T>& array, const OutputTile& tile, int down,
                    Columns at) const {
    UNROLL for (int slot = 0; slot < sums.kSlots; ++slot) {
      const int row = down + sums.row_of(slot);
      auto* memory = corner(array, tile, row, at);
      const int columns = row < tile.rows ? width - tile.column - at.first : 0;
      UNROLL for (int pair = 0; pair < kColumns / 8; ++pair) {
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

  // What an epilogue needs for a warp's rows. It is loaded before the sums, which hide the wait.
  template <int kRows>
  DEVICE Nothing prepare(const OutputTile&, int) const {
    return {};
  }

  // The epilogue. `memory` is the tier's way to read and write this warp's rows.
  template <typename Sums, typename Memory>
  DEVICE void finish(const Sums& sums, Nothing, const OutputTile&, Memory& memory) const {
    memory.write(sums, out, {});
  }
};

}  // namespace oajax
