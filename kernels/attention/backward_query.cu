// dq = scale Σ_keys dlogits k, where dlogits = p (dout vᵀ - delta). problem.cuh has the shapes.
// It also writes each row's RowTerms, which the other backward kernels read.
//
// This repeats two products of backward_key_value.cu, but sends no float sums through memory. It serves few keys, where
// memory sets the time, and a traced scale, whose gradient needs whole rows.
//
// A block owns kRows rows of one key head, so no sum for dq crosses blocks. Keys load while dout vᵀ runs, and the
// next values during the other two products. With kHasOneTile, that tile gives delta as Σ p dp, and `out` is not read.
// With kForKeys, the block also gives its rows' part of dk and dv, and a later kernel adds the parts in order.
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
  using Swapped = SharedTile<T, C::kRows, C::kKeys>;
  static_assert(C::kHasOneTile || !C::kForKeys);

  struct Shared : Tile::OneOfEach {
    Select<C::kForKeys, Swapped, Nothing> weights, dlogits;
  };

  Problem<C> problem;
  Schedule schedule;
  Batched<const T> out, dout;
  Batched<const uint32> remainders;
  Batched<const float> statistics, dlse;
  Centring<C> centring;
  Batched<T> dquery;
  Batched<T> dkey, dvalue;  // [S, K, row tiles, H]
  Batched<float> row_terms;
  Batched<float> dbias;  // [N, T, S], only where one tile holds all the keys and there is no score_fn

  DEVICE void run(Shared& shared) const {
    uint32 flat_head, rank;
    schedule.locate(blockIdx.x, flat_head, rank);
    const KeyHead<C> head(problem, flat_head);
    const int row_tile = schedule.tiles - 1 - rank;  // Later rows see more keys.
    const auto rows = head.rows_from(row_tile * C::kRows);
    const int first = warp_index() * kWarpRows, stored_rows = rows.count_before(head.queries());
    RowTerms* terms = &view_as<RowTerms>(row_terms[head.batch]) + head.row_index(rows.first);

    KeyWalk<C, C::kRows, C::kKeys, C::kGroup> walk(head, rows);
    Tile::load_query(shared.query, head, rows);
    Tile::load_output(shared.dout, head, rows, dout);
    const bool sees_keys = !walk.done();
    if (sees_keys) Tile::load_value(shared.value, head, walk.first_key());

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
      if (dbias) write_dbias(dlogits, head, rows, first);
      gradient.apply_slopes(dlogits, slopes, [&](Place place, float term) { drift[place.slot()] += term; });
      auto rounded = [&](int m, int k) {
        const Operand<Math> operand(dlogits.patch[m][k]);
        multiply_add(rounded_sums[m], operand, Operand<Math>(Patch{1, 1, 1, 1, 1, 1, 1, 1}));
        return operand;
      };
      accumulate_product<Math, true, false>(sums, rounded, shared.key);
      if constexpr (C::kForKeys) {
        pairs.drop(weights);
        weights.store(shared.weights, first);
        dlogits.store(shared.dlogits, first);
      }
    }
    if (dbias && !sees_keys) write_dbias({}, head, rows, first);
    if constexpr (C::kForKeys) {
      await_tiles();
      sum_over_rows(shared.key, shared.dlogits, shared.query, sees_keys, head.gradient_scale());
      sum_over_rows(shared.value, shared.weights, shared.dout, sees_keys, problem.dropout_scale);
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
    if constexpr (C::kForKeys) {
      write_part<C::kHeadDim>(shared.key, dkey, head, row_tile);
      write_part<C::kValueDim>(shared.value, dvalue, head, row_tile);
    }
  }

  DEVICE void write_dbias(const Scores& dlogits, const KeyHead<C>& head, Rows<C::kGroup> rows, int first) const {
    const float unit = 1 / head.gain();
    Scores::for_each_place([&](Place place) {
      const int row = first + Scores::row_of(place.slot()), query = rows.query(row), key = place.column();
      const int64 pair = (int64(rows.head(row)) * head.queries() + query) * head.keys() + key;
      if (query < head.queries() && key < head.keys()) dbias[head.batch][pair] = dlogits[place] * unit;
    });
  }

  // result = scale leftᵀ right, or 0 if `left` was not filled. The warps take the columns in turn.
  template <typename Result, typename Right>
  static DEVICE void sum_over_rows(Result& result, const Swapped& left, const Right& right, bool is_filled,
                                   float scale) {
    for (int column = 16 * warp_index(); column < Right::kColumns; column += 16 * C::kWarps) {
      WarpTile<C::kKeys, 16> sums{};
      UNROLL for (int row = 0; row < C::kRows && is_filled; row += 16) {
        const auto columns = load_operand<Math, Side::kRight, true>(right, column, row);
        UNROLL for (int m = 0; m < sums.kDown; ++m) {
          multiply_add(sums.patch[m][0], load_operand<Math, Side::kLeft, true>(left, 16 * m, row), columns);
        }
      }
      sums.scale(scale);
      UNROLL for (int m = 0; m < sums.kDown; ++m) store_patch(result, 16 * m, column, sums.patch[m][0]);
    }
  }

  template <int kWidth, typename Result>
  DEVICE void write_part(const Result& result, const Batched<T>& parts, const KeyHead<C>& head, int row_tile) const {
    T* first = parts[head.batch] + (head.index * schedule.tiles + row_tile) * kWidth;
    const int stride = problem.key_heads * schedule.tiles * kWidth;
    store_rows<kThreads, kWidth>(result, head.keys(), RowsInMemory<T, kWidth>{first, stride});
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
