// The forward pass on a latent cache, where a value is the first columns of its key, and is too wide for the registers
// of one warpgroup. producer.cuh loads each tile of keys once.
//
// Both warpgroups own the same 64 rows, and half of the columns each. The leader computes the weights, and hands them
// to the follower. Only two tiles fit in shared memory, so a step is finished before the next begins: the tile that it
// frees then has a whole step in which to arrive.
#include "attention/hopper/producer.cuh"

namespace oajax {

template <typename C>
struct AttentionHopperForwardLatent {
  using T = typename C::Math;
  using Block = WarpSpecialized<56>;
  using Producer = ForwardProducer<C, false>;
  static constexpr int kThreads = Block::kThreads, kKeys = C::kKeys, kHalf = C::kPaddedValueDim / 2;
  using Scores = WarpTile<16, kKeys>;
  using PerRow = typename Scores::PerRow;
  using Weights = PackedTile<T, kKeys>;
  using Accumulator = WarpTile<16, kHalf>;

  // What the accumulator needs from one step. Each thread hands it to the thread that has the same place in the
  // follower.
  struct Update {
    Weights weights;
    Shrink<Scores::kSlots> shrink;
    PerRow normalizers;  // in the last step of an item
  };

  struct Shared {
    typename Producer::Tiles tiles;
    Words<16> weights[kKeys / 16][kWarpgroupThreads];
    Words<16> factors[kWarpgroupThreads];
    typename Producer::Stream stream;
    Pipeline<1> updates;
  };

  Problem<C> problem;
  Producer producer;
  Results<C> results;

  DEVICE void run(Shared& shared) const {
    producer.scheduler.set_up(problem, shared.stream.order);
    Block::set_up_barriers([&] {
      shared.stream.initialize(kWarpgroupThreads, Block::kConsumers);
      shared.updates.initialize(kWarpgroupThreads, kWarpgroupThreads);
    });
    auto produce = [&](int warp) INLINED { producer.produce(warp, problem, shared.tiles, shared.stream); };
    Block::take_roles(produce, [&](int warpgroup) INLINED { warpgroup == 0 ? lead(shared) : follow(shared); });
  }

  DEVICE void lead(Shared& shared) const {
    auto& stream = shared.stream;
    uint32 state = 0, query_state = 0;
    for (Step step = stream.await(0); !step.is(Step::kStop); ++query_state) {
      const KeyHead<C> head = producer.scheduler.head_of(problem, step.tile);
      const auto mine = producer.warp_rows(problem, step.tile, first_row_of_warp());
      OnlineSoftmax<Scores, false> softmax(head.rate());
      Accumulator acc{};
      stream.queries.wait_full(query_state);
      for (bool is_open = true; is_open; step = stream.await(++state)) {
        is_open = !step.is(Step::kCloses);
        Scores scores;
        start_dot_rows(scores, shared.tiles.query[0], 0, shared.tiles.key[stream.keys.stage(state)]);
        const auto pairs = pairs_of<Scores, false>(head, mine.rows, step.first_key(), 0, step.is(Step::kMasked));
        finish_products<0>(scores);
        if (!is_open) stream.queries.release(query_state);
        pairs.to_logits(scores, load_bias(pairs));
        producer.hide_if_empty(step, scores);

        Update update{{}, softmax.absorb(scores, step.first_key())};
        update.weights.pack(scores);
        if (!is_open) update.normalizers = results.close(head, softmax, mine);
        send(shared, update, state);
        add(shared, acc, update, step, state, 0);
      }
    }
  }

  DEVICE void follow(Shared& shared) const {
    Accumulator acc{};
    uint32 state = 0;
    for (Step step = shared.stream.await(0); !step.is(Step::kStop); step = shared.stream.await(++state)) {
      Update update = receive(shared, state);
      add(shared, acc, update, step, state, kHalf);
      if (step.is(Step::kCloses)) acc = {};
    }
  }

  DEVICE void add(Shared& shared, Accumulator& acc, Update& update, const Step& step, uint32 state,
                  int first_column) const {
    const auto& keys = shared.tiles.key[shared.stream.keys.stage(state)];
    update.shrink.apply_to(acc);
    start_add_product(acc, update.weights, keys.template columns<kHalf>(first_column));
    finish_products<0>(acc, update.weights);
    shared.stream.keys.release(state);
    if (!step.is(Step::kCloses)) return;
    acc.scale_rows(update.normalizers);
    const auto mine = producer.warp_rows(problem, step.tile, first_row_of_warp());
    results.write_columns(producer.scheduler.head_of(problem, step.tile), acc, mine, first_column);
  }

  static DEVICE void send(Shared& shared, const Update& update, uint32 state) {
    const PerRow factors = update.shrink.is_needed ? update.shrink.factors : PerRow{1, 1};
    shared.updates.wait_free(state);
    UNROLL for (int k = 0; k < kKeys / 16; ++k) {
      const auto& pairs = update.weights.fragment[k].pair;
      store_words(&shared.weights[k][threadIdx.x], Words<16>{pairs[0], pairs[1], pairs[2], pairs[3]});
    }
    store_vector(&view_as<float>(&shared.factors[threadIdx.x]),
                 Floats<4>{factors[0], factors[1], update.normalizers[0], update.normalizers[1]});
    shared.updates.full.send(state);
  }

  static DEVICE Update receive(Shared& shared, uint32 state) {
    const int thread = threadIdx.x % kWarpgroupThreads;
    shared.updates.wait_full(state);
    const auto factors = load_vector<4>(&view_as<float>(&shared.factors[thread]));
    const bool shrinks = __any_sync(kAllLanes, factors[0] != 1 || factors[1] != 1);
    Update update{{}, {shrinks, {factors[0], factors[1]}}, {factors[2], factors[3]}};
    UNROLL for (int k = 0; k < kKeys / 16; ++k) {
      const Words<16> pairs = shared.weights[k][thread];
      UNROLL for (int i = 0; i < 4; ++i) update.weights.fragment[k].pair[i] = pairs.word[i];
    }
    shared.updates.release(state);
    return update;
  }
};

}  // namespace oajax
