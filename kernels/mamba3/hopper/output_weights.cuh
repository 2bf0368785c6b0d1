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

template <typename C>
struct ScanWithOutputs {
  ChunkRing<C> ring;
  RowMail mail;
};

template <typename C>
struct OutputWeights {
  using Row = PerColumn<kPartDim>;

  const OutputStage<C>& stage;
  const ChunkWalk<C, false>& walk;
  RowMail& mail;
  Row out = stage.norm ? walk.my_weights(stage.mimo_o).times(norm()) : walk.my_weights(stage.mimo_o);
  Row spread = stage.z ? walk.my_weights(stage.mimo_z) : Row{};
  uint32 messages = 0;

  DEVICE Row norm() const {
    return Row::load(stage.norm[walk.head.batch] + walk.head.index * C::kDim + walk.first_channel());
  }

  DEVICE Floats<2> mean_products(HeadTile& a, HeadTile& b) {
    Floats<2> sums{};
    a.zip(b, [&](float x, float y, int half, int) { sums[half] += x * y; });
    sums = {reduce_quad<Sum>(sums[0]), reduce_quad<Sum>(sums[1])};
    if constexpr (C::kParts == 2) sums = mail.add_other_block(sums, 1 - walk.head.part, messages++);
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
