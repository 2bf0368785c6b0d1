// What a lane needs of ../output_stage.cuh: its weights, and the norm's means over a head's channels.
#pragma once

#include "mamba3/hopper/mix.cuh"
#include "mamba3/output_stage.cuh"

namespace oajax {

// Where the two blocks of a head of 128 channels leave each other their rows' sums. They form a cluster.
struct RowMail {
  // A warp sends only after it has read the other's last message, so two slots are enough.
  struct OfWarp {
    Signals<2> arrived;
    float sums[2][8];
  } of_warp[2 * 4];
  float own_pairs[kWarpgroupRows][4];  // Other messages lie between two of these, so one slot is enough.

  // Called by the whole block.
  DEVICE void open() {
    if (threadIdx.x < 2 * 4) of_warp[threadIdx.x].arrived.initialize(1);
    cluster_sync();
  }

  DEVICE float add_other_block(float mine, int other, uint32 use) {
    OfWarp& mail = of_warp[warp_index() - 4];
    float& slot = mail.sums[use % 2][lane_index() / 4];
    if (lane_index() % 4 == 0) send_to_block(other, &slot, mine, mail.arrived[use % 2]);
    if (lane_index() == 0) mail.arrived[use % 2].arrive_expecting(sizeof(mail.sums[0]));
    mail.arrived.wait(use);
    return mine + slot;
  }

  // The same for a value of each of a token's own pairs, in the places of `OwnScores`.
  template <int kRank>
  DEVICE Floats<4> add_other_block(Floats<4> mine, int other, uint32 use) {
    Signals<2>& arrived = of_warp[warp_index() - 4].arrived;
    auto slot = [&](int i) { return &own_pairs[first_row_of_warp() + Fragment::row(i)][Fragment::column(i) % kRank]; };
    UNROLL for (int i = 0; i < 4; ++i) {
      if (OwnScores<kRank>::is_own(i)) send_to_block(other, slot(i), mine[i], arrived[use % 2]);
    }
    if (lane_index() == 0) arrived[use % 2].arrive_expecting(16 * kRank * sizeof(float));
    arrived.wait(use);
    UNROLL for (int i = 0; i < 4; ++i) mine[i] += *slot(i);
    return mine;
  }
};

// The weights stay in shared memory, because the registers are needed for addresses.
template <typename C>
struct SharedOutputWeights {
  struct alignas(16) OfLane : PerColumn<16> {};
  OfLane out[kPartDim / 16][16], spread[kPartDim / 16][16];  // by fragment and lane; the upper lanes have the same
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
  ChunkPipeline<C> pipeline;
  SharedOutputWeights<C> weights;
};

template <typename C>
struct OutputWeights {
  const OutputStage<C>& stage;
  const Mamba3Head<C>& head;
  SharedOutputWeights<C>& shared;
  uint32 messages = 0;

  DEVICE HeadRow out() const { return load(shared.out); }
  DEVICE HeadRow spread() const { return stage.z ? load(shared.spread) : HeadRow{}; }

  DEVICE float mean_product(const HeadRow& a, const HeadRow& b) {
    Floats<2> terms{};
    UNROLL for (int i = 0; i < kPartDim / 4; ++i) terms[i % 2] += a[i] * b[i];
    float sum = reduce_quad<Sum>(terms[0] + terms[1]);
    if constexpr (C::kParts == 2) sum = shared.mail.add_other_block(sum, 1 - head.part, messages++);
    return sum * (1.f / C::kDim);
  }

  // The norm cancels a coscore only over the whole head. So each of two blocks takes half of that sum, before its
  // share of dq or dk is rounded.
  DEVICE Floats<4> even_out(const Floats<4>& coscores) {
    if (C::kParts == 1 || !stage.norm) return coscores;
    Floats<4> sums = shared.mail.template add_other_block<C::kRank>(coscores, 1 - head.part, messages++);
    UNROLL for (int i = 0; i < 4; ++i) sums[i] *= 0.5f;
    return sums;
  }

  // Past the end it is 0, where an eps of 0 could make it infinite.
  DEVICE float inverse_rms(const HeadRow& pre, const Chunk<C>& chunk, int half) {
    if (!stage.norm) return 1;
    const float inverse = rsqrtf(mean_product(pre, pre) + stage.eps);
    return ChunkRows<C::kRank>::token(half) < chunk.size ? inverse : 0;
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
