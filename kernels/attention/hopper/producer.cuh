// The producer of Hopper's forward kernels. One warp takes items of work, walks their key tiles and loads them.
// To the consumers, all that is one stream of steps.
//
// A key tile comes in boxes of kBoxKeys, one for each lane. A box lies within one page, and is read only if some of its
// keys are in use. Garbage in the others is masked in a key, but must be cleared in a value. A second warp does that,
// so that the first can go on to the next sequence while the last tile of this one lands.
#pragma once

#include "attention/hopper/bias.cuh"
#include "attention/hopper/tile_scheduler.cuh"
#include "attention/softmax/results.cuh"

namespace oajax {

// Without splits, one 16-byte load. Key tiles start at multiples of 64, which leaves the low bits for flags.
struct alignas(16) Step {
  enum Flag { kOpens = 1, kCloses = 2, kMasked = 4, kStop = 8, kEmpty = 16, kMixesIds = 32 };
  int key_and_flags;
  RowTile tile;

  DEVICE int first_key() const { return key_and_flags & -64; }
  DEVICE bool is(Flag flag) const { return key_and_flags & flag; }
};

template <typename C, bool kLoadsValues>
struct Feed {
  using T = typename C::Math;
  using Items = Work<C>;
  static constexpr int kKeys = C::kKeys, kBoxKeys = C::kBoxKeys;
  static constexpr bool kSplits = !kSame<typename C::Out, T>;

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

  struct Cut {
    int stage;  // -1 after the last
    Span valid;
  };

  struct Stream {
    Step steps[C::kStages];  // travel with the keys
    Pipeline<C::kQueryStages> queries;
    Pipeline<C::kStages> keys, values;
    Cut cut;
    Pipeline<1> cuts;  // full when the cut tile has landed

    DEVICE void initialize(int query_readers, int readers) {
      queries.initialize(1, query_readers);
      keys.initialize(1, readers);
      values.initialize(1, readers);
      cuts.initialize(1, kWarpSize);
    }

    DEVICE auto& ring_of_values() { return kLoadsValues ? values : keys; }

    DEVICE Step await(uint32 use) {
      keys.wait_full(use);
      Step step = steps[keys.stage(use)];
      step.key_and_flags = __shfl_sync(kAllLanes, step.key_and_flags, 0);  // tells the compiler that it is uniform
      if (!kSplits) step.tile.split = 0;
      return step;
    }
  };

  Items work;
  TmaArray query, key, value;

  DEVICE void produce(int warp, const Problem<C>& problem, Tiles& tiles, Stream& stream) const {
    if (warp == 0) load(problem, tiles, stream);
    if (warp == 1 && problem.has_padding) clear(tiles, stream);
  }

  // The step of a split that has no keys of its own would see those of another.
  template <typename Scores>
  static DEVICE void hide_if_empty(const Step& step, Scores& logits) {
    if (kSplits && step.is(Step::kEmpty)) logits.for_each([](float& logit, int, int) { logit = -kInfinity; });
  }

  // The 16 rows of a tile from `first` on.
  static DEVICE WarpRows<C::kPacked> warp_rows(const Problem<C>& problem, RowTile tile, int first) {
    const auto rows = Items::rows_of(tile, first);
    const int count = rows.count_before(problem.queries);
    return {rows, Items::kRows == C::kRows ? count : lesser(count, Items::kRows - first), tile.split};
  }

