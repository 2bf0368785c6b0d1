// The chunked recurrence that every Mamba-3 pass is made of. With token and rank merged into rows,
//
//   earlier_i = Σ_{j before i} decay(j to i) w_j (reader_i · writer_j) value_j
//   own_i     = Σ_{j of i's token} (reader_i · writer_j) value_j
//
//            reader  writer  value  time      w
//   pre      Q       K       V      forward   s
//   dQ       dpre    V       K      forward   s
//   dV       K       Q       dpre   backward  1
//   dK       V       dpre    Q      backward  1
//
// A block owns a head, or one split of its length, and walks its chunks. The state Σ w value ⊗ writer never leaves
// registers: each warp holds 16 value channels of it, and computes those channels of the result, transposed. Before and
// after the products, a warp works on whole tokens instead.
#pragma once

#include "common/warp_tile.cuh"
#include "mamba3/head.cuh"

namespace oajax {

struct Token {
  int first_row;  // in the chunk
  int index;      // in the sequence; past its end, the last token stands in with weight 0
  bool exists;
};

template <typename C, bool kValuesAreP, bool kBackward>
struct ChunkScan {
  using Math = typename C::Math;
  static constexpr int kKeyWidth = kValuesAreP ? C::kPaddedState : C::kPaddedDim;
  static constexpr int kValueWidth = kValuesAreP ? C::kPaddedDim : C::kPaddedState;
  static constexpr int kWarps = kValueWidth / 16, kThreads = kWarps * kWarpSize;
  static constexpr int kRows = C::kRows, kRank = C::kRank, kRowsPerToken = next_power_of_two(kRank);
  static constexpr int kTokens = kRows / kRowsPerToken, kPatches = kRows / 16;
  using State = WarpTile<16, kKeyWidth>;
  using KeyRow = Floats<kKeyWidth / kWarpSize>;
  using ValueRow = Floats<kValueWidth / kWarpSize>;

  struct Shared {
    FactorTile<Math, kRows, kKeyWidth> readers, writers;
    SharedTile<Storage<Math>, kRows, kValueWidth> values;
    FactorTile<Math, kRows, kRows> scores;
    alignas(16) float earlier[kRows][kValueWidth + 4];
    alignas(16) float own_scores[kRows][kRowsPerToken];
    DecaySum decay[kTokens];
    float source[kTokens], read[kTokens], write[kTokens];
  };

  Shared& shared;
  const Mamba3Head<C>& head;
  State state{};

  // Calls, for each chunk: fetch(ahead) for the next one, load(token) to fill rows with put(), and finish(token) to
  // take results with earlier() and own(). Where a span ends, at_span_end(span) sees the state at that boundary.
  template <typename Fetch, typename Load, typename Finish, typename AtSpanEnd>
  DEVICE void run(Fetch fetch, Load load, Finish finish, AtSpanEnd at_span_end) {
    enter();
    for_each_chunk(fetch, [&](int first, int end, float decay) {
      const bool ends_span = end % C::kSpan == 0 || end == head.length;
      if (kBackward && ends_span) at_span_end(first / C::kSpan);
      for_each_token(first, load);
      __syncthreads();
      score_pairs();
      auto result = read_state();
      __syncthreads();
      Values values = my_values();
      add_within_chunk(result, values);
      update_state(values, decay);
      __syncthreads();
      // A warp finishes the tokens that it loads, so the next chunk needs no barrier before it.
      for_each_token(first, finish);
      if (!kBackward && ends_span) at_span_end(first / C::kSpan);
    });
  }

  // The state alone, from 0.
  template <typename Fetch, typename Load>
  DEVICE void summarize(Fetch fetch, Load load) {
    for_each_chunk(fetch, [&](int first, int, float decay) {
      for_each_token(first, load);
      __syncthreads();
      Values values = my_values();
      update_state(values, decay);
      __syncthreads();
    });
  }

  DEVICE void store_state(float* ssm) {
    for_each_in_state([&](float x, int offset) { ssm[offset] = x; });
  }

