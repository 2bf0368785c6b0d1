// dq, dk and dv on Hopper, with five products per tile and the same bits on every run. problem.cuh has the shapes.
//
// Blocks are persistent, and take tiles of 128 keys by ticket (backward_order.cuh). A producer warp streams
// the rows that see them. Two consumer warpgroups own 64 keys each, and keep their dk and dv in registers:
//
//   pᵀ from k qᵀ      dlogitsᵀ = pᵀ (v doutᵀ - delta)      dv += pᵀ dout      dk += dlogitsᵀ q
//
// They swap dlogits through shared memory, and each computes half of the tile's dlogits k. Two adder warps
// take turns to add that to the sums of dq (query_sums.cuh), so waiting for another block never stops the tensor cores.
//
// Each query head gets its own dk and dv, which the plan then sums over the group. If a block took the whole
// group, blocks would drift so far apart that a tile of rows left L2 between its uses.
#include "attention/hopper/backward_order.cuh"
#include "attention/hopper/query_sums.cuh"

namespace oajax {

template <typename C>
struct AttentionHopperBackward {
  using T = typename C::Math;
  using Sums = QuerySums<C>;
  static constexpr int kWarps = 8, kConsumers = kWarps * kWarpSize, kThreads = 3 * kGroupThreads, kStages = 2,
                       kAdders = 2;
  static constexpr int kRows = C::kRows, kKeys = 2 * kGroupRows, kDim = C::kPaddedDim;
  using Scores = WarpTile<16, kRows>;
  using Gradient = WarpTile<16, kDim>;

  struct Addition {
    int tile;  // of the sums; or kNoTile, or kStop
    int key_tile, predecessor;
  };
  static constexpr int kNoTile = -1, kStop = -2;

  struct Step {
    Addition addition;
    int batch, head, first_query;
    bool opens, closes, masked;
  };

  struct Shared {
    SwizzledTile<T, kKeys, kDim> key, value;
    SwizzledTile<T, kRows, kDim> query[kStages], dout[kStages];
    SwizzledTile<T, kKeys, kRows> dlogits[2];
    float dquery[C::kQueryBuffers][Sums::kTileSize];
    RowTerms terms[kStages][kRows];
    Step step[kStages];
    Addition addition[kAdders];
    Ring<1> keys;
    Ring<kStages> rows;
    Ring<kAdders> additions;
    Barrier swapped[2], landed;
  };

  Problem<C> problem;
  BackwardOrder order;
  BoxedArray query, key, value, dout;
  const TensorMap* row_terms;  // [batch K, T, G, 4]
  Batched<T> dkey, dvalue;     // [S, N, H] and [S, N, Hv]
  float* query_sums;
  int* flags;
  uint32* tickets;

  DEVICE void run(Shared& shared) const {
    if (threadIdx.x == 0) {
      shared.keys.initialize(2, kConsumers), shared.rows.initialize(3, kConsumers),
          shared.additions.initialize(kConsumers, 1);
      shared.swapped[0].initialize(kConsumers), shared.swapped[1].initialize(kConsumers), shared.landed.initialize(1);
      fence_async_shared();
    }
    __syncthreads();
    if (const int group = warpgroup_index(); group == 2) {
      give_up_registers<40>();
      const int role = warp_index() - kWarps;
      if (role == kAdders) produce(shared);
      if (role < kAdders && lane_index() == 0) add_in_order(shared, role);
    } else {
      claim_registers<232>();
      consume(shared, group);
    }
  }

