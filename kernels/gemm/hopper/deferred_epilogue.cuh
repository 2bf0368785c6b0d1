// Runs a product's epilogue on a warp's 16 rows of one tile while the tensor cores work on the next.
//
// Rounded to 16 bits, a tile's sums take half the registers, so they fit beside the next tile's. The epilogue then
// advances by a piece of a few columns between two steps of the product. A piece goes through shared memory, so that
// global memory is read and written in vectors.
#pragma once

#include "common/hopper/warpgroup.cuh"
#include "gemm/gemm.cuh"

namespace oajax {

template <typename C, typename Gemm>
struct DeferredEpilogue {
  using T = typename C::Math;
  static constexpr int kPieceWidth = Gemm::kResults == 1 ? 64 : 32;  // as many as shared memory has room for
  static constexpr int kFragments = Gemm::kTileWidth / 16, kPieceFragments = kPieceWidth / 16;
  using Staging = Array<SharedTile<T, 16, kPieceWidth>, Gemm::kResults>;  // at first, what is read
  using Held = typename Gemm::Rounded;

  const Gemm& product;
  Staging& staging;
  int down;  // the warp's first row
  OutputTile tile{};
  int right = 0, end = 0;  // the tile's columns that are still to do
  int turn = 0;            // within a piece
  typename Gemm::Rows rows{};
  Held held[C::kParts][kFragments];

  DEVICE bool is_pending() const { return right < end; }

  DEVICE void hold(const WarpTile<16, C::kColumns>& sums, const OutputTile& finished) {
    UNROLL for (int n = 0; n < C::kColumns / 16; ++n) held[n / kFragments][n % kFragments] = Held(sums.fragment[0][n]);
    tile = finished;
    right = 0;
    end = down < tile.rows ? lesser(product.width - tile.column, Gemm::kTileWidth) : 0;
    rows = product.begin_rows(tile, down);
    start_reading();
  }

  // Between two steps there is time for about 300 instructions. So with an activation, each fragment takes a turn of
  // its own, and so does the writing.
  DEVICE void advance() {
    constexpr int kTurns = Gemm::kResults > 1 ? kPieceFragments + 1 : 1;
    if (turn == 0) {
      if constexpr (Gemm::kSaved > 0) wait_copies();
      __syncwarp();
    }
    UNROLL for (int n = 0; n < kPieceFragments; ++n) {
      if (kTurns == 1 || turn == n) finish_fragment(n);
    }
    if (kTurns > 1 && ++turn < kTurns) return;
    turn = 0;
    __syncwarp();
    UNROLL for (int i = 0; i < Gemm::kResults; ++i) write(staging[i], product.result(i));
    right += kPieceWidth;
    start_reading();
    if (!is_pending()) product.end_rows(tile, rows);
  }

 private:
  // Fragment n of the current piece. Registers cannot be indexed, and this costs less than a copy of all code for each
  // piece.
  DEVICE Fragment sums_of(int part, int n) const {
    using Bits = Words<sizeof(Held)>;
    static_assert(sizeof(Bits) == sizeof(Held));  // NVRTC 12.6 needs the size of Bits before it casts to it.
    auto chosen = __builtin_bit_cast(Bits, held[part][n]);
    UNROLL for (int first = kPieceWidth; first < Gemm::kTileWidth; first += kPieceWidth) {
      const auto other = __builtin_bit_cast(Bits, held[part][first / 16 + n]);
      UNROLL for (int i = 0; i < int(sizeof(Bits)) / 4; ++i) {
        chosen.word[i] = choose(right == first, other.word[i], chosen.word[i]);
      }
    }
    return unpacked(__builtin_bit_cast(Held, chosen));
  }

  DEVICE void finish_fragment(int n) {
    Fragment sums[C::kParts], saved[greater(Gemm::kSaved, 1)];
    UNROLL for (int i = 0; i < C::kParts; ++i) sums[i] = sums_of(i, n);
    UNROLL for (int i = 0; i < Gemm::kSaved; ++i) saved[i] = load_fragment(staging[i], 0, 16 * n);
    const auto results = product.finish(tile, right + 16 * n, sums, saved, rows);
    UNROLL for (int i = 0; i < Gemm::kResults; ++i) {
      if (product.result(i).array) store_operand(staging[i], 0, 16 * n, Operand<T>(results[i]));
    }
  }

  template <typename Element>
  DEVICE auto piece_of(const Part<Element>& part) const {
    return RowsInMemory<Element, kPieceWidth>{product.corner(part, tile, down, right), part.parts * product.width};
  }

  DEVICE void start_reading() {
    if constexpr (Gemm::kSaved > 0) {
      if (!is_pending()) return;
      __syncwarp();
      UNROLL for (int i = 0; i < Gemm::kSaved; ++i) {
        fill_tile<kWarpSize, 8, 1>(staging[i], tile.rows - down, end - right, piece_of(product.saved(i)));
      }
    }
  }

  template <typename Tile>
  DEVICE void write(const Tile& piece, const Part<T>& to) const {
    if (!to.array) return;
    auto copy = [](const T* from, T* memory, bool exists) {
      const auto words = view_as<Words<16>>(from);
      if (exists) store_words(memory, words);
    };
    for_each_run<kWarpSize, 8, 1>(piece, {0, tile.rows - down}, end - right, piece_of(to), copy);
  }
};

}  // namespace oajax
