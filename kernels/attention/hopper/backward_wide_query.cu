// dq = scale Σ_keys dlogits k on Hopper, for wide heads. A block owns rows of one query head (backward_wide.cuh).
#include "attention/hopper/backward_wide.cuh"
#include "attention/schedule/walks.cuh"
#include "attention/softmax/centring.cuh"

namespace oajax {

template <typename C>
struct AttentionHopperBackwardWideQuery : BackwardWide<C> {
  using Base = BackwardWide<C>;
  using T = typename C::Math;
  using Scores = typename Base::Scores;
  using Block = WarpSpecialized<40>;
  static constexpr int kThreads = Block::kThreads, kRows = Base::kOwned, kKeys = C::kStreamed;
  using Walk = KeyWalk<C, kRows, kKeys, 1>;

  struct Shared {
    typename Base::template Operands<kRows> owned;
    typename Base::template Operands<kKeys> streamed[C::kStages];
    Pipeline<C::kStages> stream;
    Barrier owned_full, landed;
  };

  Rasterization raster;
  uint32 key_splits = 1;
  Batched<const float> row_terms;
  Centring<C> centring;
  Batched<typename C::DqPartial> dquery;

  DEVICE void run(Shared& shared) const {
    Block::set_up_barriers([&] {
      shared.stream.initialize(2, Block::kConsumers);
      shared.owned_full.initialize(2);
      shared.landed.initialize(1);
    });
    uint32 block = blockIdx.x, flat_head, rank;
    const int key_split = take_coordinate(block, key_splits);
    raster.locate(block, flat_head, rank);
    const int member = take_coordinate<uint32>(flat_head, C::kGroup);
    // Later rows see more keys, so they go first.
    const Rows<1> rows{int(raster.tiles - 1 - rank) * kRows, this->first_head_of(flat_head) + member};
    const KeyHead<C> head(this->problem, flat_head);
    auto run_producer = [&](int warp) INLINED {
      if (warp == 0) produce(shared, head, rows, key_split);
    };
    Block::take_roles(run_producer, [&](int warpgroup) INLINED { consume(shared, head, rows, key_split, warpgroup); });
  }

  DEVICE void produce(Shared& shared, const KeyHead<C>& head, Rows<1> rows, int key_split) const {
    TileLoader loader{shared.landed, this->problem.has_padding};
    this->load_rows(loader, shared.owned, head, rows, shared.owned_full);
    uint32 state = 0;
    for (Walk walk(head, rows, key_split, key_splits); !walk.done(); walk.advance()) {
      const int stage = shared.stream.stage(state);
      prefetch_bias<kRows, kKeys>(head, rows, walk.first_key());
      shared.stream.wait_free(state++);
      this->load_keys(loader, shared.streamed[stage], head, walk.first_key(), shared.stream.full[stage]);
    }
  }

  DEVICE void consume(Shared& shared, const KeyHead<C>& head, Rows<1> rows, int key_split, int warpgroup) const {
    const PingPong ping_pong(warpgroup);
    const int first = 16 * warp_index();
    const RowTerms* all_terms = &view_as<const RowTerms>(row_terms[head.batch]);
    RowTerms terms[Scores::kSlots] = {};
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      const int query = rows.query(first + Scores::row_of(slot));
      if (query < head.visibility.queries) terms[slot] = all_terms[head.row_index(query, rows.first_head)];
    }
    const auto softmax = softmax_gradient<Scores>(head, [&](Place place) { return terms[place.slot()]; });

    WarpTile<16, round_up(C::kHeadDim, 32)> dq_acc{};
    typename Scores::PerRow row_sums{};  // of centring.cuh, over this lane's columns
    uint32 state = 0;
    shared.owned_full.wait(0);
    for (Walk walk(head, rows, key_split, key_splits); !walk.done(); walk.advance()) {
      const auto& streamed = shared.streamed[shared.stream.stage(state)];
      Scores weights, dlogits{};
      shared.stream.wait_full(state);
      ping_pong.take();
      start_dot_rows<C::kHeadDim>(weights, shared.owned.of_logits, warpgroup * kWarpgroupRows, streamed.of_logits);
      start_dot_rows<C::kValueDim>(dlogits, shared.owned.of_dp, warpgroup * kWarpgroupRows, streamed.of_dp);
      ping_pong.pass();
      const bool is_masked = head.template is_masked<kRows, kKeys, false>(rows, walk.first_key());
      const auto pairs = pairs_of<Scores, false>(head, rows, walk.first_key(), first, is_masked);
      finish_products<1>(weights);

      auto await_dp = [&] {
        pin(weights);
        finish_products<0>(dlogits);
      };
      auto add_drift = [&](Place place, float term) { row_sums[place.slot()] -= term; };
      softmax.differentiate(pairs, weights, dlogits, load_bias(pairs), [](Scores&) {}, await_dp, add_drift);
      PackedTile<T, kKeys> packed;
      packed.pack(dlogits);
      Scores::for_each_place([&](Place place) { row_sums[place.slot()] += packed[place]; });
      start_add_product(dq_acc, packed, streamed.of_logits);
      finish_products<0>(dq_acc, packed);
      shared.stream.release(state++);
    }
    ping_pong.end();

    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) row_sums[slot] = reduce_quad<Sum>(row_sums[slot]);
    centring.finish(dq_acc, row_sums, head, all_terms, rows, first, key_split);
    const Rows<1> own{rows.first + first, rows.first_head};
    const auto memory = head.template query_rows<C::kHeadDim>(dquery[head.batch], own, key_split);
    write_rows<C::kHeadDim>(this->staging_in(shared.owned), dq_acc, memory, head.queries() - own.first);
  }
};

}  // namespace oajax
