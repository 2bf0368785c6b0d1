// The portable tier's float sums for one tile of dq, to which the key tiles of a chain add in turn
// (backward_order.cuh).
//
// A tile's flag holds 1 + the last key tile that added to it. Only one block has its turn, so it needs no atomics. The
// first to come does not read the sums, so they need no clearing, and a flag of 0 means that the tile is 0.
#pragma once

#include "attention/tiles.cuh"

namespace oajax {

template <typename C>
struct PatchSums {
  using Math = typename C::Math;
  static constexpr int kDown = C::kRows / 16, kAcross = Tiles<C>::kDim / 16;
  // The warps of a block form a grid over the patches.
  static constexpr int kWarpsAcross = C::kWarpsAcross, kWarpsDown = C::kWarps / kWarpsAcross;
  using Part = WarpTile<16 * ceil_div(kDown, kWarpsDown), 16 * ceil_div(kAcross, kWarpsAcross)>;

  Floats<4> patches[kDown][kAcross][2][kWarpSize];  // as they lie in registers
  // Of the rounded dlogits, less the drift (centring.cuh). Each column of warps sums a share of the keys.
  Floats<2> row_sums[kWarpsAcross][kDown][8];

  DEVICE Patch patch(int m, int n) const {
    Patch whole;
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto four = load_published<4>(patches[m][n][half][lane_index()].items);
      UNROLL for (int i = 0; i < 4; ++i) whole.value[4 * half + i] = four[i];
    }
    return whole;
  }

  DEVICE Floats<2> row_sum(int column_of_warps, int m) const {
    return load_published<2>(row_sums[column_of_warps][m][lane_index() / 4].items);
  }

  // Adds dlogits k, from the transposed dlogits. Called by a whole block.
  template <typename Dlogits, typename Key, typename Drift>
  DEVICE void add(const Dlogits& dlogits, const Key& key, const Drift* drifts, bool is_first) {
    const int column_of_warps = warp_index() % kWarpsAcross;
    const int top = warp_index() / kWarpsAcross * Part::kDown, left = column_of_warps * Part::kAcross;
    if (kWarpsDown > kDown && top >= kDown) return;
    auto exists = [&](int n) { return kAcross % kWarpsAcross == 0 || left + n < kAcross; };

    // These loads are in flight during the products.
    Part earlier{};
    Floats<2> earlier_sums[Part::kDown] = {};
    UNROLL for (int m = 0; m < Part::kDown && !is_first; ++m) {
      earlier_sums[m] = row_sum(column_of_warps, top + m);
      UNROLL for (int n = 0; n < Part::kAcross; ++n) {
        if (exists(n)) earlier.patch[m][n] = patch(top + m, left + n);
      }
    }

    Part part{};
    Patch sums[Part::kDown] = {};  // The tensor cores round for these as they do for the product with the keys.
    UNROLL for (int k = 0; k < C::kKeys; k += 16) {
      Operand<Math> rows[Part::kDown];
      UNROLL for (int m = 0; m < Part::kDown; ++m) {
        rows[m] = load_operand<Math, Side::kLeft, true>(dlogits, 16 * (top + m), k);
        if (k / 16 % kWarpsAcross == column_of_warps) {
          multiply_add(sums[m], rows[m], Operand<Math>(Patch{1, 1, 1, 1, 1, 1, 1, 1}));
        }
      }
      UNROLL for (int n = 0; n < Part::kAcross; ++n) {
        if (!exists(n)) continue;
        const auto columns = load_operand<Math, Side::kRight, true>(key, 16 * (left + n), k);
        UNROLL for (int m = 0; m < Part::kDown; ++m) multiply_add(part.patch[m][n], rows[m], columns);
      }
    }

    part.zip(earlier, [](float& sum, float before, int, int) { sum += before; });
    __syncwarp();  // All lanes of a quad have read what one of them now overwrites.
    UNROLL for (int m = 0; m < Part::kDown; ++m) {
      UNROLL for (int n = 0; n < Part::kAcross; ++n) {
        if (exists(n)) store(top + m, left + n, part.patch[m][n]);
      }
      Floats<2> total;
      UNROLL for (int half = 0; half < 2; ++half) {
        total[half] = earlier_sums[m][half] + sums[m].value[Patch::index(half, 0)];
        if (drifts && column_of_warps == 0) total[half] -= drifts->total(16 * (top + m) + Part::row_of(half));
      }
      if (lane_index() % 4 == 0) store_vector(row_sums[column_of_warps][top + m][lane_index() / 4].items, total);
    }
  }

 private:
  DEVICE void store(int m, int n, const Patch& whole) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float* four = &whole.value[4 * half];
      store_vector<4>(patches[m][n][half][lane_index()].items, {four[0], four[1], four[2], four[3]});
    }
  }
};

}  // namespace oajax
