// q kᵀ from tiles of floats, with the bits that the narrowed kernels gave it (sizes.cuh).
//
// A weight is exact only if its logit has the very bits that the row's statistics were taken from. So in every kernel
// of a narrowed call, a pair of tokens that both fit is multiplied in float16, and any other pair in TF32.
#pragma once

#include "attention/problem.cuh"

namespace oajax {

// As dot_rows.
template <int kRows, bool kMirrored, typename C, typename Own, typename Other>
DEVICE auto matched_dots(const KeyHead<C>& head, const Own& own, int first, const Other& other) {
  using Tile = WarpTile<kRows, Other::kRows>;
  using Narrow = NarrowMath<typename C::Math>;
  using Wide = typename C::Math;
  Tile dots{};
  ProductChain<Narrow> chains[Tile::kDown][Tile::kAcross];
  Floats<2> own_sizes[Tile::kDown] = {}, other_sizes[Tile::kAcross] = {};
  auto measure_and_round = [](const Fragment& fragment, Floats<2>& sizes) {
    UNROLL for (int i = 0; i < 8; ++i) {
      sizes[Fragment::half(i)] = max_or_nan(sizes[Fragment::half(i)], fabsf(fragment.value[i]));
    }
    return Operand<Narrow>(fragment);
  };
  _Pragma("unroll 2") for (int k = 0; k < Own::kColumns; k += 16) {
    Operand<Narrow> left[Tile::kDown];
    UNROLL for (int m = 0; m < Tile::kDown; ++m) {
      left[m] = measure_and_round(load_fragment(own, first + 16 * m, k), own_sizes[m]);
    }
    UNROLL for (int n = 0; n < Tile::kAcross; ++n) {
      const auto right = measure_and_round(load_fragment(other, 16 * n, k), other_sizes[n]);
      UNROLL for (int m = 0; m < Tile::kDown; ++m) {
        chains[m][n].template add<kMirrored>(dots.fragment[m][n], left[m], right);
      }
    }
  }

  // Bit 4 t of a word is set if token t of those eight does not fit.
  auto misfits = [&](float size) {
    size = __uint_as_float(reduce_lanes<Greatest, 4>(int(__float_as_uint(size) & 0x7fffffff)));
    return __ballot_sync(kAllLanes, fitted(size, head.largest_factor()) == kInfinity);
  };
  UNROLL for (int m = 0; m < Tile::kDown; ++m) {
    const uint32 rows[2] = {misfits(own_sizes[m][0]), misfits(own_sizes[m][1])};
    UNROLL for (int n = 0; n < Tile::kAcross; ++n) {
      chains[m][n].finish(dots.fragment[m][n]);
      const uint32 columns[2] = {misfits(other_sizes[n][0]), misfits(other_sizes[n][1])};
      if (!(rows[0] | rows[1] | columns[0] | columns[1])) continue;
      Fragment wide{};
      _Pragma("unroll 1") for (int k = 0; k < Own::kColumns; k += 16) {
        multiply_add<kMirrored>(wide, load_operand<Wide, Side::kLeft>(own, first + 16 * m, k),
                                load_operand<Wide, Side::kRight>(other, 16 * n, k));
      }
      UNROLL for (int i = 0; i < 8; ++i) {
        const uint32 either = rows[Fragment::half(i)] >> lane_index() | columns[i / 4] >> Fragment::column(i) % 8 * 4;
        if (either & 1) dots[{m, n, i}] = wide.value[i];
      }
    }
  }
  return dots;
}

// The dot products of a warp's queries with a tile of keys, or with kByKey of its keys with a tile of queries.
template <int kRows, bool kByKey, typename C, typename Own, typename Other>
DEVICE auto logit_dots(const KeyHead<C>& head, const Own& own, int first, const Other& other) {
  if constexpr (C::kMatchesNarrowed) {
    return matched_dots<kRows, kByKey>(head, own, first, other);
  } else {
    return dot_rows<typename C::Math, kRows, kByKey>(own, first, other);
  }
}

}  // namespace oajax
