// How a chunk's tokens and ranks lie in a warpgroup's tiles of 64 rows.
//
// Row R t + r is rank r of token t. R divides 8, so the two rows of which a lane holds a part have the same rank, and
// the lane keeps that rank's weights in registers.
#pragma once

#include "common/warpgroup.cuh"

namespace oajax {

constexpr int kPartDim = 64;  // the head channels of one block
using HeadTile = WarpTile<16, kPartDim>;

template <int kRank>
struct ChunkRows {
  static_assert(kRank == 1 || kRank == 2 || kRank == 4);
  static constexpr int kTokens = kGroupRows / kRank;

  static DEVICE int rank() { return lane_index() / 4 % kRank; }
  static DEVICE int token(int half) { return uint32(first_row_of_warp() + HeadTile::row_of(half)) / kRank; }
};

// A lane's columns of a row, and which of them lies under value i of patch n.
template <int kColumns>
struct PerColumn : Floats<kColumns / 4> {
  DEVICE float& at(int n, int i) { return this->items[4 * n + i / 4 * 2 + i % 2]; }
  DEVICE float at(int n, int i) const { return this->items[4 * n + i / 4 * 2 + i % 2]; }
  static DEVICE int column(int index) { return index / 2 * 8 + lane_index() % 4 * 2 + index % 2; }

  static DEVICE PerColumn load(const float* row) {
    PerColumn values;
    UNROLL for (int i = 0; i < kColumns / 4; ++i) values[i] = row[column(i)];
    return values;
  }

  DEVICE PerColumn times(PerColumn other) const {
    UNROLL for (int i = 0; i < kColumns / 4; ++i) other[i] *= this->items[i];
    return other;
  }

  // Sums over the warp's rows that lie kPeriod apart.
  template <int kPeriod>
  DEVICE void store_sum(float* row) const {
    UNROLL for (int i = 0; i < kColumns / 4; ++i) {
      const float sum = reduce_lanes<Sum, 8 / kPeriod, 4 * kPeriod>(this->items[i]);
      if (lane_index() < 4 * kPeriod) row[column(i)] = sum;
    }
  }
};

// Writes sums over each token's ranks to rows that lie `stride` apart.
template <int kRank, typename T>
struct RankSums {
  using Rows = ChunkRows<kRank>;
  static constexpr int kHalves = kRank == 1 ? 2 : 1, kPairs = kRank == 4 ? 1 : 2;  // that a lane is left with

  T* mine[kHalves];
  bool exists[kHalves];

  DEVICE RankSums(T* first_row, int stride, int tokens) {
    UNROLL for (int half = 0; half < kHalves; ++half) {
      const int token = Rows::token(half + Rows::rank() % 2);
      mine[half] = first_row + (token * stride + Rows::rank() / 2 * 8 + lane_index() % 4 * 2);
      exists[half] = token < tokens;
    }
  }

  DEVICE void write(int n, Patch patch) const {
    Floats<8>& x = patch.value;
    UNROLL for (int i = 0; i < 2; ++i) {
      if (kRank > 1) x[i] = sum_one_of(x[i], x[2 + i], 4);
      if (kRank > 1) x[4 + i] = sum_one_of(x[4 + i], x[6 + i], 4);
      if (kRank > 2) x[i] = sum_one_of(x[i], x[4 + i], 8);
    }
    UNROLL for (int half = 0; half < kHalves; ++half) {
      UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        const int i = Patch::index(half, 2 * pair);
        if (exists[half]) store_vector<2>(mine[half] + 16 * n + 8 * pair, {x[i], x[i + 1]});
      }
    }
  }
};

// A row for each token, which loads as a row for each of its ranks.
template <int kRank>
struct TokenTile : SwizzledTile<bf16, kGroupRows / kRank, kPanelColumns> {
  DEVICE const bf16* at(int row, int column, int down, int right) const {
    return TokenTile::SwizzledTile::at(0, column, uint32(row + down) / kRank, right);
  }
};

}  // namespace oajax
