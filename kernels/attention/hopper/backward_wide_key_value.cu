// dk = scale Σ_rows dlogitsᵀ q and dv = Σ_rows pᵀ dout on Hopper, for wide heads. A block owns keys
// (backward_wide.cuh). Where the registers hold only one of the two, one launch has kForKeys and another kForValues.
//
// Beside both there are registers for two tiles of scores of 32 rows, whose GEMMs wait for shared memory. With
// kPacksWeightsFirst, a tile has 64 rows, and the weights are rounded before dout vᵀ takes their registers.
#include "attention/hopper/backward_wide.cuh"
#include "attention/schedule/backward_scheduler.cuh"

namespace oajax {

template <typename C>
struct AttentionHopperBackwardWideKeyValue : BackwardWide<C> {
  using Base = BackwardWide<C>;
  using T = typename C::Math;
  using Scores = typename Base::Scores;
  using Block = WarpSpecialized<C::kPacksWeightsFirst ? 24 : 40>;
  static constexpr int kThreads = Block::kThreads, kRows = C::kStreamed, kKeys = Base::kOwned;

  struct Shared {
    typename Base::template Operands<kKeys, C::kForKeys ? kKeys : 8> owned;
    typename Base::template Operands<kRows> streamed[C::kStages];
    RowTerms terms[C::kStages][kRows];
    Pipeline<C::kStages> stream;
    Barrier owned_full, landed;
  };

  BackwardScheduler scheduler;
  const TensorMap* tma_terms;  // [batch K, T, G, 4]
  Batched<typename C::DkvPartial> dkey, dvalue;

  DEVICE void run(Shared& shared) const {
    Block::set_up_barriers([&] {
      shared.stream.initialize(3, Block::kConsumers);
      shared.owned_full.initialize(1 + C::kForKeys);
      shared.landed.initialize(1);
    });
    const KeyTile keys = scheduler.locate(blockIdx.x);
    const KeyHead<C> head(this->problem, keys.flat_head);
    auto run_producer = [&](int warp) INLINED {
      if (warp == 0) produce(shared, head, keys);
    };
    Block::take_roles(run_producer, [&](int warpgroup) INLINED { consume(shared, head, keys, warpgroup); });
  }

  // Calls visit(rows, member) for each step, where the rows are of that member of the group.
  template <typename Visit>
  DEVICE void for_each_step(const KeyHead<C>& head, const KeyTile& keys, Visit visit) const {
    for (RowWalk<C, kRows, kKeys> walk(head, keys.index, {-1, keys.chain.row_tiles}); !walk.done(); walk.advance()) {
      _Pragma("unroll 1") for (int member = 0; member < C::kGroup; ++member) {
        visit(Rows<1>{walk.tile * kRows, this->first_head_of(keys.flat_head) + member}, member);
      }
    }
  }

  DEVICE void produce(Shared& shared, const KeyHead<C>& head, const KeyTile& keys) const {
    TileLoader loader{shared.landed, this->problem.has_padding};
    this->load_keys(loader, shared.owned, head, keys.index * kKeys, shared.owned_full, C::kForKeys);
    uint32 state = 0;
    for_each_step(head, keys, [&](Rows<1> rows, int member) INLINED {
      const int stage = shared.stream.stage(state);
      Barrier& full = shared.stream.full[stage];
      prefetch_bias<kRows, kKeys>(head, rows, keys.index * kKeys);
      shared.stream.wait_free(state++);
      if (lane_index() == 0) {
        full.arrive_expecting(sizeof(shared.terms[0]));
        load_box(shared.terms[stage], tma_terms, 0, member, rows.first, keys.flat_head, full);
      }
      this->load_rows(loader, shared.streamed[stage], head, rows, full);
    });
  }

