// Some of dq, dk and dv on Hopper, for heads so wide that the registers cannot hold all three sums. problem.cuh has the
// shapes.
//
//            a block owns     and streams     and adds
//   dq       q, dout          k, v            dlogits k
//   dk       k, v             q, dout         dlogitsᵀ q
//   dv       k                q, dout         pᵀ dout
//
// One launch gives dq. One more gives dk and dv if both fit, and otherwise each takes its own. A block owns 128 rows or
// keys, 64 for each consumer warpgroup, and a producer warp loads. Where heads are few, several blocks share what is
// streamed, and each gives a part of the gradient (backward_order.cuh).
//
// Beside dk and dv there are registers for two tiles of scores of 32 rows, whose products wait for shared memory. With
// kPacksWeightsFirst, a tile has 64 rows, and the weights are rounded before dout vᵀ takes their registers.
#include "attention/backward_order.cuh"
#include "attention/centring.cuh"
#include "attention/hopper/bias.cuh"
#include "attention/softmax_gradient.cuh"
#include "attention/walks.cuh"
#include "common/pipeline.cuh"

namespace oajax {

template <typename C>
struct AttentionHopperBackwardWide {
  using T = typename C::Math;
  static constexpr bool kOwnsKeys = !C::kForQueries, kNeedsDlogits = C::kForQueries || C::kForKeys;
  using Block = WarpSpecialized<C::kPacksWeightsFirst ? 24 : 40>;
  static constexpr int kThreads = Block::kThreads, kStages = C::kStages;
  static constexpr int kOwned = 2 * kGroupRows, kStreamed = C::kStreamed;
  static constexpr int kRows = kOwnsKeys ? kStreamed : kOwned, kKeys = kOwnsKeys ? kOwned : kStreamed;
  using Scores = WarpTile<16, kStreamed>;

  // On either side, the factor of the logits and the factor of dout vᵀ.
  template <int kCount, int kOuterCount = kCount>
  struct Factors {
    SwizzledTile<T, kCount, C::kPaddedDim> logit;
    SwizzledTile<T, kOuterCount, C::kPaddedValueDim> outer;
  };

  struct Shared {
    Factors<kOwned, kNeedsDlogits ? kOwned : 8> owned;
    Factors<kStreamed> streamed[kStages];
    RowTerms terms[kStages][kStreamed];
    Ring<kStages> stream;
    Barrier owned_full, landed;
  };

  Problem<C> problem;
  BackwardOrder order;  // of blocks that own keys
  Schedule schedule;    // of those that own rows
  uint32 key_shares = 1;
  BoxedArray query, key, value, dout;
  const TensorMap* boxed_terms;  // [batch K, T, G, 4]
  Batched<const float> row_terms;
  Centring<C> centring;
  Batched<T> dquery, dkey, dvalue;

  struct Owned {
    Rows<1> own;  // Its `first` is a key if the block owns keys.
    uint32 flat_head;
    int key_share;
    Chain chain;
  };

  DEVICE void run(Shared& shared) const {
    Block::set_up_barriers([&] {
      shared.stream.initialize(2 + kOwnsKeys, Block::kConsumers);
      shared.owned_full.initialize(1 + kNeedsDlogits);
      shared.landed.initialize(1);
    });
    const Owned item = locate();
    const KeyHead<C> head(problem, item.flat_head);
    auto producer = [&](int warp) INLINED {
      if (warp == 0) produce(shared, head, item);
    };
    Block::take_roles(producer, [&](int group) INLINED { consume(shared, head, item, group); });
  }

  DEVICE Owned locate() const {
    auto first_head = [&](uint32 flat_head) { return int(flat_head % uint32(problem.key_heads)) * C::kGroup; };
    if constexpr (kOwnsKeys) {
      const KeyTile keys = order.locate(blockIdx.x);
      return {{keys.index * kOwned, first_head(keys.flat_head)}, keys.flat_head, 0, {-1, keys.chain.row_tiles}};
    }
    uint32 block = blockIdx.x, flat_head, rank;
    const int key_share = take_coordinate(block, key_shares);
    schedule.locate(block, flat_head, rank);
    const int member = take_coordinate<uint32>(flat_head, C::kGroup),
              tile = schedule.tiles - 1 - rank;  // longest first
    return {{tile * kOwned, first_head(flat_head) + member}, flat_head, key_share};
  }

