// The tangents of the output and of the log-sum-exp, with five GEMMs for each tile. problem.cuh has the shapes.
// With primes for tangents, S the logits and P the probabilities:
//
//   S' = scale slope (Q' Kᵀ + Q K'ᵀ)        lse' = Σ P S'        O' = (P ∘ (S' - lse')) V + P V'
//
// A block owns kRows rows of one key head, and streams over the key tiles that they see. P comes from the statistics of
// the forward pass, so nothing is rescaled.
//
// Where keys share a large part, so does a row of S', and that part must cancel before the weights are rounded. lse' is
// known only at the end. So each row subtracts a centre, its S' at one heavy key, and then adds (centre - lse') O.
//
// That key is the anchor (centring.cuh). But if another key holds most of the weight, centre - lse' is far larger than
// O', and magnifies the error of O. A block with a row where that is possible first looks for the heaviest keys, which
// takes a sixth GEMM.
#include "attention/derivatives/tiles.cuh"
#include "attention/softmax/results.cuh"

namespace oajax {

template <typename C>
struct AttentionTangent {
  using Tile = DerivativeTiles<C>;
  using Math = typename Tile::Math;
  static constexpr int kThreads = Tile::kThreads;
  using Scores = WarpTile<16, C::kKeys>;
  using Walk = KeyWalk<C, C::kRows, C::kKeys, C::kGroup>;
  using Accumulator = typename Tile::template Accumulator<C::kValueDim>;

  union Shared {
    struct {
      typename Tile::Queries queries;
      typename Tile::Keys keys;
      typename Tile::Values values;
      typename Tile::Bias bias;
    } in;
    typename Tile::template Staging<C::kRows, C::kValueDim> out;
  };

  struct Row {
    RowStatistics statistics;
    int heavy_key;      // or -1 if it sees none
    float centre, sum;  // The sum is of this lane's weights times S' - centre.

    // The weights are P times about the root of the row's total. That gives P ∘ S' the size of O', so that float16 has
    // the range for it. The factor is a power of two, which leaves the anchor's weight exact.
    DEVICE RowStatistics of_weights() const { return {statistics.shift, floorf(statistics.log_total / 2)}; }
    DEVICE float normalizer() const { return fast_exp2(of_weights().log_total - statistics.log_total); }

    // The anchor's weight is 1, and no weight is above 2^kSlack.
    DEVICE bool may_have_a_heavier_key() const {
      return statistics.log_total > 0.5f && statistics.log_total < OnlineSoftmax<Scores, true>::kSlack + 2;
    }
  };

  Problem<C> problem;
  Directions<C> directions;
  Rasterization raster;
  PreciseRows<C> outputs;
  Batched<const float> statistics;
  Batched<const int> anchors;
  Results<C> results;
  Batched<float> lse_tangents;

  DEVICE void run(Shared& shared) const {
    uint32 flat_head, rank;
    raster.locate(blockIdx.x, flat_head, rank);
    const KeyHead<C> head(problem, flat_head);
    const auto rows = head.rows_from((raster.tiles - 1 - rank) * C::kRows);  // Later rows see more keys.
    const Walk walk(head, rows);
    Tile::load(shared.in.queries, head, directions, rows);
    load_keys(shared, walk);
    Row mine[2] = {open(head, rows, Tile::stored_row(head, rows, 0)),
                   open(head, rows, Tile::stored_row(head, rows, 1))};
    Accumulator acc{};
    if constexpr (Tile::kLogitTerms > 0) find_centres(shared, walk, mine, acc);
    sweep<true>(shared, walk, mine, acc);
    write(shared, head, rows, acc, mine);
  }

  DEVICE void load_keys(Shared& shared, const Walk& walk) const {
    if (walk.done()) return;
    Tile::load_keys(shared.in.keys, walk.head, directions, walk.first_key());
    Tile::load_bias(shared.in.bias, walk.head, walk.rows, walk.first_key());
  }

