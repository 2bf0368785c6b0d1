// The second half of Mamba-3's backward pass on Hopper: the gradients of k, v, mimo_v and the initial state.
//
// It scans backward in time, over the dpre that backward_query.cu stored. A block has four warpgroups (chunk.cuh):
//
//   0   carries the gradient of the state.
//   1   computes dV = s earlier + γ own + skip dpre. Every kSpan tokens it also finds the anchors of
//       ../backward_tokens.cu, from the state's gradient and the state that the first half saved.
//   2   computes dK.
//   3   loads the inputs.
#include "mamba3/hopper/carrier.cuh"
#include "mamba3/hopper/reader_gradient.cuh"

namespace oajax {

template <typename C>
struct Mamba3HopperBackwardKeyValue {
  static constexpr int kThreads = kScanThreads, kFragments = C::kState / 16;
  using Shared = ChunkPipeline<C>;
  using Walk = ChunkWalk<C, true>;

  Mamba3Inputs<C> in;
  ChunkSources sources;
  ReaderGradient<C, true> key;
  const bf16* checkpoints;
  Batched<bf16> dv;
  Batched<float> dmimo_v, dinitial_ssm;
  float *donward, *anchors;

  DEVICE void run(Shared& pipeline) const {
    const Mamba3Head<C> head(in);
    if (head.is_skipped()) return;
    const Walk walk{pipeline, sources, head};
    walk.begin(3);
    if (const int group = warpgroup_index(); group == 0) {
      claim_registers<kCarrierRegisters>();
      carry(walk);
    } else if (group == 1) {
      claim_registers<kResultRegisters>();
      find_dv(walk);
    } else if (group == 2) {
      claim_registers<kGradientRegisters>();
      key.run(walk, donward);
    } else {
      give_up_registers<kLoaderRegisters>();
      walk.supply();
    }
  }

  DEVICE void carry(const Walk& walk) const {
    const Mamba3Head<C>& head = walk.head;
    Carrier<C, true> carrier{walk};
    carrier.enter();
    carrier.run([](const Chunk<C>&) {});
    if (dinitial_ssm && head.split == 0) carrier.store_state(dinitial_ssm[head.batch] + head.ssm_offset());
  }

  DEVICE void find_dv(const Walk& walk) const {
    const Mamba3Head<C>& head = walk.head;
    const PerColumn<kPartDim> mimo_v = walk.my_weights(in.mimo_v);
    const float skip = head.skip();
    PerColumn<kPartDim> weight_sums{};
    for (int step = 0; step < walk.steps; ++step) {
      const Chunk<C> chunk = walk[step];
      const bool ends_span = chunk.ends_span(head.length);
      UNROLL for (int n = 0; n < kFragments; ++n) {
        if (ends_span) prefetch_to_l2(checkpoints + head.checkpoint_offset(chunk.first / C::kSpan, n));
      }
      walk.pipeline.factors.wait(step);
      HeadTile gradient;
      mix<true, true>(gradient, chunk.tiles.readers, chunk, skip);
      const auto of_values = walk.rank_sums(dv, chunk);
      UNROLL for (int n = 0; n < kPartDim / 16; ++n) {
        const Fragment v = load_fragment(chunk.tiles.v(), first_row_of_warp(), 16 * n);
        Fragment& x = gradient.fragment[0][n];
        UNROLL for (int i = 0; i < 8; ++i) {
          weight_sums.at(n, i) += x.value[i] * v.value[i];
          x.value[i] *= mimo_v.at(n, i);
        }
        of_values.write(n, x);
      }
      if (ends_span) anchor(head, chunk);
      walk.release(step);
    }
    walk.template store_head_gradient<C::kRank>(dmimo_v, weight_sums);
  }

  DEVICE void anchor(const Mamba3Head<C>& head, const Chunk<C>& chunk) const {
    const int span = chunk.first / C::kSpan;
    Floats<8> saved[kFragments];
    UNROLL for (int n = 0; n < kFragments; ++n) saved[n] =
        stream_vector<8>(checkpoints + head.checkpoint_offset(span, n), true);
    float* mine = anchors + head.anchor_offset(span);
    float along = 0;
    UNROLL for (int n = 0; n < kFragments / 2; ++n) {
      const Fragment low = load_fragment(chunk.tiles.state, first_row_of_warp(), 16 * n);
      const Fragment high = load_fragment(chunk.tiles.state, first_row_of_warp(), 16 * n + C::kState / 2);
      const Floats<8>&saved_low = saved[n], &saved_high = saved[n + kFragments / 2];
      along += dot(low.value, saved_low) + dot(high.value, saved_high);
      PerColumn<16> across{};
      UNROLL for (int i = 0; i < 8; ++i) across.at(0, i) -=
          torque(saved_low[i], saved_high[i], low.value[i], high.value[i]);
      if (16 * n < C::kAngles) across.template store_sum<1>(mine + 1 + 16 * n);
    }
    along = reduce_lanes<Sum>(along);
    if (lane_index() == 0) mine[0] = along;
  }
};

}  // namespace oajax
