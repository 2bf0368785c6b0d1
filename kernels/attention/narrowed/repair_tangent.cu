// Redoes in TF32 the rows of the tangent that the narrowed kernel may have got wrong (verdict.cuh).
#include "attention/derivatives/tangent.cu"
#include "attention/narrowed/verdict.cuh"

namespace oajax {

template <typename C>
struct AttentionRepairTangent : AttentionTangent<C> {
  using Base = AttentionTangent<C>;
  using Shared = typename Base::Shared;

  DEVICE void run(Shared& shared) const {
    uint32 flat_head, rank;
    this->raster.locate(blockIdx.x, flat_head, rank);
    const KeyHead<C> head(this->problem, flat_head);
    const auto rows = head.rows_from((this->raster.tiles - 1 - rank) * C::kRows);
    auto floor_at = [&](int row) {
      const auto terms = this->open(head, rows, row);
      const Span keys = head.visibility.keys_seen_by({rows.query(row), rows.query(row) + 1});
      const float factor = terms.normalizer() / head.loss_scale();
      return terms.statistics.is_empty() ? 0 : floor_of_sum(keys, head.sizes().value.largest()) * factor;
    };
    const int count = lesser(rows.count_before(head.queries()), C::kRows);
    const auto memory = this->results.out_rows(head, rows, 0);
    const bool stays = can_stay<C::kValueDim, Base::kThreads>(memory, count, floor_at, shared);
    if (!stays || head.sizes().spoils_derivatives()) Base::run(shared);
  }
};

}  // namespace oajax
