// A GEMM's b as eight-bit matrices with a scale for each block.
//
// A block has kBlockRows x kBlockColumns values as they lie in memory, where 0 stands for the whole axis. A cell of a
// tile lies within one block.
#pragma once

#include "common/quantized_tile.cuh"
#include "gemm/scheduler.cuh"

namespace oajax {

// One warp's columns of a tile: the same ones of each section. With kHalves it takes only those of one parity.
template <typename C, typename Tile>
struct WarpColumns {
  static constexpr int kRows = C::kTransposeB ? C::kColumns : C::kTileK;
  static constexpr int kColumns = C::kTransposeB ? C::kTileK : C::kColumns;

  const Tile& tile;
  int across, parity;
};

template <typename Math, Side kSide, bool kTransposed, typename C, typename Tile>
DEVICE Operand<Math> load_operand(const WarpColumns<C, Tile>& mine, int column, int k) {
  constexpr int kWidth = kTileWidth<C>;
  const int first = (column / kWidth * C::kWarpsAcross + mine.across) * kWidth + column % kWidth;
  if constexpr (C::kHalves) return Operand<Math>(mine.tile.widen_half(first, k, mine.parity));
  return load_operand<Math, kSide, kTransposed>(mine.tile, first, k);
}

template <typename C, int kThreads>
struct QuantizedOperand {
  static constexpr int kColumns = C::kWarpsAcross * C::kColumns;
  static constexpr bool kIsTransposed = C::kTransposeB;
  using Tile = QuantizedTile<kIsTransposed ? kColumns : C::kTileK, kIsTransposed ? C::kTileK : kColumns, C::kCellRows,
                             C::kCellColumns>;

  Batched<const e4m3> values;   // [E, height, width]
  Batched<const float> scales;  // [E, blocks_down, blocks_across]
  int height, width, blocks_down, blocks_across;

  static DEVICE WarpColumns<C, Tile> part_of(const Tile& tile, int across, int parity) {
    return {tile, across, parity};
  }

  // Starts filling the step that comes after `done` of a tile's K.
  DEVICE void fill(Tile& to, const OutputTile& tile, int done) const {
    const int top = kIsTransposed ? tile.column : done, left = kIsTransposed ? done : tile.column;
    const int section_width = width / C::kSections;
    // Past a section's end it is that section's last run, whose products go nowhere.
    auto column_in_memory = [&](uint32 column, int run) -> int {
      if constexpr (C::kSections == 1) return left + column;
      constexpr int kOfSection = kColumns / C::kSections;
      return column / kOfSection * section_width + lesser<int>(left + column % kOfSection, section_width - run);
    };
    const int rows = height - top, columns = C::kSections == 1 ? width - left : kColumns;

    const e4m3* corner = values[tile.batch] + (int64(tile.group) * height + top) * width;
    fill_tile<kThreads, C::kStoredRun, 1>(to.values, rows, columns, [&](int row, int column) {
      return corner + int64(row) * width + column_in_memory(column, C::kStoredRun);
    });
    to.template fill_scales<kThreads>(bool(scales), [&](int row, int column) {
      auto block_of = [](uint32 place, uint32 size) { return size ? place / size : 0; };
      const int64 block_row = int64(tile.group) * blocks_down + block_of(top + row, C::kBlockRows);
      const int across = block_of(column_in_memory(column, 1), C::kBlockColumns);
      return row < rows && column < columns ? scales[tile.batch] + block_row * blocks_across + across : nullptr;
    });
  }
};

}  // namespace oajax