  // The walk's first keys are on their way, here and in every function that takes one. Starting a GEMM holds a warp up
  // until the one before has run, so the loads start between two. Without kAdds it finds only the rows' sums.
  template <bool kAdds>
  DEVICE void sweep(Shared& shared, Walk walk, Row (&mine)[2], Accumulator& acc) const {
    constexpr bool kOfValues = kAdds && Tile::kLogitTerms > 0, kOfTangents = kAdds && C::kVariesValue;
    const int first = 16 * warp_index();
    auto& in = shared.in;
    while (!walk.done()) {
      const auto pairs = pairs_of<Scores, false>(walk.head, walk.rows, walk.first_key(), first, walk.is_masked());
      Scores weights, tangents;
      Tile::await();
      Tile::start_logits(weights, walk.head, in.queries, in.keys);
      if constexpr (kAdds) Tile::load_values(in.values, walk.head, directions, walk.first_key());
      Tile::start_logit_tangents(tangents, in.queries, in.keys);
      weigh(pairs, weights, tangents, Tile::template bias_of<false>(in.bias, first), mine);

      PackedTile<Math, C::kKeys> of_values, of_tangents;
      if constexpr (kOfValues) of_values.pack(tangents);
      if constexpr (kOfTangents) of_tangents.pack(weights);
      walk.advance();
      Tile::await();
      if constexpr (kOfValues) Tile::start_add(acc, of_values, in.values[kPrimal]);
      load_keys(shared, walk);
      if constexpr (kOfTangents) Tile::start_add(acc, of_tangents, in.values[kTangent]);
      if constexpr (kOfValues) Tile::template finish<0>(acc, of_values);
      if constexpr (kOfTangents) Tile::template finish<0>(acc, of_tangents);
    }
  }

  DEVICE void find_centres(Shared& shared, const Walk& walk, Row (&mine)[2], Accumulator& acc) const {
    // Exact products have no digits to spare for the error of O, so their centre is lse' itself.
    if constexpr (kSame<Math, tf32x3_fine> || kSame<Math, split_f16>) {
      sweep<false>(shared, walk, mine, acc);
      load_keys(shared, walk);
      UNROLL for (Row& row : mine) row = {row.statistics, row.heavy_key, reduce_quad<Sum>(row.sum) * row.normalizer()};
    } else {
      centre_on_heavy_keys(shared, walk, mine);
    }
  }

  DEVICE void centre_on_heavy_keys(Shared& shared, const Walk& walk, Row (&mine)[2]) const {
    const KeyHead<C>& head = walk.head;
    if (any_row_may_have_a_heavier_key(head, walk.rows)) {
      find_heaviest_keys(shared, walk, mine);
      load_keys(shared, walk);
    }
    UNROLL for (int slot = 0; slot < 2; ++slot) {
      const int row = Tile::stored_row(head, walk.rows, slot), key = mine[slot].heavy_key;
      const float centre = logit_tangent(head, walk.rows, row, greater(key, 0));
      mine[slot].centre = key < 0 ? 0 : centre;
    }
  }

  // Turns the dot products into weights, and their tangents into weights times S' - centre.
  template <typename Pairs, typename Bias>
  DEVICE void weigh(const Pairs& pairs, Scores& weights, Scores& tangents, Bias bias, Row (&mine)[2]) const {
    const bool needs_slopes = Tile::kLogitTerms > 0 && problem.has_slopes();
    if (needs_slopes) Tile::template finish<0>(tangents);
    Tile::template finish<Tile::kLogitTerms>(weights);
    pairs.to_logits(weights, bias, needs_slopes ? &tangents : nullptr);
    weights.for_each([&](float& x, int slot, int) { x = mine[slot].of_weights().probability(x, pairs.head.rate()); });
    if constexpr (Tile::kLogitTerms > 0) {
      Tile::template finish<0>(tangents);
      pairs.clear_hidden(tangents, weights);
      tangents.zip(weights, [&](float& tangent, float weight, int slot, int) {
        tangent = weight * fmaf(tangent, pairs.head.scale, -mine[slot].centre);
        mine[slot].sum += tangent;
      });
      pairs.drop(tangents);
    }
    pairs.drop(weights);
  }

  DEVICE Row open(const KeyHead<C>& head, Rows<C::kGroup> rows, int row) const {
    const int64 index = head.row_index(rows.first + row);
    return {view_as<const RowStatistics>(statistics[head.batch] + 2 * index), anchors[head.batch][index]};
  }

  DEVICE bool any_row_may_have_a_heavier_key(const KeyHead<C>& head, Rows<C::kGroup> rows) const {
    bool any = false;
    UNROLL for (int first = 0; first < C::kRows; first += kWarpSize) {
      const int row = lesser(first + lane_index() % C::kRows, rows.count_before(head.queries()) - 1);
      any |= open(head, rows, row).may_have_a_heavier_key();
    }
    return __any_sync(kAllLanes, any);
  }

