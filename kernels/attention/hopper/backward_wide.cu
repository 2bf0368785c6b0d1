// One of dq, dk and dv on Hopper, for heads so wide that a single sum fills the registers. problem.cuh has the shapes.
//
//            a block owns     and streams     and adds
//   dq       q, dout          k, v            dlogits k
//   dk       k, v             q, dout         dlogitsᵀ q
//   dv       k                q, dout         pᵀ dout
//
// A block owns 128 rows or keys, 64 for each consumer warpgroup, so no sum crosses blocks. A producer warp loads.
#include "attention/centring.cuh"
#include "attention/hopper/backward_order.cuh"
#include "attention/hopper/bias.cuh"
#include "attention/softmax_gradient.cuh"
#include "attention/walks.cuh"
#include "common/pipeline.cuh"

namespace oajax {

enum WideGradient { kOfQuery, kOfKey, kOfValue };

template <typename C>
struct AttentionHopperBackwardWide {
  using T = typename C::Math;
  static constexpr bool kOwnsKeys = C::kGradient != kOfQuery, kNeedsDlogits = C::kGradient != kOfValue;
  using Block = WarpSpecialized<40>;
  static constexpr int kThreads = Block::kThreads, kStages = C::kStages;
  static constexpr int kOwned = 2 * kGroupRows, kStreamed = C::kStreamed;
  static constexpr int kRows = kOwnsKeys ? kStreamed : kOwned, kKeys = kOwnsKeys ? kOwned : kStreamed;
  static constexpr int kWidth = kNeedsDlogits ? C::kHeadDim : C::kValueDim;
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
  Schedule schedule;
  BoxedArray query, key, value, dout;
  const TensorMap* boxed_terms;  // [batch K, T, G, 4]
  Batched<const float> row_terms;
  Centring<C> centring;
  Batched<T> gradient;

  DEVICE void run(Shared& shared) const {
    Block::set_up_barriers([&] {
      shared.stream.initialize(2 + kOwnsKeys, Block::kConsumers);
      shared.owned_full.initialize(1 + kNeedsDlogits);
      shared.landed.initialize(1);
    });
    uint32 flat_head, rank;
    schedule.locate(blockIdx.x, flat_head, rank);
    const int member = kOwnsKeys ? 0 : take_coordinate<uint32>(flat_head, C::kGroup);
    const KeyHead<C> head(problem, flat_head);
    const int tile = kOwnsKeys ? rank : schedule.tiles - 1 - rank;  // the longest first
    const Rows<1> own{tile * kOwned, head.index * C::kGroup + member};

    auto producer = [&](int warp) {
      if (warp == 0) produce(shared, head, own, flat_head);
    };
    Block::take_roles(producer, [&](int group) { consume(shared, head, own, group); });
  }

  // Calls visit(rows, first key) for each step. `own.first` is a key if the block owns keys.
  template <typename Visit>
  static DEVICE void for_each_step(const KeyHead<C>& head, Rows<1> own, Visit visit) {
    if constexpr (kOwnsKeys) {
      for (OrderedRowWalk<C, kRows, kKeys> walk(head, {0, own.first / kKeys, -1}); walk.tile >= 0; walk.advance()) {
        _Pragma("unroll 1") for (int member = 0; member < C::kGroup; ++member) {
          visit(Rows<1>{walk.tile * kRows, own.first_head + member}, own.first);
        }
      }
    } else {
      for (KeyWalk<C, kRows, kKeys, 1> walk(head, own); !walk.done(); walk.advance()) {
        visit(own, walk.first_key());
      }
    }
  }

  DEVICE void produce(Shared& shared, const KeyHead<C>& head, Rows<1> own, int flat_head) const {
    TileLoader loader{shared.landed, problem.has_garbage};
    auto load = [&](auto& tiles, bool of_keys, bool with_outer, Rows<1> rows, int first_key, Barrier& full) {
      const RowBox box = of_keys ? RowBox{int(head.batch), head.index, first_key, head.visibility.keys_in_use()}
                                 : RowBox{int(head.batch), rows.first_head, rows.first, {0, head.visibility.queries}};
      loader.load(tiles.logit, of_keys ? key : query, box, full);
      if (with_outer) loader.load(tiles.outer, of_keys ? value : dout, box, full);
    };
    load(shared.owned, kOwnsKeys, kNeedsDlogits, own, own.first, shared.owned_full);
    uint32 use = 0;
    for_each_step(head, own, [&](Rows<1> rows, int first_key) {
      const int stage = shared.stream.stage(use);
      Barrier& full = shared.stream.full[stage];
      prefetch_bias<kRows, kKeys>(head, rows, first_key);
      shared.stream.wait_free(use++);
      if (kOwnsKeys && lane_index() == 0) {
        full.arrive_expecting(sizeof(shared.terms[0]));
        load_box(shared.terms[stage], boxed_terms, 0, rows.first_head - own.first_head, rows.first, flat_head, full);
      }
      load(shared.streamed[stage], !kOwnsKeys, true, rows, first_key, full);
    });
  }

