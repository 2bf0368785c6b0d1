// Runs a GEMM's epilogue on a warp's accumulator, straight from its registers to global memory.
#pragma once

#include "common/hopper/ptx.cuh"
#include "gemm/epilogue.cuh"

namespace oajax {

template <typename C, typename Epilogue>
struct DirectEpilogue {
  static_assert(!Epilogue::kSurveys);

  const Epilogue& epilogue;
  const OutputTile& tile;

  // On the tile's rows from `down` on.
  template <int kRows>
  DEVICE void run(const WarpTile<kRows, C::kColumns>& acc, int down) const {
    UNROLL for (int m = 0; m < kRows / 16; ++m, down += 16) {
      auto rows = epilogue.begin_rows(tile, down);
      UNROLL for (int right = 0; right < kTileWidth<C>; right += 16) {
        Fragment inputs[C::kSections], saved[greater(Epilogue::kSaved, 1)];
        UNROLL for (int i = 0; i < C::kSections; ++i) {
          inputs[i] = acc.fragment[m][(i * kTileWidth<C> + right) / 16];
          if constexpr (Epilogue::kResults > 1) inputs[i] = unpacked(typename Epilogue::Rounded(inputs[i]));
        }
        if constexpr (Epilogue::kSaved > 0) {
          UNROLL for (int i = 0; i < Epilogue::kSaved; ++i) saved[i] = load(epilogue.saved(i), down, right);
        }
        const auto results = epilogue.finish(tile, right, inputs, saved, rows);
        UNROLL for (int i = 0; i < Epilogue::kResults; ++i) store(results[i], epilogue.result(i), down, right);
      }
      epilogue.end_rows(tile, rows);
    }
  }

  // Calls visit(index, address, count) on each of a lane's pairs of neighbours, of which `count` or more exist.
  template <typename T, typename Visit>
  DEVICE void for_each_pair(const Section<T>& section, int down, int right, Visit visit) const {
    UNROLL for (int i = 0; i < 8; i += 2) {
      const int row = down + Fragment::row(i), column = right + Fragment::column(i);
      const int columns = row < tile.rows ? epilogue.width - tile.column : 0;
      visit(i, epilogue.corner(section, tile, row, 0) + column, columns - column);
    }
  }

  template <typename T>
  DEVICE Fragment load(const Section<T>& from, int down, int right) const {
    Fragment fragment{};
    for_each_pair(from, down, right, [&](int i, T* memory, int count) {
      if (count > 0) fragment.value[i] = widen(memory[0]);
      if (count > 1) fragment.value[i + 1] = widen(memory[1]);
    });
    return fragment;
  }

  template <typename T>
  DEVICE void store(const Fragment& fragment, const Section<T>& to, int down, int right) const {
    if (!to.array) return;
    for_each_pair(to, down, right, [&](int i, T* memory, int count) {
      if constexpr (Epilogue::kAdds) {
        static_assert(C::kEvenWidth);
        start_adding_pair(memory, fragment.value[i], fragment.value[i + 1], count > 0);
      } else if constexpr (C::kEvenWidth) {
        if (count > 0) store_vector<2>(memory, {fragment.value[i], fragment.value[i + 1]});
      } else {
        if (count > 0) store_vector<1>(memory, {fragment.value[i]});
        if (count > 1) store_vector<1>(memory + 1, {fragment.value[i + 1]});
      }
    });
  }
};

}  // namespace oajax