  DEVICE void find_heaviest_keys(Shared& shared, Walk walk, Row (&mine)[2]) const {
    const int first = 16 * warp_index();
    auto& in = shared.in;
    Floats<2> peaks{-kInfinity, -kInfinity};
    int keys[2] = {};
    while (!walk.done()) {
      const int first_key = walk.first_key();
      const auto pairs = pairs_of<Scores, false>(walk.head, walk.rows, first_key, first, walk.is_masked());
      Scores logits;
      Tile::await();
      Tile::start_logits(logits, walk.head, in.queries, in.keys);
      walk.advance();
      Tile::template finish<0>(logits);
      pairs.to_logits(logits, Tile::template bias_of<false>(in.bias, first));
      __syncthreads();
      if (!walk.done()) Tile::load_key(in.keys[kPrimal], walk.head, walk.first_key());
      if (!walk.done()) Tile::load_bias(in.bias, walk.head, walk.rows, walk.first_key());
      logits.for_each([&](float logit, int slot, int column) {
        keys[slot] = logit > peaks[slot] ? first_key + column : keys[slot];
        peaks[slot] = fmaxf(peaks[slot], logit);
      });
    }
    UNROLL for (int slot = 0; slot < 2; ++slot) {  // No row's bits depend on whether another row asked.
      const int key = reduce_lanes<Greatest, 4>(peaks[slot] == reduce_quad<Max>(peaks[slot]) ? keys[slot] : 0);
      if (mine[slot].may_have_a_heavier_key() && mine[slot].heavy_key >= 0) mine[slot].heavy_key = key;
    }
  }

  // S' of one pair, which the four lanes of a row compute together.
  DEVICE float logit_tangent(const KeyHead<C>& head, Rows<C::kGroup> rows, int row, int key) const {
    float dot_product = 0, tangent = 0;
    UNROLL for (int first = 0; first < C::kHeadDim; first += 32) {
      auto part = [&](auto* values) { return load_columns<8, C::kHeadDim>(values, first + lane_index() % 4 * 8); };
      auto of_row = [&](auto& array) {
        return part(head.template query_rows<C::kHeadDim>(array[head.batch], rows)(row));
      };
      auto of_key = [&](auto& array) { return part(head.template key_rows<C::kHeadDim>(array[head.batch], key)(0)); };
      dot_product += dot(of_row(problem.query), of_key(problem.key));
      if constexpr (C::kVariesQuery) tangent += dot(of_row(directions.query), of_key(problem.key));
      if constexpr (C::kVariesKey) tangent += dot(of_row(problem.query), of_key(directions.key));
    }
    const Pair pair{rows.head(row), rows.query(row), key, head.queries() - 1, head.keys() - 1};
    const float slope = problem.has_slopes() ? slope_of(head, pair, reduce_quad<Sum>(dot_product)) : 1;
    return reduce_quad<Sum>(tangent) * head.scale * slope;
  }

  DEVICE void write(Shared& shared, const KeyHead<C>& head, Rows<C::kGroup> rows, Accumulator& acc,
                    const Row (&mine)[2]) const {
    const int first = 16 * warp_index(), stored = rows.count_before(head.queries());
    const float unit = C::kIsNarrowed ? 1 / head.loss_scale() : 1;  // of the directions
    Floats<2> factors, excess;                                      // centre - lse'
    UNROLL for (int slot = 0; slot < 2; ++slot) {
      const int row = first + Scores::row_of(slot);
      const float of_sink = head.sink_weight(mine[slot].statistics, rows.head(row));
      factors[slot] = mine[slot].normalizer() * problem.dropout_scale;
      excess[slot] = mine[slot].centre * of_sink - reduce_quad<Sum>(mine[slot].sum) * mine[slot].normalizer();
      if (row < stored && lane_index() % 4 == 0) {
        lse_tangents[head.batch][head.row_index(rows.first + row)] = (mine[slot].centre - excess[slot]) * unit;
      }
    }
    acc.scale_rows(factors);
    UNROLL for (int n = 0; n < ceil_div(C::kValueDim, 16) && Tile::kLogitTerms > 0; ++n) {
      const Fragment out = outputs.load(head, rows, n);
      UNROLL for (int i = 0; i < 8; ++i) acc[{0, n, i}] += excess[Fragment::half(i)] * out.value[i];
    }
    acc.scale(unit);
    results.write_remainders(head, acc, WarpRows<C::kGroup>{head.rows_from(rows.first + first), stored - first});
    Tile::template write<C::kValueDim>(shared.out, acc, stored, results.out_rows(head, rows, 0));
  }
};

}  // namespace oajax