  // Calls visit(rows, first key) for each step.
  template <typename Visit>
  DEVICE void for_each_step(const KeyHead<C>& head, const Owned& item, Visit visit) const {
    const Rows<1> own = item.own;
    if constexpr (kOwnsKeys) {
      for (RowWalk<C, kRows, kKeys> walk(head, own.first / kKeys, item.chain); !walk.done(); walk.advance()) {
        _Pragma("unroll 1") for (int member = 0; member < C::kGroup; ++member) {
          visit(Rows<1>{walk.tile * kRows, own.first_head + member}, own.first);
        }
      }
    } else {
      for (KeyWalk<C, kRows, kKeys, 1> walk(head, own, item.key_share, key_shares); !walk.done(); walk.advance()) {
        visit(own, walk.first_key());
      }
    }
  }

  DEVICE void produce(Shared& shared, const KeyHead<C>& head, const Owned& item) const {
    const Rows<1> own = item.own;
    TileLoader loader{shared.landed, problem.has_garbage};
    auto load = [&](auto& tiles, bool of_keys, bool with_outer, Rows<1> rows, int first_key, Barrier& full) {
      const RowBox box = of_keys ? RowBox{int(head.batch), head.index, first_key, head.visibility.keys_in_use()}
                                 : RowBox{int(head.batch), rows.first_head, rows.first, {0, head.visibility.queries}};
      loader.load(tiles.logit, of_keys ? key : query, box, full);
      if (with_outer) loader.load(tiles.outer, of_keys ? value : dout, box, full);
    };
    load(shared.owned, kOwnsKeys, kNeedsDlogits, own, own.first, shared.owned_full);
    uint32 use = 0;
    for_each_step(head, item, [&](Rows<1> rows, int first_key) INLINED {
      const int stage = shared.stream.stage(use);
      Barrier& full = shared.stream.full[stage];
      prefetch_bias<kRows, kKeys>(head, rows, first_key);
      shared.stream.wait_free(use++);
      if (kOwnsKeys && lane_index() == 0) {
        full.arrive_expecting(sizeof(shared.terms[0]));
        load_box(shared.terms[stage], boxed_terms, 0, rows.first_head - own.first_head, rows.first, item.flat_head,
                 full);
      }
      load(shared.streamed[stage], !kOwnsKeys, true, rows, first_key, full);
    });
  }

