// The epilogues of moe_experts, for the products of grouped.cuh on both tiers. For the row of a route with weight w:
//
//   Activate           pre = x[token] up[e] + bias[e]     out = activation(pre)
//   ActivateBackward   g = dout[token] down[e]ᵀ           out = w activation(pre), for the gradient of `down`
//                      dpre = w g activation'(pre)        dw = g · activation(pre)
//
// So the backward pass needs neither the activations nor the experts' outputs. `pre` is [M, kInputs, F], and is rounded
// before the activation whether it is saved or not. Rows in no group are 0.
//
// Both take their sums a few columns at a time, which leaves registers for the arithmetic. C::Activation is generated.
#pragma once

#include "common/scalar.cuh"
#include "moe/grouped.cuh"

namespace oajax {

template <int kInputs>
struct Activated {
  float value;
  Floats<kInputs> slopes;
};

template <typename T>
DEVICE Patch rounded(Patch patch) {
  if constexpr (sizeof(T) == 2) {
    const Operand<T> packed(patch);
    UNROLL for (int i = 0; i < 8; ++i) patch.value[i] = unpack<T>(packed.pair[i / 2], i % 2);
  }
  return patch;
}

template <typename Piece, int kInputs>
DEVICE Floats<kInputs> values_at(const Array<Piece, kInputs>& pieces, Place place) {
  Floats<kInputs> values;
  UNROLL for (int part = 0; part < kInputs; ++part) values[part] = pieces[part][place];
  return values;
}

template <typename C>
struct Activate : GroupedProduct<C> {
  using T = typename C::Out;
  using Base = GroupedProduct<C>;
  static constexpr int kInputs = C::kParts;

  Batched<T> pre;

  template <int kRows, typename Memory>
  DEVICE void finish(const WarpTile<kRows, C::kColumns>& sums, Nothing, const OutputTile& tile, Memory& memory) const {
    using Piece = WarpTile<kRows, Memory::kPieceWidth>;
    UNROLL for (int first = 0; first < Base::kTileWidth; first += Memory::kPieceWidth) {
      if (tile.column + first >= this->width) break;
      Array<Piece, kInputs> inputs;
      UNROLL for (int part = 0; part < kInputs; ++part) {
        inputs[part] = rounded_piece<Piece>(sums, part * Base::kTileWidth + first);
        if (pre) memory.write(inputs[part], pre, {first, part, kInputs});
      }
      Piece hidden{};
      if (tile.group < this->groups) {
        Piece::for_each_place([&](Place place) { hidden[place] = C::Activation::of(values_at(inputs, place)).value; });
      }
      memory.write(hidden, this->out, {first});
    }
  }

  template <typename Piece, typename Sums>
  static DEVICE Piece rounded_piece(const Sums& sums, int first) {
    Piece piece;
    UNROLL for (int m = 0; m < Piece::kDown; ++m) {
      UNROLL for (int n = 0; n < Piece::kAcross; ++n) piece.patch[m][n] = rounded<T>(sums.patch[m][first / 16 + n]);
    }
    return piece;
  }
};

template <typename C>
struct ActivateBackward : GroupedProduct<C> {
  using T = typename C::Out;
  static constexpr int kInputs = C::Activation::kInputs, kSavedParts = kInputs;

  Batched<const T> pre;
  Batched<T> dpre;
  Batched<const float> weights;  // by route
  Batched<float> dweights;       // [tiles of columns, routes], for a later launch to sum

  struct Route {
    int index;  // -1 past the tile's rows
    float weight;
  };

  template <int kRows>
  DEVICE auto prepare(const OutputTile& tile, int down) const {
    Array<Route, kRows / 8> mine;
    UNROLL for (int slot = 0; slot < kRows / 8; ++slot) {
      const int row = down + WarpTile<kRows, 16>::row_of(slot);
      const int route = row < tile.rows ? this->routes[tile.batch][tile.row + row] : -1;
      mine[slot] = {route, route >= 0 ? weights[tile.batch][route] : 0};
    }
    return mine;
  }

  template <int kRows, typename Routes, typename Memory>
  DEVICE void finish(const WarpTile<kRows, C::kColumns>& sums, const Routes& routes, const OutputTile& tile,
                     Memory& memory) const {
    using Piece = WarpTile<kRows, Memory::kPieceWidth>;
    typename Piece::PerRow dots{};
    UNROLL for (int first = 0; first < C::kColumns; first += Memory::kPieceWidth) {
      const int columns = this->width - tile.column - first;
      if (columns <= 0) break;
      Array<Piece, kInputs> inputs{};  // and then their gradients
      Piece weighted{};
      if (tile.group < this->groups) {
        memory.read(inputs, pre, first);
        Piece::for_each_place([&](Place place) {
          const float g = sums[{place.m, first / 16 + place.n, place.i}], weight = routes[place.slot()].weight;
          const auto [value, slopes] = C::Activation::of(values_at(inputs, place));
          if (place.column() < columns) dots[place.slot()] += g * value;
          weighted[place] = weight * value;
          UNROLL for (int part = 0; part < kInputs; ++part) inputs[part][place] = weight * g * slopes[part];
        });
      }
      UNROLL for (int part = 0; part < kInputs; ++part) { memory.write(inputs[part], dpre, {first, part, kInputs}); }
      memory.write(weighted, this->out, {first});
    }

    float* of_tile = dweights[tile.batch] + int64(tile.column / C::kColumns) * this->height;
    UNROLL for (int slot = 0; slot < Piece::kSlots; ++slot) {
      const float dot = reduce_quad<Sum>(dots[slot]);
      if (routes[slot].index >= 0 && lane_index() % 4 == 0) of_tile[routes[slot].index] = dot;
    }
  }
};

}  // namespace oajax
