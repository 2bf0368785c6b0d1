// How a chunk's tokens and ranks lie in a warpgroup's tiles of 64 rows.
//
// Row R t + r is rank r of token t. R divides 8, so the two rows of which a lane holds a part have the same rank, and
// the lane keeps that rank's weights in registers.
#pragma once

#include "common/hopper/warpgroup.cuh"

namespace oajax {

constexpr int kPartDim = 64;  // the head channels of one block
using HeadTile = WarpTile<16, kPartDim>;

template <int kRank>
struct ChunkRows {
  static_assert(kRank == 1 || kRank == 2 || kRank == 4);
  static constexpr int kTokens = kWarpgroupRows / kRank;

  static DEVICE int rank() { return lane_index() / 4 % kRank; }
  static DEVICE int token(int half) { return uint32(first_row_of_warp() + HeadTile::row_of(half)) / kRank; }
};

// Sums over a warpgroup in global memory, in the order of its warps. terms(put) calls put(address, term) on a lane's.
template <typename Terms>
DEVICE void store_sum_over_warps(Terms terms) {
  if (first_row_of_warp() == 0) terms([](float* sum, float term) { *sum = term; });
  _Pragma("unroll 1") for (int row = 16; row < kWarpgroupRows; row += 16) {
    named_barrier_sync(1 + warpgroup_index(), kWarpgroupThreads);
    if (first_row_of_warp() == row) terms([](float* sum, float term) { start_adding(sum, term); });
  }
}

// A lane's columns of a row, and which of them lies under value i of fragment n.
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

  // The same over the warpgroup's rows.
  template <int kPeriod>
  DEVICE void store_total(float* row) const {
    PerColumn sums;
    UNROLL for (int i = 0; i < kColumns / 4; ++i) sums[i] = reduce_lanes<Sum, 8 / kPeriod, 4 * kPeriod>(this->items[i]);
    store_sum_over_warps([&](auto put) {
      if (lane_index() >= 4 * kPeriod) return;
      UNROLL for (int i = 0; i < kColumns / 4; ++i) put(row + column(i), sums[i]);
    });
  }
};

using HeadRow = PerColumn<kPartDim>;

// One of the two rows of which a lane holds a part. `half` need not be known at compile time.
DEVICE HeadRow my_row(const HeadTile& tile, int half) {
  HeadRow row;
  UNROLL for (int i = 0; i < kPartDim / 4; ++i) {
    const Floats<8>& x = tile.fragment[0][i / 4].value;
    const float upper = x[Fragment::index(0, i % 4)], lower = x[Fragment::index(1, i % 4)];
    row[i] = half ? lower : upper;
  }
  return row;
}

// The same in pairs of bfloat16.
struct PackedRow {
  uint32 pairs[2][4];

  DEVICE uint32 operator[](int index) const { return pairs[index / 4][index % 4]; }

  static DEVICE PackedRow pack(const HeadRow& row) {
    PackedRow packed;
    UNROLL for (int i = 0; i < 8; ++i) packed.pairs[i / 4][i % 4] = pack_pair<bf16>(row[2 * i], row[2 * i + 1]);
    return packed;
  }

  DEVICE HeadRow unpacked() const {
    HeadRow row;
    UNROLL for (int i = 0; i < 16; ++i) row[i] = unpack<bf16>((*this)[i / 2], i % 2);
    return row;
  }

  template <typename Tile>
  static DEVICE PackedRow load(const Tile& tile, int half) {
    PackedRow row;
    UNROLL for (int i = 0; i < 2; ++i) {
      uint32* to = row.pairs[i];
      load_matrices<false>(to[0], to[1], to[2], to[3], address(tile, half, i));
    }
    return row;
  }

  template <typename Tile>
  DEVICE void store(Tile& tile, int half) const {
    UNROLL for (int i = 0; i < 2; ++i) store_matrices(&view_as<char>(address(tile, half, i)), pairs[i]);
  }

  template <typename Tile>
  static DEVICE const bf16* address(const Tile& tile, int half, int index) {
    return tile.at(first_row_of_warp() + 8 * half, 32 * index, lane_index() % 8, lane_index() / 8 * 8);
  }
};

// Stores sums over each token's ranks, in rows that lie `stride` apart.
template <int kRank, typename T>
struct RankSums {
  using Rows = ChunkRows<kRank>;

  T* first_row;
  int stride, tokens;

  DEVICE void write(int n, const Fragment& fragment) const {
    write_pairs(fragment.value, [&](int pair) { return Position{pair % 2, 16 * n + pair / 2 * 8}; });
  }

  DEVICE void write(int half, const HeadRow& row) const {
    write_pairs(row, [&](int pair) { return Position{half, pair * 8}; });
  }

  struct Position {
    int half, column;
  };

  // Every exchange halves what a lane holds, until the lane of rank r has pairs r, r + R and so on.
  template <int kSize, typename PositionOf>
  DEVICE void write_pairs(Floats<kSize> x, PositionOf position_of) const {
    auto sum_of = [&](int i, int bit) { return sum_one_of(x[i / 2 * 4 + i % 2], x[i / 2 * 4 + 2 + i % 2], bit); };
    UNROLL for (int i = 0; i < kSize / 2 * (kRank > 1); ++i) x[i] = sum_of(i, 4);
    UNROLL for (int i = 0; i < kSize / 4 * (kRank > 2); ++i) x[i] = sum_of(i, 8);
    UNROLL for (int i = 0; i < kSize / kRank / 2; ++i) {
      const auto [half, column] = position_of(i * kRank + Rows::rank());
      const int token = Rows::token(half);
      T* to = first_row + (token * stride + Fragment::column(0)) + column;
      if (token < tokens) store_vector<2>(to, {x[2 * i], x[2 * i + 1]});
    }
  }
};

// A row for each token, which loads as a row for each of its ranks.
template <int kRank>
struct TokenTile : SwizzledTile<bf16, kWarpgroupRows / kRank, kAtomColumns> {
  DEVICE const bf16* at(int row, int column, int down, int right) const {
    return TokenTile::SwizzledTile::at(0, column, uint32(row + down) / kRank, right);
  }
};

}  // namespace oajax
