// One head of one sequence, and how a warp reads a token of it.
//
// q and k are [L, R, G, N]; v, z and y are [L, H, P]. A warp takes a token at a time, with its lanes across
// the N state channels or the P head channels, both padded with zeros. State channels are held in rotary
// pairs, side by side, whatever their layout in memory: no product depends on their order.
#pragma once

#include "common/fragment.cuh"
#include "mamba3/tokens.cuh"

namespace oajax {

template <typename C>
struct Mamba3Inputs {
  using T = typename C::T;

  Batched<const T> q, k, v;
  Batched<const float> q_bias, k_bias, mimo_v, skip;
  const float* token_weights;
  const Phase* phases;
  Lengths lengths;
  int heads, groups, split_length;
  int splits = 1;
  int round = 0, rounds = 1;  // A launch takes every head whose number leaves this remainder.
  // What enters a scan at its end of the sequence, [H, P, N], and from the other splits (summarize.cu).
  Batched<const float> entering;
  const float* summaries;
};

// A token of the next chunk, which `parts` threads ask the cache for.
struct Lookahead {
  int token, part, parts;

  template <int kSize, typename Element>
  DEVICE void fetch(const Element* row) const {
    constexpr int kPerLine = 128 / sizeof(Element);
    UNROLL for (int first = 0; first < kSize; first += parts * kPerLine) {
      if (first + part * kPerLine < kSize) prefetch(row + first + part * kPerLine);
    }
  }
};

template <typename C>
struct Mamba3Head {
  using T = typename C::T;
  static constexpr int kRank = C::kRank, kState = C::kState, kDim = C::kDim, kAngles = C::kAngles;
  static constexpr int kPairs = C::kPaddedState / 2 / kWarpSize,
                       kChannels = C::kPaddedDim / kWarpSize;  // per lane
  using StateRow = Floats<2 * kPairs>;
  using HeadRow = Floats<kChannels>;

  struct Rotation {
    Floats<kPairs> cos, sin;

    DEVICE StateRow turn(StateRow x, float direction) const {
      UNROLL for (int i = 0; i < kPairs; ++i) turn_pair(x[2 * i], x[2 * i + 1], cos[i], direction * sin[i]);
      return x;
    }
  };

  const Mamba3Inputs<C>& in;
  uint32 flat;  // batch x H + index
  int64 batch;
  int part;  // of the kParts blocks that share out its channels
  int split, index, group, length;

  DEVICE explicit Mamba3Head(const Mamba3Inputs<C>& in)
      : in(in),
        flat(blockIdx.x / (C::kParts * in.splits) * in.rounds + in.round),
        batch(flat / in.heads),
        part(blockIdx.x % C::kParts),
        split(blockIdx.x / C::kParts % in.splits),
        index(flat % in.heads),
        group(C::kOneGroup ? 0 : index / (in.heads / in.groups)),
        length(in.lengths.of(batch)) {}

  DEVICE bool is_skipped() const { return in.lengths.skips(batch); }

  // Within arrays [batch, H, L], [batch, H, spans], [L, H, P], [H, P, N], [splits, H] and [H, R].
  DEVICE int64 scratch_index(int token) const { return int64(flat) * in.lengths.capacity + token; }
  DEVICE int64 span_index(int span) const { return int64(flat) * ceil_div(in.lengths.capacity, C::kSpan) + span; }
  DEVICE int64 token_offset(int token) const { return int64(token) * (in.heads * kDim) + index * kDim; }
  DEVICE int64 ssm_offset() const { return int64(index) * (kDim * kState); }
  DEVICE int64 part_index() const { return split * in.heads + index; }
  DEVICE int rank_index(int rank) const { return index * kRank + rank; }
  DEVICE int64 summary_offset(int split) const { return (int64(flat) * in.splits + split) * (kDim * kState); }

  DEVICE TokenWeights weights(int token) const {
    return view_as<const TokenWeights>(in.token_weights + 4 * scratch_index(token));
  }
  DEVICE int start_of(int split) const { return lesser<int64>(int64(split) * in.split_length, length); }
  DEVICE DecaySum decay_before(int token) const { return token ? weights(token - 1).decay : DecaySum{}; }

  // Calls add(ssm, decay) for each matrix [P, N] that makes up the state where this split's scan starts.
  template <bool kBackward, typename Add>
  DEVICE void for_each_entering(Add add) const {
    auto from = [&](const float* ssm, int boundary) {
      const DecaySum there = decay_before(boundary), here = decay_before(start_of(split + kBackward));
      add(ssm, kBackward ? there.decay_since(here) : here.decay_since(there));
    };
    if (in.entering) from(in.entering[batch] + ssm_offset(), kBackward ? length : 0);
    for (int other = kBackward ? split + 1 : 0; other < (kBackward ? in.splits : split); ++other) {
      from(in.summaries + summary_offset(other), start_of(other + !kBackward));
    }
  }

  // The next three are places in the arrays of backward_tokens.cu. For them, a thread counts within its head.
  DEVICE int64 dtheta_offset(int token) const { return (scratch_index(token) * C::kParts + part) * C::kPaddedAngles; }
  DEVICE int64 anchor_offset(int span) const {
    return (span_index(span) * (C::kPaddedDim / 16) + thread_in_head() / kWarpSize) * (1 + C::kPaddedAngles);
  }
  DEVICE int64 checkpoint_offset(int span, int fragment) const {
    return (span_index(span) * (C::kPaddedState / 16) + fragment) * (C::kPaddedDim * 16) + thread_in_head() * 8;
  }
  DEVICE int thread_in_head() const {
    constexpr int kPerPart = 2 * C::kPaddedDim / C::kParts;  // A warp has 16 channels.
    return part * kPerPart + threadIdx.x % kPerPart;
  }

