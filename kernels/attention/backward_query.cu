// dq = scale Σ_keys dlogits k, where dlogits = p (dout vᵀ - delta). problem.cuh has the shapes.
// It also writes each row's RowTerms, which the other backward kernels read.
//
// A block owns kRows rows of one key head, so no sum crosses blocks. Keys load while dout vᵀ runs, and the
// next values during the other two products.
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
  using PerRow = typename Scores::PerRow;
  using Shared = typename Tile::OneOfEach;

  Problem<C> problem;
  Schedule schedule;
  Batched<const T> out, dout;
  Batched<const float> statistics, dlse;
  Batched<T> dquery;
  Batched<float> row_terms;

  DEVICE void run(Shared& shared) const {
    uint32 flat_head, rank;
    schedule.locate(blockIdx.x, flat_head, rank);
    const KeyHead<C> head(problem, flat_head);
    const auto rows = head.rows_from((schedule.tiles - 1 - rank) * C::kRows);  // Later rows see more keys.
    const int first = warp_index() * kWarpRows, stored_rows = rows.count_before(head.queries());
    RowTerms* terms = &view_as<RowTerms>(row_terms[head.batch]) + head.row_index(rows.first);

    KeyWalk<C, C::kKeys> walk(head, rows.queries(C::kRows, head.queries()));
    Tile::load_query(shared.query, head, rows);
    Tile::load_output(shared.dout, head, rows, dout);
    if (!walk.done()) Tile::load_value(shared.value, head, walk.first_key());

    RowStatistics softmax[Scores::kSlots];
    PerRow delta = dot_with_outputs(shared.dout, head, rows, first);
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      const int row = first + Scores::row_of(slot);
      const int64 index = head.row_index(rows.first + lesser(row, stored_rows - 1));
      softmax[slot] = view_as<const RowStatistics>(statistics[head.batch] + 2 * index);
      if (dlse && !softmax[slot].is_empty()) delta[slot] -= dlse[head.batch][index];
      if (row < stored_rows && lane_index() % 4 == 0) terms[row] = {softmax[slot], delta[slot], 0};
      if (row >= rows.count_before(head.visibility.queries)) softmax[slot] = {0, kInfinity}, delta[slot] = 0;
    }

    Queries sums{};
    while (!walk.done()) {
      const int first_key = walk.first_key();
      await_tiles();
      Tile::load_key(shared.key, head, first_key);
      Tile::load_bias(shared.bias, head, rows, first_key);
      Scores dlogits = dot_rows<Math, kWarpRows>(shared.dout, first, shared.value);
      dlogits.for_each([&](float& dp, int slot, int) { dp -= delta[slot]; });
      await_tiles();
      walk.advance();
      if (!walk.done()) Tile::load_value(shared.value, head, walk.first_key());
      Scores logits = dot_rows<Math, kWarpRows>(shared.query, first, shared.key);
      Tile::template to_logits<false>(logits, dlogits, shared.bias, head, rows, first_key, first);
      dlogits.zip(logits,
                  [&](float& d, float logit, int slot, int) { d *= softmax[slot].probability(logit, head.rate()); });
      add_product<Math>(sums, dlogits, shared.key);
    }

    if (problem.traced_scale) {
      Queries queries;
      PerRow dscale{};
      queries.load(shared.query, first);
      sums.zip(queries, [&](float sum, float q, int slot, int) { dscale[slot] += sum * q; });
      UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
        const float total = reduce_quad<Sum>(dscale[slot]);
        if (const int row = first + Scores::row_of(slot); row < stored_rows && lane_index() % 4 == 0)
          terms[row].dscale = total;
      }
    }
    sums.for_each([&](float& sum, int, int) { sum *= head.scale; });
    Tile::template write<C::kHeadDim>(shared.query, sums, stored_rows,
                                      head.template query_rows<C::kHeadDim>(dquery[head.batch], rows));
  }

  // Σ dout out of each row, as the diagonal of a tensor-core product. It is then rounded exactly as dout vᵀ
  // is, and a row that attends to a single key gets a gradient of exactly 0.
  DEVICE PerRow dot_with_outputs(const typename Tile::Output& douts, const KeyHead<C>& head, Rows<C::kGroup> rows,
                                 int first) const {
    const auto start_of = head.template query_rows<C::kValueDim>(out[head.batch], rows);
    const int last_row = rows.count_before(head.queries()) - 1;
    Operand<Math> outputs[Outputs::kDown][Outputs::kAcross];
    UNROLL for (int m = 0; m < Outputs::kDown; ++m) {
      UNROLL for (int k = 0; k < Outputs::kAcross; ++k) {
        Patch patch;
        UNROLL for (int i = 0; i < 8; i += 2) {
          const T* row = start_of(lesser(first + 16 * m + Patch::row(i), last_row));
          const auto pair = load_columns<2, C::kValueDim>(row, 16 * k + Patch::column(i));
          patch.value[i] = pair[0], patch.value[i + 1] = pair[1];
        }
        outputs[m][k] = Operand<Math>(patch);
      }
    }
    await_tiles();
    PerRow dots{};
    UNROLL for (int m = 0; m < Outputs::kDown; ++m) {
      Patch product{};
      UNROLL for (int k = 0; k < Outputs::kAcross; ++k) {
        multiply_add(product, load_operand<Math, Side::kLeft>(douts, first + 16 * m, 16 * k), outputs[m][k]);
      }
      UNROLL for (int i = 0; i < 8; ++i) {
        if (Patch::row(i) == Patch::column(i)) dots[2 * m + Patch::half(i)] = product.value[i];
      }
    }
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) dots[slot] = reduce_quad<Sum>(dots[slot]);
    return dots;
  }
};

}  // namespace oajax
