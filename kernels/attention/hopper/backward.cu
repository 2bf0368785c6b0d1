// dq, dk and dv on Hopper, with five GEMMs per tile and the same bits on every run. problem.cuh has the shapes.
//
// Blocks are persistent, and take tiles of 128 keys by ticket (backward_scheduler.cuh). A producer warp streams
// the rows that see them. Two consumer warpgroups own 64 keys each, and keep their dk and dv in registers:
//
//   pᵀ from k qᵀ      dlogitsᵀ = pᵀ (v doutᵀ - delta)      dv += pᵀ dout      dk += dlogitsᵀ q
//
// They swap dlogits through shared memory, and each computes half of the tile's dlogits k. Two adder warps
// take turns to add that to dq's accumulator (dq_accumulator.cuh), so waiting for another block never stops the tensor
// cores. One more warp rounds the tiles that are complete (postprocess.cuh), and the consumers help it at the end.
//
// Each query head gets its own dk and dv, which the plan then sums over the group. If a block took the whole
// group, blocks would drift so far apart that a tile of rows left L2 between its uses.
#include "attention/hopper/bias.cuh"
#include "attention/hopper/postprocess.cuh"
#include "attention/schedule/backward_scheduler.cuh"
#include "attention/softmax/column_terms.cuh"
#include "attention/softmax/drifts.cuh"
#include "attention/softmax/softmax_gradient.cuh"

namespace oajax {

template <typename C>
struct AttentionHopperBackward {
  using T = typename C::Math;
  using Dq = DqAccumulatorHalf<C>;
  using Block = WarpSpecialized<C::kProducerRegisters>;
  static constexpr int kThreads = Block::kThreads, kStages = 2, kAdders = 2, kDqStages = 3;
  static constexpr int kRows = C::kRows, kKeys = 2 * kWarpgroupRows, kDim = C::kPaddedDim;
  using Scores = WarpTile<16, kRows>;
  using KeyGradient = WarpTile<16, round_up(C::kHeadDim, 32)>;
  using ValueGradient = WarpTile<16, round_up(C::kValueDim, 32)>;
  using Corrections = typename Postprocess<C>::Corrections;
  using Bias = StagedBias<C, true, kRows / 16, kRows / kAtomColumns, kKeys * kAtomColumns * sizeof(T)>;
  using Drift = Drifts<Block::kWarps, kRows>;
  using Terms = ColumnTerms<kRows, C::kIsNarrowed>;

  struct Addition {
    int tile;  // of dq's accumulator; or kNoTile, or kStop
    int key_tile, predecessor;
  };
  static constexpr int kNoTile = -1, kStop = -2;

  // The GEMMs keep shared memory so busy that a load takes hundreds of cycles. So a step's flags are one word, which
  // is loaded a step ahead, and its Addition goes straight from the producer to the adders.
  enum Flag { kOpens = 1, kCloses = 2, kMasked = 4, kMixesIds = 8, kStops = 16 };
  struct alignas(16) Step {
    int batch, head, first_query, first_key;
  };
  static constexpr int kAdditions = 8;  // more than the steps by which the producer can be ahead of an adder

  struct Shared {
    SwizzledTile<T, kKeys, kDim> key, value;
    SwizzledTile<T, kRows, kDim> query[kStages], dout[kStages];
    SwizzledTile<T, kKeys, kRows> dlogits[2];
    Ones<T> ones;
    Dq dquery[kDqStages];
    Terms terms[kStages];
    Drift drifts[2];
    Corrections corrections;
    Step step[kStages];
    int flags[kStages];
    Addition addition[kAdditions];
    Pipeline<1> keys;
    Pipeline<kStages> rows;
    Pipeline<kDqStages> additions;
    Barrier swapped[2], landed;
  };

  Problem<C> problem;
  BackwardScheduler scheduler;
  TmaArray query, key, value, dout;
  const TensorMap* column_terms;                 // [batch N, row tiles, planes, kRows]
  Batched<typename C::DkvPartial> dkey, dvalue;  // in partials (backward_scheduler.cuh)
  float* dq_accumulator;
  int* semaphores;
  uint32* tickets;
  Postprocess<C> postprocess;

