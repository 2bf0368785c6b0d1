// The forward pass for a few rows on many keys, with the bits of one that does not split them (batch_invariant).
//
// Splits would change the order of a row's sums. But no logit depends on another, and no column of the output does.
// So the first kernel splits the keys and writes the logits, and the second splits the columns and adds the
// keys in order. Both walk the same tiles of kStep keys.
#include "attention/portable/tiles.cuh"
#include "attention/softmax/results.cuh"
#include "common/hopper/ptx.cuh"

namespace oajax {

// The logits are [batch, K, T G, S], with S rounded up to whole steps.
template <typename C>
DEVICE auto logit_rows(const KeyHead<C>& head, float* logits, int first_key) {
  const int stride = round_up(head.keys(), C::kStep);
  float* first = logits + (head.batch * head.problem.key_heads + head.index) * (head.queries() * C::kGroup) * stride;
  return RowsInMemory<float, C::kKeys>{first + first_key, stride};
}

// A block is one warp. It owns kKeys keys of every `splits`-th step.
template <typename C>
struct AttentionTwoPassLogits {
  using Tile = Tiles<C>;
  using Scores = WarpTile<16, C::kKeys>;
  static constexpr int kThreads = kWarpSize;
  struct Shared {
    typename Tile::Query query;
    typename Tile::Key key;
    typename Tile::Bias bias;
  };

  Problem<C> problem;
  float* logits;
  uint32 splits, heads;

  DEVICE void run(Shared& shared) const {
    uint32 split = blockIdx.x;
    const KeyHead<C> head(problem, take_coordinate(split, heads));
    const int offset = take_coordinate<uint32>(split, C::kStep / C::kKeys) * C::kKeys;
    const auto rows = head.rows_from(0);
    KeyWalk<C, 16, C::kStep, C::kGroup> walk(head, rows, split, splits);
    if (!walk.done()) Tile::load_query(shared.query, head, rows);
    for (; !walk.done(); walk.advance()) {
      const int first_key = walk.first_key() + offset;
      Tile::load_key(shared.key, head, first_key);
      Tile::load_bias(shared.bias, head, rows, first_key);
      const auto pairs = pairs_of<Scores, false>(head, rows, first_key, 0, walk.is_masked());
      await_tiles();
      Scores scores = dot_rows<typename C::Math, 16>(shared.query, 0, shared.key);
      pairs.to_logits(scores, Tile::template bias_of<false>(shared.bias, 0));
      scores.template store_columns<C::kKeys>(logit_rows(head, logits, first_key), rows.count_before(head.queries()));
      __syncwarp();
    }
  }
};

// A block owns kColumns columns, and its warps take the steps in turn. Each loads and exponentiates its own, side by
// side. Only two things pass from step to step, as in a relay: the rows' peaks, and later their accumulators.
template <typename C>
struct AttentionTwoPassOutput {
  using Tile = Tiles<C>;
  using Scores = WarpTile<16, C::kStep>;
  using Accumulator = WarpTile<16, C::kColumns>;
  using PerRow = typename Scores::PerRow;
  using Values = typename Tile::template OfKeys<C::kStep, C::kColumns>;
  static constexpr int kRunners = C::kRunners, kThreads = kRunners * kWarpSize;

  // Each lane's value goes to the same lane of the next warp, through named barriers from kFirst on.
  template <typename Value, int kFirst>
  struct Relay {
    static constexpr int kWords = sizeof(Value) / 8;
    Words<8> words[kWords][kWarpSize];

    DEVICE void pass(const Value& value) {
      const auto mine = __builtin_bit_cast(Array<Words<8>, kWords>, value);
      UNROLL for (int i = 0; i < kWords; ++i) words[i][lane_index()] = mine[i];
      named_barrier_arrive(kFirst + (warp_index() + 1) % kRunners, 2 * kWarpSize);
    }

    DEVICE Value take() const {
      named_barrier_sync(kFirst + warp_index(), 2 * kWarpSize);
      Array<Words<8>, kWords> mine;
      UNROLL for (int i = 0; i < kWords; ++i) mine[i] = words[i][lane_index()];
      return __builtin_bit_cast(Value, mine);
    }
  };
  struct Totals {
    PerRow of_weights;
    Accumulator of_values;
  };
  struct Shared {
    Values values[kRunners][2];
    Relay<PerRow, 1> peaks;
    Relay<Totals, 1 + kRunners> totals;
  };

  Problem<C> problem;
  float* logits;
  Results<C> results;

  DEVICE void run(Shared& shared) const {
    uint32 block = blockIdx.x;
    const int first_column = take_coordinate<uint32>(block, ceil_div(C::kValueDim, C::kColumns)) * C::kColumns;
    const KeyHead<C> head(problem, block);
    KeyWalk<C, 16, C::kStep, C::kGroup> walk(head, head.rows_from(0));
    OnlineSoftmax<Scores, false, kIsExact<typename C::Math>> softmax(head.rate());
    Accumulator acc{};
    Scores loaded{};
    auto start_loads = [&](int steps_ahead, int round) {
      for (int step = 0; step < steps_ahead; ++step) walk.advance();
      if (walk.done()) return;
      Tile::load_value(shared.values[warp_index()][round % 2], head, walk.first_key(), first_column);
      loaded.load_columns(logit_rows(head, logits, walk.first_key()), C::kUsedRows);
    };

    bool is_last = walk.done() && warp_index() == 0;
    start_loads(warp_index(), 0);
    for (int round = 0; !walk.done(); ++round) {
      const bool is_first = round == 0 && warp_index() == 0;
      Scores scores = loaded;
      const PerRow highest = softmax.highest_of(scores);
      walk.advance();
      is_last = walk.done();
      if (!is_first) softmax.peak = shared.peaks.take();
      if (!is_last) shared.peaks.pass(softmax.peak_after(highest));

      wait_copies();
      __syncwarp();
      start_loads(kRunners - 1, round + 1);
      const auto shrink = softmax.absorb(scores, 0);
      const Totals before = is_first ? Totals{} : shared.totals.take();
      softmax.count_again(before.of_weights, shrink, scores);
      acc = before.of_values;
      shrink.apply_to(acc);
      add_product<typename C::Math>(acc, scores, shared.values[warp_index()][round % 2]);
      if (!is_last) shared.totals.pass({softmax.total, acc});
    }
    if (!is_last) return;
    if constexpr (Problem<C>::kIsQuantized) deinterleave(acc);
    const WarpRows<C::kGroup> mine{head.rows_from(0), C::kUsedRows, 0};
    acc.scale_rows(results.close(head, softmax, mine, first_column == 0));
    results.write_columns(head, acc, mine, first_column);
  }
};

}  // namespace oajax
