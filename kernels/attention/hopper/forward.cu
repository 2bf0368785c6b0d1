// out = softmax(logits(q kᵀ)) v on Hopper, with the row statistics. problem.cuh has the shapes.
//
// Blocks are persistent, and take row tiles of one query head by ticket, the longest first. A producer warp
// walks their key tiles and loads them. To the consumer warpgroups, which own 64 rows each, all that is one
// stream of steps: each starts the next q kᵀ and the last p v together, and computes exponentials while those
// run. The end of a row tile therefore leaves no gap on the tensor cores.
#include "attention/hopper/bias.cuh"
#include "attention/remainders.cuh"
#include "attention/walks.cuh"
#include "common/pipeline.cuh"

namespace oajax {

template <typename C>
struct AttentionHopperForward {
  using T = typename C::Math;
  using Block = WarpSpecialized<56>;
  static constexpr int kThreads = Block::kThreads, kRows = 2 * kGroupRows, kKeys = C::kKeys;
  using Scores = WarpTile<16, kKeys>;
  using Sums = WarpTile<16, C::kPaddedValueDim>;
  using Softmax = OnlineSoftmax<Scores, C::kFindsAnchors>;
  static constexpr int kBiasBytes = 16 * kKeys * sizeof(typename C::Bias);  // of a warp
  using Bias = StagedBias<C, false, kKeys / 16, kBiasBytes / 2048, 2048>;

  struct RowTile {
    int batch, head, first;
  };
  // One 16-byte load. Key tiles start at multiples of 64, which leaves the low bits for flags.
  struct alignas(16) Step {
    enum Flag { kOpens = 1, kCloses = 2, kMasked = 4, kStop = 8 };
    RowTile rows;
    int key_and_flags;

    DEVICE int first_key() const { return key_and_flags & -16; }
    DEVICE bool is(Flag flag) const { return key_and_flags & flag; }
  };

  struct Shared {
    SwizzledTile<T, kRows, C::kPaddedDim> query[C::kQueryStages];
    SwizzledTile<T, kKeys, C::kPaddedDim> key[C::kStages];
    SwizzledTile<T, kKeys, C::kPaddedValueDim> value[C::kStages];
    WarpStaging<T> staging[Block::kWarps];
    Select<C::kStagesBias, Words<kBiasBytes>, Nothing> bias[Block::kWarps];
    Step step[C::kStages];  // travels with the keys
    Ring<C::kQueryStages> queries;
    Ring<C::kStages> keys, values;
    Barrier landed;
  };

  Problem<C> problem;
  Schedule schedule;
  BoxedArray query, key, value;
  Batched<T> out;
  Batched<float> statistics;
  Batched<int> anchors;
  Batched<uint32> remainders;
  uint32* tickets;
  bool shares_bias = false;  // between sequences

  DEVICE void run(Shared& shared) const {
    Block::set_up_barriers([&] {
      shared.queries.initialize(1, Block::kConsumers);
      shared.keys.initialize(1, Block::kConsumers);
      shared.values.initialize(1, Block::kConsumers);
      shared.landed.initialize(1);
    });
    auto producer = [&](int warp) {
      if (warp == 0) produce(shared);
    };
    Block::take_roles(producer, [&](int group) { consume(shared, group); });
  }

  DEVICE KeyHead<C> head_of(RowTile rows) const { return KeyHead<C>::for_query_head(problem, rows.batch, rows.head); }

