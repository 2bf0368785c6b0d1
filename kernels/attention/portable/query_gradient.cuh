// dq = scale Σ_keys dlogits k for a block that owns kRows rows of one key head, where dlogits = p (dout vᵀ - delta).
// problem.cuh has the shapes. No sum for dq crosses blocks. The block also writes its rows' RowTerms, which the other
// backward kernels read.
#pragma once

#include "attention/portable/tiles.cuh"
#include "attention/softmax/centring.cuh"
#include "attention/softmax/softmax_gradient.cuh"

namespace oajax {

template <typename C>
struct QueryGradient {
  using Math = typename C::Math;
  using T = Storage<Math>;
  using Tile = Tiles<C>;
  static constexpr int kThreads = Tile::kThreads, kWarpRows = C::kRows / C::kWarps;
  using Scores = WarpTile<kWarpRows, C::kKeys>;
  using Queries = WarpTile<kWarpRows, Tile::kDim>;
  using PerRow = typename Scores::PerRow;
  using Walk = KeyWalk<C, C::kRows, C::kKeys, C::kGroup>;

  Problem<C> problem;
  Rasterization raster;
  Batched<const T> dout;
  Batched<const float> statistics, dlse;
  Centring<C> centring;
  Batched<T> dquery;
  Batched<float> row_terms;

  // One warp's rows.
  struct Owned {
    const KeyHead<C>& head;
    Rows<C::kGroup> rows;
    RowTerms* terms;

    DEVICE int first() const { return warp_index() * kWarpRows; }
    DEVICE int stored() const { return rows.count_before(head.queries()); }
    DEVICE int row(int slot) const { return first() + Scores::row_of(slot); }
    DEVICE int64 index(int slot) const { return head.row_index(rows.first + lesser(row(slot), stored() - 1)); }
    DEVICE bool is_live(int slot) const { return row(slot) < rows.count_before(head.visibility.queries); }
    DEVICE bool reports(int slot) const { return row(slot) < stored() && lane_index() % 4 == 0; }
  };

  struct Accumulators {
    RowStatistics softmax[Scores::kSlots];
    PerRow delta, drift;
    Queries dq;
    Fragment of_rounded[Scores::kDown];  // The tensor cores round for these as they do for the GEMM with the keys.
  };

  DEVICE KeyHead<C> locate(int& row_tile) const {
    uint32 flat_head, rank;
    raster.locate(blockIdx.x, flat_head, rank);
    row_tile = raster.tiles - 1 - rank;  // Later rows see more keys.
    return {problem, flat_head};
  }

  DEVICE Owned own(const KeyHead<C>& head, int row_tile) const {
    const auto rows = head.rows_from(row_tile * C::kRows);
    return {head, rows, &view_as<RowTerms>(row_terms[head.batch]) + head.row_index(rows.first)};
  }

  DEVICE void start_loads(typename Tile::OneOfEach& shared, Accumulators& acc, const Owned& owned,
                          const Walk& walk) const {
    const auto& head = owned.head;
    Tile::load_query(shared.query, head, owned.rows);
    Tile::load_output(shared.dout, head, owned.rows, dout);
    if (!walk.done()) Tile::load_value(shared.value, head, walk.first_key());
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      acc.softmax[slot] = view_as<const RowStatistics>(statistics[head.batch] + 2 * owned.index(slot));
      if (centring.anchors) prefetch(centring.anchors[head.batch] + owned.index(slot));
    }
  }

  DEVICE void write_terms(Accumulators& acc, const Owned& owned) const {
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      if (dlse && !acc.softmax[slot].is_empty()) acc.delta[slot] -= dlse[owned.head.batch][owned.index(slot)];
      if (owned.reports(slot)) owned.terms[owned.row(slot)] = {acc.softmax[slot], acc.delta[slot], 0};
      if (!owned.is_live(slot)) {
        acc.softmax[slot] = RowStatistics::empty();
        acc.delta[slot] = 0;
      }
    }
  }

  // One step of the walk. Keys load while dout vᵀ runs, and the next values during the other two GEMMs. It calls
  // before(weights, dp_at) while delta may still change, and then after(pairs, weights, dlogits).
  template <typename Before, typename After>
  DEVICE void add_tile(typename Tile::OneOfEach& shared, Accumulators& acc, const Owned& owned, Walk& walk,
                       Before before, After after) const {
    const auto& head = owned.head;
    const int first = owned.first(), first_key = walk.first_key();
    const auto gradient = softmax_gradient<Scores>(
        head, [&](Place place) { return RowTerms{acc.softmax[place.slot()], acc.delta[place.slot()]}; });
    await_tiles();
    Tile::load_key(shared.key, head, first_key);
    Tile::load_bias(shared.bias, head, owned.rows, first_key);
    const auto pairs = pairs_of<Scores, false>(head, owned.rows, first_key, first, walk.is_masked());
    Scores dlogits = dot_rows<Math, kWarpRows>(shared.dout, first, shared.value);
    await_tiles();
    walk.advance();
    if (!walk.done()) Tile::load_value(shared.value, head, walk.first_key());
    Scores weights = logit_dots<kWarpRows, false>(head, shared.query, first, shared.key);
    Scores slopes;
    slopes.for_each([](float& slope, int, int) { slope = 1; });
    pairs.to_logits(weights, Tile::template bias_of<false>(shared.bias, first), &slopes);
    gradient.to_weights(weights);
    before(weights, [&](Place place) { return gradient.after_dropout(dlogits[place], pairs, place); });
    gradient.subtract_delta(dlogits, pairs);
    gradient.to_dlogits(dlogits, weights);
    gradient.apply_slopes(dlogits, slopes, [&](Place place, float term) { acc.drift[place.slot()] += term; });
    auto rounded = [&](int m, int k) {
      const Operand<Math> operand(dlogits.fragment[m][k]);
      multiply_add(acc.of_rounded[m], operand, Operand<Math>(Fragment{1, 1, 1, 1, 1, 1, 1, 1}));
      return operand;
    };
    accumulate_product<Math, true, false>(acc.dq, rounded, shared.key);
    after(pairs, weights, dlogits);
  }

  DEVICE void write_dq(typename Tile::OneOfEach& shared, Accumulators& acc, const Owned& owned) const {
    const auto& head = owned.head;
    PerRow row_sums;
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      row_sums[slot] = acc.of_rounded[slot / 2].value[Fragment::index(slot % 2, 0)];
      if (problem.has_slopes()) row_sums[slot] -= reduce_quad<Sum>(acc.drift[slot]);
    }
    __syncwarp();  // A row's other lanes read its terms.
    centring.finish(acc.dq, row_sums, head, &view_as<RowTerms>(row_terms[head.batch]), owned.rows, owned.first());
    Tile::template write<C::kHeadDim>(shared.query, acc.dq, owned.stored(),
                                      head.template query_rows<C::kHeadDim>(dquery[head.batch], owned.rows));
  }
};

}  // namespace oajax
