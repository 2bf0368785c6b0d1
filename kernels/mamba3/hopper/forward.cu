// y of Mamba-3 MIMO on Hopper, and the state after the last token. chunk.cuh has the division of work.
//
// The two warpgroups beside the carrier take alternate chunks. They bias and rotate q themselves, in registers, because
// the kernel is bound by the bandwidth of shared memory.
#include "mamba3/hopper/carrier.cuh"
#include "mamba3/hopper/mix.cuh"
#include "mamba3/hopper/output_weights.cuh"

namespace oajax {

template <typename C>
struct Mamba3HopperForward : OutputStage<C> {
  static constexpr int kThreads = 3 * kGroupThreads;
  using Shared = ChunkRing<C>;
  using Walk = ChunkWalk<C, false>;

  Mamba3Inputs<C> in;
  ChunkSources sources;
  Batched<bf16> y;
  Batched<float> final_ssm;

  DEVICE void run(Shared& ring) const {
    const Mamba3Head<C> head(in);
    const Walk walk{ring, sources, head};
    walk.begin(2);
    if (const int group = warpgroup_index(); group == 0) {
      give_up_registers<136>();
      carry(walk);
    } else {
      claim_registers<184>();
      read(walk, group - 1);
    }
  }

  DEVICE void carry(const Walk& walk) const {
    const Mamba3Head<C>& head = walk.head;
    Carrier<C, false, false> carrier{walk};
    carrier.enter();
    for (int step = 0; step < walk.steps; ++step) {
      carrier.advance(step);
      walk.release(step);
    }
    if (final_ssm && head.split == in.splits - 1) carrier.store_state(final_ssm[head.batch] + head.ssm_offset());
  }

  DEVICE void read(const Walk& walk, int first_step) const {
    const OutputWeights<C> weights(*this, walk);
    const WeightPairs<C::kState> bias(walk.head, in.q_bias);
    const float skip = walk.head.skip();
    for (int step = first_step; step < walk.steps; step += 2) {
      const Chunk<C> chunk = walk[step];
      walk.ring.factors.wait(step);
      PackedTile<bf16, C::kState> queries;
      UNROLL for (int n = 0; n < C::kState / 32; ++n) {
        const PatchRotation<C> rotation(chunk.tiles, n);
        const auto halves = rotation.bias_and_turn(rotation.load(chunk.tiles.readers, n), n, bias);
        queries.patch[n] = halves[0];
        queries.patch[rotation.kHalf + n] = halves[1];
      }
      pin(queries);
      HeadTile pre, gates{};
      read_out<false>(pre, queries, chunk, skip);
      if (this->z) gates.load(chunk.tiles.z, first_row_of_warp());
      walk.release_and_reload(step);

      pre.scale_rows(weights.inverse_rms(pre, chunk));
      const auto outputs = walk.rank_sums(y, chunk);
      UNROLL for (int n = 0; n < kChunkDim / 16; ++n) {
        Patch& x = pre.patch[0][n];
        UNROLL for (int i = 0; i < 8; ++i) {
          const float e = gates.patch[0][n].value[i] * weights.spread.at(n, i);
          x.value[i] *= weights.out.at(n, i) * (this->z ? e * sigmoid(e) : 1);
        }
        outputs.store(n, x);
      }
    }
  }
};

}  // namespace oajax
