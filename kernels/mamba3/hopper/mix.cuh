// One chunk's results, as a warpgroup computes them from a stage. With i and j for the tokens of two rows,
//
//   result_i = read_i (state · left_i) + Σ_j W_ij (left_i · writer_j) value_j
//
// W_ij is the decay between the two, times s of the earlier one, if j comes first in the scan. ../scan.cuh calls that
// part `earlier`. For j = i, which it calls `own`, W is γ. For the readers' gradient, values and writers swap places.
#pragma once

#include "mamba3/hopper/chunk.cuh"

namespace oajax {

// The scores of a token's rows with its own. They lie in the warp's patch on the diagonal, in values 0, 1, 6 and 7.
template <int kRank>
struct OwnScores {
  Floats<4> values{};

  static DEVICE constexpr int in_patch(int index) { return index / 2 * 6 + index % 2; }
  static DEVICE bool is_diagonal(int index) { return Patch::row(0) == Patch::column(index % 2); }
  static DEVICE bool is_own(int index) { return Patch::row(0) / kRank == Patch::column(index % 2) / kRank; }

  DEVICE explicit OwnScores(const WarpTile<16, kGroupRows>& scores) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int diagonal = is_own(i) ? warp_index() % 4 : -1;
      UNROLL for (int n = 0; n < kGroupRows / 16; ++n) {
        values[i] = n == diagonal ? scores.patch[0][n].value[in_patch(i)] : values[i];
      }
    }
  }

  template <typename Tokens>
  DEVICE Operand<bf16> times_gamma(const Tokens& tokens) const {
    Patch patch{};
    UNROLL for (int i = 0; i < 4; ++i) patch.value[in_patch(i)] = values[i] * tokens.mine(i / 2).own;
    return Operand<bf16>(patch);
  }
};

// s = significand x power. The significand is in [1, 2), so a sum that has it as a factor can lose it again.
DEVICE float significand(float s) { return __uint_as_float((__float_as_uint(s) & 0x007fffff) | 0x3f800000); }
DEVICE float power(float s) { return __uint_as_float(__float_as_uint(s) & 0xff800000); }

// W, under a lane's scores. Unless it is kWhole, it has no own part, and going backward only the significand of s.
// That is enough for both scans to round a pair of tokens alike, so that its errors cancel in ../backward_tokens.cu.
template <typename C, bool kBackward, bool kWhole>
struct PairWeights {
  // A lane's columns come in pairs that lie 8 apart. Above rank 1, a pair belongs to one token.
  static constexpr int kRank = C::kRank, kPerPair = kRank == 1 ? 2 : 1, kWriters = kGroupRows / 8 * kPerPair;

  TokenInChunk mine[2];
  Floats<2> writers[kWriters];  // the decay and s of each
  Floats<kWriters> weights[2];

  static DEVICE int first_writer() { return Patch::column(0) / kRank; }
  static DEVICE constexpr int offset(int writer) { return writer / kPerPair * (8 / kRank) + writer % kPerPair; }

  DEVICE explicit PairWeights(const ChunkTokens<C>& tokens) : mine{tokens.mine(0), tokens.mine(1)} {
    const TokenInChunk* first = tokens.all + first_writer();
    UNROLL for (int j = 0; j < kWriters; ++j) writers[j] = load_vector<2>(&first[offset(j)].decay);
  }

  DEVICE float row_factor(int half) const {
    return !kBackward ? 1 : kWhole ? mine[half].onward : significand(mine[half].onward);
  }
  DEVICE float read(int half) const { return mine[half].read * row_factor(half); }

  DEVICE void compute() {
    const int reader = ChunkRows<kRank>::token(0) - first_writer();
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int j = 0; j < kWriters; ++j) {
        const int writer = offset(j) - half * (8 / kRank);
        const float gap = mine[half].decay - writers[j][0];
        const float weight = kBackward ? fast_exp2(-gap) * row_factor(half) : fast_exp2(gap) * writers[j][1];
        const bool comes_first = kBackward ? reader < writer : writer < reader;
        weights[half][j] = comes_first ? weight : kWhole && writer == reader ? mine[half].own : 0;
        pin(weights[half][j]);
      }
    }
  }

  DEVICE float at(Place place) const {
    return weights[Patch::half(place.i)][(2 * place.n + place.i / 4) * kPerPair + place.i % kPerPair];
  }
};

// With kOfReaders, `left` is the readers and the result is pre or dV, with the skip. Otherwise `left` is the covalues,
// and the result is only the `earlier` of dQ or dK.
template <bool kOfReaders, bool kBackward, int kWidth, typename Left, typename C>
DEVICE auto mix(WarpTile<16, kWidth>& result, Left& left, const Chunk<C>& chunk, float skip = 0) {
  using Scores = WarpTile<16, kGroupRows>;
  using Own = OwnScores<C::kRank>;
  ChunkTiles<C>& tiles = chunk.tiles;
  // These load first, because products take all of shared memory's bandwidth while they run.
  PairWeights<C, kBackward, kOfReaders> weights(chunk.tokens);
  Scores scores;
  if constexpr (kOfReaders) {
    start_dot_rows(scores, left, 0, tiles.writers);
    start_dot_rows(result, left, 0, tiles.state);
  } else {
    start_dot_rows(scores, left, 0, tiles.values());
    start_product(result, left, 0, tiles.state);
  }

  weights.compute();
  finish_products<1>(scores);
  const Own own(scores);
  Scores::for_each_place([&](Place place) {
    const bool may_skip = kOfReaders && place.i / 4 == Patch::half(place.i);
    const bool skips = place.n == warp_index() % 4 && Own::is_diagonal(place.i);
    scores[place] =
        may_skip ? fmaf(scores[place], weights.at(place), skips ? skip : 0) : scores[place] * weights.at(place);
  });
  PackedTile<bf16, kGroupRows> weighted;
  weighted.pack(scores);

  finish_products<0>(result, left);
  result.scale_rows({weights.read(0), weights.read(1)});
  if constexpr (kOfReaders) {
    start_add_product(result, weighted, tiles.values());
  } else {
    start_add_product(result, weighted, tiles.writers);
  }
  finish_products<0>(result, weighted);
  return own;
}

}  // namespace oajax