  DEVICE float skip() const { return in.skip ? in.skip[batch][index] : 0; }

  template <typename Element>
  static DEVICE HeadRow load_head_row(const Element* row) {
    return load_columns<kChannels, kDim>(row, lane_index() * kChannels);
  }

  template <typename Element>
  static DEVICE void store_head_row(Element* row, const HeadRow& values) {
    store_columns<kDim>(row, lane_index() * kChannels, values);
  }

  template <typename Element>
  static DEVICE StateRow load_state_row(const Element* row) {
    if constexpr (C::kInterleaved) return load_columns<2 * kPairs, kState>(row, lane_index() * 2 * kPairs);
    StateRow pairs;
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto part = load_columns<kPairs, kState / 2>(row + half * (kState / 2), lane_index() * kPairs);
      UNROLL for (int i = 0; i < kPairs; ++i) pairs[2 * i + half] = part[i];
    }
    return pairs;
  }

  template <typename Element>
  static DEVICE void store_state_row(Element* row, const StateRow& pairs) {
    if constexpr (C::kInterleaved) return store_columns<kState>(row, lane_index() * 2 * kPairs, pairs);
    UNROLL for (int half = 0; half < 2; ++half) {
      Floats<kPairs> part;
      UNROLL for (int i = 0; i < kPairs; ++i) part[i] = pairs[2 * i + half];
      store_columns<kState / 2>(row + half * (kState / 2), lane_index() * kPairs, part);
    }
  }

  DEVICE Rotation rotation(int token) const {
    Rotation rotation;
    UNROLL for (int i = 0; i < kPairs; ++i) {
      const int angle = lane_index() * kPairs + i;
      const float half_turns = angle < kAngles ? int(in.phases[scratch_index(token) * kAngles + angle]) * 0x1p-31f : 0;
      if constexpr (kSame<typename C::Math, tf32x3>) {
        sincospif(half_turns, &rotation.sin[i], &rotation.cos[i]);
      } else {
        rotation.sin[i] = __sinf(half_turns * 3.14159265f);
        rotation.cos[i] = __cosf(half_turns * 3.14159265f);
      }
    }
    return rotation;
  }

  template <bool kIsKey>
  DEVICE const T* raw_row(int token, int rank) const {
    return (kIsKey ? in.k : in.q)[batch] + group * kState + int64(token) * (kRank * in.groups * kState) +
           rank * in.groups * kState;
  }

  // Q or K: biased, then rotated.
  template <bool kIsKey>
  DEVICE StateRow rotated(int token, int rank, const Rotation& rotation) const {
    StateRow x = load_state_row(raw_row<kIsKey>(token, rank));
    const StateRow bias = load_state_row((kIsKey ? in.k_bias : in.q_bias)[batch] + rank_index(rank) * kState);
    UNROLL for (int i = 0; i < 2 * kPairs; ++i) x[i] += bias[i];
    return rotation.turn(x, 1);
  }

  // A token's row of an array like v, and a rank's row of a weight [H, R, P].
  DEVICE HeadRow of_token(const Batched<const T>& array, int token) const {
    return load_head_row(array[batch] + token_offset(token));
  }
  DEVICE HeadRow of_rank(const Batched<const float>& weight, int rank) const {
    return load_head_row(weight[batch] + rank_index(rank) * kDim);
  }

  // V = v mimo_v
  DEVICE HeadRow expanded(int token, int rank) const {
    HeadRow values = of_token(in.v, token);
    const HeadRow weights = of_rank(in.mimo_v, rank);
    UNROLL for (int i = 0; i < kChannels; ++i) values[i] *= weights[i];
    return values;
  }

  // This lane's part of a row of the padded scratch dpre [batch, H, L, R, P].
  DEVICE int64 dpre_offset(int token, int rank) const {
    return (scratch_index(token) * kRank + rank) * C::kPaddedDim + lane_index() * kChannels;
  }

  template <typename Stored>
  DEVICE HeadRow load_dpre(const Stored* dpre, int token, int rank) const {
    return load_vector<kChannels>(dpre + dpre_offset(token, rank));
  }

  // Within the scratch own_coscores [batch, H, L, R, R].
  DEVICE int64 coscores_offset(int token) const { return scratch_index(token) * (kRank * kRank); }

  // What rotated(), of_token() and load_dpre() will read.
  template <bool kIsKey>
  DEVICE void fetch_rotated(Lookahead ahead) const {
    constexpr int kRuns = C::kOneGroup ? 1 : kRank;
    UNROLL for (int run = 0; run < kRuns; ++run) ahead.fetch<kRank / kRuns * kState>(raw_row<kIsKey>(ahead.token, run));
    ahead.fetch<kAngles>(in.phases + scratch_index(ahead.token) * kAngles);
  }
  DEVICE void fetch(Lookahead ahead, const Batched<const T>& array) const {
    ahead.fetch<kDim>(array[batch] + token_offset(ahead.token));
  }
  template <typename Stored>
  DEVICE void fetch_dpre(Lookahead ahead, const Stored* dpre) const {
    ahead.fetch<kRank * C::kPaddedDim>(dpre + scratch_index(ahead.token) * (kRank * C::kPaddedDim));
  }
  template <typename Stored>
  DEVICE void fetch_factors(Lookahead ahead, const Stored* dpre) const {
    fetch_rotated<true>(ahead);
    fetch_rotated<false>(ahead);
    fetch(ahead, in.v);
    fetch_dpre(ahead, dpre);
  }
};

}  // namespace oajax
