// The warpgroup that computes dQ or dK, with the equations of ../reader_gradient.cuh.
//
// It also stores each row's Q · earlier or K · earlier, which ../backward_tokens.cu calls `incoming` and `donward`.
#pragma once

#include "mamba3/hopper/mix.cuh"
#include "mamba3/hopper/rotation.cuh"

namespace oajax {

// A spill is costly here: shared memory leaves L1 little room, so it often comes back from L2.
constexpr int kResultRegisters = 160, kGradientRegisters = 176;

template <typename C, bool kBackward>
struct ReaderGradient {
  static constexpr int kFragments = C::kState / 16;

  bf16* shares;  // in the order of the registers; see sum_heads.cu
  Batched<float> dbias;
  float* dtheta;
  // γ dpre · V of each token's own pairs (../backward_query.cu), in the order of the registers.
  uint32* own_coscores;

  DEVICE void run(const ChunkWalk<C, kBackward>& walk, float* along, bool shares_norm = false) const {
    PerColumn<C::kState> bias_sums{};
    for (int step = 0; step < walk.steps; ++step) {
      if (kBackward) prefetch(&my_coscores(walk.head, walk[step]));  // The compiler puts the load itself off.
      (kBackward ? walk.pipeline.factors : walk.pipeline.covalues).wait(step);
      finish(walk.head, walk[step], bias_sums, along, shares_norm);
      walk.release(step);
    }
    float* of_head = walk.my_term(dbias, C::kRank * C::kState);
    bias_sums.template store_total<C::kRank>(of_head + ChunkRows<C::kRank>::rank() * C::kState);
  }

  DEVICE void finish(const Mamba3Head<C>& head, const Chunk<C>& chunk, PerColumn<C::kState>& bias_sums, float* along,
                     bool shares_norm) const {
    ChunkTiles<C>& tiles = chunk.tiles;
    WarpTile<16, C::kState> earlier;
    Words<8> coscores = kBackward ? my_coscores(head, chunk) : Words<8>{};
    mix<false, kBackward>(earlier, tiles.covalues(), chunk);
    if (!kBackward) my_coscores(head, chunk) = coscores = weighted_coscores(chunk, shares_norm);
    Operand<bf16> own{};
    UNROLL for (int half = 0; half < 2; ++half) {
      own.pair[3 * half] = kBackward && C::kRank > 1 ? transposed(coscores.word[half]) : coscores.word[half];
    }
    const Floats<2> onward{chunk.tokens.mine(0).onward, chunk.tokens.mine(1).onward};
    const RankSums<C::kRank, float> torques{dtheta + head.dtheta_offset(chunk.first), C::kParts * C::kPaddedAngles,
                                            chunk.size};
    bf16* mine = my_share(head, chunk);
    Floats<2> products{};

    UNROLL for (int n = 0; n < kFragments / 2; ++n) {
      const FragmentRotation<C> rotation(tiles, n);
      const int fragments[2] = {n, n + kFragments / 2};
      Fragment g[2], x[2];
      UNROLL for (int side = 0; side < 2; ++side) {
        g[side] = earlier.fragment[0][fragments[side]];
        x[side] = load_fragment(tiles.readers, first_row_of_warp(), 16 * fragments[side]);
        UNROLL for (int i = 0; i < 8; ++i) {
          products[Fragment::half(i)] += g[side].value[i] * x[side].value[i];
          if (kBackward) g[side].value[i] *= power(onward[Fragment::half(i)]);
        }
      }
      if (rotation.has_angles(n)) torques.write(n, torques_of(g, x));
      UNROLL for (int side = 0; side < 2; ++side) {
        multiply_add(g[side], own,
                     load_operand<bf16, Side::kRight, true>(tiles.writers, 16 * fragments[side], first_row_of_warp()));
      }
      if (rotation.has_angles(n)) rotation.turn_back(g);
      UNROLL for (int side = 0; side < 2; ++side) {
        UNROLL for (int i = 0; i < 8; ++i) bias_sums.at(fragments[side], i) += g[side].value[i];
        store_or_add_pairs(mine + fragments[side] * kWarpgroupThreads * 8, Operand<bf16>(g[side]).pair,
                           head.in.round > 0);
      }
    }
    UNROLL for (int half = 0; half < 2 * kBackward; ++half) products[half] *=
        fast_reciprocal(significand(onward[half]));
    store_row_sums(head, chunk, products, along);
  }

  // A norm cancels a coscore only over the whole head. So each of two blocks takes half of that sum, before its share
  // of dq or dk is rounded.
  static DEVICE Words<8> weighted_coscores(const Chunk<C>& chunk, bool shares_norm) {
    Words<8> pairs;
    UNROLL for (int half = 0; half < 2; ++half) {
      Floats<2> sums = load_vector<2>(chunk.tiles.own_coscores(0, half));
      if (shares_norm) add_scaled(sums, 1, load_vector<2>(chunk.tiles.own_coscores(1, half)));
      const float weight = chunk.tokens.mine(half).own * (shares_norm ? 0.5f : 1);
      UNROLL for (int i = 0; i < 2; ++i) sums[i] = OwnScores<C::kRank>::is_own(i) ? sums[i] * weight : 0;
      pairs.word[half] = pack_pair<bf16>(sums[0], sums[1]);
    }
    return pairs;
  }

  // A pair for each of the lane's two rows, in the places of `OwnScores`.
  DEVICE Words<8>& my_coscores(const Mamba3Head<C>& head, const Chunk<C>& chunk) const {
    constexpr uint32 kTokens = ChunkRows<C::kRank>::kTokens;
    const int64 place = int64(head.flat) * C::kParts + head.part;
    const int64 tile = place * ceil_div(head.in.lengths.capacity, kTokens) + chunk.first / kTokens;
    return view_as<Words<8>>(own_coscores + (tile * kWarpgroupThreads + threadIdx.x % kWarpgroupThreads) * 2);
  }

  // Of an 8 x 8 matrix, of which each lane has a pair.
  static DEVICE uint32 transposed(uint32 pair) {
    const int row = Fragment::row(0), source = 4 * Fragment::column(0) + row / 2;
    const uint32 first = __shfl_sync(kAllLanes, pair, source), second = __shfl_sync(kAllLanes, pair, source + 4);
    return __byte_perm(first, second, row % 2 ? 0x7632 : 0x5410);
  }

  // Blocks that run in different rounds have the same place.
  DEVICE bf16* my_share(const Mamba3Head<C>& head, const Chunk<C>& chunk) const {
    constexpr int kTokens = ChunkRows<C::kRank>::kTokens;
    const int64 place = blockIdx.x / (C::kParts * head.in.splits) * C::kParts + head.part;
    const int64 tile = place * ceil_div(head.in.lengths.capacity, kTokens) + chunk.first / kTokens;
    return shares + (tile * kFragments * kWarpgroupThreads + threadIdx.x % kWarpgroupThreads) * 8;
  }

  static DEVICE Fragment torques_of(const Fragment (&g)[2], const Fragment (&x)[2]) {
    Fragment torques;
    UNROLL for (int i = 0; i < 8; ++i) torques.value[i] =
        torque(x[0].value[i], x[1].value[i], g[0].value[i], g[1].value[i]);
    return torques;
  }
};

}  // namespace oajax
