// dQ' of second.cuh, with seven GEMMs for each tile. problem.cuh has the shapes.
//
// A block owns kRows rows of one key head, and streams over the key tiles that they see. The keys load while dO Vᵀ
// runs, and the next values during the other GEMMs.
//
// As in centring.cuh, a row of the rounded dS' or dS adds up to some excess over its true sum. dQ' loses that excess
// times the row's anchor key, or times that key's tangent.
#include "attention/derivatives/second.cuh"
#include "attention/softmax/centring.cuh"

namespace oajax {

template <typename C>
struct AttentionSecondQuery {
  using Tile = DerivativeTiles<C>;
  using Step = SecondStep<C>;
  using Math = typename Tile::Math;
  using T = Storage<Math>;
  static constexpr int kThreads = Tile::kThreads;
  using Scores = typename Step::Scores;
  using Accumulator = typename Tile::template Accumulator<C::kHeadDim>;
  using Douts = typename Tile::template Factor<C::kRows, C::kValueDim>;

  union Shared {
    struct {
      typename Tile::Queries queries;
      Douts douts;
      typename Tile::Keys keys;
      typename Tile::Values values;
      typename Tile::Bias bias;
    } in;
    typename Tile::template Staging<C::kRows, C::kHeadDim> out;
  };

  Problem<C> problem;
  Directions<C> directions;
  Rasterization raster;
  PreciseRows<C> outputs, output_tangents;
  Batched<const T> dout;
  Batched<const float> statistics, lse_tangents, dlse;
  Batched<const int> anchors;
  Batched<T> dquery;
  Batched<float> second_terms;

  DEVICE void run(Shared& shared) const {
    uint32 flat_head, rank;
    raster.locate(blockIdx.x, flat_head, rank);
    const KeyHead<C> head(problem, flat_head);
    const auto rows = head.rows_from((raster.tiles - 1 - rank) * C::kRows);  // Later rows see more keys.
    const int first = 16 * warp_index();
    auto& in = shared.in;

    KeyWalk<C, C::kRows, C::kKeys, C::kGroup> walk(head, rows);
    auto load_values = [&] {
      if (!walk.done()) Tile::load_values(in.values, head, directions, walk.first_key());
    };
    Tile::load(in.queries, head, directions, rows);
    Tile::load_output(in.douts, head, rows, dout);
    load_values();
    const auto terms = find_terms(head, rows, in.douts);
    auto terms_at = [&](Place place) { return terms[place.slot()]; };

    Accumulator acc{};
    Fragment row_sums{};  // of the rounded dS' in its left half, and of dS in its right
    while (!walk.done()) {
      const auto pairs = pairs_of<Scores, false>(head, rows, walk.first_key(), first, walk.is_masked());
      Step step;
      Tile::await();
      Tile::load_keys(in.keys, head, directions, walk.first_key());
      Tile::load_bias(in.bias, head, rows, walk.first_key());
      step.start_dp(in.douts, in.values);
      walk.advance();
      Tile::template finish<0>();
      Tile::await();
      Tile::start_logits(step.weights, head, in.queries, in.keys);
      load_values();
      Tile::start_logit_tangents(step.weight_tangents, in.queries, in.keys);
      step.template find_weights<Tile::kLogitTerms>(pairs, Tile::template bias_of<false>(in.bias, first), terms_at);
      step.differentiate(pairs, terms_at);

      typename Step::Packed of_keys, of_tangents;
      pack(of_keys, step.dlogit_tangents, row_sums, 0);
      if constexpr (C::kVariesKey) pack(of_tangents, step.dlogits, row_sums, 1);
      Tile::start_add(acc, of_keys, in.keys[kPrimal]);
      if constexpr (C::kVariesKey) Tile::start_add(acc, of_tangents, in.keys[kTangent]);
      Tile::template finish<0>(acc, of_keys);
      if constexpr (C::kVariesKey) Tile::template finish<0>(of_tangents);
    }

    UNROLL for (int slot = 0; slot < 2; ++slot) centre(acc, row_sums, head, rows, terms[slot], slot);
    acc.scale(head.gradient_scale());
    Tile::template write<C::kHeadDim>(shared.out, acc, rows.count_before(head.queries()),
                                      head.template query_rows<C::kHeadDim>(dquery[head.batch], rows));
  }

