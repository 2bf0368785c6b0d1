// The products of ragged_dot, whose rows come in E consecutive groups. Each is out = a b:
//
//                 a        b         out        the groups cut
//   forward       lhs      rhs[e]    [M, F]     the rows
//   dlhs          dout     rhs[e]ᵀ   [M, D]     the rows          kTransposeB
//   drhs[e]       lhsᵀ     dout      [D, F]     the sum           kTransposeA
//
// One block owns a tile of `out` and its whole sum. schedule_groups.cu turns the sizes into tiles, on the device.
// A small product saves that launch by scanning the sizes for each tile, and `linear` has only one group.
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

// One of the `parts` that lie side by side in each row of an array. Each is as wide as the product's result.
template <typename T>
struct Part {
  const Batched<T>& array;
  int part = 0, parts = 1;
};

template <typename C>
struct GroupedGemm {
  // A tile takes the same columns of each of b's kParts parts, which are the gate and the linear half.
  static constexpr int kParts = C::kParts, kTileWidth = C::kColumns / kParts;

  const int* cuts = nullptr;  // a Cut for each row tile, or with kTransposeA for each group
  Batched<const int> sizes;   // in place of the cuts
  Batched<typename C::Out> out;
  Batched<const float> bias;  // [E, kParts, width]
  Batched<const int> routes;  // of each row
  int groups, cuts_per_batch, slots;
  uint32 row_tiles, band = 1;
  int height, width, depth;  // out is [height, width], or E of those; `depth` is the whole length of the summed axis

  // A band of row tiles goes through the columns together, so that neighbours share both operands in L2.
  // A whole warp calls this.
  DEVICE OutputTile locate(uint32 index) const {
    const uint32 band_start = index / (band * ceil_div(width, kTileWidth)) * band;
    index -= band_start * ceil_div(width, kTileWidth);
    uint32 down = band_start + (band == 1 ? 0 : take_coordinate(index, lesser(band, row_tiles - band_start)));
    const int column = index * kTileWidth;
    const int row = C::kTransposeA ? take_coordinate<uint32>(down, ceil_div(height, C::kRows)) * C::kRows : 0;
    const int batch = down / cuts_per_batch, tile = down % cuts_per_batch;
    const Cut cut = cuts ? view_as<const Cut>(cuts + 4 * int64(down)) : sizes ? scan(batch, tile) : of_one_group(tile);
    const int size = cut.end - cut.first;
    if (C::kTransposeA) return {batch, cut.group, row, column, lesser(height - row, C::kRows), cut.first, size};
    return {batch, cut.group, cut.first, column, size, 0, cut.group < groups ? depth : 0};
  }

  DEVICE Cut of_one_group(int tile) const {
    return C::kTransposeA ? Cut{0, 0, depth} : Cut{0, tile * C::kRows, lesser((tile + 1) * C::kRows, height)};
  }

  // What schedule_groups.cu would write for a tile of rows. A lane takes a run of groups.
  DEVICE Cut scan(int batch, int tile) const {
    constexpr int kRun = ceil_div(C::kScannedGroups + 1, kWarpSize);
    const int first_group = lane_index() * kRun;
    int bounds[kRun + 1] = {};
    UNROLL for (int i = 0; i < kRun; ++i) {
      bounds[i + 1] = bounds[i] + (first_group + i < groups ? clamp(sizes[batch][first_group + i], 0, height) : height);
    }
    const int rows_before = sum_up_to_my_lane(bounds[kRun]) - bounds[kRun];
    UNROLL for (int i = 0; i <= kRun; ++i) bounds[i] = lesser(bounds[i] + rows_before, height);
    int tiles = 0;
    UNROLL for (int i = 0; i < kRun; ++i) tiles += ceil_div(bounds[i + 1] - bounds[i], C::kRows);
    tile -= sum_up_to_my_lane(tiles) - tiles;

    Cut found{};
    UNROLL for (int i = 0; i < kRun; ++i) {
      const int first = bounds[i] + tile * C::kRows;
      if (tile >= 0 && first < bounds[i + 1]) found = {first_group + i, first, lesser(first + C::kRows, bounds[i + 1])};
      tile -= ceil_div(bounds[i + 1] - bounds[i], C::kRows);
    }
    const int owner = greater(__ffs(__ballot_sync(kAllLanes, found.end > 0)) - 1, 0);
    auto of_owner = [&](int value) { return __shfl_sync(kAllLanes, value, owner); };
    return {of_owner(found.group), of_owner(found.first), of_owner(found.end)};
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
  DEVICE T* corner(const Part<T>& of, const OutputTile& tile, int down, int right) const {
    const int64 row = int64(C::kTransposeA ? tile.group : 0) * height + tile.row + down;
    return of.array[tile.batch] + (row * of.parts + of.part) * width + tile.column + right;
  }

  // The rest is the plain epilogue. For each fragment of the tile, an epilogue turns the sums of kParts parts, and what
  // it reads from kSaved more, into kResults fragments.
  static constexpr int kSaved = 0, kResults = 1;
  using Rounded = Select<sizeof(typename C::Out) == 2, Operand<typename C::Out>, Fragment>;  // as it takes the sums

  DEVICE Part<typename C::Out> result(int) const { return {out}; }

  // What it keeps for a lane's two rows, of the 16 from `down` on.
  using Rows = Nothing;
  DEVICE Rows begin_rows(const OutputTile&, int) const { return {}; }
  DEVICE void end_rows(const OutputTile&, Nothing) const {}

  DEVICE Array<Fragment, 1> finish(const OutputTile&, int, const Fragment* sums, const Fragment*, Nothing) const {
    return {sums[0]};
  }
};

}  // namespace oajax
