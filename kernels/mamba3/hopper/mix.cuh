// One chunk's results, as a warpgroup computes them from a stage: what each token gets from earlier tokens, and from
// itself. ../scan.cuh defines these sums, `earlier` and `own`.
#pragma once

#include "mamba3/hopper/chunk.cuh"

namespace oajax {

// The scores of a token's rows with its own. They lie in the warp's patch on the diagonal, in values 0, 1, 6 and 7.
struct OwnScores {
  Floats<4> values;

  static DEVICE constexpr int in_patch(int index) { return index / 2 * 6 + index % 2; }
  static DEVICE bool is_diagonal(int index) { return Patch::row(index % 2) == Patch::column(index % 2); }

  // γ scores + skip I
  DEVICE Patch weighted(const ChunkTokens& tokens, float skip) const {
    Patch patch{};
    UNROLL for (int i = 0; i < 4; ++i) {
      patch.value[in_patch(i)] = tokens.mine(i / 2).own * values[i] + (is_diagonal(i) ? skip : 0);
    }
    return patch;
  }
};

// Adds weighted own scores times the warp's rows of `values` to patch n of a result.
template <typename Tile>
DEVICE void add_own(Patch& result, int n, const Operand<bf16>& scores, const Tile& values) {
  multiply_add(result, scores, load_operand<bf16, Side::kRight, true>(values, 16 * n, first_row_of_warp()));
}

// Sets `earlier`: rows of P if `left` is the readers, or with kCovalues rows of N if it is the covalues.
template <bool kCovalues, int kWidth, typename Left, typename C>
DEVICE OwnScores mix(WarpTile<16, kWidth>& earlier, Left& left, const Chunk<C>& chunk) {
  const ChunkTiles<C>& tiles = chunk.tiles;
  // These come first, because products take all of shared memory's bandwidth while they run.
  Floats<kChunkTokens / 2> weights[2];
  Floats<2> read;
  UNROLL for (int half = 0; half < 2; ++half) {
    weights[half] = load_vector<kChunkTokens / 2>(tiles.pair_weights[my_token(half)][lane_index() % 4 / 2]);
    read[half] = chunk.tokens.read[my_token(half)];
  }
  WarpTile<16, kGroupRows> scores;
  if constexpr (kCovalues) {
    start_dot_rows(scores, left, 0, tiles.values);
    start_product(earlier, left, 0, tiles.state);
  } else {
    start_dot_rows(scores, left, 0, tiles.writers);
    start_dot_rows(earlier, left, 0, tiles.state);
  }

  finish_products<1>(scores);
  OwnScores own{};
  const int diagonal = lane_index() / 16 == lane_index() % 4 / 2 ? warp_index() % 4 : -1;
  UNROLL for (int n = 0; n < kGroupRows / 16; ++n) {
    Floats<8>& x = scores.patch[0][n].value;
    UNROLL for (int i = 0; i < 4; ++i) own.values[i] = n == diagonal ? x[OwnScores::in_patch(i)] : own.values[i];
    UNROLL for (int i = 0; i < 8; ++i) x[i] *= weights[Patch::half(i)][2 * n + i / 4];
  }
  PackedTile<bf16, kGroupRows> weighted;
  weighted.pack(scores);

  finish_products<0>(earlier, left);
  earlier.scale_rows(read);
  if constexpr (kCovalues) {
    start_add_product(earlier, weighted, tiles.writers);
  } else {
    start_add_product(earlier, weighted, tiles.values);
  }
  finish_products<0>(earlier, weighted);
  return own;
}

// pre, or going backward dV = s earlier + γ own + skip dpre.
template <bool kBackward, typename Readers, typename C>
DEVICE OwnScores read_out(HeadTile& result, Readers& readers, const Chunk<C>& chunk, float skip) {
  const OwnScores own = mix<false>(result, readers, chunk);
  if (kBackward) result.scale_rows({chunk.tokens.mine(0).onward, chunk.tokens.mine(1).onward});
  const Operand<bf16> weighted(own.weighted(chunk.tokens, skip));
  UNROLL for (int n = 0; n < kChunkDim / 16; ++n) add_own(result.patch[0][n], n, weighted, chunk.tiles.values);
  return own;
}

}  // namespace oajax