  static DEVICE int row_of(int slot) { return 16 * warp_index() + Scores::row_of(slot); }
  static DEVICE int64 index_of(const KeyHead<C>& head, Rows<C::kGroup> rows, int slot) {
    return head.row_index(rows.first + Tile::stored_row(head, rows, slot));
  }

  DEVICE float dlse_of(const KeyHead<C>& head, int64 index, RowStatistics row) const {
    return dlse && !row.is_empty() ? dlse[head.batch][index] : 0;
  }

  DEVICE Array<SecondTerms, 2> find_terms(const KeyHead<C>& head, Rows<C::kGroup> rows, const Douts& douts) const {
    Floats<2> delta{}, delta_tangent{};
    await_tiles();
    UNROLL for (int n = 0; n < ceil_div(C::kValueDim, 16); ++n) {
      const Fragment factors = load_fragment(douts, 16 * warp_index(), 16 * n);
      const Fragment out = outputs.load(head, rows, n), tangent = output_tangents.load(head, rows, n);
      UNROLL for (int i = 0; i < 8; ++i) {
        delta[Fragment::half(i)] += factors.value[i] * out.value[i];
        delta_tangent[Fragment::half(i)] += factors.value[i] * tangent.value[i];
      }
    }
    Array<SecondTerms, 2> terms;
    UNROLL for (int slot = 0; slot < 2; ++slot) {
      const int64 index = index_of(head, rows, slot);
      const auto row = view_as<const RowStatistics>(statistics[head.batch] + 2 * index);
      terms[slot] = {row, reduce_quad<Sum>(delta[slot]) - dlse_of(head, index, row),
                     reduce_quad<Sum>(delta_tangent[slot]), lse_tangents[head.batch][index]};
      if (row_of(slot) < rows.count_before(head.queries()) && lane_index() % 4 == 0) {
        (&view_as<SecondTerms>(second_terms[head.batch]))[index] = terms[slot];
      }
    }
    return terms;
  }

  // The tensor cores round for the sums as they do for the GEMM with the keys.
  static DEVICE void pack(typename Step::Packed& packed, const Scores& values, Fragment& row_sums, int half) {
    Fragment ones;
    UNROLL for (int i = 0; i < 8; ++i) ones.value[i] = Fragment::half(i) == half;
    packed.pack(values);
    UNROLL for (const auto& operand : packed.fragment) multiply_add(row_sums, operand, Operand<Math>(ones));
  }

  DEVICE void centre(Accumulator& acc, const Fragment& row_sums, const KeyHead<C>& head, Rows<C::kGroup> rows,
                     const SecondTerms& terms, int slot) const {
    const int64 index = index_of(head, rows, slot);
    const int anchor = anchors[head.batch][index];
    if (anchor < 0) return;
    auto subtract = [&](const Batched<const T>& keys, int half, float true_sum) {
      const float excess = row_sums.value[Fragment::index(slot, 2 * half)] - true_sum * head.loss_scale();
      const T* key = head.template key_rows<C::kHeadDim>(keys[head.batch], anchor)(0);
      typename Centring<C>::Correction{key, excess, true}.apply_to_row(acc, slot);
    };
    const float of_sink = head.sink_weight(terms.statistics, rows.head(row_of(slot)));
    subtract(problem.key, 0, of_sink * (terms.delta_tangent - terms.lse_tangent * terms.delta));
    if constexpr (C::kVariesKey)
      subtract(directions.key, 1, of_sink * terms.delta + dlse_of(head, index, terms.statistics));
  }
};

}  // namespace oajax
