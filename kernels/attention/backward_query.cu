// dq = scale Σ_keys dlogits k, where dlogits = p (dout vᵀ - delta). problem.cuh has the shapes.
// It also writes each row's RowTerms, which the other backward kernels read.
//
// This repeats two products of backward_key_value.cu, but sends no float sums through memory. It serves few keys, where
// memory sets the time, and a traced scale, whose gradient needs whole rows.
//
// A block owns kRows rows of one key head, so no sum crosses blocks. Keys load while dout vᵀ runs, and the
// next values during the other two products. With kHasOneTile, that tile gives delta as Σ p dp, and `out` is not read.
#include "attention/centring.cuh"
#include "attention/remainders.cuh"
#include "attention/softmax_gradient.cuh"
#include "attention/tiles.cuh"

namespace oajax {

template <typename C>
struct AttentionBackwardQuery {
  using Math = typename C::Math;
  using T = Storage<Math>;
  using Tile = Tiles<C>;
  static constexpr int kThreads = Tile::kThreads, kWarpRows = C::kRows / C::kWarps;
  using Scores = WarpTile<kWarpRows, C::kKeys>;
  using Outputs = WarpTile<kWarpRows, Tile::kValueDim>;
  using Queries = WarpTile<kWarpRows, Tile::kDim>;
  using Low = Remainders<T, C::kValueDim>;
  using PerRow = typename Scores::PerRow;
  using Shared = typename Tile::OneOfEach;

  Problem<C> problem;
  Schedule schedule;
  Batched<const T> out, dout;
  Batched<const uint32> remainders;
  Batched<const float> statistics, dlse;
  Centring<C> centring;
  Batched<T> dquery;
  Batched<float> row_terms;

  DEVICE void run(Shared& shared) const {
    uint32 flat_head, rank;
    schedule.locate(blockIdx.x, flat_head, rank);
    const KeyHead<C> head(problem, flat_head);
    const auto rows = head.rows_from((schedule.tiles - 1 - rank) * C::kRows);  // Later rows see more keys.
    const int first = warp_index() * kWarpRows, stored_rows = rows.count_before(head.queries());
    RowTerms* terms = &view_as<RowTerms>(row_terms[head.batch]) + head.row_index(rows.first);

    KeyWalk<C, C::kRows, C::kKeys, C::kGroup> walk(head, rows);
    Tile::load_query(shared.query, head, rows);
    Tile::load_output(shared.dout, head, rows, dout);
    if (!walk.done()) Tile::load_value(shared.value, head, walk.first_key());

    auto index_of = [&](int slot) {
      return head.row_index(rows.first + lesser(first + Scores::row_of(slot), stored_rows - 1));
    };
    auto is_live = [&](int slot) { return first + Scores::row_of(slot) < rows.count_before(head.visibility.queries); };
    auto reports = [&](int slot) { return first + Scores::row_of(slot) < stored_rows && lane_index() % 4 == 0; };
    RowStatistics softmax[Scores::kSlots];
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      softmax[slot] = view_as<const RowStatistics>(statistics[head.batch] + 2 * index_of(slot));
      if (centring.anchors) prefetch(centring.anchors[head.batch] + index_of(slot));
    }
    PerRow delta{};
    if constexpr (!C::kHasOneTile) delta = dot_with_outputs(shared.dout, head, rows, first);
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      if (dlse && !softmax[slot].is_empty()) delta[slot] -= dlse[head.batch][index_of(slot)];
      if (reports(slot)) terms[first + Scores::row_of(slot)] = {softmax[slot], delta[slot], 0};
      if (!is_live(slot)) {
        softmax[slot] = RowStatistics::empty();
        delta[slot] = 0;
      }
    }

