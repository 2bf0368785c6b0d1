// What a lane needs of ../output_stage.cuh: its weights, and the norm's means over a head's channels.
#pragma once

#include "mamba3/hopper/chunk.cuh"
#include "mamba3/output_stage.cuh"

namespace oajax {

// Where the two blocks of a head of 128 channels leave each other their rows' sums. They form a cluster.
struct RowMail {
  // A warp sends only after it has read the other's last message, so two slots are enough.
  struct OfWarp {
    Signals<2> arrived;
    Words<8> sums[2][8];
  } of_warp[2 * 4];

  // Called by the whole block.
  DEVICE void open() {
    if (threadIdx.x < 2 * 4) of_warp[threadIdx.x].arrived.initialize(1);
    cluster_sync();
  }

  DEVICE Floats<2> add_other_block(Floats<2> mine, int other, uint32 use) {
    OfWarp& mail = of_warp[warp_index() - 4];
    Words<8>& slot = mail.sums[use % 2][lane_index() / 4];
    if (lane_index() % 4 == 0) send_to_block(other, &slot, __builtin_bit_cast(Words<8>, mine), mail.arrived[use % 2]);
    if (lane_index() == 0) mail.arrived[use % 2].arrive_expecting(sizeof(mail.sums[0]));
    mail.arrived.wait(use);
    const auto theirs = __builtin_bit_cast(Floats<2>, slot);
    return {mine[0] + theirs[0], mine[1] + theirs[1]};
  }
};

// The weights stay in shared memory, because the registers are needed for addresses.
template <typename C>
struct SharedOutputWeights {
  struct alignas(16) OfLane : PerColumn<16> {};
  OfLane out[kPartDim / 16][16], spread[kPartDim / 16][16];  // by patch and lane; the upper lanes have the same
  RowMail mail;

  // Called by the whole block, before a barrier.
  DEVICE void set_up(const OutputStage<C>& stage, const Mamba3Head<C>& head) {
    if (const int n = threadIdx.x / kWarpSize; n < kPartDim / 16 && lane_index() < 16) {
      const int first = head.part * kPartDim + 16 * n;
      const int of_rank = head.rank_index(ChunkRows<C::kRank>::rank()) * C::kDim + first;
      auto weights = OfLane::load(stage.mimo_o[head.batch] + of_rank);
      if (stage.norm) weights = weights.times(OfLane::load(stage.norm[head.batch] + head.index * C::kDim + first));
      out[n][lane_index()] = {weights};
      if (stage.z) spread[n][lane_index()] = {OfLane::load(stage.mimo_z[head.batch] + of_rank)};
    }
    if (C::kParts > 1 && stage.norm) mail.open();
  }
};

template <typename C>
struct ScanWithOutputs {
  ChunkRing<C> ring;
  SharedOutputWeights<C> weights;
};

template <typename C>
struct OutputWeights {
  const OutputStage<C>& stage;
  const Mamba3Head<C>& head;
  SharedOutputWeights<C>& shared;
  uint32 messages = 0;

  struct OfPatch {
    PerColumn<16> out, spread;
  };

  DEVICE OfPatch of_patch(int n) const {
    auto load = [&](const auto& all) { return PerColumn<16>{load_vector<4>(all[n][lane_index() % 16].items)}; };
    return {load(shared.out), stage.z ? load(shared.spread) : PerColumn<16>{}};
  }

  DEVICE Floats<2> mean_products(HeadTile& a, HeadTile& b) {
    Floats<2> sums{};
    a.zip(b, [&](float x, float y, int half, int) { sums[half] += x * y; });
    sums = {reduce_quad<Sum>(sums[0]), reduce_quad<Sum>(sums[1])};
    if constexpr (C::kParts == 2) sums = shared.mail.add_other_block(sums, 1 - head.part, messages++);
    return {sums[0] * (1.f / C::kDim), sums[1] * (1.f / C::kDim)};
  }

  // Past the end it is 0, where an eps of 0 could make it infinite.
  DEVICE Floats<2> inverse_rms(HeadTile& pre, const Chunk<C>& chunk) {
    if (!stage.norm) return {1, 1};
    Floats<2> inverse = mean_products(pre, pre);
    UNROLL for (int half = 0; half < 2; ++half) {
      inverse[half] = ChunkRows<C::kRank>::token(half) < chunk.size ? rsqrtf(inverse[half] + stage.eps) : 0;
    }
    return inverse;
  }
};

}  // namespace oajax
