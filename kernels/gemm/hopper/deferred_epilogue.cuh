// Runs a GEMM's epilogue on a warp's 16 rows of one tile while the tensor cores work on the next.
//
// Rounded to 16 bits, a tile's accumulator takes half the registers, so it fits beside the next tile's. The epilogue
// then advances by a subtile of a few columns between two steps along K. A subtile goes through shared memory, so that
// global memory is read and written in vectors.
#pragma once

#include "common/hopper/warpgroup.cuh"
#include "gemm/gemm.cuh"

namespace oajax {

template <typename C, typename Problem>
struct DeferredEpilogue {
  using T = typename C::Math;
  static constexpr int kSubtileWidth = Problem::kResults == 1 ? 64 : 32;  // as many as shared memory has room for
  static constexpr int kFragments = Problem::kTileWidth / 16, kSubtileFragments = kSubtileWidth / 16;
  using Staging = Array<SharedTile<T, 16, kSubtileWidth>, Problem::kResults>;  // at first, what is read
  using Held = typename Problem::Rounded;

  const Problem& gemm;
  Staging& staging;
  int down;  // the warp's first row
  OutputTile tile{};
  int right = 0, end = 0;  // the tile's columns that are still to do
  int turn = 0;            // within a subtile
  typename Problem::Rows rows{};
  Held held[C::kSections][kFragments];

  DEVICE bool is_pending() const { return right < end; }

  DEVICE void hold(const WarpTile<16, C::kColumns>& acc, const OutputTile& finished) {
    UNROLL for (int n = 0; n < C::kColumns / 16; ++n) held[n / kFragments][n % kFragments] = Held(acc.fragment[0][n]);
    tile = finished;
    right = 0;
    end = down < tile.rows ? lesser(gemm.width - tile.column, Problem::kTileWidth) : 0;
    rows = gemm.begin_rows(tile, down);
    start_reading();
  }

  // Between two steps there is time for about 300 instructions. So with an activation, each fragment takes a turn of
  // its own, and so does the writing.
  DEVICE void advance() {
    constexpr int kTurns = Problem::kResults > 1 ? kSubtileFragments + 1 : 1;
    if (turn == 0) {
      if constexpr (Problem::kSaved > 0) wait_copies();
      __syncwarp();
    }
    UNROLL for (int n = 0; n < kSubtileFragments; ++n) {
      if (kTurns == 1 || turn == n) finish_fragment(n);
    }
    if (kTurns > 1 && ++turn < kTurns) return;
    turn = 0;
    __syncwarp();
    UNROLL for (int i = 0; i < Problem::kResults; ++i) write(staging[i], gemm.result(i));
    right += kSubtileWidth;
    start_reading();
    if (!is_pending()) gemm.end_rows(tile, rows);
  }

 private:
  // Fragment n of the current subtile. Registers cannot be indexed, and this costs less than a copy of all code for
  // each subtile.
  DEVICE Fragment acc_of(int section, int n) const {
    using Bits = Words<sizeof(Held)>;
    static_assert(sizeof(Bits) == sizeof(Held));  // NVRTC 12.6 needs the size of Bits before it casts to it.
    auto chosen = __builtin_bit_cast(Bits, held[section][n]);
    UNROLL for (int first = kSubtileWidth; first < Problem::kTileWidth; first += kSubtileWidth) {
      const auto other = __builtin_bit_cast(Bits, held[section][first / 16 + n]);
      UNROLL for (int i = 0; i < int(sizeof(Bits)) / 4; ++i) {
        chosen.word[i] = choose(right == first, other.word[i], chosen.word[i]);
      }
    }
    return unpacked(__builtin_bit_cast(Held, chosen));
  }

  DEVICE void finish_fragment(int n) {
    Fragment acc[C::kSections], saved[greater(Problem::kSaved, 1)];
    UNROLL for (int i = 0; i < C::kSections; ++i) acc[i] = acc_of(i, n);
    UNROLL for (int i = 0; i < Problem::kSaved; ++i) saved[i] = load_fragment(staging[i], 0, 16 * n);
    const auto results = gemm.finish(tile, right + 16 * n, acc, saved, rows);
    UNROLL for (int i = 0; i < Problem::kResults; ++i) {
      if (gemm.result(i).array) store_operand(staging[i], 0, 16 * n, Operand<T>(results[i]));
    }
  }

  template <typename Element>
  DEVICE auto subtile_of(const Section<Element>& section) const {
    return RowsInMemory<Element, kSubtileWidth>{gemm.corner(section, tile, down, right), section.sections * gemm.width};
  }

  DEVICE void start_reading() {
    if constexpr (Problem::kSaved > 0) {
      if (!is_pending()) return;
      __syncwarp();
      UNROLL for (int i = 0; i < Problem::kSaved; ++i) {
        fill_tile<kWarpSize, 8, 1>(staging[i], tile.rows - down, end - right, subtile_of(gemm.saved(i)));
      }
    }
  }

  template <typename Tile>
  DEVICE void write(const Tile& subtile, const Section<T>& to) const {
    if (!to.array) return;
    auto copy = [](const T* from, T* memory, bool exists) {
      const auto words = view_as<Words<16>>(from);
      if (exists) store_words(memory, words);
    };
    for_each_run<kWarpSize, 8, 1>(subtile, {0, tile.rows - down}, end - right, subtile_of(to), copy);
  }
};

}  // namespace oajax