  DEVICE void produce(Shared& shared) const {
    TileLoader loader{shared.landed, problem.has_garbage};
    uint32 use = 0, tile_use = 0;
    for (uint32 ticket = blockIdx.x; ticket < schedule.heads * schedule.tiles; ++tile_use) {
      uint32 batch, rank;
      schedule.locate(ticket, batch, rank);
      const uint32 heads = problem.key_heads * C::kGroup;
      if (shares_bias) {  // The sequences of a head go together, and find its bias in L2.
        const uint32 sequence = take_coordinate(batch, schedule.heads / heads);
        batch += sequence * heads;
      }
      const int query_head = take_coordinate(batch, heads);
      const RowTile rows{int(batch), query_head, int(schedule.tiles - 1 - rank) * kRows};  // Later rows see more keys.
      const KeyHead<C> head = head_of(rows);
      KeyWalk<C, kRows, kKeys, 1> walk(head, {rows.first, rows.head});

      // Rows past a length are masked whole, so their garbage goes nowhere.
      shared.queries.wait_free(tile_use);
      const int query_stage = shared.queries.stage(tile_use);
      loader.load(shared.query[query_stage], query, {rows.batch, rows.head, rows.first},
                  shared.queries.full[query_stage]);

      // Rows that see no key take one step too, in which everything is masked.
      for (bool opens = true; opens || !walk.done(); opens = false, ++use) {
        const int first_key = walk.done() ? 0 : walk.first_key(), stage = shared.keys.stage(use);
        const bool masked = walk.done() || walk.is_masked();
        prefetch_bias<kRows, kKeys>(head, {rows.first, rows.head}, first_key);
        walk.advance();
        shared.keys.wait_free(use);
        const int flags = opens * Step::kOpens | walk.done() * Step::kCloses | masked * Step::kMasked;
        if (lane_index() == 0) shared.step[stage] = {rows, first_key | flags};
        loader.load(shared.key[stage], key, {rows.batch, head.index, first_key}, shared.keys.full[stage]);
        if (opens) ticket = gridDim.x + take_ticket(tickets);
        shared.values.wait_free(use);
        loader.load(shared.value[stage], value, {rows.batch, head.index, first_key, head.visibility.keys_in_use()},
                    shared.values.full[stage]);
      }
    }
    if (lane_index() == 0) {
      shared.keys.wait_free(use);
      shared.step[shared.keys.stage(use)].key_and_flags = Step::kStop;
      shared.keys.full[shared.keys.stage(use)].arrive();
    }
  }

  DEVICE void consume(Shared& shared, int group) const {
    const Turns turns(group);
    Scores scores;
    PackedTile<T, kKeys> weights;
    Sums sums{};
    uint32 use = 0, tile_use = 0;

    auto queries = [&](uint32 use) -> auto& { return shared.query[shared.queries.stage(use)]; };
    auto keys = [&](uint32 use) -> auto& { return shared.key[shared.keys.stage(use)]; };
    auto values = [&](uint32 use) -> auto& { return shared.value[shared.values.stage(use)]; };
    auto release_keys = [&](const Step& step) {
      shared.keys.release(use);
      if (step.is(Step::kCloses)) shared.queries.release(tile_use);
      tile_use += step.is(Step::kCloses);
    };
    auto await_step = [&](uint32 use) {
      shared.keys.wait_full(use);
      Step step = shared.step[shared.keys.stage(use)];
      step.key_and_flags = __shfl_sync(kAllLanes, step.key_and_flags, 0);  // tells the compiler that it is uniform
      if (C::kStagesBias && !step.is(Step::kStop)) bias_of(shared, step).start();
      return step;
    };

    const Step first_step = await_step(0);
    shared.queries.wait_full(0);
    RowTile rows = first_step.rows;
    Softmax softmax = open(rows);
    turns.take();
    start_dot_rows(scores, queries(tile_use), group * kGroupRows, keys(use));
    turns.pass();
    absorb<0>(shared, softmax, scores, first_step, release_keys);
    weights.pack(scores);

    for (Step step = await_step(++use); !step.is(Step::kStop);) {
      if (step.is(Step::kOpens)) shared.queries.wait_full(tile_use);
      turns.take();
      start_dot_rows(scores, queries(tile_use), group * kGroupRows, keys(use));
      shared.values.wait_full(use - 1);
      start_add_product(sums, weights, values(use - 1));
      turns.pass();

      typename Sums::PerRow normalizers{};
      if (step.is(Step::kOpens)) {
        normalizers = close(softmax, rows);
        softmax = open(step.rows);
      }
      const auto shrink = absorb<1>(shared, softmax, scores, step, release_keys);
      pin(scores);

      // This wait is a loop, which keeps ptxas from hoisting the next one above the exponentials.
      const Step next = await_step(use + 1);
      finish_products<0>(sums, weights);
      shared.values.release(use - 1);
      if (step.is(Step::kOpens)) {
        write(shared, sums, normalizers, rows);
        rows = step.rows;
        sums = {};
      } else {
        shrink.apply_to(sums);
      }
      weights.pack(scores);
      step = next;
      ++use;
    }

    shared.values.wait_full(use - 1);
    start_add_product(sums, weights, values(use - 1));
    const auto normalizers = close(softmax, rows);
    finish_products<0>(sums, weights);
    write(shared, sums, normalizers, rows);
    turns.end();
  }

