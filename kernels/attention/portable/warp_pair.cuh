// Two warps that share 32 keys in backward_key_value.cu, where one alone has the registers for only 16.
//
// Each finds the scores of half of the rows. The first then keeps dv, and the second dk. So every operand from shared
// memory, whose bandwidth limits the kernel, serves two products. A warp has the left operand of its own rows in
// registers, and gets that of the other rows from its partner.
#pragma once

#include "attention/portable/tiles.cuh"

namespace oajax {

template <typename C>
struct WarpPair {
  using Math = typename C::Math;
  static constexpr int kKeys = 2 * C::kKeys / C::kWarps, kRows = C::kRows / 2, kDim = Tiles<C>::kDim;
  using Scores = WarpTile<kKeys, kRows>;
  // The dlogits of all rows, and then the weights of the second half.
  using Swapped = DenseTile<Storage<Math>, C::kKeys, 3 * kRows>;

  WarpTile<kKeys, kDim> acc{};

  static DEVICE bool keeps_dk() { return warp_index() >= C::kWarps / 2; }
  static DEVICE int index() { return warp_index() % ceil_div(C::kWarps, 2); }

  static DEVICE void send(Swapped& swapped, const Scores& weights) {
    if (keeps_dk()) weights.store(swapped, index() * kKeys, C::kRows);
  }

  template <typename Stage>
  DEVICE void add_own_rows(const Stage& stage, const Scores& weights, const Scores& dlogits) {
    auto left = [&](int m, int k) {
      Operand<Math> mine(weights.fragment[m][k]);
      const Operand<Math> for_dk(dlogits.fragment[m][k]);
      UNROLL for (int i = 0; i < 4; ++i) mine.pair[i] = choose(keeps_dk(), for_dk.pair[i], mine.pair[i]);
      return mine;
    };
    accumulate_product<Math, true, false>(acc, left, right(stage, keeps_dk() ? kRows : 0));
  }

  // After a barrier that follows `send`, and the store of the dlogits.
  template <typename Stage>
  DEVICE void add_other_rows(const Stage& stage, const Swapped& swapped) {
    auto left = [&](int m, int k) {
      return load_operand<Math, Side::kLeft>(swapped, index() * kKeys + 16 * m, (keeps_dk() ? 0 : C::kRows) + 16 * k);
    };
    accumulate_product<Math, true, false>(acc, left, right(stage, keeps_dk() ? 0 : kRows));
  }

 private:
  template <typename Stage>
  static DEVICE const auto& right(const Stage& stage, int first_row) {
    return (keeps_dk() ? stage.query : stage.dout).template rows_from<kRows>(first_row);
  }
};

}  // namespace oajax