  DEVICE void put(Token token, int rank, const KeyRow& writer, const ValueRow& value) {
    store_vector(my_part(shared.writers, token.first_row + rank), shared.writers.to_store(writer));
    store_vector(my_part(shared.values, token.first_row + rank), value);
  }

  DEVICE void put(Token token, int rank, const KeyRow& reader, const KeyRow& writer, const ValueRow& value) {
    store_vector(my_part(shared.readers, token.first_row + rank), shared.readers.to_store(reader));
    put(token, rank, writer, value);
  }

  DEVICE ValueRow value(Token token, int rank) const {
    return load_vector<kValueWidth / kWarpSize>(my_part(shared.values, token.first_row + rank));
  }

  DEVICE ValueRow earlier(Token token, int rank) const {
    constexpr int kSize = kValueWidth / kWarpSize;
    return load_vector<kSize>(shared.earlier[token.first_row + rank] + lane_index() * kSize);
  }

  DEVICE ValueRow own(Token token, int rank) const {
    const auto scores = load_vector<kRowsPerToken>(shared.own_scores[token.first_row + rank]);
    ValueRow sum{};
    UNROLL for (int other = 0; other < kRank; ++other) add_scaled(sum, scores[other], value(token, other));
    return sum;
  }

  // For gradients of weights, once the scan is over.
  DEVICE ValueRow sum_over_warps(const ValueRow& mine) {
    constexpr int kSize = kValueWidth / kWarpSize;
    __syncthreads();
    store_vector(shared.earlier[warp_index()] + lane_index() * kSize, mine);
    __syncthreads();
    ValueRow sum{};
    for (int warp = 0; warp < kWarps; ++warp) add_scaled(sum, 1, earlier({0}, warp));
    return sum;
  }

 private:
  using Values = WarpTile<16, kRows>;

  // Calls visit(value, its offset in an array [P, N]).
  template <typename Visit>
  DEVICE void for_each_in_state(Visit visit) {
    state.for_each([&](float& x, int slot, int column) {
      const int row = 16 * warp_index() + State::row_of(slot), p = kValuesAreP ? row : column,
                paired = kValuesAreP ? column : row;
      const int n = C::kInterleaved ? paired : paired / 2 + paired % 2 * (C::kState / 2);
      if (p < C::kDim && paired < C::kState) visit(x, p * C::kState + n);
    });
  }

  DEVICE void enter() {
    head.template for_each_entering<kBackward>([&](const float* ssm, float decay) {
      for_each_in_state([&](float& x, int offset) { x += decay * ssm[offset]; });
    });
  }

  // Calls visit(first token, end, the decay over the chunk), with the tokens' weights on their way to shared memory.
  template <typename Fetch, typename Visit>
  DEVICE void for_each_chunk(Fetch fetch, Visit visit) {
    if constexpr (kRowsPerToken != kRank) {  // The rows that pad the rank stay 0.
      for (int i = threadIdx.x; i < int(sizeof(Shared) / 4); i += kThreads) (&view_as<uint32>(&shared))[i] = 0;
      __syncthreads();
    }
    const int start = head.start_of(head.split), chunks = ceil_div(head.start_of(head.split + 1) - start, kTokens);
    for (int step = 0; step < chunks; ++step) {
      const int first = start + (kBackward ? chunks - 1 - step : step) * kTokens,
                end = lesser(first + kTokens, head.length);
      constexpr int kParts = kThreads / kTokens;
      const int upcoming = first + (kBackward ? -kTokens : kTokens) + int(threadIdx.x) / kParts;
      const Lookahead ahead{clamp(upcoming, 0, head.length - 1), int(threadIdx.x) % kParts, kParts};
      fetch(ahead);
      ahead.fetch<4>(head.in.token_weights + 4 * head.scratch_index(ahead.token));
      const DecaySum before = head.decay_before(first), last = head.decay_before(end);
      weigh_tokens(first, before, last);
      visit(first, end, last.decay_since(before));
    }
  }

  template <typename Tile>
  static DEVICE auto* my_part(Tile& tile, int row) {
    return tile.row(row) + lane_index() * (Tile::kColumns / kWarpSize);
  }

  static DEVICE int token_of(int row) { return uint32(row) / kRowsPerToken; }

