// Eight-bit values in shared memory, as the right factor of a product. A warp widens them in its registers, as
// value x scale. That is a product of floats which is rounded once, so the operand has the dequantized array's bits.
//
// ldmatrix transposes only pairs of bytes. A product with a tile whose rows are summed therefore comes out
// *interleaved*: each fragment has the even columns, and then the odd ones.
#pragma once

#include "common/warp_tile.cuh"

namespace oajax {

// Each kCellRows x kCellColumns values have one scale.
template <int kRows_, int kColumns_, int kCellRows, int kCellColumns>
struct QuantizedTile {
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  static constexpr int kCellsDown = kRows / kCellRows, kCellsAcross = kColumns / kCellColumns;

  SharedTile<e4m3, kRows, kColumns> values;
  float scales[kCellsDown][kCellsAcross];

  // Starts copying the scales, as fill_tile does the values. address(row, column) is null for a cell that has no
  // values, which then stays 0 whatever its scale. Without `has_scales` they are 1.
  template <int kThreads, typename Address>
  DEVICE void fill_scales(bool has_scales, Address address) {
    _Pragma("unroll 4") for (int first = 0; first < kCellsDown * kCellsAcross; first += kThreads) {
      const uint32 cell = first + threadIdx.x % kThreads, down = cell / kCellsAcross, across = cell % kCellsAcross;
      if (kCellsDown * kCellsAcross % kThreads && down >= kCellsDown) return;
      if (has_scales) {
        const float* from = address(down * kCellRows, across * kCellColumns);
        copy_async<4>(&scales[down][across], from, from != nullptr);
      } else {
        scales[down][across] = 1;
      }
    }
  }

  // As load_fragment. 16 divides `row` and `column`.
  template <bool kTransposed>
  DEVICE Fragment widen_fragment(uint32 row, uint32 column) const {
    Fragment fragment;
    if constexpr (kTransposed) {
      uint32 words[2];
      load_two_transposed(words, values.at(column, row, lane_index() % 16, 0));
      UNROLL for (int i = 0; i < 8; ++i) {
        const float value = unpack<f16>(widen_e4m3_pair(words[i / 4] >> i % 2 * 16), Fragment::half(i));
        const float scale = scale_at(column, row, Fragment::column(i), 2 * Fragment::row(0) + Fragment::half(i));
        fragment.value[i] = __fmul_rn(value, scale);
      }
    } else {
      UNROLL for (int i = 0; i < 8; ++i) {
        const uint16 bytes = view_as<const uint16>(values.at(row, column, Fragment::row(i), Fragment::column(i & 6)));
        const float scale = scale_at(row, column, Fragment::row(i), Fragment::column(i));
        fragment.value[i] = __fmul_rn(unpack<f16>(widen_e4m3_pair(bytes), i % 2), scale);
      }
    }
    return fragment;
  }

  // The transposed fragment's even or odd columns, in the place of its first eight. The others are 0.
  DEVICE Fragment widen_half(uint32 row, uint32 column, uint32 parity) const {
    Fragment fragment{};
    uint32 words[2];
    load_two_transposed(words, values.at(column, row, lane_index() % 16, 0));
    UNROLL for (int index = 0; index < 4; ++index) {
      const int i = Fragment::index(0, index);
      const float value = unpack<f16>(widen_e4m3_pair(__byte_perm(words[i / 4], 0, 0x20 + 0x11 * parity)), i % 2);
      fragment.value[i] = __fmul_rn(value, scale_at(column, row, Fragment::column(i), 2 * Fragment::row(0) + parity));
    }
    return fragment;
  }

 private:
  DEVICE float scale_at(uint32 corner_row, uint32 corner_column, uint32 down, uint32 right) const {
    return scales[(corner_row + down * (kCellRows < 16)) / kCellRows]
                 [(corner_column + right * (kCellColumns < 16)) / kCellColumns];
  }
};

template <typename Math, Side kSide, bool kTransposed, int kRows, int kColumns, int kCellRows, int kCellColumns>
DEVICE Operand<Math> load_operand(const QuantizedTile<kRows, kColumns, kCellRows, kCellColumns>& tile, int row,
                                  int column) {
  return Operand<Math>(tile.template widen_fragment<kTransposed>(row, column));
}

// The column that an interleaved accumulator holds in this place.
DEVICE int interleaved_column(int place) { return place / 16 * 16 + place % 8 * 2 + place / 8 % 2; }

template <int kRows, int kColumns>
DEVICE void deinterleave(WarpTile<kRows, kColumns>& tile) {
  const auto interleaved = tile;
  tile.for_each_place([&](Place place) {
    const int source = lane_index() / 4 * 4 + Fragment::column(place.i) / 4;
    const int first = Fragment::index(Fragment::half(place.i), place.i % 2 * 2);
    const float even = __shfl_sync(kAllLanes, interleaved[{place.m, place.n, first}], source);
    const float odd = __shfl_sync(kAllLanes, interleaved[{place.m, place.n, first + 1}], source);
    tile[place] = lane_index() % 2 ? odd : even;
  });
}

}  // namespace oajax
