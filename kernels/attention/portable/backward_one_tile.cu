// The backward pass where one tile holds all the keys. query_gradient.cuh gives dq, and that tile gives delta as
// Σ p dp, so `out` is not read.
//
// With kGivesAll, the block also gives its rows' partials of dk and dv, and a later kernel adds those in order.
#include "attention/portable/query_gradient.cuh"

namespace oajax {

template <typename C>
struct AttentionBackwardOneTile : QueryGradient<C> {
  using Base = QueryGradient<C>;
  using Math = typename C::Math;
  using T = Storage<Math>;
  using Scores = typename Base::Scores;
  using Swapped = SharedTile<T, C::kRows, C::kKeys>;
  using Partial = typename C::DkvPartial;
  static constexpr bool kStagesPartials = kSame<Partial, T>;

  struct Shared : Tiles<C>::OneOfEach {
    Select<C::kGivesAll, Swapped, Nothing> weights, dlogits;
  };

  Batched<Partial> dkey, dvalue;  // [S, K, row tiles, H]

  DEVICE void run(Shared& shared) const {
    int row_tile;
    const KeyHead<C> head = this->locate(row_tile);
    const auto owned = this->own(head, row_tile);
    typename Base::Walk walk(head, owned.rows);
    typename Base::Accumulators acc{};
    this->start_loads(shared, acc, owned, walk);
    this->write_terms(acc, owned);

    auto find_delta = [&](const Scores& weights, auto dp_at) {
      typename Base::PerRow dots{};
      Scores::for_each_place([&](Place place) { dots[place.slot()] += weights[place] * dp_at(place); });
      UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
        acc.delta[slot] += reduce_quad<Sum>(dots[slot]);
        if (owned.reports(slot) && owned.is_live(slot)) owned.terms[owned.row(slot)].delta = acc.delta[slot];
      }
    };
    auto swap = [&](const auto& pairs, Scores& weights, const Scores& dlogits) {
      if constexpr (C::kGivesAll) {
        pairs.drop(weights);
        weights.store(shared.weights, owned.first());
        dlogits.store(shared.dlogits, owned.first());
      }
    };
    const bool sees_keys = !walk.done();
    if (sees_keys) this->add_tile(shared, acc, owned, walk, find_delta, swap);
    if constexpr (C::kGivesAll) {
      const auto keys = partial<C::kHeadDim>(dkey, head, row_tile);
      const auto values = partial<C::kValueDim>(dvalue, head, row_tile);
      await_tiles();
      sum_over_rows(shared.key, keys, head, shared.dlogits, shared.query, sees_keys, head.gradient_scale());
      sum_over_rows(shared.value, values, head, shared.weights, shared.dout, sees_keys, this->problem.dropout_scale);
      this->write_dq(shared, acc, owned);
      if constexpr (kStagesPartials) {
        store_rows<Base::kThreads, C::kHeadDim>(shared.key, head.keys(), keys);
        store_rows<Base::kThreads, C::kValueDim>(shared.value, head.keys(), values);
      }
    } else {
      this->write_dq(shared, acc, owned);
    }
  }

  // Gives scale leftᵀ right, or 0 if `left` was not filled. The warps take the columns in turn.
  template <typename Staging, int kWidth, typename Right>
  static DEVICE void sum_over_rows(Staging& staging, RowsInMemory<Partial, kWidth> memory, const KeyHead<C>& head,
                                   const Swapped& left, const Right& right, bool is_filled, float scale) {
    for (int column = 16 * warp_index(); column < Right::kColumns; column += 16 * C::kWarps) {
      WarpTile<C::kKeys, 16> acc{};
      UNROLL for (int row = 0; row < C::kRows && is_filled; row += 16) {
        const auto columns = load_operand<Math, Side::kRight, true>(right, column, row);
        UNROLL for (int m = 0; m < acc.kDown; ++m) {
          multiply_add(acc.fragment[m][0], load_operand<Math, Side::kLeft, true>(left, 16 * m, row), columns);
        }
      }
      acc.scale(scale);
      if constexpr (kStagesPartials) {
        UNROLL for (int m = 0; m < acc.kDown; ++m) store_fragment(staging, 16 * m, column, acc.fragment[m][0]);
      } else {
        acc.template store_columns<kWidth>(memory, head.keys(), column);
      }
    }
  }

  template <int kWidth>
  DEVICE RowsInMemory<Partial, kWidth> partial(const Batched<Partial>& all, const KeyHead<C>& head,
                                               int row_tile) const {
    const int tiles = this->raster.tiles;
    return {all[head.batch] + (head.index * tiles + row_tile) * kWidth, int(this->problem.key_heads * tiles * kWidth)};
  }
};

}  // namespace oajax
