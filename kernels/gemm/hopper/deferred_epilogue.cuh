// Runs a GEMM's epilogue on a warp's 16 rows of one tile while the tensor cores work on the next.
//
// Rounded to 16 bits, a tile's accumulator takes half the registers, so it fits beside the next tile's. The epilogue
// then advances by a subtile of a few columns between two steps along K. A subtile goes through shared memory. TMA
// stores a single result from there. Several results, and a group's last rows, go out in vectors.
#pragma once

#include "common/hopper/pipeline.cuh"
#include "gemm/epilogue.cuh"

namespace oajax {

template <typename C, typename Epilogue>
struct DeferredEpilogue {
  using T = typename C::Math;
  static constexpr bool kHasOneResult = Epilogue::kResults == 1;
  static constexpr int kSubtileWidth = kHasOneResult ? kAtomColumns : 32;  // as many as shared memory has room for
  static constexpr int kFragments = kTileWidth<C> / 16, kSubtileFragments = kSubtileWidth / 16;
  using Subtile = Select<kHasOneResult, WarpStaging<T>, SharedTile<T, 16, kSubtileWidth>>;
  using Staging = Array<Subtile, Epilogue::kResults>;  // at first, what is read
  using Held = typename Epilogue::Rounded;

  const Epilogue& epilogue;
  const TmaArray& out;
  Staging& staging;
  int down;  // the warp's first row
  OutputTile tile{};
  int right = 0, end = 0;  // the tile's columns that are still to do
  int turn = 0;            // within a subtile, or -1 before a survey
  typename Epilogue::Rows rows{};
  Held held[C::kSections][kFragments];

  DEVICE bool is_pending() const { return right < end; }

  DEVICE void hold(const WarpTile<16, C::kColumns>& acc, const OutputTile& finished) {
    UNROLL for (int n = 0; n < C::kColumns / 16; ++n) held[n / kFragments][n % kFragments] = Held(acc.fragment[0][n]);
    tile = finished;
    right = 0;
    turn = -Epilogue::kSurveys;
    end = down < tile.rows ? lesser(epilogue.width - tile.column, kTileWidth<C>) : 0;
    rows = epilogue.begin_rows(tile, down);
    start_reading();
  }

  // Between two steps there is time for about 300 instructions. So with an activation or a softmax, each fragment takes
  // a turn of its own, and so does the writing.
  DEVICE void advance() {
    constexpr int kTurns = kHasOneResult && !Epilogue::kSurveys ? 1 : kSubtileFragments + 1;
    if constexpr (Epilogue::kSurveys) {
      if (turn < 0) {
        turn = 0;
        return epilogue.survey(tile, held[0], rows);
      }
    }
    if (turn == 0) {
      if (out) wait_bulk_read();
      if constexpr (Epilogue::kSaved > 0) wait_copies();
      __syncwarp();
    }
    UNROLL for (int n = 0; n < kSubtileFragments; ++n) {
      // Otherwise the compiler may put `turn` in the place of n, and then keep `held` in memory.
      if (kTurns == 1 || turn == opaque_index(n)) finish_fragment(n);
    }
    if (kTurns > 1 && ++turn < kTurns) return;
    turn = 0;
    if (out) fence_async_shared();
    __syncwarp();
    if (out && tile.rows - down >= 16) {
      const int batch = out.batch(tile.batch);
      if (elect_one()) store_box(out.map, tile.column + right, matrix_of<C>(tile), tile.row + down, batch, &staging);
    } else {
      UNROLL for (int i = 0; i < Epilogue::kResults; ++i) write(staging[i], epilogue.result(i));
    }
    right += kSubtileWidth;
    start_reading();
    if (!is_pending()) epilogue.end_rows(tile, rows);
  }

 private:
  // Fragment n of the current subtile. Registers cannot be indexed, and this costs less than a copy of all code for
  // each subtile.
  DEVICE Fragment acc_of(int section, int n) const {
    using Bits = Words<sizeof(Held)>;
    static_assert(sizeof(Bits) == sizeof(Held));  // NVRTC 12.6 needs the size of Bits before it casts to it.
    auto chosen = __builtin_bit_cast(Bits, held[section][n]);
    UNROLL for (int first = kSubtileWidth; first < kTileWidth<C>; first += kSubtileWidth) {
      const auto other = __builtin_bit_cast(Bits, held[section][first / 16 + n]);
      UNROLL for (int i = 0; i < int(sizeof(Bits)) / 4; ++i) {
        chosen.word[i] = choose(right == first, other.word[i], chosen.word[i]);
      }
    }
    return unpacked(__builtin_bit_cast(Held, chosen));
  }

  DEVICE void finish_fragment(int n) {
    Fragment acc[C::kSections], saved[greater(Epilogue::kSaved, 1)];
    UNROLL for (int i = 0; i < C::kSections; ++i) acc[i] = acc_of(i, n);
    UNROLL for (int i = 0; i < Epilogue::kSaved; ++i) saved[i] = load_fragment(staging[i], 0, 16 * n);
    const auto results = epilogue.finish(tile, right + 16 * n, acc, saved, rows);
    UNROLL for (int i = 0; i < Epilogue::kResults; ++i) {
      if (epilogue.result(i).array) store_operand(staging[i], 0, 16 * n, Operand<T>(results[i]));
    }
  }

  template <typename Element>
  DEVICE auto subtile_of(const Section<Element>& section) const {
    return RowsInMemory<Element, kSubtileWidth>{epilogue.corner(section, tile, down, right),
                                                section.sections * epilogue.width};
  }

  DEVICE void start_reading() {
    if constexpr (Epilogue::kSaved > 0) {
      if (!is_pending()) return;
      __syncwarp();
      UNROLL for (int i = 0; i < Epilogue::kSaved; ++i) {
        fill_tile<kWarpSize, 8, 1>(staging[i], tile.rows - down, end - right, subtile_of(epilogue.saved(i)));
      }
    }
  }

  DEVICE void write(Subtile& subtile, const Section<T>& to) const {
    if (!to.array) return;
    auto copy = [](const T* from, T* memory, bool exists) {
      const auto words = view_as<Words<16>>(from);
      if (exists) store_words(memory, words);
    };
    for_each_run<kWarpSize, 8, 1>(subtile, {0, tile.rows - down}, end - right, subtile_of(to), copy);
  }
};

}  // namespace oajax
