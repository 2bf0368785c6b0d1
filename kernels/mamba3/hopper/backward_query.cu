// The first half of Mamba-3's backward pass on Hopper: the gradients of q, z, skip and the output stage's weights.
//
// The forward pass saves nothing but its inputs, so this kernel scans forward in time again. `pre` is the scan's
// result before the output stage (../output_stage.cuh), and γ is the weight with which a token sees itself.
// Four warpgroups work on each chunk in turn (chunk.cuh):
//
//   0   carries the state. It saves it every kSpan tokens, for the gradients of the decay (../backward_tokens.cu).
//   1   computes pre, and takes dy back through the output stage to dpre, dz, dγ and the weights' gradients.
//   2   computes dQ from dpre.
//   3   loads the inputs, and stores dpre for the second half, backward_key_value.cu.
#include "mamba3/hopper/carrier.cuh"
#include "mamba3/hopper/output_weights.cuh"
#include "mamba3/hopper/reader_gradient.cuh"

namespace oajax {

template <typename C>
struct Mamba3HopperBackwardQuery : OutputStage<C> {
  static constexpr int kThreads = kScanThreads;
  using Shared = ScanWithOutputs<C>;
  using Walk = ChunkWalk<C, false>;
  using Scores = OwnScores<C::kRank>;

  Mamba3Inputs<C> in;
  ChunkSources sources;
  ReaderGradient<C, false> query;
  BoxedArray dpre;
  Batched<bf16> dz;
  Batched<float> dmimo_o, dmimo_z, dnorm, dskip;
  float* dgamma;
  bf16* checkpoints;

  DEVICE void run(Shared& shared) const {
    const Mamba3Head<C> head(in);
    const Walk walk{shared.ring, sources, head};
    shared.weights.set_up(*this, head);
    walk.begin(3, 1);
    if (const int group = warpgroup_index(); group == 0) {
      claim_registers<kCarrierRegisters>();
      carry(walk);
    } else if (group == 1) {
      claim_registers<kResultRegisters>();
      find_dpre(walk, shared.weights);
    } else if (group == 2) {
      claim_registers<kGradientRegisters>();
      query.run(walk);
    } else {
      give_up_registers<kLoaderRegisters>();
      walk.supply();
      if (first_row_of_warp() == 16 && elect_one()) store_dpre(walk);
    }
  }

  DEVICE void carry(const Walk& walk) const {
    Carrier<C, false> carrier{walk};
    carrier.enter();
    carrier.run([&](const Chunk<C>& chunk) {
      if (!chunk.ends_span(walk.head.length)) return;
      UNROLL for (int n = 0; n < C::kState / 16; ++n) {
        store_vector(checkpoints + walk.head.checkpoint_offset(chunk.first / C::kSpan, n),
                     carrier.state.patch[0][n].value);
      }
    });
  }

  DEVICE void store_dpre(const Walk& walk) const {
    _Pragma("unroll 1") for (int step = 0; step < walk.steps; ++step) {
      const Chunk<C> chunk = walk[step];
      walk.ring.covalues.wait(step);
      store_box(dpre.map, walk.first_channel(), walk.head.index, chunk.first * C::kRank, walk.head.batch,
                &chunk.tiles.covalues());
      wait_bulk_read();
      walk.ring.loads.release(step);
    }
    wait_bulk_written();
  }

