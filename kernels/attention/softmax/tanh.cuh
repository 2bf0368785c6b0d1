// The soft cap's tanh, for a warp's whole tile.
//
// tanhf evaluates both a polynomial and a formula with an exponential, and then chooses. Most logits are well below
// the cap, so here a warp skips the formula unless one of its values needs it. No value's bits depend on another value.
#pragma once

#include "common/warp_tile.cuh"

namespace oajax {

constexpr float kSmallForTanh = 0.625f;

// A minimax fit, with a relative error of 2^-23 before rounding.
DEVICE float tanh_of_small(float x) {
  const float square = __fmul_rn(x, x);
  float ratio = 0.015195204f;
  ratio = fmaf(ratio, square, -0.051947795f);
  ratio = fmaf(ratio, square, 0.13308173f);
  ratio = fmaf(ratio, square, -0.33332342f);
  ratio = fmaf(ratio, square, 1);
  return __fmul_rn(x, ratio);
}

// It reaches exactly 1 and -1, but cancels near 0.
DEVICE float tanh_of_large(float x) {
  const float power = fast_exp2(__fmul_rn(x, 2 * kLog2e));
  return fmaf(fast_reciprocal(__fadd_rn(power, 1)), -2, 1);
}

// Each value x becomes tanh(factor x). A whole warp calls this.
template <typename Tile>
DEVICE void apply_tanh(Tile& tile, float factor) {
  Floats<4> sizes{};  // One chain of maxima would wait for each result.
  Tile::for_each_place([&](Place place) {
    tile[place] = __fmul_rn(tile[place], factor);
    sizes[place.i % 4] = fmaxf(sizes[place.i % 4], fabsf(tile[place]));
  });
  const float largest = fmaxf(fmaxf(sizes[0], sizes[1]), fmaxf(sizes[2], sizes[3]));
  if (__any_sync(kAllLanes, largest > kSmallForTanh)) {
    tile.for_each([](float& x, int, int) { x = fabsf(x) > kSmallForTanh ? tanh_of_large(x) : tanh_of_small(x); });
  } else {
    tile.for_each([](float& x, int, int) { x = tanh_of_small(x); });
  }
}

}  // namespace oajax
