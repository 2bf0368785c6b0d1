// The chunked recurrence that every Mamba-3 pass is made of. With token and rank merged into rows,
//
//   earlier_i = Σ_{j before i} decay(j to i) w_j (reader_i · writer_j) value_j
//   own_i     = Σ_{j of i's token} (reader_i · writer_j) value_j
//
// The state is Σ w value ⊗ writer. The gradient of the readers comes from the same state, so the backward pass is two
// scans, on both tiers. For that gradient the covalues take the place of the readers, and values and writers swap:
//
//   time      w  reader  writer  value  covalue    result  gradient of the readers
//   forward   s  Q       K       V      dpre       pre     dQ
//   backward  1  K       Q       dpre   V          dV      dK
//
// Here a block owns a head, or one split of its length, and walks its chunks. Each warp holds 16 value channels of the
// state in registers, and computes those channels of the result, transposed. Before and after the products, a warp
// works on whole tokens instead. Hopper divides the work differently (hopper/chunk.cuh), which takes more shared
// memory.
#pragma once

#include "common/warp_tile.cuh"
#include "mamba3/head.cuh"

namespace oajax {

struct Token {
  int first_row;  // in the chunk
  int index;      // in the sequence; past its end, the last token stands in with weight 0
  bool exists;
};

template <typename C, bool kBackward, bool kHasCovalues = false>
struct ChunkScan {
  using Math = typename C::Math;
  static constexpr int kKeyWidth = C::kPaddedState, kValueWidth = C::kPaddedDim;
  static constexpr int kWarps = kValueWidth / 16, kThreads = kWarps * kWarpSize;
  static constexpr int kRows = C::kRows, kRank = C::kRank, kRowsPerToken = next_power_of_two(kRank);
  static constexpr int kTokens = kRows / kRowsPerToken, kFragments = kRows / 16;
  static constexpr int kSlab = 64;  // the columns of the state that shared memory holds at a time
  // The first backward scan has the most code for each row, and slows down if more than four rows are unrolled.
  static constexpr int kUnrolledTokens = kHasCovalues && !kBackward ? ceil_div(4, kRowsPerToken) : 4;
  using State = WarpTile<16, kKeyWidth>;
  using KeyRow = Floats<kKeyWidth / kWarpSize>;
  using ValueRow = Floats<kValueWidth / kWarpSize>;

  struct Shared {
    union {
      FactorTile<Math, kRows, kKeyWidth> readers;
      Select<kHasCovalues, FactorTile<Math, kValueWidth, kSlab>, Nothing> slab;
    };
    FactorTile<Math, kRows, kKeyWidth> writers;
    SharedTile<Storage<Math>, kRows, kValueWidth> values;
    Select<kHasCovalues, FactorTile<Math, kRows, kValueWidth>, Nothing> covalues;
    FactorTile<Math, kRows, kRows> scores;
    alignas(16) float earlier[kRows][greater(kValueWidth, kHasCovalues* kKeyWidth) + 4];
    alignas(16) float own_scores[1 + kHasCovalues][kRows][kRowsPerToken];  // [1] has the coscores
    DecaySum decay[kTokens];
    float source[kTokens], read[kTokens], write[kTokens], onward[kTokens];
  };

  Shared& shared;
  const Mamba3Head<C>& head;
  State state{};

