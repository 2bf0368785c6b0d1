// dq by itself, as query_gradient.cuh defines it, with delta = Σ dout out.
//
// This repeats two GEMMs of backward_key_value.cu, but sends no accumulator through memory. It serves few keys, where
// memory sets the time.
#include "attention/portable/query_gradient.cuh"
#include "attention/softmax/remainders.cuh"

namespace oajax {

template <typename C>
struct AttentionBackwardQuery : QueryGradient<C> {
  using Base = QueryGradient<C>;
  using Math = typename C::Math;
  using Tile = Tiles<C>;
  using Shared = typename Tile::OneOfEach;
  using PerRow = typename Base::PerRow;
  using Outputs = WarpTile<Base::kWarpRows, Tile::kValueDim>;
  using Low = Remainders<Storage<Math>, C::kValueDim>;

  Batched<const Storage<Math>> out;
  Batched<const uint32> remainders;

  DEVICE void run(Shared& shared) const {
    int row_tile;
    const KeyHead<C> head = this->locate(row_tile);
    const auto owned = this->own(head, row_tile);
    typename Base::Walk walk(head, owned.rows);
    typename Base::Accumulators acc{};
    this->start_loads(shared, acc, owned, walk);
    acc.delta = dot_with_outputs(shared.dout, head, owned.rows, owned.first());
    this->write_terms(acc, owned);
    while (!walk.done()) this->add_tile(shared, acc, owned, walk, [](auto&&...) {}, [](auto&&...) {});
    this->write_dq(shared, acc, owned);
  }

  // Σ dout out of each row, as the diagonal of a tensor-core GEMM. It is then rounded exactly as dout vᵀ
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
          const int at = Fragment::index(slot % 2, i);
          const auto pair = load_columns<2, C::kValueDim>(outs(row), 16 * k + Fragment::column(at));
          outputs.fragment[slot / 2][k].value[at] = pair[0];
          outputs.fragment[slot / 2][k].value[at + 1] = pair[1];
        }
        if (remainders) low_words[slot][k] = *lows(row, Low::word_of(16 * k + Fragment::column(0)));
      }
    }
    await_tiles();
    PerRow dots{};
    UNROLL for (int m = 0; m < Outputs::kDown; ++m) {
      Fragment product{};
      UNROLL for (int k = 0; k < Outputs::kAcross; ++k) {
        const Fragment &seen = outputs.fragment[m][k], factors = load_fragment(douts, first + 16 * m, 16 * k);
        multiply_add(product, load_operand<Math, Side::kLeft>(douts, first + 16 * m, 16 * k), Operand<Math>(seen));
        UNROLL for (int i = 0; i < 8 && !kIsExact<Math>; ++i) {
          const int slot = 2 * m + Fragment::half(i);
          dots[slot] += factors.value[i] * unseen_part(seen.value[i], low_words[slot][k], i / 4 * 2 + i % 2);
        }
      }
      UNROLL for (int i = 0; i < 8; ++i) {
        if (Fragment::row(i) == Fragment::column(i)) dots[2 * m + Fragment::half(i)] += product.value[i];
      }
    }
    UNROLL for (int slot = 0; slot < Outputs::kSlots; ++slot) dots[slot] = reduce_quad<Sum>(dots[slot]);
    return dots;
  }

  static DEVICE float unseen_part(float output, uint32 low_word, int byte) {
    if constexpr (kSame<Math, tf32>) return output - cut_to_tf32(add_half_unit(output));
    return Low::restore(output, low_word, byte) - output;
  }
};

}  // namespace oajax