    Queries sums{};
    // The tensor cores round for these as they do for the product with the keys.
    Patch rounded_sums[Scores::kDown] = {};
    PerRow drift{};
    auto terms_at = [&](Place place) { return RowTerms{softmax[place.slot()], delta[place.slot()]}; };
    const auto gradient = softmax_gradient<Scores>(head, terms_at);
    while (!walk.done()) {
      const int first_key = walk.first_key();
      await_tiles();
      Tile::load_key(shared.key, head, first_key);
      Tile::load_bias(shared.bias, head, rows, first_key);
      const auto pairs = pairs_of<Scores, false>(head, rows, first_key, first, walk.is_masked());
      Scores dlogits = dot_rows<Math, kWarpRows>(shared.dout, first, shared.value);
      await_tiles();
      walk.advance();
      if (!walk.done()) Tile::load_value(shared.value, head, walk.first_key());
      Scores weights = dot_rows<Math, kWarpRows>(shared.query, first, shared.key);
      Scores slopes;
      slopes.for_each([](float& slope, int, int) { slope = 1; });
      pairs.to_logits(weights, Tile::template bias_of<false>(shared.bias, first), &slopes);
      gradient.to_weights(weights);
      if constexpr (C::kHasOneTile) {
        PerRow dots{};
        Scores::for_each_place([&](Place place) {
          dots[place.slot()] += weights[place] * gradient.after_dropout(dlogits[place], pairs, place);
        });
        UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
          delta[slot] += reduce_quad<Sum>(dots[slot]);
          if (reports(slot) && is_live(slot)) terms[first + Scores::row_of(slot)].delta = delta[slot];
        }
      }
      gradient.subtract_delta(dlogits, pairs);
      gradient.to_dlogits(dlogits, weights);
      gradient.apply_slopes(dlogits, slopes, [&](Place place, float term) { drift[place.slot()] += term; });
      auto rounded = [&](int m, int k) {
        const Operand<Math> operand(dlogits.patch[m][k]);
        multiply_add(rounded_sums[m], operand, Operand<Math>(Patch{1, 1, 1, 1, 1, 1, 1, 1}));
        return operand;
      };
      accumulate_product<Math, true, false>(sums, rounded, shared.key);
    }

    PerRow row_sums;
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      row_sums[slot] = rounded_sums[slot / 2].value[Patch::index(slot % 2, 0)];
      if (problem.has_slopes()) row_sums[slot] -= reduce_quad<Sum>(drift[slot]);
    }
    __syncwarp();  // A row's other lanes read its terms.
    centring.apply(sums, row_sums, head, &view_as<RowTerms>(row_terms[head.batch]), rows, first);

    if (problem.scale) {
      Queries queries;
      PerRow dscale{};
      queries.load(shared.query, first);
      sums.zip(queries, [&](float sum, float q, int slot, int) { dscale[slot] += sum * q; });
      UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
        const float total = reduce_quad<Sum>(dscale[slot]) / gradient.gain;
        if (reports(slot)) terms[first + Scores::row_of(slot)].dscale = total;
      }
    }
    sums.scale(head.gradient_scale());
    Tile::template write<C::kHeadDim>(shared.query, sums, stored_rows,
                                      head.template query_rows<C::kHeadDim>(dquery[head.batch], rows));
  }

  // Σ dout out of each row, as the diagonal of a tensor-core product. It is then rounded exactly as dout vᵀ
  // is, and a row that attends to a single key gets a gradient of exactly 0. What the tensor cores do not see of
  // `out` is added apart.
  DEVICE PerRow dot_with_outputs(const typename Tile::Output& douts, const KeyHead<C>& head, Rows<C::kGroup> rows,
                                 int first) const {
    const auto outs = head.template query_rows<C::kValueDim>(out[head.batch], rows);
    const auto lows = head.template query_rows<Low::kWords>(remainders[head.batch], rows);
    const int last_row = rows.count_before(head.queries()) - 1;
    Outputs outputs;
    uint32 low_words[Outputs::kSlots][Outputs::kAcross] = {};
    UNROLL for (int slot = 0; slot < Outputs::kSlots; ++slot) {
      const int row = lesser(first + Outputs::row_of(slot), last_row);
      UNROLL for (int k = 0; k < Outputs::kAcross; ++k) {
        UNROLL for (int i = 0; i < 4; i += 2) {
          const int at = Patch::index(slot % 2, i);
          const auto pair = load_columns<2, C::kValueDim>(outs(row), 16 * k + Patch::column(at));
          outputs.patch[slot / 2][k].value[at] = pair[0];
          outputs.patch[slot / 2][k].value[at + 1] = pair[1];
        }
        if (remainders) low_words[slot][k] = *lows(row, Low::word_of(16 * k + Patch::column(0)));
      }
    }
    await_tiles();
    PerRow dots{};
    UNROLL for (int m = 0; m < Outputs::kDown; ++m) {
      Patch product{};
      UNROLL for (int k = 0; k < Outputs::kAcross; ++k) {
        const Patch &seen = outputs.patch[m][k], factors = load_patch(douts, first + 16 * m, 16 * k);
        multiply_add(product, load_operand<Math, Side::kLeft>(douts, first + 16 * m, 16 * k), Operand<Math>(seen));
        UNROLL for (int i = 0; i < 8 && !kSame<Math, tf32x3>; ++i) {
          const int slot = 2 * m + Patch::half(i);
          dots[slot] += factors.value[i] * unseen_part(seen.value[i], low_words[slot][k], i / 4 * 2 + i % 2);
        }
      }
      UNROLL for (int i = 0; i < 8; ++i) {
        if (Patch::row(i) == Patch::column(i)) dots[2 * m + Patch::half(i)] += product.value[i];
      }
    }
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) dots[slot] = reduce_quad<Sum>(dots[slot]);
    return dots;
  }

  static DEVICE float unseen_part(float output, uint32 low_word, int byte) {
    if constexpr (kSame<Math, tf32>) return output - cut_to_tf32(add_half_unit(output));
    return Low::restore(output, low_word, byte) - output;
  }
};

}  // namespace oajax
