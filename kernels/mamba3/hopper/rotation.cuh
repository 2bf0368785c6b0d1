// From raw q or k to Q or K, in pairs of bfloat16.
#pragma once

#include "mamba3/hopper/chunk.cuh"

namespace oajax {

// A lane's part of its rank's row of a weight [H, R, kColumns].
template <int kColumns>
struct WeightPairs {
  uint32 pair[kColumns / 16][2];

  template <typename C>
  DEVICE WeightPairs(const Mamba3Head<C>& head, const Batched<const float>& weight) {
    const auto row = PerColumn<kColumns>::load(weight[head.batch] + head.rank_index(my_rank()) * kColumns);
    UNROLL for (int i = 0; i < kColumns / 8; ++i) pair[i / 2][i % 2] = pack_pair<bf16>(row[2 * i], row[2 * i + 1]);
  }
};

// Of patch n of both halves of a warp's rows.
template <typename C>
struct PatchRotation {
  static constexpr int kHalf = C::kState / 32;
  using Halves = Array<Operand<bf16>, 2>;

  TurnPair turns[4];

  DEVICE PatchRotation(const ChunkTiles<C>& tiles, int n) {
    UNROLL for (int i = 0; i < 4; ++i) turns[i] = has_angles(n) ? tiles.my_turns(n, i) : TurnPair{};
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
      const auto [cos, sin] = turns[i];
      x[0].pair[i] = has_angles(n) ? fma_pairs(low, cos, multiply_pairs(high, sin ^ 0x80008000)) : low;
      x[1].pair[i] = has_angles(n) ? fma_pairs(high, cos, multiply_pairs(low, sin)) : high;
    }
    return x;
  }
};

}  // namespace oajax
