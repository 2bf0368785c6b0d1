// The producer of Hopper's forward kernels. One warp takes work items, walks their key tiles and loads them.
// To the consumers, all that is one stream of steps.
//
// A key tile comes in boxes of kBoxKeys, one for each lane. A box lies within one page, and is read only if some of its
// keys are in use. Padding in the others is masked in a key, but must be cleared in a value. A second warp does that,
// so that the first can go on to the next sequence while the last tile of this one lands.
#pragma once

#include "attention/hopper/bias.cuh"
#include "attention/hopper/tile_scheduler.cuh"
#include "attention/softmax/results.cuh"

namespace oajax {

// Without splits, one 16-byte load. Key tiles start a multiple of 64 after their document's first key, which
// leaves the low bits for flags.
struct alignas(16) Step {
  enum Flag { kOpens = 1, kCloses = 2, kMasked = 4, kStop = 8, kEmpty = 16, kMixesIds = 32 };
  int key_and_flags;
  RowTile tile;

  DEVICE int first_key() const { return tile.document.keys.first + (key_and_flags & -64); }
  DEVICE bool is(Flag flag) const { return key_and_flags & flag; }
};

template <typename C, bool kLoadsValues>
struct ForwardProducer {
  using T = typename C::Math;
  using Scheduler = TileScheduler<C>;
  static constexpr int kKeys = C::kKeys, kBoxKeys = C::kBoxKeys;
  static constexpr bool kHasSplits = C::kHasSplits;

  struct WithoutValues {
    SwizzledTile<T, C::kRows, C::kPaddedDim> query[C::kQueryStages];
    SwizzledTile<T, kKeys, C::kPaddedDim> key[C::kStages];

    DEVICE auto& values(int stage) { return key[stage]; }
  };
  struct WithValues : WithoutValues {
    SwizzledTile<T, kKeys, C::kPaddedValueDim> value[C::kStages];

    DEVICE auto& values(int stage) { return value[stage]; }
  };
  using Tiles = Select<kLoadsValues, WithValues, WithoutValues>;

  // A tile whose padding must be cleared.
  struct PaddedTile {
    int stage;  // -1 after the last
    Span valid;
  };

  struct Stream {
    Step steps[C::kStages];  // travel with the keys
    Pipeline<C::kQueryStages> queries;
    Pipeline<C::kStages> keys, values;
    PaddedTile padded;
    Pipeline<1> to_clear;  // full when that tile has landed
    typename Scheduler::Order order;

    DEVICE void initialize(int query_readers, int readers) {
      queries.initialize(1, query_readers);
      keys.initialize(1, readers);
      values.initialize(1, readers);
      to_clear.initialize(1, kWarpSize);
    }

    DEVICE auto& value_pipeline() { return kLoadsValues ? values : keys; }

    DEVICE Step await(uint32 state) {
      keys.wait_full(state);
      Step step = steps[keys.stage(state)];
      step.key_and_flags = __shfl_sync(kAllLanes, step.key_and_flags, 0);  // tells the compiler that it is uniform
      if (!kHasSplits) step.tile.split = 0;
      if (!C::kHasDocuments) step.tile.document = {};
      return step;
    }
  };

  Scheduler scheduler;
  TmaArray query, key, value;

  DEVICE void produce(int warp, const Problem<C>& problem, Tiles& tiles, Stream& stream) const {
    if (warp == 0) load(problem, tiles, stream);
    if (warp == 1 && clears(problem)) clear(tiles, stream);
  }

  // The step of a split that has no keys of its own would see those of another.
  template <typename Scores>
  static DEVICE void hide_if_empty(const Step& step, Scores& logits) {
    if (kHasSplits && step.is(Step::kEmpty)) logits.for_each([](float& logit, int, int) { logit = -kInfinity; });
  }

  // The 16 rows of a tile from `first` on.
  static DEVICE WarpRows<C::kPacked> warp_rows(const Problem<C>& problem, RowTile tile, int first) {
    const auto rows = Scheduler::rows_of(tile, first);
    const int count = C::kHasDocuments ? tile.document.rows.end - rows.first : rows.count_before(problem.queries);
    return {rows, Scheduler::kRows == C::kRows ? count : lesser(count, Scheduler::kRows - first), tile.split};
  }

 private:
  // After a document's last key, the next document counts as padding.
  static DEVICE bool clears(const Problem<C>& problem) { return problem.has_padding || C::kHasDocuments; }