  DEVICE void run(Shared& shared) const {
    shared.ones.fill();
    fence_async_shared();
    Block::set_up_barriers([&] {
      shared.keys.initialize(2, Block::kConsumers);
      shared.rows.initialize(3, Block::kConsumers);
      shared.additions.initialize(kWarpgroupThreads, 1);
      for (Barrier& swapped : shared.swapped) swapped.initialize(Block::kConsumers);
      shared.landed.initialize(1);
    });
    auto run_producer = [&](int warp) INLINED {
      if (warp == kAdders) {
        produce(shared);
      } else if (warp > kAdders) {
        postprocess.run_beside_the_gemms(problem, scheduler, shared.corrections);
      } else if (lane_index() == 0) {
        add_in_order(shared, warp);
      }
    };
    Block::take_roles(run_producer, [&](int warpgroup) INLINED {
      consume(shared, warpgroup);
      postprocess.run_to_the_end(problem, scheduler, (&view_as<Corrections>(shared.dlogits))[warp_index()]);
    });
  }

  DEVICE void produce(Shared& shared) const {
    TileLoader loader{shared.landed, problem.has_padding};
    uint32 state = 0;
    for (uint32 ticket, key_state = 0; (ticket = take_ticket(tickets)) < scheduler.tickets();) {
      const KeyTile keys = scheduler.locate(ticket);
      if (scheduler.key_splits > 1 && keys.index * kKeys >= problem.keys) continue;
      const auto head = KeyHead<C>::template for_pack<1>(problem, keys.flat_head);
      const int batch = head.batch, query_head = head.visibility.heads.first, first_key = keys.index * kKeys;
      const int first_dq_tile = keys.flat_split * ceil_div(head.queries(), kRows);
      RowWalk<C, kRows, kKeys> walk(head, keys.index, keys.chain);

      // The keys have one buffer, which is free only after the last tile's last step. Until then they can get to L2.
      const RowBox own{batch, head.index, first_key, head.visibility.keys_in_use()};
      if (lane_index() == 0 && first_key < own.valid.end) {
        prefetch_rows<kDim>(key, own);
        prefetch_rows<kDim>(value, own);
      }

      // Keys that no row sees take one step too, in which everything is masked.
      for (bool opens = true; opens || !walk.done(); opens = false, ++state) {
        const int first = greater(walk.tile, keys.chain.row_tiles.first) * kRows, stage = shared.rows.stage(state);
        const bool masked = head.template is_masked<kRows, kKeys, true>(Rows<1>{first, query_head}, first_key);
        prefetch_bias<kRows, kKeys>(head, Rows<1>{first, query_head}, first_key);
        const bool mixes_ids =
            masked && head.visibility.prefetch_ids_if_mixed({first, first + kRows}, {first_key, first_key + kKeys});
        Addition addition{kNoTile, keys.index};
        if (!walk.done()) {
          addition = {first_dq_tile + walk.tile, keys.index, walk.predecessor()};
          walk.advance();
        }

        Barrier& full = shared.rows.full[stage];
        shared.rows.wait_free(state);
        if (lane_index() == 0) {
          shared.step[stage] = {batch, query_head, first, first_key};
          shared.flags[stage] = opens * kOpens | walk.done() * kCloses | masked * kMasked | mixes_ids * kMixesIds;
          shared.addition[state % kAdditions] = addition;
          full.arrive_expecting(sizeof(shared.terms[0]));
          load_box(&shared.terms[stage], column_terms, 0, 0, first / kRows, keys.flat_head, full);
        }
        const RowBox rows{batch, query_head, first, {0, head.visibility.queries}};
        loader.load(shared.query[stage], query, rows, full);
        loader.load(shared.dout[stage], dout, rows, full);
        if (opens) {
          shared.keys.wait_free(key_state++);
          loader.load(shared.key, key, own, shared.keys.full[0]);
          loader.load(shared.value, value, own, shared.keys.full[0]);
        }
      }
    }
    if (lane_index() == 0) {
      shared.rows.wait_free(state);
      shared.flags[shared.rows.stage(state)] = kStops;
      for (int adder = 0; adder < kAdders; ++adder) shared.addition[(state + adder) % kAdditions].tile = kStop;
      for (int arrival = 0; arrival < 3; ++arrival) shared.rows.full[shared.rows.stage(state)].arrive();
    }
  }