  template <typename Visit>
  DEVICE void for_each_token(int first, Visit visit) const {
    if (kTokens < kWarps && warp_index() >= kTokens) return;
    _Pragma("unroll 4") for (int round = 0; round < ceil_div(kTokens, kWarps); ++round) {
      const int local = round * kWarps + warp_index();
      visit(Token{local * kRowsPerToken, lesser(first + local, head.length - 1), first + local < head.length});
    }
  }

  DEVICE void weigh_tokens(int first, DecaySum before, DecaySum last) {
    static_assert(kTokens <= kThreads);
    if (const int local = threadIdx.x; local < kTokens) {
      const TokenWeights weights = head.weights(lesser(first + local, head.length - 1));
      const float since = weights.decay.decay_since(before), until = last.decay_since(weights.decay);
      const float source = first + local >= head.length ? 0 : kBackward ? 1 : weights.onward;
      shared.decay[local] = weights.decay;
      shared.source[local] = source;
      shared.read[local] = kBackward ? until : since;
      shared.write[local] = source * (kBackward ? since : until);
    }
  }

  // The warps share the patches on and to one side of the diagonal.
  DEVICE void score_pairs() {
    for (int index = warp_index(); index < kPatches * (kPatches + 1) / 2; index += kWarps) {
      int late = 0, early = index;
      while (early > late) early -= ++late;
      const int row = 16 * (kBackward ? early : late), column = 16 * (kBackward ? late : early);
      Patch scores{};
      UNROLL for (int k = 0; k < kKeyWidth; k += 16) {
        multiply_add(scores, load_operand<Math, Side::kLeft>(shared.readers, row, k),
                     load_operand<Math, Side::kRight>(shared.writers, column, k));
      }
      UNROLL for (int i = 0; i < 8; ++i) {
        const int reader = token_of(row + Patch::row(i)), writer = token_of(column + Patch::column(i));
        if (reader == writer)
          shared.own_scores[row + Patch::row(i)][Patch::column(i) % kRowsPerToken] = scores.value[i];
        const int from = kBackward ? reader : writer, to = kBackward ? writer : reader;
        const float weight = shared.decay[to].decay_since(shared.decay[from]) * shared.source[writer];
        scores.value[i] = from < to ? scores.value[i] * weight : 0;
      }
      store_patch(shared.scores, row, column, {shared.scores.to_store(scores.value)});
    }
  }

  DEVICE WarpTile<16, kRows> read_state() const {
    WarpTile<16, kRows> result{};
    accumulate_product<Math, false, false>(
        result, [&](int, int k) { return Operand<Math>(state.patch[0][k]); }, shared.readers);
    result.for_each([&](float& x, int, int row) { x *= shared.read[token_of(row)]; });
    return result;
  }

  DEVICE Values my_values() const {
    Values values;
    values.template load<true>(shared.values, 16 * warp_index());
    return values;
  }

  DEVICE void add_within_chunk(WarpTile<16, kRows>& result, const Values& values) {
    const int channel = 16 * warp_index();
    UNROLL for (int k = 0; k < kPatches; ++k) {
      const Operand<Math> left(values.patch[0][k]);
      UNROLL for (int n = kBackward ? 0 : k; n < (kBackward ? k + 1 : kPatches); ++n) {
        multiply_add(result.patch[0][n], left, load_operand<Math, Side::kRight>(shared.scores, 16 * n, 16 * k));
      }
    }
    result.for_each([&](float x, int slot, int row) { shared.earlier[row][channel + State::row_of(slot)] = x; });
  }

  DEVICE void update_state(Values& values, float decay) {
    values.for_each([&](float& x, int, int row) { x *= shared.write[token_of(row)]; });
    state.for_each([&](float& x, int, int) { x *= decay; });
    add_product<Math>(state, values, shared.writers);
  }
};

// The scans whose results are rows of P, and rows of N.
template <typename C, bool kBackward>
using HeadScan = ChunkScan<C, true, kBackward>;
template <typename C, bool kBackward>
using StateScan = ChunkScan<C, false, kBackward>;

}  // namespace oajax