  DEVICE Softmax open(RowTile rows) const { return Softmax(head_of(rows).rate()); }

  DEVICE Bias bias_of(Shared& shared, const Step& step) const {
    const RowTile rows = step.rows;
    const Pair corner{rows.head, rows.first + 16 * warp_index(), step.first_key(), problem.queries - 1,
                      problem.keys - 1};
    return {&view_as<char>(&shared.bias[warp_index()]), problem.bias[rows.batch], corner};
  }

  // Waits for the scores, which were started before kLater other products, and turns them into weights.
  template <int kLater, typename Release>
  DEVICE auto absorb(Shared& shared, Softmax& softmax, Scores& scores, const Step& step, Release release_keys) const {
    const KeyHead<C> head = head_of(step.rows);
    const Rows<1> rows{step.rows.first, step.rows.head};
    const auto pairs = pairs_of<Scores, false>(head, rows, step.first_key(), 16 * warp_index(), step.is(Step::kMasked));
    finish_products<kLater>(scores);
    release_keys(step);
    pairs.to_logits(scores, staged_or_loaded<C>(bias_of(shared, step), pairs));
    const auto shrink = softmax.absorb(scores, step.first_key());
    pairs.drop(scores);
    return shrink;
  }

  DEVICE typename Sums::PerRow close(const Softmax& softmax, RowTile rows) const {
    const KeyHead<C> head = head_of(rows);
    typename Sums::PerRow normalizers;
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      const FinishedRow finished = softmax.finish(slot, head.sink(rows.head));
      normalizers[slot] = finished.normalizer * problem.dropout_scale;
      const int query = rows.first + 16 * warp_index() + Scores::row_of(slot);
      if (query >= head.queries() || lane_index() % 4) continue;
      const int64 index = head.row_index(query, rows.head);
      view_as<RowStatistics>(statistics[rows.batch] + 2 * index) = finished.statistics;
      if (anchors) anchors[rows.batch][index] = finished.anchor;
    }
    return normalizers;
  }

  DEVICE void write(Shared& shared, Sums& sums, const typename Sums::PerRow& normalizers, RowTile rows) const {
    const Rows<1> mine{rows.first + 16 * warp_index(), rows.head};
    const auto memory = head_of(rows).template query_rows<C::kValueDim>(out[rows.batch], mine);
    sums.scale_rows(normalizers);
    UNROLL for (int slot = 0; slot < Sums::kSlots; ++slot) {
      using Low = Remainders<T, C::kValueDim>;
      if (const int row = Sums::row_of(slot); remainders && mine.query(row) < problem.queries) {
        Low::store(head_of(rows).template query_rows<Low::kWords>(remainders[rows.batch], mine)(row), sums, slot);
      }
    }
    write_rows(shared.staging[warp_index()], sums, memory(0), memory.stride, problem.queries - mine.first,
               C::kValueDim);
  }
};

}  // namespace oajax