  // Calls, for each chunk: fetch(ahead) for the next one, load(token) to fill rows with put(), and finish(token) to
  // take results with earlier() and own(). Either may put_covalue(), and `finish` then calls put_own_coscore().
  // finish_reader(token) takes the gradient of the readers in the same way. Where a span ends, at_span_end(span) sees
  // the state at that boundary.
  template <typename Fetch, typename Load, typename Finish, typename FinishReader = Nothing,
            typename AtSpanEnd = Nothing>
  DEVICE void run(Fetch fetch, Load load, Finish finish, FinishReader finish_reader = {}, AtSpanEnd at_span_end = {}) {
    enter();
    for_each_chunk(fetch, [&](int first, int end, float decay) {
      const bool ends_span = end % C::kSpan == 0 || end == head.length;
      if constexpr (kHasCovalues && kBackward) {
        if (ends_span) at_span_end(first / C::kSpan);
      }
      for_each_token(first, load);
      __syncthreads();
      score_pairs<false>(shared.readers, shared.writers);
      auto result = read_state<false>([&](int k) { return Operand<Math>(state.fragment[0][k]); }, shared.readers);
      __syncthreads();
      Values values = my_values();
      add_within_chunk(result, [&](int k) { return Operand<Math>(values.fragment[0][k]); }, 16 * warp_index());
      if constexpr (!kHasCovalues) update_state(values, decay);
      __syncthreads();
      // A warp finishes the tokens that it loads, so the next chunk needs no barrier before it.
      for_each_token(first, finish);

      if constexpr (kHasCovalues) {
        __syncthreads();
        mix_covalues();
        values = my_values();
        update_state(values, decay);
        __syncthreads();
        for_each_token(first, finish_reader);
        if (!kBackward && ends_span) at_span_end(first / C::kSpan);
      }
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

  DEVICE void put_covalue(Token token, int rank, const ValueRow& covalue) {
    store_vector(my_part(shared.covalues, token.first_row + rank), shared.covalues.to_store(covalue));
  }

  // covalue[rank] · value[other]
  DEVICE void put_own_coscore(Token token, int rank, int other, float coscore) {
    shared.own_scores[1][token.first_row + rank][other] = coscore;
  }

  DEVICE ValueRow value(Token token, int rank) const {
    return load_vector<kValueWidth / kWarpSize>(my_part(shared.values, token.first_row + rank));
  }

  DEVICE KeyRow writer(Token token, int rank) const {
    return shared.writers.as_rounded(
        load_vector<kKeyWidth / kWarpSize>(my_part(shared.writers, token.first_row + rank)));
  }

  // A reader or a writer as the products see it.
  static DEVICE KeyRow as_factor(KeyRow row) {
    using Tile = FactorTile<Math, kRows, kKeyWidth>;
    UNROLL for (float& x : row.items) x = widen(narrow<Storage<Math>>(x));
    return Tile::as_rounded(Tile::to_store(row));
  }

  // A row of the result, or with kOfReader of the readers' gradient.
  template <bool kOfReader = false>
  DEVICE auto earlier(Token token, int rank) const {
    constexpr int kSize = (kOfReader ? kKeyWidth : kValueWidth) / kWarpSize;
    return load_vector<kSize>(shared.earlier[token.first_row + rank] + lane_index() * kSize);
  }

  template <bool kOfReader = false>
  DEVICE auto own(Token token, int rank) const {
    const auto scores = load_vector<kRowsPerToken>(shared.own_scores[kOfReader][token.first_row + rank]);
    Select<kOfReader, KeyRow, ValueRow> sum{};
    UNROLL for (int other = 0; other < kRank; ++other) {
      if constexpr (kOfReader) {
        add_scaled(sum, scores[other], writer(token, other));
      } else {
        add_scaled(sum, scores[other], value(token, other));
      }
    }
    return sum;
  }

  // For gradients of weights, once the scan is over.
  template <int kSize>
  DEVICE Floats<kSize> sum_over_warps(const Floats<kSize>& mine) {
    __syncthreads();
    store_vector(shared.earlier[warp_index()] + lane_index() * kSize, mine);
    __syncthreads();
    Floats<kSize> sum{};
    for (int warp = 0; warp < kWarps; ++warp) {
      add_scaled(sum, 1, load_vector<kSize>(shared.earlier[warp] + lane_index() * kSize));
    }
    return sum;
  }

 private:
  using Values = WarpTile<16, kRows>;

  // Calls visit(value, its offset in an array [P, N]).
  template <typename Visit>
  DEVICE void for_each_in_state(Visit visit) {
    state.for_each([&](float& x, int slot, int column) {
      const int p = 16 * warp_index() + State::row_of(slot);
      const int n = C::kInterleaved ? column : column / 2 + column % 2 * (C::kState / 2);
      if (p < C::kDim && column < C::kState) visit(x, p * C::kState + n);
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
    _Pragma("unroll kUnrolledTokens") for (int round = 0; round < ceil_div(kTokens, kWarps); ++round) {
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
      if (kBackward && kHasCovalues) shared.onward[local] = weights.onward;
      shared.read[local] = kBackward ? until : since;
      shared.write[local] = source * (kBackward ? since : until);
    }
  }

  // dK gets its s before the scores are rounded, as dQ does. Both scans then round a pair of tokens alike, and its
  // errors cancel in backward_tokens.cu.
  template <bool kOfReader>
  DEVICE float reader_weight(int token) const {
    return kOfReader && kBackward ? shared.onward[token] : 1;
  }

  // The warps share the fragments on and to one side of the diagonal.
  template <bool kOfReader, typename Left, typename Right>
  DEVICE void score_pairs(const Left& left, const Right& right) {
    for (int index = warp_index(); index < kFragments * (kFragments + 1) / 2; index += kWarps) {
      int late = 0, early = index;
      while (early > late) early -= ++late;
      const int row = 16 * (kBackward ? early : late), column = 16 * (kBackward ? late : early);
      Fragment scores{};
      UNROLL for (int k = 0; k < Left::kColumns; k += 16) {
        multiply_add(scores, load_operand<Math, Side::kLeft>(left, row, k),
                     load_operand<Math, Side::kRight>(right, column, k));
      }
      UNROLL for (int i = 0; i < 8; ++i) {
        const int reader = token_of(row + Fragment::row(i)), writer = token_of(column + Fragment::column(i));
        if (!kOfReader && reader == writer)
          shared.own_scores[0][row + Fragment::row(i)][Fragment::column(i) % kRowsPerToken] = scores.value[i];
        const int from = kBackward ? reader : writer, to = kBackward ? writer : reader;
        const float source = shared.source[writer] * reader_weight<kOfReader>(reader);
        const float weight = shared.decay[to].decay_since(shared.decay[from]) * source;
        scores.value[i] = from < to ? scores.value[i] * weight : 0;
      }
      store_fragment(shared.scores, row, column, {shared.scores.to_store(scores.value)});
    }
  }

  // For 16 channels of the result, under which fragment k of the state is of_state(k).
  template <bool kOfReader, typename OfState, typename Left>
  DEVICE WarpTile<16, kRows> read_state(OfState of_state, const Left& left) const {
    WarpTile<16, kRows> result{};
    accumulate_product<Math, false, false>(result, [&](int, int k) { return of_state(k); }, left);
    result.for_each(
        [&](float& x, int, int row) { x *= shared.read[token_of(row)] * reader_weight<kOfReader>(token_of(row)); });
    return result;
  }

  DEVICE Values my_values() const {
    Values values;
    values.template load<true>(shared.values, 16 * warp_index());
    return values;
  }

  template <typename OfValues>
  DEVICE void add_within_chunk(WarpTile<16, kRows>& result, OfValues of_values, int channel) {
    UNROLL for (int k = 0; k < kFragments; ++k) {
      const Operand<Math> left = of_values(k);
      UNROLL for (int n = kBackward ? 0 : k; n < (kBackward ? k + 1 : kFragments); ++n) {
        multiply_add(result.fragment[0][n], left, load_operand<Math, Side::kRight>(shared.scores, 16 * n, 16 * k));
      }
    }
    result.for_each([&](float x, int slot, int row) { shared.earlier[row][channel + State::row_of(slot)] = x; });
  }

  // The sum now runs over the value channels, which different warps hold. So the state goes through shared memory.
  DEVICE void mix_covalues() {
    score_pairs<true>(shared.covalues, shared.values);
    UNROLL for (int first = 0; first < kKeyWidth; first += kSlab) {
      if (first > 0) __syncthreads();
      UNROLL for (int n = 0; n < kSlab; n += 16) {
        store_fragment(shared.slab, 16 * warp_index(), n,
                       {shared.slab.to_store(state.fragment[0][(first + n) / 16].value)});
      }
      __syncthreads();
      for (int column = 16 * warp_index(); column < kSlab; column += 16 * kWarps) {
        auto of_state = [&](int k) { return load_operand<Math, Side::kLeft, true>(shared.slab, column, 16 * k); };
        auto of_writers = [&](int k) {
          return load_operand<Math, Side::kLeft, true>(shared.writers, first + column, 16 * k);
        };
        auto result = read_state<true>(of_state, shared.covalues);
        add_within_chunk(result, of_writers, first + column);
      }
    }
  }

  DEVICE void update_state(Values& values, float decay) {
    values.for_each([&](float& x, int, int row) { x *= shared.write[token_of(row)]; });
    state.for_each([&](float& x, int, int) { x *= decay; });
    add_product<Math>(state, values, shared.writers);
  }
};

}  // namespace oajax
