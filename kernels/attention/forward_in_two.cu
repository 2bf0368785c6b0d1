// The forward pass for a few rows on many keys, with the bits of one that does not split them (batch_invariant).
//
// Splits would change the order of a row's sums. But no logit depends on another, and no column of the output does.
// So the first kernel shares out the keys and writes the logits, and the second shares out the columns and adds the
// keys in order. Both walk the same tiles of kStep keys.
#include "attention/results.cuh"
#include "attention/tiles.cuh"
#include "common/hopper_ptx.cuh"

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
struct AttentionLogits {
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

// A block owns kColumns columns. Its first warp only computes, and each of the others loads every kStages-th step.
template <typename C>
struct AttentionSumsInOrder {
  using Tile = Tiles<C>;
  using Scores = WarpTile<16, C::kStep>;
  using Walk = KeyWalk<C, 16, C::kStep, C::kGroup>;
  static constexpr int kStages = C::kStages, kThreads = (1 + kStages) * kWarpSize, kColumns = C::kColumns;
  struct Stage {
    SharedTile<float, 16, C::kStep> logits;
    SharedTile<typename Tile::T, C::kStep, kColumns> values;
  };
  using Shared = Array<Stage, kStages>;

  Problem<C> problem;
  float* logits;
  Results<C> results;

  // Named barriers, each between the first warp and one other.
  static DEVICE int full(int stage) { return 1 + stage; }
  static DEVICE int free(int stage) { return 1 + kStages + stage; }

  DEVICE void run(Shared& shared) const {
    uint32 block = blockIdx.x;
    const int first_column = take_coordinate<uint32>(block, ceil_div(C::kValueDim, kColumns)) * kColumns;
    const KeyHead<C> head(problem, block);
    if (const int stage = warp_index() - 1; stage >= 0) {
      load(shared[stage], stage, head, first_column);
    } else {
      add(shared, head, first_column);
    }
  }

  DEVICE void load(Stage& tiles, int stage, const KeyHead<C>& head, int first_column) const {
    Walk walk(head, head.rows_from(0));
    for (int step = 0; !walk.done(); ++step, walk.advance()) {
      if (step % kStages != stage) continue;
      const int first_key = walk.first_key();
      load_rows<kWarpSize, C::kStep>(tiles.logits, head.queries() * C::kGroup, logit_rows(head, logits, first_key));
      Tile::load_value(tiles.values, head, first_key, first_column);
      wait_copies();
      named_barrier_arrive(full(stage), 2 * kWarpSize);
      named_barrier_sync(free(stage), 2 * kWarpSize);
    }
  }

  DEVICE void add(Shared& shared, const KeyHead<C>& head, int first_column) const {
    WarpTile<16, kColumns> sums{};
    OnlineSoftmax<Scores, false> softmax(head.rate());
    int stage = 0;
    for (Walk walk(head, head.rows_from(0)); !walk.done(); walk.advance(), stage = (stage + 1) % kStages) {
      named_barrier_sync(full(stage), 2 * kWarpSize);
      Scores scores;
      scores.load(shared[stage].logits, 0);
      // The exponentials are most of this warp's time, and the compiler drops those of rows that are constant.
      scores.for_each([](float& logit, int slot, int) { logit = 8 * slot < C::kUsedRows ? logit : 0; });
      softmax.absorb(scores, walk.first_key()).apply_to(sums);
      add_product<typename C::Math>(sums, scores, shared[stage].values);
      named_barrier_arrive(free(stage), 2 * kWarpSize);
    }
    const WarpRows<C::kGroup> mine{head.rows_from(0), C::kUsedRows, 0};
    sums.scale_rows(results.close(head, softmax, mine, first_column == 0));
    results.write_columns(head, sums, mine, first_column);
  }
};

}  // namespace oajax