  DEVICE void produce(Shared& shared) const {
    TileLoader loader{shared.landed, problem.masking.query_length || problem.masking.key_length};
    uint32 use = 0;
    for (uint32 ticket, tile_use = 0; (ticket = take_ticket(tickets)) < order.heads * order.tiles; ++tile_use) {
      const KeyTile keys = order.locate(ticket);
      const int member = keys.flat_head % C::kGroup, flat_key_head = keys.flat_head / C::kGroup;
      const KeyHead<C> head(problem, flat_key_head);
      const int batch = head.batch, query_head = head.index * C::kGroup + member, first_key = keys.index * kKeys;
      const int first_sums = keys.flat_head * ceil_div(head.queries(), kRows);
      OrderedRowWalk<C, kRows, kKeys> walk(head, keys);

      // Keys that no row sees take one step too, in which everything is masked.
      for (bool opens = true; opens || walk.tile >= 0; opens = false, ++use) {
        const int first = greater(walk.tile, 0) * kRows, stage = shared.rows.stage(use);
        const bool masked =
            !head.visibility.sees_all({first, lesser(first + kRows, head.queries())}, {first_key, first_key + kKeys});
        Addition addition{kNoTile, keys.index};
        if (walk.tile >= 0) {
          addition = {first_sums + walk.tile, keys.index, walk.predecessor()};
          walk.advance();
        }

        Barrier& full = shared.rows.full[stage];
        shared.rows.wait_free(use);
        if (lane_index() == 0) {
          shared.step[stage] = {addition, batch, query_head, first, opens, walk.tile < 0, masked};
          full.arrive_expecting(sizeof(shared.terms[0]));
          load_box(shared.terms[stage], row_terms, 0, member, first, flat_key_head, full);
        }
        const RowBox rows{batch, query_head, first, head.visibility.queries - first};
        loader.load(shared.query[stage], query, rows, full);
        loader.load(shared.dout[stage], dout, rows, full);
        if (opens) {
          const RowBox own{batch, head.index, first_key, head.visibility.keys - first_key};
          shared.keys.wait_free(tile_use);
          loader.load(shared.key, key, own, shared.keys.full[0]);
          loader.load(shared.value, value, own, shared.keys.full[0]);
        }
      }
    }
    if (lane_index() == 0) {
      shared.rows.wait_free(use);
      shared.step[shared.rows.stage(use)].addition.tile = kStop;
      for (int arrival = 0; arrival < 3; ++arrival) shared.rows.full[shared.rows.stage(use)].arrive();
    }
  }

  DEVICE void consume(Shared& shared, int group) const {
    const Turns turns(group);
    Gradient key_sums{}, value_sums{};
    uint32 use = 0;
    for (uint32 tile_use = 0;; ++use) {
      const int stage = shared.rows.stage(use);
      const Step& step = shared.step[stage];
      shared.rows.wait_full(use);
      if (step.addition.tile == kStop) break;
      if (step.opens) shared.keys.wait_full(tile_use);

      Scores weights, dlogits;
      start_dot_rows(weights, shared.key, group * kGroupRows, shared.query[stage]);
      start_dot_rows(dlogits, shared.value, group * kGroupRows, shared.dout[stage]);
      differentiate(weights, dlogits, step, shared.terms[stage]);

      PackedTile<T, kRows> packed_weights, packed_dlogits;
      packed_weights.pack(weights), packed_dlogits.pack(dlogits);
      packed_dlogits.store(shared.dlogits[use % 2], 16 * warp_index());
      signal(shared.swapped[use % 2]);

      typename Sums::Part dquery;
      turns.take();
      start_add_product(value_sums, packed_weights, shared.dout[stage]);
      start_add_product(key_sums, packed_dlogits, shared.query[stage]);
      shared.swapped[use % 2].wait(use / 2 % 2);
      start_dot_columns(dquery, shared.dlogits[use % 2], Sums::row_panel(group), shared.key, Sums::column_panel(group));
      turns.pass();

      const Step kept = step;
      finish_products<1>(value_sums, key_sums, packed_weights, packed_dlogits);
      shared.rows.release(use);
      finish_products<0>(dquery);
      if (kept.closes) shared.keys.release(tile_use++);
      hand_over(shared, use, kept.addition, [&](float* buffer) { Sums::store(buffer, dquery); });

      if (kept.closes) {
        // Both warpgroups have finished with the other buffer of dlogits.
        auto& staging = view_as<WarpStaging<T>>(shared.dlogits[(use + 1) % 2].panels[0][16 * warp_index()]);
        write(staging, key_sums, value_sums, kept);
        key_sums = {}, value_sums = {};
      }
    }
    for (int adder = 0; adder < kAdders; ++adder) {
      shared.additions.wait_free(use + adder);
      if (threadIdx.x == 0) shared.addition[shared.additions.stage(use + adder)].tile = kStop;
      signal(shared.additions.full[shared.additions.stage(use + adder)]);
    }
    turns.end();
  }

