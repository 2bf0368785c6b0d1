// The epilogues of moe_experts, on both tiers. For the row of a route with weight w:
//
//   Activate           pre = x[token] up[e] + bias[e]     out = activation(pre)
//   ActivateBackward   g = dout[token] down[e]ᵀ           out = w activation(pre), for the gradient of `down`
//                      dpre = w g activation'(pre)        dw = g · activation(pre)
//
// So the backward pass needs neither the activations nor the experts' outputs. `pre` is [M, kInputs, F], and is rounded
// before the activation whether it is saved or not. Rows in no group are 0. C::Activation is generated.
#pragma once

#include "common/scalar.cuh"
#include "gemm/epilogue.cuh"

namespace oajax {

template <int kInputs>
struct Activated {
  float value;
  Floats<kInputs> slopes;
};

template <typename Activation>
DEVICE auto activate(const Fragment* inputs, int index) {
  Floats<Activation::kInputs> values;
  UNROLL for (int section = 0; section < Activation::kInputs; ++section) values[section] = inputs[section].value[index];
  return Activation::of(values);
}

template <typename C>
struct Activate : Store<C> {
  using T = typename C::Out;
  static constexpr int kInputs = C::kSections, kResults = kInputs + 1;

  Batched<T> pre;

  DEVICE Section<T> result(int index) const {
    return index < kInputs ? Section<T>{pre, index, kInputs} : Section<T>{this->out};
  }

  DEVICE auto finish(const OutputTile& tile, int, const Fragment* acc, const Fragment*, Nothing) const {
    Array<Fragment, kResults> results{};
    UNROLL for (int section = 0; section < kInputs; ++section) results[section] = acc[section];
    if (tile.group == this->groups) return results;
    UNROLL for (int i = 0; i < 8; ++i) { results[kInputs].value[i] = activate<typename C::Activation>(acc, i).value; }
    return results;
  }
};

template <typename C>
struct ActivateBackward : Store<C> {
  using T = typename C::Out;
  static constexpr int kInputs = C::Activation::kInputs, kSaved = kInputs, kResults = kInputs + 1;
  using Rounded =
      Select<kSame<T, bf16>, Operand<T>, Fragment>;  // Before it has its weight, g may pass float16's range.

  Batched<const T> pre;
  Batched<T> dpre;
  Batched<const int> routes;     // of each row
  Batched<const float> weights;  // by route; without them, they are 1
  Batched<float> dweights;       // [tiles of columns, routes], for a later launch to sum

  struct Row {
    int route;  // -1 past the tile's rows
    float weight, dweight;
  };
  using Rows = Array<Row, 2>;

  DEVICE Section<const T> saved(int index) const { return {pre, index, kInputs}; }
  DEVICE Section<T> result(int index) const {
    return index < kInputs ? Section<T>{dpre, index, kInputs} : Section<T>{this->out};
  }

  DEVICE Rows begin_rows(const OutputTile& tile, int down) const {
    Rows rows;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = down + Fragment::row(2 * half);
      const int route = routes && row < tile.rows ? routes[tile.batch][tile.row + row] : -1;
      rows[half] = {route, !weights ? 1 : route >= 0 ? weights[tile.batch][route] : 0, 0};
    }
    return rows;
  }

  DEVICE auto finish(const OutputTile& tile, int right, const Fragment* acc, const Fragment* inputs, Rows& rows) const {
    Array<Fragment, kResults> results{};
    if (tile.group == this->groups) return results;
    UNROLL for (int i = 0; i < 8; ++i) {
      Row& row = rows[Fragment::half(i)];
      const float g = acc[0].value[i];
      const auto [value, slopes] = activate<typename C::Activation>(inputs, i);
      if (tile.column + right + Fragment::column(i) < this->width) row.dweight += g * value;
      UNROLL for (int section = 0; section < kInputs; ++section) results[section].value[i] =
          row.weight * g * slopes[section];
      results[kInputs].value[i] = row.weight * value;
    }
    return results;
  }

  DEVICE void end_rows(const OutputTile& tile, const Rows& rows) const {
    if (!dweights) return;
    float* of_tile = dweights[tile.batch] + int64(tile.column / C::kColumns) * this->height;
    UNROLL for (int half = 0; half < 2; ++half) {
      const float sum = reduce_quad<Sum>(rows[half].dweight);
      if (rows[half].route >= 0 && lane_index() % 4 == 0) of_tile[rows[half].route] = sum;
    }
  }
};

}  // namespace oajax
