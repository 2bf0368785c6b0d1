// The GEMMs of linear, ragged_dot, moe_experts and the head, whose rows come in E consecutive groups. Each is
// out = a b:
//
//                 a        b         out        the groups divide
//   forward       lhs      rhs[e]    [M, F]     the rows
//   dlhs          dout     rhs[e]ᵀ   [M, D]     the rows          kTransposeB
//   drhs[e]       lhsᵀ     dout      [D, F]     K                 kTransposeA: the weight gradient
//
// On either tier, a kernel is a main loop with four parts: this tile scheduler, a way to load each operand, and an
// epilogue (epilogue.cuh). One block owns a tile of `out`, and goes through its K in order.
//
// schedule_groups.cu turns the groups' sizes into row ranges, on the device. A small GEMM saves that launch by scanning
// the sizes for each tile, and a dense one has a single group.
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
  int split;  // of K, with kSplitsK. A weight gradient's splits are groups of their own instead.

  DEVICE bool exists() const { return rows > 0; }
};

// Where `out` is several matrices, the one that a tile lies in.
template <typename C>
DEVICE int matrix_of(const OutputTile& tile) {
  return C::kTransposeA ? tile.group : C::kSplitsK ? tile.split : 0;
}

// A tile takes the same columns of each of b's sections, which are the gate and the linear half. Where a block
// has several kWarpsAcross, kColumns are one warp's, and to the epilogue they are a tile of their own.
template <typename C>
constexpr int kTileWidth = C::kColumns / C::kSections;

// Of b, for a column of the tile. Past a section's end it is that section's last run, whose products go nowhere.
template <typename C>
DEVICE int column_of(const OutputTile& tile, int width, int column, int run) {
  return column / kTileWidth<C> * width + lesser(tile.column + column % kTileWidth<C>, width - run);
}

template <typename C>
struct TileScheduler {
  const int* ranges = nullptr;  // a RowRange for each row tile, or with kTransposeA for each group
  Batched<const int> sizes;     // in place of the ranges
  int groups, ranges_per_batch;
  uint32 row_tiles, raster_rows = 1;
  int height, width, size_k;  // out is [height, width], or several of those; `size_k` is K over all groups
  int split_length;

  // The rasterisation: `raster_rows` row tiles go through the columns together, so that neighbours share both
  // operands in L2. A whole warp calls this.
  DEVICE OutputTile locate(uint32 index) const {
    constexpr int kWidth = C::kWarpsAcross * kTileWidth<C>;
    const uint32 across = ceil_div(width, kWidth), split = C::kSplitsK ? index / (row_tiles * across) : 0;
    index -= split * row_tiles * across;
    const uint32 raster_start = index / (raster_rows * across) * raster_rows;
    const uint32 raster_height = lesser(raster_rows, row_tiles - raster_start);
    index -= raster_start * across;
    uint32 down = raster_start + (raster_rows == 1 ? 0 : take_coordinate(index, raster_height));
    const int column = index * kWidth;
    if constexpr (C::kTransposeA) {
      const int row = take_coordinate<uint32>(down, ceil_div(height, C::kRows)) * C::kRows;
      const auto [group, first, end, _] = range_at(down);
      return {int(down / ranges_per_batch), group, row, column, lesser(height - row, C::kRows), first, end - first};
    }
    const auto [group, first, end, _] = range_at(down);
    const int k_first = C::kSplitsK ? split * split_length : 0;
    const int k_length = group == groups ? 0 : C::kSplitsK ? lesser(size_k - k_first, split_length) : size_k;
    return {int(down / ranges_per_batch), group, first, column, end - first, k_first, k_length, int(split)};
  }

 private:
  DEVICE RowRange range_at(uint32 index) const {
    const int batch = index / ranges_per_batch, tile = index % ranges_per_batch;
    if (ranges) return view_as<const RowRange>(ranges + 4 * int64(index));
    if (sizes) return scan(batch, tile);
    if (C::kTransposeA) return {0, 0, size_k};
    return {0, tile * C::kRows, lesser((tile + 1) * C::kRows, height)};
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
};

}  // namespace oajax