 private:
  // A step's values get their stage a whole step after its keys. The walk to the next keys happens in that time.
  DEVICE void load(const Problem<C>& problem, Tiles& tiles, Stream& stream) const {
    const int my_box = lane_index() % (kKeys / kBoxKeys) * kBoxKeys;
    uint32 use = 0, tile_use = 0, cut_use = 0;
    auto start = [&](auto& keys, const TmaArray& array, RowBox box, Barrier& landed) {
      if (lane_index() == 0) landed.arrive_expecting(sizeof(keys));
      __syncwarp();
      if (lane_index() < kKeys / kBoxKeys) start_rows(keys, my_box, array, box, landed);
    };
    auto values_land_at = [&](int stage, Span valid) -> Barrier& {
      auto cuts_a_box = [](int edge) { return edge > 0 && edge < kKeys && edge % kBoxKeys; };
      if (!problem.has_padding || !(cuts_a_box(valid.first) || cuts_a_box(valid.end))) {
        return stream.ring_of_values().full[stage];
      }
      stream.cuts.wait_free(cut_use++);
      __syncwarp();
      if (lane_index() == 0) stream.cut = {stage, valid};
      return stream.cuts.full[0];
    };
    RowBox box{};  // this lane's of the latest step, with the keys of its tile that are in use
    auto load_latest_values = [&] {
      if (!kLoadsValues || use == 0) return;
      const int stage = stream.values.stage(use - 1);
      stream.values.wait_free(use - 1);
      __syncwarp();
      start(tiles.values(stage), value, box, values_land_at(stage, box.valid));
    };

    const uint32 tickets = work.ticket_count();
    for (uint32 ticket = blockIdx.x; ticket < tickets;) {
      const RowTile tile = work.locate(problem, work.item_of(ticket));
      const KeyHead<C> head = work.head_of(problem, tile);
      const int splits = work.splits.count(head.visibility);
      if (tile.split >= splits) {
        ticket = work.next_ticket();
        continue;
      }
      KeyWalk<C, Items::kRows, kKeys, C::kPacked> walk(head, work.rows_of(tile), tile.split, splits);
      auto look_up_page = [&] { return walk.done() ? 0 : head.page_of(walk.first_key() + my_box); };
      int page = look_up_page();

      // Rows that see no key take one step too, in which everything is masked.
      for (bool opens = true; opens || !walk.done(); opens = false, ++use) {
        const int first_key = walk.done() ? 0 : walk.first_key(), stage = stream.keys.stage(use);
        const int hiding = walk.done() ? Step::kMasked | Step::kEmpty : walk.is_masked() * Step::kMasked;
        const Span used = walk.done() ? Span{0, 0} : head.visibility.keys_in_use();
        const int box_key = first_key + my_box;
        const bool is_read = box_key < used.end && box_key + kBoxKeys > used.first;
        const int box_row = is_read ? head.slot_of(box_key, page) : -kBoxKeys;  // Outside the array it is zeros.
        prefetch_bias<Items::kRows, kKeys>(head, work.rows_of(tile), first_key);
        const Span queries{tile.first_query, tile.first_query + Items::kQueries};
        const bool mixes_ids = hiding && head.visibility.prefetch_ids_if_mixed(queries, {first_key, first_key + kKeys});
        walk.advance();
        page = look_up_page();  // A step early, so that the copies below need not wait for it.

        load_latest_values();
        if (opens) load_queries(tiles, stream, tile, tile_use++);
        box = {tile.batch, head.index, box_row, {used.first - first_key, used.end - first_key}};
        stream.keys.wait_free(use);
        const int flags = opens * Step::kOpens | walk.done() * Step::kCloses | hiding | mixes_ids * Step::kMixesIds;
        if (lane_index() == 0) stream.steps[stage] = {first_key | flags, tile};
        __syncwarp();
        start(tiles.key[stage], key, box, kLoadsValues ? stream.keys.full[stage] : values_land_at(stage, box.valid));
        if (opens) ticket = work.next_ticket();
      }
    }
    load_latest_values();
    __syncwarp();
    if (lane_index() != 0) return;
    stream.keys.wait_free(use);
    stream.steps[stream.keys.stage(use)].key_and_flags = Step::kStop;
    stream.keys.full.send(use);
    if (!problem.has_padding) return;
    stream.cuts.wait_free(cut_use);
    stream.cut.stage = -1;
    stream.cuts.full.send(cut_use);
  }

  static DEVICE void clear(Tiles& tiles, Stream& stream) {
    for (uint32 use = 0;; ++use) {
      stream.cuts.wait_full(use);
      const Cut cut = stream.cut;
      if (cut.stage < 0) return;
      stream.cuts.release(use);
      clear_and_publish(tiles.values(cut.stage), cut.valid, stream.ring_of_values().full[cut.stage]);
    }
  }

  // Rows past a length are masked whole, so their padding goes nowhere.
  DEVICE void load_queries(Tiles& tiles, Stream& stream, RowTile tile, uint32 use) const {
    const int stage = stream.queries.stage(use);
    stream.queries.wait_free(use);
    if (lane_index() != 0) return;
    Barrier& full = stream.queries.full[stage];
    full.arrive_expecting(Items::kRows * C::kPaddedDim * sizeof(T));
    start_tile(tiles.query[stage], query, tile.batch, tile.first_head, tile.first_query, full);
  }
};

}  // namespace oajax
