// out = softmax(logits(q kᵀ)) v on Hopper, with the row statistics. problem.cuh has the shapes.
//
// Blocks are persistent, and producer.cuh sends them a stream of steps. Each consumer warpgroup owns 64 rows; in
// decoding there is only one. A step starts the next q kᵀ and the last p v together, and computes exponentials while
// those run. The end of a row tile therefore leaves no gap on the tensor cores.
#include "attention/hopper/producer.cuh"

namespace oajax {

template <typename C>
struct AttentionHopperForward {
  using T = typename C::Math;
  static constexpr int kWarpgroups = C::kRows / kWarpgroupRows, kKeys = C::kKeys;
  using Block = WarpSpecialized<56, kWarpgroups>;
  using Producer = ForwardProducer<C, true>;
  static constexpr int kThreads = Block::kThreads;
  using Scores = WarpTile<16, kKeys>;
  using Accumulator = WarpTile<16, round_up(C::kValueDim, 32)>;
  using Softmax = OnlineSoftmax<Scores, C::kFindsAnchors>;
  static constexpr int kBiasBytes = 16 * kKeys * sizeof(typename C::Bias);  // of a warp
  using Bias = StagedBias<C, false, kKeys / 16, kBiasBytes / 2048, 2048>;
  // If it knows that the accumulator was cleared, ptxas serialises the GEMMs on an odd number of fragments, and spills
  // beside the widest accumulator.
  static constexpr bool kPinsZeros = ceil_div(C::kValueDim, 16) % 2 || (kWarpgroups > 1 && C::kValueDim > 192);

  struct Shared {
    typename Producer::Tiles tiles;
    Select<C::kStagesOut, WarpStaging<T>, Nothing> staging[Block::kWarps];
    Select<C::kStagesBias, Words<kBiasBytes>, Nothing> bias[Block::kWarps];
    typename Producer::Stream stream;
  };

  Problem<C> problem;
  Producer producer;
  Results<C> results;

  DEVICE void run(Shared& shared) const {
    producer.scheduler.set_up(problem, shared.stream.order);
    Block::set_up_barriers([&] { shared.stream.initialize(Block::kConsumers, Block::kConsumers); });
    auto produce = [&](int warp) INLINED { producer.produce(warp, problem, shared.tiles, shared.stream); };
    Block::take_roles(produce, [&](int warpgroup) INLINED { consume(shared, warpgroup); });
  }

  DEVICE KeyHead<C> head_of(RowTile tile) const { return producer.scheduler.head_of(problem, tile); }
  DEVICE auto my_rows(RowTile tile) const { return producer.warp_rows(problem, tile, 16 * warp_index()); }

  // Where a warpgroup is in the stream.
  struct Progress {
    uint32 state = 0, query_state = 0;

    DEVICE void release_keys(typename Producer::Stream& stream, const Step& step) {
      stream.keys.release(state);
      if (step.is(Step::kCloses)) stream.queries.release(query_state);
      query_state += step.is(Step::kCloses);
    }
  };

  DEVICE void consume(Shared& shared, int warpgroup) const {
    Progress progress;
    Step step = await_step(shared, 0);
    if (step.is(Step::kStop)) return;
    const PingPong<kWarpgroups> ping_pong(warpgroup);
    do {
      step =
          is_idle(step, warpgroup) ? skip(shared, ping_pong, progress, step) : work(shared, ping_pong, progress, step);
    } while (C::kMayIdle && !step.is(Step::kStop));
    ping_pong.end();
  }

  DEVICE Step await_step(Shared& shared, uint32 state) const {
    const Step step = shared.stream.await(state);
    if (C::kStagesBias && !step.is(Step::kStop)) bias_of(shared, step).start();
    return step;
  }

  // Beside a prefill, the second warpgroup has no queries in a sequence that decodes. Its GEMMs would slow the first.
  DEVICE bool is_idle(const Step& step, int warpgroup) const {
    if (!C::kMayIdle || warpgroup == 0 || !step.is(Step::kOpens)) return false;
    const int rows = producer.scheduler.rows_of(step.tile).count_before(head_of(step.tile).visibility.queries);
    return __shfl_sync(kAllLanes, rows <= kWarpgroupRows, 0);
  }

  // Passes over one item, and returns the step after it.
  DEVICE Step skip(Shared& shared, const PingPong<kWarpgroups>& ping_pong, Progress& progress, Step step) const {
    Accumulator zeros{};
    write(shared, zeros, close(open(step.tile), step.tile), step.tile);
    for (bool is_open = true; is_open; step = await_step(shared, ++progress.state)) {
      is_open = !step.is(Step::kCloses);
      ping_pong.take();
      ping_pong.pass();
      progress.release_keys(shared.stream, step);
      shared.stream.values.wait_full(progress.state);
      shared.stream.values.release(progress.state);
    }
    return step;
  }