  DEVICE void consume(Shared& shared, int warpgroup) const {
    const PingPong ping_pong(warpgroup);
    KeyGradient dk_acc{};
    ValueGradient dv_acc{};
    uint32 state = 0;
    auto await_flags = [&](uint32 state) {
      shared.rows.wait_full(state);
      return shared.flags[shared.rows.stage(state)];
    };
    auto publish_half = [&](uint32 state) {
      signal(shared.additions.full[shared.additions.stage(Dq::kHalves * state + warpgroup)]);
    };
    for (uint32 key_state = 0, flags = await_flags(0); !(flags & kStops); ++state) {
      const int stage = shared.rows.stage(state);
      const Step& step = shared.step[stage];
      if (flags & kOpens) shared.keys.wait_full(key_state);

      const Bias bias = bias_of(step, shared.dlogits[state % 2]);
      if constexpr (C::kStagesBias) bias.start();
      const auto subtracted = shared.terms[stage].load_subtracted();
      Scores weights, dlogits;
      start_dot_rows<C::kHeadDim>(weights, shared.key, warpgroup * kWarpgroupRows, shared.query[stage]);
      start_dot_rows<C::kValueDim>(dlogits, shared.value, warpgroup * kWarpgroupRows, shared.dout[stage]);
      if (!(flags & kOpens)) publish_half(state - 1);  // Its fence costs nothing while the GEMMs run.
      differentiate(weights, dlogits, bias, step, flags, shared.terms[stage], subtracted, shared.drifts[state % 2]);

      PackedTile<T, kRows> packed_weights, packed_dlogits;
      if constexpr (C::kStagesBias) __syncwarp();
      pack_and_swap(packed_weights, packed_dlogits, weights, dlogits, step, shared.terms[stage],
                    shared.dlogits[state % 2]);
      signal(shared.swapped[state % 2]);

      AtomAndSums dquery;
      ping_pong.take();
      start_add_product(dv_acc, packed_weights, shared.dout[stage]);
      start_add_product(dk_acc, packed_dlogits, shared.query[stage]);
      shared.swapped[state % 2].wait(state / 2 % 2);
      // Under a cap, dq needs the registers of the weights. The GEMM for dk keeps the tensor cores busy meanwhile.
      if (problem.has_softcap && kDim > kAtomColumns) finish_products<1>(dv_acc, packed_weights);
      start_dot_columns(dquery, shared.dlogits[state % 2], Dq::row_atom(warpgroup), shared.key,
                        Dq::column_atom(warpgroup), shared.ones);
      ping_pong.pass();

      const Step kept = step;
      const bool closes = flags & kCloses;
      finish_products<1>(dv_acc, dk_acc, packed_weights, packed_dlogits);
      shared.rows.release(state);
      if (!closes) flags = await_flags(state + 1);
      finish_products<0>(dquery);
      if (closes) shared.keys.release(key_state++);
      UNROLL for (int slot = 0; slot < 2 && problem.has_slopes(); ++slot) {
        const int row = Dq::row_atom(warpgroup) * kWarpgroupRows + first_row_of_warp() + Scores::row_of(slot);
        dquery.sums[2 * slot] -= shared.drifts[state % 2].total(row);
      }
      const uint32 half = Dq::kHalves * state + warpgroup;  // Both warpgroups' halves pass through one pipeline.
      shared.additions.wait_free(half);
      shared.dquery[shared.additions.stage(half)].store(dquery);

      if (closes) {
        publish_half(state);
        // Both warpgroups have finished with the other buffer of dlogits.
        auto& staging = view_as<WarpStaging<T>>(shared.dlogits[(state + 1) % 2].atoms[0][16 * warp_index()]);
        write(staging, dk_acc, dv_acc, kept);
        dk_acc = {};
        dv_acc = {};
        flags = await_flags(state + 1);
      }
    }
    ping_pong.end();
    named_barrier_sync(3, Block::kConsumers);  // The stops come after both warpgroups' last halves.
    for (int adder = 0; adder < kAdders && warpgroup == 0; ++adder) {
      shared.additions.wait_free(Dq::kHalves * (state + adder));
      publish_half(state + adder);
    }
  }

  // It passes through the warp's own rows of the buffer that this step's dlogits are about to take.
  DEVICE Bias bias_of(const Step& step, SwizzledTile<T, kKeys, kRows>& buffer) const {
    const int first = 16 * warp_index();
    const Pair corner{step.head, step.first_query, step.first_key + first, problem.queries - 1, problem.keys - 1};
    return {&view_as<char>(buffer.atoms[0][first]), problem.bias[step.batch], corner};
  }

