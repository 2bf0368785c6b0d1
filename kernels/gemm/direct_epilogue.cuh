// Runs a product's epilogue on a warp's sums, straight from its registers to global memory.
#pragma once

#include "gemm/gemm.cuh"

namespace oajax {

template <typename C, typename Gemm>
struct DirectEpilogue {
  const Gemm& product;
  const OutputTile& tile;

  // On the tile's rows from `down` on.
  template <int kRows>
  DEVICE void run(const WarpTile<kRows, C::kColumns>& sums, int down) const {
    UNROLL for (int m = 0; m < kRows / 16; ++m, down += 16) {
      auto rows = product.begin_rows(tile, down);
      UNROLL for (int right = 0; right < Gemm::kTileWidth; right += 16) {
        Fragment parts[C::kParts], saved[greater(Gemm::kSaved, 1)];
        UNROLL for (int i = 0; i < C::kParts; ++i) {
          parts[i] = sums.fragment[m][(i * Gemm::kTileWidth + right) / 16];
          if constexpr (Gemm::kResults > 1) parts[i] = unpacked(typename Gemm::Rounded(parts[i]));
        }
        if constexpr (Gemm::kSaved > 0) {
          UNROLL for (int i = 0; i < Gemm::kSaved; ++i) saved[i] = load(product.saved(i), down, right);
        }
        const auto results = product.finish(tile, right, parts, saved, rows);
        UNROLL for (int i = 0; i < Gemm::kResults; ++i) store(results[i], product.result(i), down, right);
      }
      product.end_rows(tile, rows);
    }
  }

  // Calls visit(index, address, count) on each of a lane's pairs of neighbours, of which `count` or more exist.
  template <typename T, typename Visit>
  DEVICE void for_each_pair(const Part<T>& part, int down, int right, Visit visit) const {
    UNROLL for (int i = 0; i < 8; i += 2) {
      const int row = down + Fragment::row(i), column = right + Fragment::column(i);
      const int columns = row < tile.rows ? product.width - tile.column : 0;
      visit(i, product.corner(part, tile, row, 0) + column, columns - column);
    }
  }

  template <typename T>
  DEVICE Fragment load(const Part<T>& from, int down, int right) const {
    Fragment fragment{};
    for_each_pair(from, down, right, [&](int i, T* memory, int count) {
      if (count > 0) fragment.value[i] = widen(memory[0]);
      if (count > 1) fragment.value[i + 1] = widen(memory[1]);
    });
    return fragment;
  }

  template <typename T>
  DEVICE void store(const Fragment& fragment, const Part<T>& to, int down, int right) const {
    if (!to.array) return;
    for_each_pair(to, down, right, [&](int i, T* memory, int count) {
      if constexpr (C::kEvenWidth) {
        if (count > 0) store_vector<2>(memory, {fragment.value[i], fragment.value[i + 1]});
      } else {
        if (count > 0) store_vector<1>(memory, {fragment.value[i]});
        if (count > 1) store_vector<1>(memory + 1, {fragment.value[i + 1]});
      }
    });
  }
};

}  // namespace oajax
