// What becomes of a GEMM's accumulator. `Store` is the plain epilogue, and every other one extends it.
//
// For each fragment of a tile, an epilogue turns the accumulators of kSections sections, and what it reads from kSaved
// more, into kResults fragments. direct_epilogue.cuh and hopper/deferred_epilogue.cuh call it, and move its data.
#pragma once

#include "common/quantized_tile.cuh"
#include "gemm/scheduler.cuh"

namespace oajax {

// One of the `sections` that lie side by side in each row of an array. Each is as wide as the GEMM's result.
template <typename T>
struct Section {
  Batched<T> array;  // A reference could keep the kernel's members from being folded.
  int section = 0, sections = 1;
};

template <typename C>
struct Store {
  static constexpr int kSaved = 0, kResults = 1;
  static constexpr bool kAdds = false;     // to what the results hold
  static constexpr bool kSurveys = false;  // the whole tile, before it finishes any fragment
  using Rounded = Select<sizeof(typename C::Out) == 2, Operand<typename C::Out>, Fragment>;  // the accumulator

  Batched<typename C::Out> out;
  Batched<const float> bias;  // [E, kSections, width]
  int groups, height, width;

  // The accumulator starts from it. A branch around these loads would make the compiler serialise Hopper's wgmma.
  template <bool kInterleaved = false, typename Accumulator>
  DEVICE void load_bias(Accumulator& acc, const OutputTile& tile) const {
    const float* mine = bias[tile.batch] + int64(lesser(tile.group, groups - 1)) * C::kSections * width;
    acc.for_each([&](float& start, int, int column) {
      const float value = mine[column_of<C>(tile, width, kInterleaved ? interleaved_column(column) : column, 1)];
      start = tile.group < groups ? value : 0;
    });
  }

  template <typename T>
  DEVICE T* corner(const Section<T>& of, const OutputTile& tile, int down, int right) const {
    const int64 row = int64(matrix_of<C>(tile)) * height + tile.row + down;
    return of.array[tile.batch] + (row * of.sections + of.section) * width + tile.column + right;
  }

  DEVICE Section<typename C::Out> result(int) const { return {out}; }

  // What it keeps for a lane's two rows, of the 16 from `down` on.
  using Rows = Nothing;
  DEVICE Rows begin_rows(const OutputTile&, int) const { return {}; }
  DEVICE void end_rows(const OutputTile&, Nothing) const {}

  DEVICE Array<Fragment, 1> finish(const OutputTile&, int, const Fragment* acc, const Fragment*, Nothing) const {
    return {acc[0]};
  }
};

// out (+)= scale a b, for a weight gradient whose rows come a chunk at a time.
template <typename C>
struct Accumulate : Store<C> {
  static constexpr bool kAdds = C::kAdds;

  Batched<const float> scale;

  using Rows = float;
  DEVICE float begin_rows(const OutputTile& tile, int) const { return scale ? *scale[tile.batch] : 1; }
  DEVICE void end_rows(const OutputTile&, float) const {}

  DEVICE Array<Fragment, 1> finish(const OutputTile&, int, const Fragment* acc, const Fragment*, float factor) const {
    Fragment term = acc[0];
    UNROLL for (int i = 0; i < 8; ++i) term.value[i] *= factor;
    return {term};
  }
};

}  // namespace oajax