  // From the two products in flight to pᵀ and dlogitsᵀ. The exponentials overlap the second.
  DEVICE void differentiate(Scores& weights, Scores& dlogits, const Step& step, const RowTerms* terms) const {
    const KeyHead<C> head(problem, step.batch, uint32(step.head) / C::kGroup);
    const int first_key = step.addition.key_tile * kKeys + 16 * warp_index();
    auto subtract_delta = [&] {
      finish_products<0>(dlogits);
      dlogits.for_each([&](float& dp, int, int row) { dp -= terms[row].delta; });
    };
    finish_products<1>(weights);
    if (problem.has_softcap) subtract_delta();
    head.to_logits(weights, weights, dlogits, Rows<1>{step.first_query, step.head}, step.masked,
                   [&](int slot, int row) { return RowAndKey{row, first_key + Scores::row_of(slot)}; });
    weights.for_each([&](float& p, int, int row) { p = terms[row].statistics.probability(p, head.rate()); });
    pin(weights);
    if (!problem.has_softcap) subtract_delta();
    dlogits.zip(weights, [](float& d, float p, int, int) { d *= p; });
  }

  // Publishes this thread's stores to shared memory.
  static DEVICE void signal(Barrier& barrier) {
    fence_async_shared();
    barrier.arrive();
  }

  template <typename Fill>
  static DEVICE void hand_over(Shared& shared, uint32 use, Addition addition, Fill fill) {
    shared.additions.wait_free(use + kAdders - C::kQueryBuffers);
    fill(shared.dquery[use % C::kQueryBuffers]);
    if (threadIdx.x == 0) shared.addition[shared.additions.stage(use)] = addition;
    signal(shared.additions.full[shared.additions.stage(use)]);
  }

  DEVICE void add_in_order(Shared& shared, int adder) const {
    for (uint32 use = adder;; use += kAdders) {
      shared.additions.wait_full(use);
      const Addition addition = shared.addition[adder];
      if (addition.tile == kStop) return;
      if (addition.tile != kNoTile) {
        const bool is_first = addition.predecessor < 0;
        if (!is_first) wait_until_equal(flags + addition.tile, addition.predecessor + 1);
        fence_async_global();
        store_bulk(query_sums + int64(addition.tile) * Sums::kTileSize, shared.dquery[use % C::kQueryBuffers],
                   sizeof(shared.dquery[0]), !is_first);
        wait_bulk_read();
      }
      shared.additions.release(use);
      if (addition.tile != kNoTile) {
        wait_bulk_written();
        fence_async_global();
        publish(flags + addition.tile, addition.key_tile + 1);
      }
    }
  }

  DEVICE void write(WarpStaging<T>& staging, Gradient& key_sums, const Gradient& value_sums, const Step& step) const {
    const KeyHead<C> head(problem, step.batch, uint32(step.head) / C::kGroup);
    const Rows<1> mine{step.addition.key_tile * kKeys + 16 * warp_index(), step.head};
    const auto keys = head.template query_rows<C::kHeadDim>(dkey[step.batch], mine);
    const auto values = head.template query_rows<C::kValueDim>(dvalue[step.batch], mine);
    key_sums.for_each([&](float& sum, int, int) { sum *= head.scale; });
    write_rows(staging, key_sums, keys(0), keys.stride, head.keys() - mine.first, C::kHeadDim);
    write_rows(staging, value_sums, values(0), values.stride, head.keys() - mine.first, C::kValueDim);
  }
};

}  // namespace oajax
