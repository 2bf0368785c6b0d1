// What a lane needs of ../output_stage.cuh: its weights, and the norm's means over a head's channels.
#pragma once

#include "mamba3/hopper/chunk.cuh"
#include "mamba3/output_stage.cuh"

namespace oajax {

// Where a warp gets its rows' sums from the other block of a head of 128 channels. The two blocks form a cluster.
struct RowMail {
  // A warp sends only after it has read the other's last message, so two slots are enough.
  Signals<2> arrived;
  float sums[2][8][2];

  template <int kSize>
  DEVICE void add_other_block(Floats<kSize>& mine, int other, uint32 use) {
    float* slot = sums[use % 2][lane_index() / 4];
    const float sent = lane_index() % 2 ? +mine[kSize - 1] : +mine[0];
    if (lane_index() % 4 < kSize) send_to_block(other, slot + lane_index() % 4, sent, arrived[use % 2]);
    if (lane_index() == 0) arrived[use % 2].arrive_expecting(8 * sizeof(mine));
    arrived.wait(use);
    UNROLL for (int i = 0; i < kSize; ++i) mine[i] += slot[i];
  }
};

// The weights stay in shared memory, because the registers are needed for addresses.
template <typename C>
struct SharedOutputWeights {
  struct alignas(16) OfLane : PerColumn<16> {};
  OfLane out[kPartDim / 16][16], spread[kPartDim / 16][16];  // by fragment and lane; the upper lanes have the same
  RowMail mail[2 * 4];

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
    if (C::kParts == 1 || !stage.norm) return;
    if (threadIdx.x < 2 * 4) mail[threadIdx.x].arrived.initialize(1);
    cluster_sync();
  }
};

template <typename C>
struct ScanWithOutputs {
  ChunkPipeline<C> pipeline;
  SharedOutputWeights<C> weights;
};

template <typename C>
struct OutputWeights {
  const OutputStage<C>& stage;
  const Mamba3Head<C>& head;
  SharedOutputWeights<C>& shared;
  // A wait at an address that the compiler does not know to be uniform would cost the loop its uniform registers.
  RowMail& mail = shared.mail[__shfl_sync(kAllLanes, warp_index(), 0) - 4];
  uint32 messages = 0;

  DEVICE HeadRow out() const { return load(shared.out); }
  DEVICE HeadRow spread() const { return stage.z ? load(shared.spread) : HeadRow{}; }

  template <int kRows>
  DEVICE Floats<kRows> mean_products(const HeadRow (&a)[kRows], const HeadRow (&b)[kRows]) {
    Floats<kRows> sums;
    UNROLL for (int row = 0; row < kRows; ++row) {
      Floats<2> terms{};
      UNROLL for (int i = 0; i < kPartDim / 4; ++i) terms[i % 2] += a[row][i] * b[row][i];
      sums[row] = reduce_quad<Sum>(terms[0] + terms[1]);
    }
    if constexpr (C::kParts == 2) mail.add_other_block(sums, 1 - head.part, messages++);
    UNROLL for (float& sum : sums.items) sum *= 1.f / C::kDim;
    return sums;
  }

  // Past the end it is 0, where an eps of 0 could make it infinite.
  DEVICE Floats<2> inverse_rms(const HeadRow (&pre)[2], const Chunk<C>& chunk) {
    if (!stage.norm) return {1, 1};
    const Floats<2> squares = mean_products(pre, pre);
    auto exists = [&](int half) { return ChunkRows<C::kRank>::token(half) < chunk.size; };
    return {exists(0) ? rsqrtf(squares[0] + stage.eps) : 0, exists(1) ? rsqrtf(squares[1] + stage.eps) : 0};
  }

  template <typename Table>
  static DEVICE HeadRow load(const Table& table) {
    HeadRow row;
    UNROLL for (int n = 0; n < kPartDim / 16; ++n) {
      const auto four = load_vector<4>(table[n][lane_index() % 16].items);
      UNROLL for (int i = 0; i < 4; ++i) row[4 * n + i] = four[i];
    }
    return row;
  }
};

}  // namespace oajax
