// The RowTerms of a tile of rows where warps own keys, so that a row is a column of each warp's scores.
//
// p = 2^((logit - subtracted) rate + offset). Usually the shift is part of the offset, and nothing is subtracted.
#pragma once

#include "attention/problem.cuh"

namespace oajax {

// preprocess.cu writes one for each tile, and the backward kernel copies it to shared memory as it is.
template <int kRows, bool kHasShares>
struct alignas(128) ColumnTerms {
  // One value for each row. A lane's four columns of a fragment are adjacent.
  struct alignas(16) Plane {
    float values[kRows];

    DEVICE float& operator[](int row) { return values[row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2]; }

    DEVICE float at(Place place) const {
      return load_vector<4>(values + 16 * place.n + lane_index() % 4 * 4)[place.i / 4 * 2 + place.i % 2];
    }
  };

  enum { kSubtracted, kOffset, kDelta, kShare };
  Plane planes[3 + kHasShares];

  template <typename C>
  DEVICE void set(int row, const RowTerms& terms, const KeyHead<C>& head) {
    const auto [shift, log_total] = terms.statistics;
    const float exponent = __fmul_rn(shift, head.rate());
    const bool subtracts = head.problem.has_softcap || is_huge_exponent(exponent);
    planes[kSubtracted][row] = subtracts ? shift : 0;
    planes[kOffset][row] = -(subtracts ? 0 : exponent) - log_total;
    planes[kDelta][row] = terms.delta;
    if constexpr (kHasShares) planes[kShare][row] = terms.share;
  }

  // Without `with_shift`, they are for logits that have been through subtract_shifts, or that need not.
  DEVICE RowTerms at(Place place, bool with_shift) const {
    RowTerms terms{{with_shift ? planes[kSubtracted].at(place) : 0, -planes[kOffset].at(place)},
                   planes[kDelta].at(place)};
    if constexpr (kHasShares) terms.share = planes[kShare].at(place);
    return terms;
  }

  DEVICE void subtract_shifts(WarpTile<16, kRows>& logits) const {
    logits.for_each_place([&](Place place) { logits[place] -= planes[kSubtracted].at(place); });
  }

  using OfLane = Floats<kRows / kWarpSize>;
  DEVICE OfLane load_subtracted() const {
    return load_vector<kRows / kWarpSize>(planes[kSubtracted].values + lane_index() * (kRows / kWarpSize));
  }

  // Called by a whole warp, with what its lanes have loaded.
  static DEVICE bool any_subtracts(const OfLane& subtracted) {
    bool any = false;
    UNROLL for (float x : subtracted.items) any |= x != 0;
    return __any_sync(kAllLanes, any);
  }
};

}  // namespace oajax
