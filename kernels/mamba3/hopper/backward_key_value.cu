// The second half of Mamba-3's backward pass on Hopper: the gradients of k, v, mimo_v and the initial state.
//
// It scans backward in time, over the dpre that backward_query.cu stored. A block owns a head, and has three
// warpgroups (chunk.cuh):
//
//   0   carries the gradient of the state.
//   1   computes dV. Every kSpan tokens it also multiplies the state's gradient with the state that the first half
//       saved. ../backward_tokens.cu restarts its running sums from these products, which it calls anchors.
//   2   computes dK.
#include "mamba3/hopper/carrier.cuh"
#include "mamba3/hopper/reader_gradient.cuh"

namespace oajax {

template <typename C>
struct Mamba3HopperBackwardKeyValue {
  static constexpr int kThreads = 3 * kGroupThreads, kPatches = C::kState / 16;
  using Shared = ChunkRing<C>;
  using Walk = ChunkWalk<C, true>;

  Mamba3Inputs<C> in;
  ChunkSources sources;
  ReaderGradient<C, true> key;
  const bf16* checkpoints;
  Batched<bf16> dv;
  Batched<float> dmimo_v, dinitial_ssm;
  float* anchors;  // as in ../backward_value.cu

  DEVICE void run(Shared& ring) const {
    const Mamba3Head<C> head(in);
    const Walk walk{ring, sources, head};
    walk.begin(3);
    const int group = warpgroup_index();
    if (group == 0) {
      give_up_registers<kCarrierRegisters>();
      carry(walk);
    } else if (group == 1) {
      find_dv(walk);
    } else {
      claim_registers<kGradientRegisters>();
      key.run(walk);
    }
  }

  DEVICE void carry(const Walk& walk) const {
    const Mamba3Head<C>& head = walk.head;
    Carrier<C, true> carrier{walk};
    carrier.enter();
    for (int step = 0; step < walk.steps; ++step) {
      carrier.advance(step);
      walk.release(step);
    }
    if (dinitial_ssm && head.split == 0) carrier.store_state(dinitial_ssm[head.batch] + head.ssm_offset());
  }

  DEVICE void find_dv(const Walk& walk) const {
    const Mamba3Head<C>& head = walk.head;
    const PerColumn<kChunkDim> mimo_v = walk.my_weights(in.mimo_v);
    const float skip = head.skip();
    PerColumn<kChunkDim> weight_sums{};
    for (int step = 0; step < walk.steps; ++step) {
      const Chunk<C> chunk = walk[step];
      walk.ring.factors.wait(step);
      HeadTile gradient;
      read_out<true>(gradient, chunk.tiles.readers, chunk, skip);
      const bool ends_span = chunk.ends_span(in.length);
      const bf16* checkpoint = checkpoints + head.checkpoint_offset(chunk.first / C::kSpan, 0);
      Words<16> saved[kPatches];
      UNROLL for (int n = 0; n < kPatches; ++n) {
        saved[n] = stream_words<16>(checkpoint + n * kGroupThreads * 8, ends_span);
      }
      const auto of_values = walk.rank_sums(dv, chunk);
      UNROLL for (int n = 0; n < kChunkDim / 16; ++n) {
        const Patch v = load_patch(chunk.tiles.v, first_row_of_warp(), 16 * n);
        Patch& x = gradient.patch[0][n];
        UNROLL for (int i = 0; i < 8; ++i) {
          weight_sums.at(n, i) += x.value[i] * v.value[i];
          x.value[i] *= mimo_v.at(n, i);
        }
        of_values.store(n, x);
      }
      if (ends_span) anchor(head, chunk, saved);
      walk.release(step);
    }
    weight_sums.store_sum(walk.template my_part<kChunkRank * kChunkDim>(dmimo_v) + my_rank() * kChunkDim);
  }

  // Earlier tokens reach later results only through the state at this boundary. So the gradient of a decay here is
  // the state's dot product with its gradient, and that of an angle is their cross product in its two channels.
  DEVICE void anchor(const Mamba3Head<C>& head, const Chunk<C>& chunk, const Words<16> (&saved)[kPatches]) const {
    float* mine = anchors + (head.span_index(chunk.first / C::kSpan) * 4 + warp_index() % 4) * (1 + C::kAngles);
    float along = 0;
    UNROLL for (int n = 0; n < kPatches / 2; ++n) {
      const Patch low = load_patch(chunk.tiles.state, first_row_of_warp(), 16 * n);
      const Patch high = load_patch(chunk.tiles.state, first_row_of_warp(), 16 * n + C::kState / 2);
      PerColumn<16> across{};
      UNROLL for (int i = 0; i < 8; ++i) {
        const float saved_low = unpack<bf16>(saved[n].word[i / 2], i % 2);
        const float saved_high = unpack<bf16>(saved[n + kPatches / 2].word[i / 2], i % 2);
        along = along + low.value[i] * saved_low + high.value[i] * saved_high;
        across.at(0, i) += low.value[i] * saved_high - high.value[i] * saved_low;
      }
      if (16 * n < C::kAngles) across.template store_sum<true>(mine + 1 + 16 * n);
    }
    along = reduce_lanes<Sum>(along);
    if (lane_index() == 0) mine[0] = along;
  }
};

}  // namespace oajax
