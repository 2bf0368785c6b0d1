// The warpgroup that computes dQ in the forward scan, and dK in the backward one. With the sums of ../scan.cuh,
//
//   dQ = earlier + γ own        dK = s earlier + γ own
//
// Rotated back by θ, that is this head's share of dq or dk. Its sum over tokens is the gradient of the bias.
//
// It also stores two sums for ../backward_tokens.cu: each token's Q · earlier or K · earlier, and its part of dθ. A
// token's product with itself does not depend on θ, so dθ leaves `own` out instead of relying on it to cancel.
#pragma once

#include "mamba3/hopper/mix.cuh"

namespace oajax {

// A block starts with 168 for each thread.
constexpr int kCarrierRegisters = 160, kGradientRegisters = 176;

template <typename C, bool kBackward>
struct ReaderGradient {
  static constexpr int kPatches = C::kState / 16;

  bf16* of_heads;  // in the order of the registers; see sum_heads.cu
  BoxedArray dpre;
  Batched<float> dbias;
  float *dtheta, *along;  // [batch, H, L, A], and [batch, H, L]

  DEVICE void run(const ChunkWalk<C, kBackward>& walk) const {
    PerColumn<C::kState> bias_sums{};
    for (int step = 0; step < walk.steps; ++step) {
      (kBackward ? walk.ring.factors : walk.ring.covalues).wait(step);
      // Going forward, the covalues are dpre, which the scan backward needs too.
      const bool saves = !kBackward && first_row_of_warp() == 0 && elect_one();
      const Chunk<C> chunk = walk[step];
      if (saves)
        store_box(dpre.map, 0, walk.head.index, chunk.first * kChunkRank, walk.head.batch, &chunk.tiles.covalues);
      finish(walk.head, chunk, bias_sums);
      if (saves) wait_bulk_read();
      walk.release_and_reload(step);
    }
    wait_bulk_written();
    bias_sums.store_sum(walk.template my_part<kChunkRank * C::kState>(dbias) + my_rank() * C::kState);
  }

  DEVICE void finish(const Mamba3Head<C>& head, const Chunk<C>& chunk, PerColumn<C::kState>& bias_sums) const {
    const ChunkTiles<C>& tiles = chunk.tiles;
    WarpTile<16, C::kState> gradient;
    const Operand<bf16> own(mix<true>(gradient, tiles.covalues, chunk).weighted(chunk.tokens, 0));
    const Floats<2> onward{chunk.tokens.mine(0).onward, chunk.tokens.mine(1).onward};
    const int64 tile = int64(head.flat) * ceil_div(head.in.length, kChunkTokens) + chunk.first / kChunkTokens;
    bf16* shares = of_heads + (tile * kPatches * kGroupThreads + threadIdx.x % kGroupThreads) * 8;
    const RankSums<float> torques(dtheta + head.scratch_index(chunk.first) * C::kAngles, C::kAngles, chunk.size);
    Floats<2> products{};

    UNROLL for (int n = 0; n < kPatches / 2; ++n) {
      const int patches[2] = {n, n + kPatches / 2};
      Patch g[2], x[2];
      UNROLL for (int side = 0; side < 2; ++side) {
        g[side] = gradient.patch[0][patches[side]];
        x[side] = load_patch(tiles.readers, first_row_of_warp(), 16 * patches[side]);
        UNROLL for (int i = 0; i < 8; ++i) {
          products[Patch::half(i)] += g[side].value[i] * x[side].value[i];
          if (kBackward) g[side].value[i] *= onward[Patch::half(i)];
        }
      }
      if (16 * n < C::kAngles) torques.store(n, torque(g, x));
      UNROLL for (int side = 0; side < 2; ++side) add_own(g[side], patches[side], own, tiles.writers);
      if (16 * n < C::kAngles) turn_back(tiles, n, g);
      UNROLL for (int side = 0; side < 2; ++side) {
        UNROLL for (int i = 0; i < 8; ++i) bias_sums.at(patches[side], i) += g[side].value[i];
        store_vector(shares + patches[side] * kGroupThreads * 8, g[side].value);
      }
    }
    store_token_sums(head, chunk, products, along);
  }

  static DEVICE Patch torque(const Patch (&g)[2], const Patch (&x)[2]) {
    Patch cross;
    UNROLL for (int i = 0; i < 8; ++i) cross.value[i] = g[1].value[i] * x[0].value[i] - g[0].value[i] * x[1].value[i];
    return cross;
  }

  static DEVICE void turn_back(const ChunkTiles<C>& tiles, int n, Patch (&g)[2]) {
    UNROLL for (int i = 0; i < 8; ++i) {
      const TurnPair turns = tiles.my_turns(n, i / 2);
      const float cos = unpack<bf16>(turns.cos, i % 2), sin = unpack<bf16>(turns.sin, i % 2);
      const float low = g[0].value[i], high = g[1].value[i];
      g[0].value[i] = low * cos + high * sin;
      g[1].value[i] = high * cos - low * sin;
    }
  }
};

}  // namespace oajax