  // Up to the end of the stream or an item to skip, whose first step it returns.
  DEVICE Step work(Shared& shared, const PingPong<kWarpgroups>& ping_pong, Progress& progress,
                   const Step& first_step) const {
    auto& stream = shared.stream;
    const int warpgroup = ping_pong.warpgroup;
    uint32 &state = progress.state, &query_state = progress.query_state;
    Scores scores;
    PackedTile<T, kKeys> weights;
    Accumulator acc{};

    auto queries = [&](uint32 state) -> auto& { return shared.tiles.query[stream.queries.stage(state)]; };
    auto keys = [&](uint32 state) -> auto& { return shared.tiles.key[stream.keys.stage(state)]; };
    auto values = [&](uint32 state) -> auto& { return shared.tiles.value[stream.values.stage(state)]; };
    auto release_keys = [&](const Step& step) { progress.release_keys(stream, step); };

    stream.queries.wait_full(query_state);
    RowTile tile = first_step.tile;
    Softmax softmax = open(tile);
    ping_pong.take();
    start_dot_rows<C::kHeadDim>(scores, queries(query_state), warpgroup * kWarpgroupRows, keys(state));
    ping_pong.pass();
    absorb<0>(shared, softmax, scores, first_step, release_keys);
    weights.pack(scores);

    Step step = await_step(shared, ++state);
    while (!step.is(Step::kStop) && !is_idle(step, warpgroup)) {
      if (step.is(Step::kOpens)) stream.queries.wait_full(query_state);
      ping_pong.take();
      start_dot_rows<C::kHeadDim>(scores, queries(query_state), warpgroup * kWarpgroupRows, keys(state));
      stream.values.wait_full(state - 1);
      start_add_product(acc, weights, values(state - 1));
      ping_pong.pass();

      typename Accumulator::PerRow normalizers{};
      if (step.is(Step::kOpens)) {
        normalizers = close(softmax, tile);
        softmax = open(step.tile);
      }
      const auto shrink = absorb<1>(shared, softmax, scores, step, release_keys);
      pin(scores);

      // This wait is a loop, which keeps ptxas from hoisting the next one above the exponentials.
      const Step next = await_step(shared, state + 1);
      finish_products<0>(acc, weights);
      stream.values.release(state - 1);
      if (step.is(Step::kOpens)) {
        write(shared, acc, normalizers, tile);
        tile = step.tile;
        acc = {};
        if constexpr (kPinsZeros) pin(acc);
      } else {
        shrink.apply_to(acc);
      }
      weights.pack(scores);
      step = next;
      ++state;
    }

    stream.values.wait_full(state - 1);
    start_add_product(acc, weights, values(state - 1));
    const auto normalizers = close(softmax, tile);
    finish_products<0>(acc, weights);
    if (C::kMayIdle) stream.values.release(state - 1);
    write(shared, acc, normalizers, tile);
    return step;
  }

  DEVICE Softmax open(RowTile tile) const { return Softmax(head_of(tile).rate()); }

  DEVICE auto close(const Softmax& softmax, RowTile tile) const {
    return results.close(head_of(tile), softmax, my_rows(tile));
  }

  DEVICE Bias bias_of(Shared& shared, const Step& step) const {
    const RowTile tile = step.tile;
    const Pair corner{tile.first_head, tile.first_query + 16 * warp_index(), step.first_key(), problem.queries - 1,
                      problem.keys - 1};
    return {&view_as<char>(&shared.bias[warp_index()]), problem.bias[tile.batch], corner};
  }

  // Waits for the scores, which were started before kLater other GEMMs, and turns them into weights.
  template <int kLater, typename Release>
  DEVICE auto absorb(Shared& shared, Softmax& softmax, Scores& scores, const Step& step, Release release_keys) const {
    const KeyHead<C> head = head_of(step.tile);
    const auto rows = producer.scheduler.rows_of(step.tile);
    const auto pairs = pairs_of<Scores, false>(head, rows, step.first_key(), 16 * warp_index(), step.is(Step::kMasked),
                                               step.is(Step::kMixesIds));
    finish_products<kLater>(scores);
    release_keys(step);
    pairs.to_logits(scores, staged_or_loaded<C>(bias_of(shared, step), pairs));
    producer.hide_if_empty(step, scores);
    const auto shrink = softmax.absorb(scores, step.first_key());
    pairs.drop(scores);
    scores.scale(results.kGain);
    return shrink;
  }

  DEVICE void write(Shared& shared, Accumulator& acc, const typename Accumulator::PerRow& normalizers,
                    RowTile tile) const {
    const KeyHead<C> head = head_of(tile);
    const auto mine = my_rows(tile);
    acc.scale_rows(normalizers);
    results.write_remainders(head, acc, mine);
    if constexpr (C::kStagesOut) {
      write_rows<C::kValueDim>(shared.staging[warp_index()], acc, results.out_rows(head, mine.rows, 0), mine.count);
    } else {
      results.write_columns(head, acc, mine, 0);
    }
  }
};

}  // namespace oajax
