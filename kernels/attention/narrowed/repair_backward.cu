// Redoes in TF32 the tiles of dq, dk and dv that the narrowed backward pass may have got wrong (verdict.cuh).
// A block judges the tile that it owns, and if need be runs the portable kernel on it.
#include "attention/narrowed/verdict.cuh"
#include "attention/portable/backward_key_value.cu"
#include "attention/portable/backward_query.cu"

namespace oajax {

template <typename C>
struct AttentionRepairQuery : AttentionBackwardQuery<C> {
  using Base = AttentionBackwardQuery<C>;
  using Shared = typename Base::Shared;

  Batched<const float> narrowed_terms;

  DEVICE void run(Shared& shared) const {
    int row_tile;
    const KeyHead<C> head = this->locate(row_tile);
    const auto rows = head.rows_from(row_tile * C::kRows);
    const float factor = fabsf(head.scale) / head.narrowed_loss_scale() * head.sizes().unit.largest();
    auto floor_at = [&](int row) {
      const auto terms = view_as<const RowTerms>(narrowed_terms[head.batch] + 4 * head.row_index(rows.first + row));
      const Span keys = head.visibility.keys_seen_by({rows.query(row), rows.query(row) + 1});
      return terms.statistics.is_empty() ? 0 : floor_of_sum(keys, head.sizes().key.largest()) * factor * terms.share;
    };
    const auto memory = head.template query_rows<C::kHeadDim>(this->dquery[head.batch], rows);
    const int count = lesser(rows.count_before(head.queries()), C::kRows);
    const bool stays = can_stay<C::kHeadDim, Base::kThreads>(memory, count, floor_at, shared);
    if (!stays || head.sizes().spoils_derivatives()) Base::run(shared);
  }
};

template <typename C>
struct AttentionRepairKeyValue : AttentionBackwardKeyValue<C> {
  using Base = AttentionBackwardKeyValue<C>;
  using Shared = typename Base::Shared;

  DEVICE void run(Shared& shared) const {
    const KeyTile keys = this->scheduler.locate(blockIdx.x);
    const KeyHead<C> head(this->problem, keys.flat_head);
    const int first_key = keys.index * C::kKeys;
    const float of_dk = head.sizes().query.largest() * fabsf(head.scale) / head.narrowed_loss_scale();
    bool stays = !head.sizes().spoils_derivatives();
    if constexpr (C::kForKeys) stays &= judge<C::kHeadDim>(shared, head, this->dkey, first_key, of_dk);
    if constexpr (C::kForValues)
      stays &= judge<C::kValueDim>(shared, head, this->dvalue, first_key, kLargestSize / kBackwardGain);
    if (!stays) Base::run(shared);
  }

  // These sums are in the head's largest unit. If units differ widely, a key may meet only rows with small ones.
  template <int kWidth>
  static DEVICE bool judge(Shared& shared, const KeyHead<C>& head, const Batched<float>& gradient, int first_key,
                           float largest) {
    const HeadSizes& sizes = head.sizes();
    auto floor_at = [&](int key) {
      const Span queries = head.visibility.queries_that_see({first_key + key, first_key + key + 1});
      const Span rows{queries.first * C::kGroup, lesser(queries.end, sizes.live_queries) * C::kGroup};
      return floor_of_sum(rows, largest) * sizes.unit.largest();
    };
    const auto memory = head.template key_rows<kWidth>(gradient[head.batch], first_key);
    const int count = lesser(head.keys() - first_key, C::kKeys);
    return can_stay<kWidth, Base::kThreads>(memory, count, floor_at, shared, sizes.unit.is_wide());
  }
};

}  // namespace oajax