  // From the two GEMMs in flight to pᵀ and dlogitsᵀ. The exponentials, or the soft cap, overlap the second.
  DEVICE void differentiate(Scores& weights, Scores& dlogits, const Bias& bias, const Step& step, uint32 flags,
                            const Terms& terms, const typename Terms::OfLane& subtracted, Drift& drifts) const {
    const KeyHead<C> head(problem, step.batch, uint32(step.head) / C::kGroup);
    const Rows<1> rows{step.first_query, step.head};
    const auto pairs =
        pairs_of<Scores, true>(head, rows, step.first_key, 16 * warp_index(), flags & kMasked, flags & kMixesIds);
    const auto softmax =
        softmax_gradient<Scores>(head, [&](Place place) { return terms.at(place, problem.has_softcap); });
    const bool subtracts = !problem.has_softcap && terms.any_subtracts(subtracted);
    auto shift = [&](Scores& logits) {
      if (subtracts) terms.subtract_shifts(logits);
    };
    auto await_dp = [&] {
      pin(weights);
      finish_products<0>(dlogits);
    };
    typename Drift::OfLane drift{};
    Floats<4> drift_of_fragment{};
    auto add_drift = [&](Place place, float term) {
      if (problem.has_softcap) return drifts.add_and_store(drift_of_fragment, place, term);
      drift[Drift::index_of(place)] += term;
    };
    finish_products<1>(weights);
    softmax.differentiate(pairs, weights, dlogits, staged_or_loaded<C>(bias, pairs), shift, await_dp, add_drift);
    if (problem.has_slopes() && !problem.has_softcap) drifts.store(drift);
  }

  // A fragment at a time, because in a narrowed problem dq and dk each need their own rounding of the dlogits.
  DEVICE void pack_and_swap(PackedTile<T, kRows>& for_dv, PackedTile<T, kRows>& for_dk, Scores& weights,
                            Scores& dlogits, const Step& step, const Terms& terms,
                            SwizzledTile<T, kKeys, kRows>& for_dq) const {
    const KeyHead<C> head(problem, step.batch, uint32(step.head) / C::kGroup);
    const auto softmax = softmax_gradient<Scores>(head, [&](Place place) { return terms.at(place, false); });
    UNROLL for (int n = 0; n < Scores::kAcross; ++n) {
      store_operand(for_dq, 16 * warp_index(), 16 * n, Operand<T>(dlogits.fragment[0][n]));
      softmax.to_common_unit(weights, dlogits, n);
      for_dv.fragment[n] = Operand<T>(weights.fragment[0][n]);
      for_dk.fragment[n] = Operand<T>(dlogits.fragment[0][n]);
    }
  }

  // Publishes this thread's stores to shared memory.
  static DEVICE void signal(Barrier& barrier) {
    fence_async_shared();
    barrier.arrive();
  }

  DEVICE void add_in_order(Shared& shared, int adder) const {
    for (uint32 first = Dq::kHalves * adder;; first += Dq::kHalves * kAdders) {
      shared.additions.wait_full(first);
      const Addition addition = shared.addition[first / Dq::kHalves % kAdditions];
      if (addition.tile == kStop) return;
      const bool has_tile = addition.tile != kNoTile, adds = addition.predecessor >= 0;
      if (has_tile && adds) wait_until_equal(semaphores + addition.tile, addition.predecessor + 1);
      fence_async_global();
      for (int half = 0; half < Dq::kHalves; ++half) {
        shared.additions.wait_full(first + half);
        if (has_tile) {
          float* to = dq_accumulator + (int64(addition.tile) * Dq::kHalves + half) * (sizeof(Dq) / sizeof(float));
          store_bulk(to, &shared.dquery[shared.additions.stage(first + half)], sizeof(Dq), adds);
          wait_bulk_read();
        }
        shared.additions.release(first + half);
      }
      wait_bulk_written();
      fence_async_global();
      if (has_tile) publish(semaphores + addition.tile, addition.key_tile + 1);
    }
  }

  DEVICE void write(WarpStaging<T>& staging, KeyGradient& dk_acc, ValueGradient& dv_acc, const Step& step) const {
    const KeyHead<C> head(problem, step.batch, uint32(step.head) / C::kGroup);
    const int first = step.first_key + 16 * warp_index(), row_tile = step.first_query / kRows;
    const int heads = problem.key_heads * C::kGroup;
    const auto keys = scheduler.partial_keys<C::kHeadDim>(dkey[step.batch], heads, step.head, row_tile, first);
    const auto values = scheduler.partial_keys<C::kValueDim>(dvalue[step.batch], heads, step.head, row_tile, first);
    dk_acc.scale(head.dk_scale());
    dv_acc.scale(head.dv_scale());
    write_rows<C::kHeadDim>(staging, dk_acc, keys, head.keys() - first);
    write_rows<C::kValueDim>(staging, dv_acc, values, head.keys() - first);
  }
};

}  // namespace oajax
