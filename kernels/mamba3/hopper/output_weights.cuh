// What a lane needs of ../output_stage.cuh.
#pragma once

#include "mamba3/hopper/chunk.cuh"
#include "mamba3/output_stage.cuh"

namespace oajax {

template <typename C>
struct OutputWeights {
  using Row = PerColumn<kChunkDim>;

  const OutputStage<C>& stage;
  Row out, spread{};  // mimo_o norm, and mimo_z

  DEVICE OutputWeights(const OutputStage<C>& stage, const ChunkWalk<C, false>& walk)
      : stage(stage), out(walk.my_weights(stage.mimo_o)) {
    if (stage.z) spread = walk.my_weights(stage.mimo_z);
    if (stage.norm) out = times(out, norm(walk.head));
  }

  DEVICE Row norm(const Mamba3Head<C>& head) const {
    return Row::load(stage.norm[head.batch] + head.index * kChunkDim);
  }

  static DEVICE Row times(Row a, const Row& b) {
    UNROLL for (int i = 0; i < kChunkDim / 4; ++i) a[i] *= b[i];
    return a;
  }

  static DEVICE Floats<2> mean_products(HeadTile& a, HeadTile& b) {
    Floats<2> sums{};
    a.zip(b, [&](float x, float y, int half, int) { sums[half] += x * y; });
    return {reduce_quad<Sum>(sums[0]) * (1.f / kChunkDim), reduce_quad<Sum>(sums[1]) * (1.f / kChunkDim)};
  }

  // Past the end it is 0, where an eps of 0 could make it infinite.
  DEVICE Floats<2> inverse_rms(HeadTile& pre, const Chunk<C>& chunk) const {
    if (!stage.norm) return {1, 1};
    Floats<2> inverse = mean_products(pre, pre);
    UNROLL for (int half = 0; half < 2; ++half) {
      inverse[half] = my_token(half) < chunk.size ? rsqrtf(inverse[half] + stage.eps) : 0;
    }
    return inverse;
  }
};

}  // namespace oajax
