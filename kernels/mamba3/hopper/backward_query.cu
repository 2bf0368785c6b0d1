// The first half of Mamba-3's backward pass on Hopper: the gradients of q, z, skip and the output stage's weights.
//
// The forward pass saves nothing but its inputs, so this kernel scans forward in time again. `pre` is the scan's
// result before the output stage (../output_stage.cuh), and γ is the weight with which a token sees itself.
// A block owns a head, and its three warpgroups work on each chunk of 16 tokens in turn (chunk.cuh):
//
//   0   carries the state. It saves it every kSpan tokens, for the gradients of the decay (../backward_tokens.cu).
//   1   computes pre, and takes dy back through the output stage to dpre, dz, dγ and the weights' gradients.
//   2   computes dQ from dpre, and stores dpre for the second half, backward_key_value.cu.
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
  Batched<float> dmimo_o, dmimo_z, dnorm, dskip;
  float* dgamma;
  bf16* checkpoints;

  DEVICE void run(Shared& ring) const {
    const Mamba3Head<C> head(in);
    const Walk walk{ring, sources, head};
    walk.begin(3);
    const int group = warpgroup_index();
    if (group == 0) {
      give_up_registers<kCarrierRegisters>();
      carry(walk);
    } else if (group == 1) {
      find_dpre(walk);
    } else {
      claim_registers<kGradientRegisters>();
      query.run(walk);
    }
  }

  DEVICE void carry(const Walk& walk) const {
    Carrier<C, false> carrier{walk};
    carrier.enter();
    for (int step = 0; step < walk.steps; ++step) {
      carrier.advance(step);
      walk.release(step);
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
    float skip_sum = 0;
    for (int step = 0; step < walk.steps; ++step) {
      const Chunk<C> chunk = walk[step];
      walk.ring.factors.wait(step);
      HeadTile pre, gradient;
      const OwnScores scores = read_out<false>(pre, chunk.tiles.readers, chunk, skip);
      if (this->norm) add_rounding_of_own(pre, scores, chunk, skip);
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
      walk.ring.covalues.send(step);
      skip_sum += finish_own(head, chunk, scores, gradient);
      walk.release(step);
    }

    skip_sum = reduce_lanes<Sum>(skip_sum);
    if (dskip && lane_index() == 0) *walk.template my_part<1>(dskip) = skip_sum;

    constexpr int kPerHead = kChunkRank * kChunkDim;
    if (dmimo_z) dspread.store_sum(walk.template my_part<kPerHead>(dmimo_z) + my_rank() * kChunkDim);
    if (dnorm) {
      const auto of_ranks = Weights::times(dout, walk.my_weights(this->mimo_o));
      of_ranks.template store_sum<true>(walk.template my_part<kChunkDim>(dnorm));
      dout = Weights::times(dout, weights.norm(head));
    }
    dout.store_sum(walk.template my_part<kPerHead>(dmimo_o) + my_rank() * kChunkDim);
  }

  // The norm makes dpre orthogonal to pre, so the terms of dγ and dskip cancel as far as a token sees only itself. For
  // what is left to be right, the own scores and dpre each enter their product as two parts of bfloat16.
  static DEVICE void add_rounding_of_own(HeadTile& pre, const OwnScores& scores, const Chunk<C>& chunk, float skip) {
    const Operand<bf16> rest = rounded_off(scores.weighted(chunk.tokens, skip));
    UNROLL for (int n = 0; n < kChunkDim / 16; ++n) add_own(pre.patch[0][n], n, rest, chunk.tiles.values);
  }

  // dγ = Σ (Q · K)(dpre · V) over a token's own pairs. Returns this lane's part of dskip = Σ dpre · V.
  DEVICE float finish_own(const Mamba3Head<C>& head, const Chunk<C>& chunk, const OwnScores& scores,
                          const HeadTile& dpre) const {
    Patch coscores{};
    UNROLL for (int n = 0; n < kChunkDim / 16; ++n) {
      const auto values = load_operand<bf16, Side::kRight>(chunk.tiles.values, first_row_of_warp(), 16 * n);
      multiply_add(coscores, Operand<bf16>(dpre.patch[0][n]), values);
      if (this->norm) multiply_add(coscores, rounded_off(dpre.patch[0][n]), values);
    }
    Floats<2> products{};
    float trace = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      const float coscore = coscores.value[OwnScores::in_patch(i)];
      products[i / 2] += scores.values[i] * coscore;
      trace += OwnScores::is_diagonal(i) ? coscore : 0;
    }
    store_token_sums(head, chunk, products, dgamma);
    return trace;
  }

  // What the operand of a patch leaves out of it.
  static DEVICE Operand<bf16> rounded_off(Patch patch) {
    const Operand<bf16> rounded(patch);
    UNROLL for (int i = 0; i < 8; ++i) patch.value[i] -= unpack<bf16>(rounded.pair[i / 2], i % 2);
    return Operand<bf16>(patch);
  }
};

}  // namespace oajax
