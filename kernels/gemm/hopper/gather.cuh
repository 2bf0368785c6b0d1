// Loads an operand's rows from anywhere into swizzled tiles, which TMA cannot do. Eight threads copy each 128 bytes.
#pragma once

#include "gemm/hopper/operands.cuh"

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

// Row r of the operand is token routes[r] / slots. `Stage` is a StageOfA or a StageOfB.
template <typename C, typename Stage_>
struct GatheredOperand {
  using Stage = Stage_;
  using T = typename C::Math;
  static constexpr bool kGathers = true, kIsA = kSame<Stage, StageOfA<C>>;

  Batched<const T> array;
  int width;
  Batched<const int> routes;
  int slots;

  // TMA has no part in it.
  static DEVICE int bytes(const OutputTile&) { return 0; }
  DEVICE void start(Stage&, const OutputTile&, int, Barrier&) const {}

  // For each of the tile's steps, calls step(start), where start(stage) starts this thread's copies.
  template <typename Step>
  DEVICE void for_each_step(const OutputTile& tile, Step step) const {
    const int first = C::kTransposeA ? tile.k_first : tile.row;
    const Span rows{first, first + (C::kTransposeA ? tile.k_length : tile.rows)};
    auto look_up = [&](int offset) { return RowSources::look_up(routes[tile.batch], first + offset, rows); };
    // Where K runs over the rows, each step has others, which are looked up one step ahead. The other operand has
    // zeros where a step has no rows.
    auto of_step = [&](int done) { return look_up(done + place_in_window<C>(tile, done)); };
    RowSources sources[2] = {C::kTransposeA ? of_step(0) : look_up(0), look_up(kWarpgroupRows)};
    for (int done = 0; done < tile.k_length; done += C::kTileK) {
      const RowSources next = C::kTransposeA ? of_step(done + C::kTileK) : sources[0];
      step([&](Stage& stage) { start_copies(stage, sources, tile, done); });
      sources[0] = next;
    }
  }

 private:
  DEVICE void start_copies(Stage& stage, const RowSources* sources, const OutputTile& tile, int done) const {
    const T* tokens = array[tile.batch];
    if constexpr (!kIsA) {
      sources[0].start_copies(stage, tokens, slots, width, tile.column);
    } else if constexpr (C::kTransposeA) {
      sources[0].start_copies(view_as<SwizzledTile<T, C::kTileK, C::kRows>>(&stage), tokens, slots, width, tile.row);
    } else {
      UNROLL for (int half = 0; half < C::kRows / kWarpgroupRows; ++half) {
        sources[half].start_copies(stage[half], tokens, slots, width, tile.k_first + done);
      }
    }
  }
};

}  // namespace oajax
