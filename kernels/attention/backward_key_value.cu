// dv = Σ_rows pᵀ dout and dk = scale Σ_rows dlogitsᵀ q. problem.cuh has the shapes.
//
// A block owns kKeys keys of one key head and streams over the rows that see them, so no sum crosses blocks.
// Scores are computed transposed, which leaves them in registers as the left factor of both sums.
// Wide heads do not have the registers for both; they take one launch with kForKeys, and one with kForValues.
#include "attention/softmax_gradient.cuh"
#include "attention/tiles.cuh"

namespace oajax {

template <typename C>
struct AttentionBackwardKeyValue {
  using Math = typename C::Math;
  using T = Storage<Math>;
  using Tile = Tiles<C>;
  static constexpr int kThreads = Tile::kThreads, kWarpKeys = C::kKeys / C::kWarps;
  using Scores = WarpTile<kWarpKeys, C::kRows>;

  struct Shared {
    typename Tile::Key key;
    typename Tile::Value value;
    typename Tile::Query query;
    typename Tile::Output dout;
    typename Tile::Bias bias;
    RowTerms terms[C::kRows];
  };

  Problem<C> problem;
  Schedule schedule;
  Batched<const T> dout;
  Batched<const float> row_terms;
  Batched<T> dkey, dvalue;

  DEVICE void run(Shared& shared) const {
    uint32 flat_head, rank;
    schedule.locate(blockIdx.x, flat_head, rank);
    const KeyHead<C> head(problem, flat_head);
    const int first_key = rank * C::kKeys, first = warp_index() * kWarpKeys;

    RowWalk<C, C::kRows, C::kKeys> walk(head, first_key);
    auto load_gradients = [&] {
      if (walk.done()) return;
      Tile::load_output(shared.dout, head, walk.rows(), dout);
      load_terms(shared.terms, head, walk.rows());
    };
    Tile::load_key(shared.key, head, first_key);
    if constexpr (C::kForKeys) Tile::load_value(shared.value, head, first_key);
    load_gradients();

    WarpTile<kWarpKeys, Tile::kDim> key_sums{};
    WarpTile<kWarpKeys, Tile::kValueDim> value_sums{};
    const auto gradient = softmax_gradient<Scores>(head, [&](Place place) { return shared.terms[place.column()]; });
    while (!walk.done()) {
      const auto rows = walk.rows();
      await_tiles();
      Tile::load_query(shared.query, head, rows);
      Tile::load_bias(shared.bias, head, rows, first_key);
      const auto pairs = Tile::template pairs<Scores, true>(head, rows, first_key, first);
      Scores dlogits{};
      if constexpr (C::kForKeys) dlogits = dot_rows<Math, kWarpKeys, true>(shared.value, first, shared.dout);
      gradient.subtract_delta(dlogits, pairs);
      await_tiles();
      Scores weights = dot_rows<Math, kWarpKeys, true>(shared.key, first, shared.query);
      // The slopes go straight into dlogits, since there are no registers to keep them.
      pairs.to_logits(weights, Tile::template bias_of<true>(shared.bias, first), &dlogits);
      gradient.to_weights(weights);
      gradient.to_dlogits(dlogits, weights);
      pairs.drop(weights);
      if constexpr (C::kForValues) add_product<Math>(value_sums, weights, shared.dout);
      __syncthreads();
      walk.advance();
      load_gradients();
      if constexpr (C::kForKeys) add_product<Math>(key_sums, dlogits, shared.query);
    }

    const int stored_keys = head.keys() - first_key;
    if constexpr (C::kForKeys) {
      key_sums.scale(head.gradient_scale());
      Tile::template write<C::kHeadDim>(shared.key, key_sums, stored_keys,
                                        head.template key_rows<C::kHeadDim>(dkey[head.batch], first_key));
    }
    if constexpr (C::kForValues) {
      value_sums.scale(problem.dropout_scale);
      Tile::template write<C::kValueDim>(shared.value, value_sums, stored_keys,
                                         head.template key_rows<C::kValueDim>(dvalue[head.batch], first_key));
    }
  }

  // Rows past the length get zeros: with a q and dout of zeros, they add nothing.
  DEVICE void load_terms(RowTerms* terms, const KeyHead<C>& head, Rows<C::kGroup> rows) const {
    const RowTerms* first = &view_as<const RowTerms>(row_terms[head.batch]) + head.row_index(rows.first);
    UNROLL for (int round = 0; round < C::kRows; round += kThreads) {
      const int row = round + threadIdx.x;
      if (row < C::kRows)
        copy_async<sizeof(RowTerms)>(terms + row, first + row, row < rows.count_before(head.visibility.queries));
    }
  }
};

}  // namespace oajax