  DEVICE void consume(Shared& shared, const KeyHead<C>& head, const KeyTile& keys, int warpgroup) const {
    const PingPong ping_pong(warpgroup);
    const int first = 16 * warp_index(), first_key = keys.index * kKeys;
    WarpTile<16, round_up(C::kHeadDim, 32)> dk_acc{};
    WarpTile<16, round_up(C::kValueDim, 32)> dv_acc{};
    uint32 state = 0;
    const auto softmax = softmax_gradient<Scores>(
        head, [&](Place place) { return shared.terms[shared.stream.stage(state)][place.column()]; });
    shared.owned_full.wait(0);
    for_each_step(head, keys, [&](Rows<1> rows, int) INLINED {
      const auto& streamed = shared.streamed[shared.stream.stage(state)];
      Scores weights, dlogits{};
      auto start_dp = [&] {
        start_dot_rows<C::kValueDim>(dlogits, shared.owned.of_dp, warpgroup * kWarpgroupRows, streamed.of_dp);
      };
      constexpr bool kStartsBoth = C::kForKeys && !C::kPacksWeightsFirst;
      shared.stream.wait_full(state);
      ping_pong.take();
      start_dot_rows<C::kHeadDim>(weights, shared.owned.of_logits, warpgroup * kWarpgroupRows, streamed.of_logits);
      if constexpr (kStartsBoth) start_dp();
      ping_pong.pass();
      const bool is_masked = head.template is_masked<kRows, kKeys, true>(rows, first_key);
      const auto pairs = pairs_of<Scores, true>(head, rows, first_key, first, is_masked);
      finish_products<kStartsBoth>(weights);

      PackedTile<T, kRows> packed, packed_weights;
      auto start_dv = [&] { start_add_product(dv_acc, packed_weights, streamed.of_dp); };
      if constexpr (C::kPacksWeightsFirst) {
        pairs.to_logits(weights, load_bias(pairs));
        softmax.to_weights(weights);
        Scores unused{};  // The dlogits get their share of the unit from the weights.
        softmax.to_common_unit(weights, unused);
        packed_weights.pack(weights);
        pin(packed_weights);
        start_dp();
        start_dv();
        finish_products<1>(dlogits);
        softmax.subtract_delta(dlogits, pairs);
        Scores::for_each_place([&](Place place) { dlogits[place] *= packed_weights[place]; });
        if constexpr (C::kIsNarrowed) dlogits.scale(1 / kBackwardGain);
      } else {
        auto await_dp = [&] {
          pin(weights);
          if constexpr (C::kForKeys) finish_products<0>(dlogits);
        };
        softmax.differentiate(pairs, weights, dlogits, load_bias(pairs), [](Scores&) {}, await_dp, [](Place, float) {});
        softmax.to_common_unit(weights, dlogits);
        packed_weights.pack(weights);
      }
      packed.pack(dlogits);
      if constexpr (C::kForKeys) start_add_product(dk_acc, packed, streamed.of_logits);
      if constexpr (C::kForValues && !C::kPacksWeightsFirst) start_dv();
      if constexpr (C::kForKeys) finish_products<0>(dk_acc, packed);
      if constexpr (C::kForValues) finish_products<0>(dv_acc, packed_weights);
      shared.stream.release(state++);
    });
    ping_pong.end();

    if constexpr (C::kForKeys) write<C::kHeadDim>(shared, dk_acc, head.dk_scale(), dkey, head, keys);
    if constexpr (C::kForValues) write<C::kValueDim>(shared, dv_acc, head.dv_scale(), dvalue, head, keys);
  }

  template <int kWidth, typename Accumulator, typename Partials>
  DEVICE void write(Shared& shared, Accumulator& acc, float scale, const Partials& gradient, const KeyHead<C>& head,
                    const KeyTile& keys) const {
    const int first_key = keys.index * kKeys + 16 * warp_index();
    const auto memory = scheduler.partial_keys<kWidth>(gradient[head.batch], head.problem.key_heads, head.index,
                                                       keys.chain.row_tiles.first, first_key);
    acc.scale(scale);
    write_rows<kWidth>(this->staging_in(shared.owned), acc, memory, head.keys() - first_key);
  }
};

}  // namespace oajax
