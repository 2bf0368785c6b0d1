// The weights of a chunk's tokens. With a for the running sum of log α, and j before i,
//
//   pair  = exp(a_i - a_j) s_j          with which a reader gets a writer's value; i is the reader going forward
//   read  = the decay between a token and the state that it reads
//   write = the decay between a token and the next state, times s going forward
//
// Going backward, s belongs to the reader, and the gradient of s needs the sum without it. So `pair` has only the
// significand of s there, which can be divided out again. That is enough for both scans to round a pair of tokens
// alike, so that its errors cancel in ../backward_tokens.cu.
#pragma once

#include "mamba3/hopper/rows.cuh"
#include "mamba3/tokens.cuh"

namespace oajax {

// s = significand x power, with the significand in [1, 2).
DEVICE float significand(float s) { return __uint_as_float((__float_as_uint(s) & 0x007fffff) | 0x3f800000); }
DEVICE float power(float s) { return __uint_as_float(__float_as_uint(s) & 0xff800000); }

struct alignas(16) TokenInChunk {
  float decay;   // a, in log2 and from the chunk's start
  float onward;  // s
  float own;     // γ
  float read;
};

// `ahead` is how many tokens the writer lies after the reader.
template <bool kBackward>
DEVICE float pair_weight(const TokenInChunk& reader, const TokenInChunk& writer, int ahead) {
  if (kBackward) return ahead > 0 ? fast_exp2(writer.decay - reader.decay) * significand(reader.onward) : 0;
  return ahead < 0 ? fast_exp2(reader.decay - writer.decay) * writer.onward : 0;
}

template <typename C>
struct alignas(128) ChunkTokens {
  using Rows = ChunkRows<C::kRank>;
  static constexpr int kTokens = Rows::kTokens;
  // A table saves instructions, for which the cache is too small. At lower ranks there is no room for one.
  static constexpr bool kHasTable = C::kRank == 4;

  TokenWeights loaded[1 + kTokens];  // from the token before the chunk on
  TokenInChunk all[kTokens];
  Floats<kTokens / 2> pairs[kHasTable ? kTokens : 1][2];  // by reader; a lane needs the even writers or the odd ones
  bf16 write[kWarpgroupRows];                             // by row
  float decay;                                            // over the whole chunk

  DEVICE TokenInChunk mine(int half) const { return all[Rows::token(half)]; }

  // Called by a thread for each row. Past the chunk's `size`, the last token stands in.
  template <bool kBackward>
  DEVICE void weigh(int row, int size) {
    const DecaySum before = loaded[0].decay, last = loaded[size].decay;
    auto weights_of = [&](int token) { return loaded[lesser(1 + token, size)]; };
    const int token = row / C::kRank;
    const TokenWeights weights = weights_of(token);
    const float since = weights.decay.decay_since(before), until = last.decay_since(weights.decay);
    const TokenInChunk reader{weights.decay.log_since(before), weights.onward, weights.own, kBackward ? until : since};
    write[row] = narrow<bf16>(kBackward ? since : until * weights.onward);
    if (row % C::kRank == 0) all[token] = reader;
    if (row == 0) decay = last.decay_since(before);
    _Pragma("unroll 1") for (int writer = row % C::kRank; writer < kTokens && kHasTable; writer += C::kRank) {
      const TokenWeights other = weights_of(writer);
      pairs[token][writer % 2][writer / 2] =
          pair_weight<kBackward>(reader, {other.decay.log_since(before), other.onward}, writer - token);
    }
  }
};

// Those under a lane's scores. Its columns come in pairs that lie 8 apart, and above rank 1 a pair is of one token.
template <typename C, bool kBackward>
struct PairWeights {
  using Rows = ChunkRows<C::kRank>;
  static constexpr int kRank = C::kRank, kPerPair = kRank == 1 ? 2 : 1, kWriters = kWarpgroupRows / 8 * kPerPair;
  static constexpr bool kHasTable = ChunkTokens<C>::kHasTable;

  TokenInChunk readers[2], writers[kHasTable ? 1 : kWriters];
  Floats<kWriters> weights[2];

  static DEVICE int first_writer() { return Fragment::column(0) / kRank; }
  static DEVICE constexpr int offset(int writer) { return writer / kPerPair * (8 / kRank) + writer % kPerPair; }

  // It only loads. compute() can then run beside a product, which takes all of shared memory's bandwidth.
  DEVICE explicit PairWeights(const ChunkTokens<C>& tokens) : readers{tokens.mine(0), tokens.mine(1)} {
    if constexpr (kHasTable) {
      UNROLL for (int half = 0; half < 2; ++half) {
        weights[half] = load_vector<kWriters>(tokens.pairs[Rows::token(half)][first_writer()].items);
      }
    } else {
      UNROLL for (int j = 0; j < kWriters; ++j) writers[j] = tokens.all[first_writer() + offset(j)];
    }
  }

  DEVICE void compute() {
    UNROLL for (int j = 0; j < kWriters * !kHasTable; ++j) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int ahead = offset(j) - half * (8 / kRank) - (Rows::token(0) - first_writer());
        weights[half][j] = pair_weight<kBackward>(readers[half], writers[j], ahead);
        pin(weights[half][j]);
      }
    }
  }

  DEVICE float at(Place place) const {
    return weights[Fragment::half(place.i)][(2 * place.n + place.i / 4) * kPerPair + place.i % kPerPair];
  }
};

}  // namespace oajax
