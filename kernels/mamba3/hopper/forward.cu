// y of Mamba-3 MIMO on Hopper, and the state after the last token. chunk.cuh has the division of work.
//
// The two warpgroups beside the carrier take alternate chunks from pre (mix.cuh) to y (../output_stage.cuh). They bias
// and rotate q themselves, in registers, because the kernel is bound by the bandwidth of shared memory.
#include "mamba3/hopper/carrier.cuh"
#include "mamba3/hopper/mix.cuh"
#include "mamba3/hopper/output_weights.cuh"

namespace oajax {

template <typename C>
struct Mamba3HopperForward : OutputStage<C> {
  static constexpr int kThreads = kScanThreads;
  using Shared = ScanWithOutputs<C>;
  using Walk = ChunkWalk<C, false>;

  Mamba3Inputs<C> in;
  ChunkSources sources;
  Batched<bf16> y;
  Batched<float> final_ssm;

  DEVICE void run(Shared& shared) const {
    const Mamba3Head<C> head(in);
    if (head.is_skipped()) return;
    const Walk walk{shared.pipeline, sources, head};
    shared.weights.set_up(*this, head);
    walk.begin(2);
    if (const int group = warpgroup_index(); group == 0) {
      claim_registers<kCarrierRegisters>();
      carry(walk);
    } else if (group < 3) {
      claim_registers<168>();
      read(walk, shared.weights, group - 1);
    } else {
      give_up_registers<kLoaderRegisters>();
      walk.supply();
    }
  }

  DEVICE void carry(const Walk& walk) const {
    const Mamba3Head<C>& head = walk.head;
    Carrier<C, false, false> carrier{walk};
    carrier.enter();
    carrier.run([](const Chunk<C>&) {});
    if (final_ssm && head.split == in.splits - 1) carrier.store_state(final_ssm[head.batch] + head.ssm_offset());
  }

  DEVICE void read(const Walk& walk, SharedOutputWeights<C>& shared, int first_step) const {
    OutputWeights<C> weights{*this, walk.head, shared};
    const auto bias = my_bias(walk.head, in.q_bias);
    const float skip = walk.head.skip();
    for (int step = first_step; step < walk.steps; step += 2) {
      const Chunk<C> chunk = walk[step];
      walk.pipeline.factors.wait(step);
      PackedTile<bf16, C::kState> queries;
      UNROLL for (int n = 0; n < C::kState / 32; ++n) {
        const FragmentRotation<C> rotation(chunk.tiles, n);
        const auto halves = rotation.bias_and_turn(rotation.load(chunk.tiles.readers, n), n, bias);
        queries.fragment[n] = halves[0];
        queries.fragment[rotation.kHalf + n] = halves[1];
      }
      pin(queries);
      HeadTile pre;
      mix<true, false>(pre, queries, chunk, skip);
      PackedRow gates[2] = {};
      UNROLL for (int half = 0; half < 2 * C::kHasZ; ++half) gates[half] = PackedRow::load(chunk.tiles.z(), half);
      walk.release(step);

      const HeadRow out = weights.out(), spread = weights.spread();
      HeadRow rows[2] = {my_row(pre, 0), my_row(pre, 1)};
      const Floats<2> inverse = weights.inverse_rms(rows, chunk);
      UNROLL for (int half = 0; half < 2; ++half) {
        const HeadRow z = gates[half].unpacked();
        UNROLL for (int i = 0; i < kPartDim / 4; ++i) rows[half][i] *=
            inverse[half] * out[i] * this->gate(z[i], spread[i]).value;
        walk.rank_sums(y, chunk).write(half, rows[half]);
      }
    }
  }
};

}  // namespace oajax