  DEVICE void find_dpre(const Walk& walk, SharedOutputWeights<C>& shared) const {
    const Mamba3Head<C>& head = walk.head;
    OutputWeights<C> weights{*this, head, shared};
    const float skip = head.skip();
    PerColumn<kPartDim> dout{}, dspread{};
    float skip_sum = 0;
    for (int step = 0; step < walk.steps; ++step) {
      const Chunk<C> chunk = walk[step];
      walk.ring.factors.wait(step);
      HeadTile pre, gradient;
      const Scores scores = mix<true, false>(pre, chunk.tiles.readers, chunk, skip).scores;
      const Floats<2> inverse = weights.inverse_rms(pre, chunk);
      const auto of_gates = walk.rank_sums(dz, chunk);

      UNROLL for (int n = 0; n < kPartDim / 16; ++n) {
        const Patch dy = load_patch(chunk.tiles.dy(), first_row_of_warp(), 16 * n);
        const Patch z = this->z ? load_patch(chunk.tiles.z(), first_row_of_warp(), 16 * n) : Patch{};
        const auto [out, spread] = weights.of_patch(n);
        Patch of_z;
        UNROLL for (int i = 0; i < 8; ++i) {
          const auto terms = this->gradients(dy.value[i] * inverse[Patch::half(i)], pre.patch[0][n].value[i],
                                             z.value[i], out.at(0, i), spread.at(0, i));
          dout.at(n, i) += terms.dout;
          dspread.at(n, i) += terms.dspread;
          of_z.value[i] = terms.dz;
          gradient.patch[0][n].value[i] = terms.dpre;
        }
        if (dz) of_gates.write(n, of_z);
      }
      if (this->norm) {
        const Floats<2> mean = weights.mean_products(gradient, pre);
        const Floats<2> along{mean[0] * inverse[0] * inverse[0], mean[1] * inverse[1] * inverse[1]};
        gradient.zip(pre, [&](float& x, float of_pre, int half, int) { x -= of_pre * along[half]; });
      }

      UNROLL for (int n = 0; n < kPartDim / 16; ++n) {
        store_my_operand(chunk.tiles.covalues(), n, Operand<bf16>(gradient.patch[0][n]));
      }
      fence_async_shared();
      walk.ring.covalues.send(step);
      skip_sum += finish_own(head, chunk, scores, gradient, skip);
      walk.release(step);
    }

    skip_sum = reduce_lanes<Sum>(skip_sum);
    if (dskip && lane_index() == 0) *walk.my_term(dskip, 1) = skip_sum;
    if (dmimo_z) walk.template store_head_gradient<C::kRank>(dmimo_z, dspread);
    if (dnorm) {
      walk.template store_head_gradient<1>(dnorm, dout.times(walk.my_weights(this->mimo_o)));
      dout = dout.times(dout.load(this->norm[head.batch] + head.index * C::kDim + walk.first_channel()));
    }
    walk.template store_head_gradient<C::kRank>(dmimo_o, dout);
  }

  // The norm makes dpre orthogonal to pre, so the terms of dγ and dskip cancel as far as a token sees only itself. For
  // what is left to be right, dγ takes each score as pre did, which is after γ score + skip was rounded. Where the skip
  // is the larger, that would lose the score, and little cancels.
  static DEVICE float as_rounded(float score, float gamma, float skip) {
    const float weight = widen(narrow<bf16>(fmaf(score, gamma, skip)));
    return fabsf(score * gamma) > fmaxf(fabsf(skip), 1e-30f) ? (weight - skip) * fast_reciprocal(gamma) : score;
  }

  // dγ = Σ (Q · K)(dpre · V) over a token's own pairs. Returns this lane's part of dskip = Σ dpre · V.
  // With the norm, dpre enters as two parts of bfloat16.
  DEVICE float finish_own(const Mamba3Head<C>& head, const Chunk<C>& chunk, const Scores& scores, const HeadTile& dpre,
                          float skip) const {
    Patch coscores{};
    UNROLL for (int n = 0; n < kPartDim / 16; ++n) {
      const auto values = load_operand<bf16, Side::kRight>(chunk.tiles.values(), first_row_of_warp(), 16 * n);
      multiply_add(coscores, Operand<bf16>(dpre.patch[0][n]), values);
      if (this->norm) multiply_add(coscores, rounded_off(dpre.patch[0][n]), values);
    }
    Floats<2> products{};
    float trace = 0;
    UNROLL for (int i = 0; i < 4; ++i) {
      const float coscore = coscores.value[Scores::in_patch(i)];
      const float score = as_rounded(scores.values[i], chunk.tokens.mine(i / 2).own, Scores::is_diagonal(i) ? skip : 0);
      products[i / 2] += (this->norm ? score : scores.values[i]) * coscore;
      trace += Scores::is_diagonal(i) ? coscore : 0;
    }
    store_row_sums(head, chunk, products, dgamma);
    return trace;
  }

  // What the operand of a patch leaves out of it.
  static DEVICE Operand<bf16> rounded_off(Patch patch) {
    const Patch rounded = unpacked(Operand<bf16>(patch));
    UNROLL for (int i = 0; i < 8; ++i) patch.value[i] -= rounded.value[i];
    return Operand<bf16>(patch);
  }
};

}  // namespace oajax
