// From raw q or k to Q = Rot(θ)(q + bias) or K, in pairs of bfloat16. Angle a turns channels a and a + N / 2.
#pragma once

#include "mamba3/hopper/chunk.cuh"

namespace oajax {

template <int kColumns>
struct WeightPairs {
  uint32 pair[kColumns / 16][2];

  DEVICE WeightPairs(const PerColumn<kColumns>& row) {
    UNROLL for (int i = 0; i < kColumns / 8; ++i) pair[i / 2][i % 2] = pack_pair<bf16>(row[2 * i], row[2 * i + 1]);
  }
};

// A lane's part of its rank's row of a bias [H, R, N].
template <typename C>
DEVICE WeightPairs<C::kState> my_bias(const Mamba3Head<C>& head, const Batched<const float>& bias) {
  return PerColumn<C::kState>::load(bias[head.batch] + head.rank_index(ChunkRows<C::kRank>::rank()) * C::kState);
}

// Of fragment n of both halves of a warp's rows.
template <typename C>
struct FragmentRotation {
  static constexpr int kHalf = C::kState / 32;
  using Halves = Array<Operand<bf16>, 2>;

  Operand<bf16> cos{}, sin{};

  DEVICE FragmentRotation(const ChunkTiles<C>& tiles, int n) {
    if (!has_angles(n)) return;
    cos = tiles.cosines(n);
    sin = tiles.sines(n);
  }

  static DEVICE bool has_angles(int n) { return 16 * n < C::kAngles; }

  template <typename Tile>
  static DEVICE Halves load(const Tile& tile, int n) {
    return {load_my_operand(tile, n), load_my_operand(tile, kHalf + n)};
  }

  template <typename Tile>
  static DEVICE void store(Tile& tile, int n, const Halves& x) {
    store_my_operand(tile, n, x[0]);
    store_my_operand(tile, kHalf + n, x[1]);
  }

  DEVICE Halves bias_and_turn(Halves x, int n, const WeightPairs<C::kState>& bias) const {
    UNROLL for (int i = 0; i < 4; ++i) {
      const uint32 low = add_pairs(x[0].pair[i], bias.pair[n][i / 2]);
      const uint32 high = add_pairs(x[1].pair[i], bias.pair[kHalf + n][i / 2]);
      x[0].pair[i] = has_angles(n) ? fma_pairs(low, cos.pair[i], multiply_pairs(high, sin.pair[i] ^ 0x80008000)) : low;
      x[1].pair[i] = has_angles(n) ? fma_pairs(high, cos.pair[i], multiply_pairs(low, sin.pair[i])) : high;
    }
    return x;
  }

  // Rot(-θ), in float.
  DEVICE void turn_back(Fragment (&x)[2]) const {
    const Fragment cosines = unpacked(cos), sines = unpacked(sin);
    UNROLL for (int i = 0; i < 8; ++i) turn_pair(x[0].value[i], x[1].value[i], cosines.value[i], -sines.value[i]);
  }
};

}  // namespace oajax