  // A step's values get their stage a whole step after its keys. The walk to the next keys happens in that time.
  DEVICE void load(const Problem<C>& problem, Tiles& tiles, Stream& stream) const {
    const int my_box = lane_index() % (kKeys / kBoxKeys) * kBoxKeys;
    uint32 state = 0, query_state = 0, clear_state = 0;
    auto start = [&](auto& keys, const TmaArray& array, RowBox box, Barrier& landed) {
      if (lane_index() == 0) landed.arrive_expecting(sizeof(keys));
      __syncwarp();
      if (lane_index() < kKeys / kBoxKeys) start_rows(keys, my_box, array, box, landed);
    };
    auto values_land_at = [&](int stage, Span valid) -> Barrier& {
      auto is_within_a_box = [](int edge) { return edge > 0 && edge < kKeys && edge % kBoxKeys; };
      if (!clears(problem) || !(is_within_a_box(valid.first) || is_within_a_box(valid.end))) {
        return stream.value_pipeline().full[stage];
      }
      stream.to_clear.wait_free(clear_state++);
      __syncwarp();
      if (lane_index() == 0) stream.padded = {stage, valid};
      return stream.to_clear.full[0];
    };
    RowBox box{};  // this lane's of the latest step, with the keys of its tile that are in use
    auto load_latest_values = [&] {
      if (!kLoadsValues || state == 0) return;
      const int stage = stream.values.stage(state - 1);
      stream.values.wait_free(state - 1);
      __syncwarp();
      start(tiles.values(stage), value, box, values_land_at(stage, box.valid));
    };

    auto load_tile = [&](const RowTile& tile) INLINED {
      const KeyHead<C> head = scheduler.head_of(problem, tile);
      const int splits = scheduler.splits.count(head.visibility), origin = head.visibility.first_key;
      if (tile.split >= splits) return;
      KeyWalk<C, Scheduler::kRows, kKeys, C::kPacked> walk(head, scheduler.rows_of(tile), tile.split, splits);
      auto look_up_page = [&] { return walk.done() ? 0 : head.page_of(walk.first_key() + my_box); };
      int page = look_up_page();

      // Rows that see no key take one step too, in which everything is masked.
      for (bool opens = true; opens || !walk.done(); opens = false, ++state) {
        const int first_key = walk.done() ? origin : walk.first_key(), stage = stream.keys.stage(state);
        const int hiding = walk.done() ? Step::kMasked | Step::kEmpty : walk.is_masked() * Step::kMasked;
        const Span used = walk.done() ? Span{0, 0} : head.visibility.keys_in_use();
        const int box_key = first_key + my_box;
        const bool is_read = box_key < used.end && box_key + kBoxKeys > used.first;
        const int box_row = is_read ? head.slot_of(box_key, page) : -kBoxKeys;  // Outside the array it is zeros.
        prefetch_bias<Scheduler::kRows, kKeys>(head, scheduler.rows_of(tile), first_key);
        const Span queries{tile.first_query, tile.first_query + Scheduler::kQueries};
        const bool mixes_ids = hiding && head.visibility.prefetch_ids_if_mixed(queries, {first_key, first_key + kKeys});
        walk.advance();
        page = look_up_page();  // A step early, so that the copies below need not wait for it.

        load_latest_values();
        if (opens) load_queries(tiles, stream, tile, query_state++);
        box = {tile.batch, head.index, box_row, {used.first - first_key, used.end - first_key}};
        stream.keys.wait_free(state);
        const int flags = opens * Step::kOpens | walk.done() * Step::kCloses | hiding | mixes_ids * Step::kMixesIds;
        if (lane_index() == 0) stream.steps[stage] = {first_key - origin | flags, tile};
        __syncwarp();
        start(tiles.key[stage], key, box, kLoadsValues ? stream.keys.full[stage] : values_land_at(stage, box.valid));
      }
    };
    // An early ticket may give a long item to the block that is busy the longest. But documents make items short, and
    // their lists are one more trip to memory.
    const uint32 tickets = scheduler.ticket_count(problem, stream.order);
    for (uint32 ticket = blockIdx.x, next; ticket < tickets; ticket = __shfl_sync(kAllLanes, next, 0)) {
      if constexpr (C::kHasDocuments) next = scheduler.ticket_after(ticket);
      scheduler.for_each_tile(scheduler.locate(problem, stream.order, ticket), load_tile);
      if constexpr (!C::kHasDocuments) next = scheduler.ticket_after(ticket);
    }
    load_latest_values();
    __syncwarp();
    if (lane_index() != 0) return;
    stream.keys.wait_free(state);
    stream.steps[stream.keys.stage(state)].key_and_flags = Step::kStop;
    stream.keys.full.send(state);
    if (!clears(problem)) return;
    stream.to_clear.wait_free(clear_state);
    stream.padded.stage = -1;
    stream.to_clear.full.send(clear_state);
  }

  static DEVICE void clear(Tiles& tiles, Stream& stream) {
    for (uint32 state = 0;; ++state) {
      stream.to_clear.wait_full(state);
      const PaddedTile padded = stream.padded;
      if (padded.stage < 0) return;
      stream.to_clear.release(state);
      clear_and_publish(tiles.values(padded.stage), padded.valid, stream.value_pipeline().full[padded.stage]);
    }
  }

  // Rows past a length are masked whole, so their padding goes nowhere.
  DEVICE void load_queries(Tiles& tiles, Stream& stream, RowTile tile, uint32 state) const {
    const int stage = stream.queries.stage(state);
    stream.queries.wait_free(state);
    if (lane_index() != 0) return;
    Barrier& full = stream.queries.full[stage];
    full.arrive_expecting(Scheduler::kRows * C::kPaddedDim * sizeof(T));
    start_tile(tiles.query[stage], query, tile.batch, tile.first_head, tile.first_query, full);
  }
};

}  // namespace oajax
