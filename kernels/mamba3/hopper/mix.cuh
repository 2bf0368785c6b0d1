// One chunk's results, as a warpgroup computes them from a stage. With i and j for the tokens of two rows, and the
// weights of pair_weights.cuh,
//
//   earlier_i = read_i (state · reader_i) + Σ_j pair_ij (reader_i · writer_j) value_j
//   own_i     = Σ_{j = i} (reader_i · writer_j) value_j
//
// For the readers' gradient, the covalues take the place of the readers, and values and writers swap places.
#pragma once

#include "mamba3/hopper/chunk.cuh"

namespace oajax {

// The scores of a token's rows with its own. They lie in the warp's fragment on the diagonal, in values 0, 1, 6 and 7.
template <int kRank>
struct OwnScores {
  Floats<4> values;

  static DEVICE constexpr int in_fragment(int index) { return index / 2 * 6 + index % 2; }
  static DEVICE bool is_diagonal(int index) { return Fragment::row(0) == Fragment::column(index % 2); }
  static DEVICE bool is_own(int index) { return Fragment::row(0) / kRank == Fragment::column(index % 2) / kRank; }

  DEVICE explicit OwnScores(const WarpTile<16, kWarpgroupRows>& scores) {
    UNROLL for (int i = 0; i < 4; ++i) {
      float score = scores.fragment[0][0].value[in_fragment(i)];
      UNROLL for (int n = 1; n < kWarpgroupRows / 16; ++n) {
        const float other = scores.fragment[0][n].value[in_fragment(i)];
        score = n == warp_index() % 4 ? other : score;
      }
      values[i] = is_own(i) ? score : 0;
    }
  }

  // γ scores + skip I
  DEVICE Operand<bf16> weighted(const TokenInChunk (&readers)[2], float skip) const {
    Fragment fragment{};
    UNROLL for (int i = 0; i < 4; ++i) fragment.value[in_fragment(i)] =
        fmaf(values[i], readers[i / 2].own, is_diagonal(i) ? skip : 0);
    return Operand<bf16>(fragment);
  }
};

// With kOfReaders, `left` is the readers, and the result is pre = earlier + γ own + skip V, or going backward
// dV = s earlier + γ own + skip dpre. Otherwise `left` is the covalues, and the result is only the `earlier` of dQ, or
// that of dK times the significand of s. It returns the own scores.
template <bool kOfReaders, bool kBackward, int kWidth, typename Left, typename C>
DEVICE OwnScores<C::kRank> mix(WarpTile<16, kWidth>& result, Left& left, const Chunk<C>& chunk, float skip = 0) {
  ChunkTiles<C>& tiles = chunk.tiles;
  PairWeights<C, kBackward> weights(chunk.tokens);
  WarpTile<16, kWarpgroupRows> scores;
  if constexpr (kOfReaders) {
    start_dot_rows(scores, left, 0, tiles.writers);
    start_dot_rows(result, left, 0, tiles.state);
  } else {
    start_dot_rows(scores, left, 0, tiles.values());
    start_product(result, left, 0, tiles.state);
  }
  weights.compute();
  Floats<2> read, rest_of_s;
  UNROLL for (int half = 0; half < 2; ++half) {
    const TokenInChunk& reader = weights.readers[half];
    read[half] = reader.read * (!kBackward ? 1 : kOfReaders ? reader.onward : significand(reader.onward));
    rest_of_s[half] = kBackward && kOfReaders ? power(reader.onward) : 1;
  }

  finish_products<1>(scores);
  const OwnScores<C::kRank> own(scores);
  scores.for_each_place([&](Place place) { scores[place] *= weights.at(place) * rest_of_s[place.slot()]; });
  PackedTile<bf16, kWarpgroupRows> weighted;
  weighted.pack(scores);
  if constexpr (kOfReaders) {
    const Operand<bf16> diagonal = own.weighted(weights.readers, skip);
    UNROLL for (int n = 0; n < kWarpgroupRows / 16; ++n) {
      uint32* pairs = weighted.fragment[n].pair;
      UNROLL for (int i = 0; i < 4; i += 3) pairs[i] =
          n == warp_index() % 4 ? add_pairs(pairs[i], diagonal.pair[i]) : pairs[i];
    }
  }

  finish_products<0>(result, left);
  result.scale_rows(read);
  if constexpr (kOfReaders) {
    start_add_product(result, weighted, tiles.values());
  } else {
    start_add_product(result, weighted, tiles.writers);
  }
  finish_products<0>(result, weighted);
  return own;
}

}  // namespace oajax
