// The gradients that a scan forward in time gives: those of the output stage and of q. See chunk.cuh.
//
// One reader finds pre again, and from it dpre and dz; the other follows it with dQ, and saves dpre. The carrier saves
// the state after each span, for the anchors of ../backward_tokens.cu.
#include "mamba3/hopper/carrier.cuh"
#include "mamba3/hopper/output_weights.cuh"
#include "mamba3/hopper/reader_gradient.cuh"

namespace oajax {

template <typename C>
struct Mamba3HopperBackwardQuery : OutputStage<C> {
  static constexpr int kThreads = 3 * kGroupThreads;
  using Shared = ChunkRing<C>;
  using Walk = ChunkWalk<C, false>;
  using Weights = OutputWeights<C>;

  Mamba3Inputs<C> in;
  ChunkSources sources;
  ReaderGradient<C, false> query;
  Batched<bf16> dz;
  Batched<float> dmimo_o, dmimo_z, dnorm;
  bf16* checkpoints;

  DEVICE void run(Shared& ring) const {
    const Mamba3Head<C> head(in);
    const Walk walk{ring, sources, head};
    walk.begin(3);
    const int group = warpgroup_index();
    if (group == 0)
      give_up_registers<kCarrierRegisters>(), carry(walk);
    else if (group == 1)
      find_dpre(walk);
    else
      claim_registers<kGradientRegisters>(), query.run(walk);
  }

  DEVICE void carry(const Walk& walk) const {
    Carrier<C, false> carrier{walk};
    carrier.enter();
    for (int step = 0; step < walk.steps; ++step) {
      carrier.advance(step), walk.release(step);
      if (!walk[step].ends_span(in.length)) continue;
      UNROLL for (int n = 0; n < C::kState / 16; ++n) {
        store_vector(checkpoints + walk.head.checkpoint_offset(walk[step].first / C::kSpan, n),
                     carrier.state.patch[0][n].value);
      }
    }
  }

  DEVICE void find_dpre(const Walk& walk) const {
    const Mamba3Head<C>& head = walk.head;
    const Weights weights(*this, walk);
    const float skip = head.skip();
    typename Weights::Row dout{}, dspread{};
    for (int step = 0; step < walk.steps; ++step) {
      const Chunk<C> chunk = walk[step];
      walk.ring.factors.wait(step);
      HeadTile pre, gradient;
      read_out<false>(pre, chunk.tiles.readers, chunk, skip);
      const Floats<2> inverse = weights.inverse_rms(pre, chunk);
      const auto of_gates = walk.rank_sums(dz, chunk);

      UNROLL for (int n = 0; n < kChunkDim / 16; ++n) {
        const Patch dy = load_patch(chunk.tiles.dy, first_row_of_warp(), 16 * n);
        const Patch z = this->z ? load_patch(chunk.tiles.z, first_row_of_warp(), 16 * n) : Patch{};
        Patch of_z;
        UNROLL for (int i = 0; i < 8; ++i) {
          const float e = z.value[i] * weights.spread.at(n, i), open = sigmoid(e), gate = this->z ? e * open : 1;
          const float d = dy.value[i] * inverse[Patch::half(i)], dout_term = d * pre.patch[0][n].value[i];
          const float de = dout_term * weights.out.at(n, i) * (open + gate * (1 - open));
          dout.at(n, i) += dout_term * gate;
          dspread.at(n, i) += de * z.value[i];
          of_z.value[i] = de * weights.spread.at(n, i);
          gradient.patch[0][n].value[i] = d * weights.out.at(n, i) * gate;
        }
        if (dz) of_gates.store(n, of_z);
      }
      if (this->norm) {
        const Floats<2> mean = Weights::mean_products(gradient, pre);
        const Floats<2> along{mean[0] * inverse[0] * inverse[0], mean[1] * inverse[1] * inverse[1]};
        gradient.zip(pre, [&](float& x, float of_pre, int half, int) { x -= of_pre * along[half]; });
      }

      UNROLL for (int n = 0; n < kChunkDim / 16; ++n) {
        store_my_operand(chunk.tiles.covalues, n, Operand<bf16>(gradient.patch[0][n]));
      }
      fence_async_shared();
      walk.ring.covalues.send(step), walk.release(step);
    }

    constexpr int kPerHead = kChunkRank * kChunkDim;
    if (dmimo_z) dspread.store_sum(walk.template my_part<kPerHead>(dmimo_z) + my_rank() * kChunkDim);
    if (dnorm) {
      const auto of_ranks = Weights::times(dout, walk.my_weights(this->mimo_o));
      of_ranks.template store_sum<true>(walk.template my_part<kChunkDim>(dnorm));
      dout = Weights::times(dout, weights.norm(head));
    }
    dout.store_sum(walk.template my_part<kPerHead>(dmimo_o) + my_rank() * kChunkDim);
  }
};

}  // namespace oajax
