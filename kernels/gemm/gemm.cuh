// The GEMMs of ragged_dot, linear and moe_experts, whose rows come in E consecutive groups. Each is out = a b:
//
//                 a        b         out        the groups divide
//   forward       lhs      rhs[e]    [M, F]     the rows
//   dlhs          dout     rhs[e]ᵀ   [M, D]     the rows          kTransposeB
//   drhs[e]       lhsᵀ     dout      [D, F]     K                 kTransposeA: the weight gradient
//
// One block owns a tile of `out` and all of its K. schedule_groups.cu turns the sizes into tiles, on the device.
// A small GEMM saves that launch by scanning the sizes for each tile, and `linear` has only one group.
//
// For moe_experts, the rows of an operand may be gathered from the tokens as they are loaded (kGatherA, kGatherB), the
// accumulator may start from a bias, and an epilogue of activation.cuh may take the place of the plain store.
#pragma once

#include "common/batched.cuh"
#include "common/warp_tile.cuh"

namespace oajax {

// Rows [first, end) of a group. Group E is the rows past all groups.
struct alignas(16) RowRange {
  int group, first, end, unused;
};

struct alignas(16) OutputTile {
  int batch, group, row, column;
  int rows;  // 0 if there is no such tile
  int k_first, k_length;
};

// One of the `sections` that lie side by side in each row of an array. Each is as wide as the GEMM's result.
template <typename T>
struct Section {
  const Batched<T>& array;
  int section = 0, sections = 1;
};

template <typename C>
struct GroupedGemm {
  // A tile takes the same columns of each of b's sections, which are the gate and the linear half.
  static constexpr int kSections = C::kSections, kTileWidth = C::kColumns / kSections;

  const int* ranges = nullptr;  // a RowRange for each row tile, or with kTransposeA for each group
  Batched<const int> sizes;     // in place of the ranges
  Batched<typename C::Out> out;
  Batched<const float> bias;  // [E, kSections, width]
  Batched<const int> routes;  // of each row
  int groups, ranges_per_batch, slots;
  uint32 row_tiles, raster_rows = 1;
  int height, width, size_k;  // out is [height, width], or E of those; `size_k` is K over all groups

  // The tile scheduler's rasterisation: `raster_rows` row tiles go through the columns together, so that neighbours
  // share both operands in L2. A whole warp calls this.
  DEVICE OutputTile locate(uint32 index) const {
    const uint32 raster_start = index / (raster_rows * ceil_div(width, kTileWidth)) * raster_rows;
    index -= raster_start * ceil_div(width, kTileWidth);
    uint32 down =
        raster_start + (raster_rows == 1 ? 0 : take_coordinate(index, lesser(raster_rows, row_tiles - raster_start)));
    const int column = index * kTileWidth;
    const int row = C::kTransposeA ? take_coordinate<uint32>(down, ceil_div(height, C::kRows)) * C::kRows : 0;
    const int batch = down / ranges_per_batch, tile = down % ranges_per_batch;
    const RowRange range = ranges  ? view_as<const RowRange>(ranges + 4 * int64(down))
                           : sizes ? scan(batch, tile)
                                   : of_one_group(tile);
    const int size = range.end - range.first;
    if (C::kTransposeA) return {batch, range.group, row, column, lesser(height - row, C::kRows), range.first, size};
    return {batch, range.group, range.first, column, size, 0, range.group < groups ? size_k : 0};
  }

  DEVICE RowRange of_one_group(int tile) const {
    return C::kTransposeA ? RowRange{0, 0, size_k}
                          : RowRange{0, tile * C::kRows, lesser((tile + 1) * C::kRows, height)};
  }

  // What schedule_groups.cu would write for a tile of rows. A lane takes a run of groups.
  DEVICE RowRange scan(int batch, int tile) const {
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

    RowRange found{};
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

  // Of b, for a column of the tile. Past a section's end it is that section's last run, whose products go nowhere.
  DEVICE int column_of(const OutputTile& tile, int column, int run) const {
    return column / kTileWidth * width + lesser(tile.column + column % kTileWidth, width - run);
  }

  // A branch around these loads would make the compiler serialise Hopper's wgmma.
  template <typename Accumulator>
  DEVICE void load_bias(Accumulator& acc, const OutputTile& tile) const {
    const float* mine = bias[tile.batch] + int64(lesser(tile.group, groups - 1)) * kSections * width;
    acc.for_each([&](float& start, int, int column) {
      const float value = mine[column_of(tile, column, 1)];
      start = tile.group < groups ? value : 0;
    });
  }

  template <typename T>
  DEVICE T* corner(const Section<T>& of, const OutputTile& tile, int down, int right) const {
    const int64 row = int64(C::kTransposeA ? tile.group : 0) * height + tile.row + down;
    return of.array[tile.batch] + (row * of.sections + of.section) * width + tile.column + right;
  }

  // The rest is the plain epilogue. For each fragment of the tile, an epilogue turns the accumulators of kSections
  // sections, and what it reads from kSaved more, into kResults fragments.
  static constexpr int kSaved = 0, kResults = 1;
  using Rounded = Select<sizeof(typename C::Out) == 2, Operand<typename C::Out>, Fragment>;  // the accumulator

  DEVICE Section<typename C::Out> result(int) const { return {out}; }

  // What it keeps for a lane's two rows, of the 16 from `down` on.
  using Rows = Nothing;
  DEVICE Rows begin_rows(const OutputTile&, int) const { return {}; }
  DEVICE void end_rows(const OutputTile&, Nothing) const {}

  DEVICE Array<Fragment, 1> finish(const OutputTile&, int, const Fragment* acc, const Fragment*, Nothing) const {
    return {acc[0]};
  }
};

}  // namespace oajax