  DEVICE void consume(Shared& shared, const KeyHead<C>& head, Rows<1> own, int group) const {
    const Turns turns(group);
    const int first = 16 * warp_index();
    RowTerms own_terms[Scores::kSlots] = {};
    UNROLL for (int slot = 0; slot < Scores::kSlots && !kOwnsKeys; ++slot) {
      const int query = own.query(first + Scores::row_of(slot));
      if (query < head.visibility.queries) {
        own_terms[slot] = view_as<const RowTerms>(row_terms[head.batch] + 4 * head.row_index(query, own.first_head));
      }
    }

    WarpTile<16, kNeedsDlogits ? C::kPaddedDim : C::kPaddedValueDim> sums{};
    typename Scores::PerRow row_sums{};  // of centring.cuh, over this lane's columns
    uint32 use = 0;
    auto terms_at = [&](Place place) {
      return kOwnsKeys ? shared.terms[shared.stream.stage(use)][place.column()] : own_terms[place.slot()];
    };
    const auto softmax = softmax_gradient<Scores>(head, terms_at);
    shared.owned_full.wait(0);
    for_each_step(head, own, [&](Rows<1> rows, int first_key) {
      const auto& streamed = shared.streamed[shared.stream.stage(use)];
      Scores weights, dlogits{};
      shared.stream.wait_full(use);
      turns.take();
      start_dot_rows(weights, shared.owned.logit, group * kGroupRows, streamed.logit);
      if constexpr (kNeedsDlogits) start_dot_rows(dlogits, shared.owned.outer, group * kGroupRows, streamed.outer);
      turns.pass();
      const bool is_masked = head.template is_masked<kRows, kKeys, kOwnsKeys>(rows, first_key);
      const auto pairs = pairs_of<Scores, kOwnsKeys>(head, rows, first_key, first, is_masked);
      finish_products<0>(weights);

      if constexpr (kNeedsDlogits) pin(dlogits);
      auto add_drift = [&](Place place, float term) { row_sums[place.slot()] -= term; };
      softmax.differentiate(pairs, weights, dlogits, load_bias(pairs), [](Scores&) {}, [] {}, add_drift);
      PackedTile<T, kStreamed> packed;
      packed.pack(kNeedsDlogits ? dlogits : weights);
      UNROLL for (int i = 0; i < 8 * Scores::kAcross && !kOwnsKeys; ++i) {
        row_sums[Patch::half(i)] += unpack<T>(packed.patch[i / 8].pair[i % 8 / 2], i % 2);
      }
      if constexpr (kNeedsDlogits) {
        start_add_product(sums, packed, streamed.logit);
      } else {
        start_add_product(sums, packed, streamed.outer);
      }
      finish_products<0>(sums, packed);
      shared.stream.release(use++);
    });
    turns.end();

    if constexpr (!kOwnsKeys) {
      const RowTerms* terms = &view_as<const RowTerms>(row_terms[head.batch]);
      UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) row_sums[slot] = reduce_quad<Sum>(row_sums[slot]);
      centring.apply(sums, row_sums, head, terms, own, first);
    }
    sums.scale(kNeedsDlogits ? head.gradient_scale() : problem.dropout_scale);
    const Rows<1> mine{own.first + first, own.first_head};
    const auto memory = kOwnsKeys ? head.template key_rows<kWidth>(gradient[head.batch], mine.first)
                                  : head.template query_rows<kWidth>(gradient[head.batch], mine);
    auto& staging = view_as<WarpStaging<T>>(shared.owned.logit.panels[0][first]);  // No other warp reads these rows.
    write_rows(staging, sums, memory, (kOwnsKeys ? head.keys() : head.queries()) - mine.first, kWidth);
  }
};

}  // namespace oajax