  DEVICE void consume(Shared& shared, const KeyHead<C>& head, const Owned& item, int group) const {
    const Rows<1> own = item.own;
    const Turns turns(group);
    const int first = 16 * warp_index();
    RowTerms own_terms[Scores::kSlots] = {};
    UNROLL for (int slot = 0; slot < Scores::kSlots && !kOwnsKeys; ++slot) {
      const int query = own.query(first + Scores::row_of(slot));
      if (query < head.visibility.queries) {
        own_terms[slot] = view_as<const RowTerms>(row_terms[head.batch] + 4 * head.row_index(query, own.first_head));
      }
    }

    WarpTile<16, round_up(C::kHeadDim, 32)> sums{};  // of dq or dk
    WarpTile<16, round_up(C::kValueDim, 32)> value_sums{};
    typename Scores::PerRow row_sums{};  // of centring.cuh, over this lane's columns
    uint32 use = 0;
    auto terms_at = [&](Place place) {
      return kOwnsKeys ? shared.terms[shared.stream.stage(use)][place.column()] : own_terms[place.slot()];
    };
    const auto softmax = softmax_gradient<Scores>(head, terms_at);
    shared.owned_full.wait(0);
    for_each_step(head, item, [&](Rows<1> rows, int first_key) INLINED {
      const auto& streamed = shared.streamed[shared.stream.stage(use)];
      Scores weights, dlogits{};
      auto start_dp = [&] {
        start_dot_rows<C::kValueDim>(dlogits, shared.owned.outer, group * kGroupRows, streamed.outer);
      };
      constexpr bool kStartsBoth = kNeedsDlogits && !C::kPacksWeightsFirst;
      shared.stream.wait_full(use);
      turns.take();
      start_dot_rows<C::kHeadDim>(weights, shared.owned.logit, group * kGroupRows, streamed.logit);
      if constexpr (kStartsBoth) start_dp();
      turns.pass();
      const bool is_masked = head.template is_masked<kRows, kKeys, kOwnsKeys>(rows, first_key);
      const auto pairs = pairs_of<Scores, kOwnsKeys>(head, rows, first_key, first, is_masked);
      finish_products<kStartsBoth>(weights);

      PackedTile<T, kStreamed> packed, packed_weights;
      auto start_value_sums = [&] { start_add_product(value_sums, packed_weights, streamed.outer); };
      if constexpr (C::kPacksWeightsFirst) {
        pairs.to_logits(weights, load_bias(pairs));
        softmax.to_weights(weights);
        packed_weights.pack(weights);
        pin(packed_weights);
        start_dp();
        start_value_sums();
        finish_products<1>(dlogits);
        softmax.subtract_delta(dlogits, pairs);
        Scores::for_each_place([&](Place place) { dlogits[place] *= packed_weights[place]; });
      } else {
        auto await_dp = [&] {
          pin(weights);
          if constexpr (kNeedsDlogits) finish_products<0>(dlogits);
        };
        auto add_drift = [&](Place place, float term) { row_sums[place.slot()] -= term; };
        softmax.differentiate(pairs, weights, dlogits, load_bias(pairs), [](Scores&) {}, await_dp, add_drift);
        packed_weights.pack(weights);
      }
      packed.pack(dlogits);
      if constexpr (C::kForQueries)
        Scores::for_each_place([&](Place place) { row_sums[place.slot()] += packed[place]; });
      if constexpr (kNeedsDlogits) start_add_product(sums, packed, streamed.logit);
      if constexpr (C::kForValues && !C::kPacksWeightsFirst) start_value_sums();
      if constexpr (kNeedsDlogits) finish_products<0>(sums, packed);
      if constexpr (C::kForValues) finish_products<0>(value_sums, packed_weights);
      shared.stream.release(use++);
    });
    turns.end();

    auto& staging = view_as<WarpStaging<T>>(shared.owned.logit.panels[0][first]);  // No other warp reads these rows.
    const int mine = own.first + first, row_tile = item.chain.row_tiles.first;
    if constexpr (C::kForQueries) {
      const RowTerms* terms = &view_as<const RowTerms>(row_terms[head.batch]);
      UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) row_sums[slot] = reduce_quad<Sum>(row_sums[slot]);
      centring.apply(sums, row_sums, head, terms, own, first, item.key_share);
      sums.scale(head.gradient_scale());
      const Rows<1> rows{mine, own.first_head};
      const auto memory = head.template query_rows<C::kHeadDim>(dquery[head.batch], rows, item.key_share);
      write_rows(staging, sums, memory, head.queries() - mine, C::kHeadDim);
    }
    if constexpr (C::kForKeys) {
      sums.scale(head.gradient_scale());
      const auto memory =
          order.part_of_keys<C::kHeadDim>(dkey[head.batch], problem.key_heads, head.index, row_tile, mine);
      write_rows(staging, sums, memory, head.keys() - mine, C::kHeadDim);
    }
    if constexpr (C::kForValues) {
      value_sums.scale(problem.dropout_scale);
      const auto memory =
          order.part_of_keys<C::kValueDim>(dvalue[head.batch], problem.key_heads, head.index, row_tile, mine);
      write_rows(staging, value_sums, memory, head.keys() - mine, C::kValueDim);
    }
  }
};

}  // namespace oajax
