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

  Mamba3Inputs<C> in;
  ChunkSources sources;
  ReaderGradient<C, false> query;
  TmaArray dpre;
  Batched<bf16> dz;
  Batched<float> dmimo_o, dmimo_z, dnorm, dskip;
  float *incoming, *dgamma;
  bf16* checkpoints;

  DEVICE void run(Shared& shared) const {
    const Mamba3Head<C> head(in);
    if (head.is_skipped()) return;
    const Walk walk{shared.pipeline, sources, head};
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
      query.run(walk, incoming, shares_norm());
    } else {
      give_up_registers<kLoaderRegisters>();
      walk.supply();
      if (first_row_of_warp() == 16 && elect_one()) store_dpre(walk);
    }
  }

  DEVICE bool shares_norm() const { return C::kParts > 1 && this->norm; }
  static DEVICE bool has_own_pair() { return OwnScores<greater(C::kRank, 2)>::is_own(0); }

  DEVICE void carry(const Walk& walk) const {
    Carrier<C, false> carrier{walk};
    carrier.enter();
    carrier.run([&](const Chunk<C>& chunk) {
      if (!chunk.ends_span(walk.head.length)) return;
      UNROLL for (int n = 0; n < C::kState / 16; ++n) {
        store_vector(checkpoints + walk.head.checkpoint_offset(chunk.first / C::kSpan, n),
                     carrier.state.fragment[0][n].value);
      }
    });
  }

  DEVICE void store_dpre(const Walk& walk) const {
    _Pragma("unroll 1") for (int step = 0; step < walk.steps; ++step) {
      const Chunk<C> chunk = walk[step];
      walk.pipeline.covalues.wait(step);
      store_box(dpre.map, walk.first_channel(), walk.head.index, chunk.first * C::kRank, walk.head.batch,
                &chunk.tiles.covalues());
      wait_bulk_read();
      walk.pipeline.loads.release(step);
    }
    wait_bulk_written();
  }

  // Over a lane's tokens.
  struct WeightSums {
    HeadRow dout, dspread;
    float dskip;
  };

  DEVICE void find_dpre(const Walk& walk, SharedOutputWeights<C>& shared) const {
    const Mamba3Head<C>& head = walk.head;
    OutputWeights<C> weights{*this, head, shared};
    const float skip = head.skip();
    WeightSums sums{};
    for (int step = 0; step < walk.steps; ++step) {
      const Chunk<C> chunk = walk[step];
      walk.pipeline.factors.wait(step);
      HeadTile pre;
      const Floats<4> scores = mix<true, false>(pre, chunk.tiles.readers, chunk, skip).values;
      const Floats<2> inverse = weights.inverse_rms({my_row(pre, 0), my_row(pre, 1)}, chunk);
      Barrier& landed = walk.pipeline.covalues[walk.pipeline.loads.stage(step)];
      Floats<4> coscores{};
      // Unrolled, the loops of the three warpgroups would not fit in the instruction cache together.
      _Pragma("unroll 1") for (int half = 0; half < 2; ++half) {
        const HeadRow gradient =
            through_output_stage(walk, chunk, half, my_row(pre, half), half ? +inverse[1] : +inverse[0], weights, sums);
        PackedRow::pack(gradient).store(chunk.tiles.covalues(), half);
        const Floats<2> of_row = own_coscores(chunk, half, gradient);
        if (has_own_pair()) store_vector(chunk.tiles.own_coscores(0, half), of_row);
        // The other block's stage is ready for them, because it has just sent a mean of this chunk.
        UNROLL for (int i = 0; i < 2 * shares_norm(); ++i) {
          if (has_own_pair()) send_to_block(1 - head.part, chunk.tiles.own_coscores(1, half) + i, of_row[i], landed);
        }
        coscores = {coscores[2], coscores[3], of_row[0], of_row[1]};
      }
      walk.release(step);
      landed.arrive_expecting(shares_norm() && has_own_pair() ? sizeof(coscores) : 0);

      // dγ = Σ (Q · K)(dpre · V) over a token's own pairs, and dskip = Σ dpre · V over each row's.
      const Floats<2> gamma{chunk.tokens.mine(0).own, chunk.tokens.mine(1).own};
      Floats<2> products{};
      UNROLL for (int i = 0; i < 4; ++i) {
        const bool is_diagonal = OwnScores<C::kRank>::is_diagonal(i);
        products[i / 2] +=
            coscores[i] * (this->norm ? as_rounded(scores[i], gamma[i / 2], is_diagonal ? skip : 0) : scores[i]);
        sums.dskip += is_diagonal ? coscores[i] : 0;
      }
      store_row_sums(head, chunk, products, dgamma);
    }

    sums.dskip = reduce_lanes<Sum>(sums.dskip);
    store_sum_over_warps([&](auto put) {
      if (dskip && lane_index() == 0) put(walk.my_term(dskip, 1), sums.dskip);
    });
    if (dmimo_z) walk.template store_head_gradient<C::kRank>(dmimo_z, sums.dspread);
    if (dnorm) {
      walk.template store_head_gradient<1>(dnorm, sums.dout.times(walk.my_weights(this->mimo_o)));
      sums.dout = sums.dout.times(HeadRow::load(this->norm[head.batch] + head.index * C::kDim + walk.first_channel()));
    }
    walk.template store_head_gradient<C::kRank>(dmimo_o, sums.dout);
  }

  // Returns a row's dpre, and stores dz.
  DEVICE HeadRow through_output_stage(const Walk& walk, const Chunk<C>& chunk, int half, const HeadRow& pre,
                                      float inverse, OutputWeights<C>& weights, WeightSums& sums) const {
    const HeadRow z = this->z ? PackedRow::load(chunk.tiles.z(), half).unpacked() : HeadRow{};
    const HeadRow spread = weights.spread(), dy = PackedRow::load(chunk.tiles.dy(), half).unpacked(),
                  out = weights.out();
    HeadRow gradient, of_z;
    UNROLL for (int i = 0; i < kPartDim / 4; ++i) {
      const auto terms = this->gradients(dy[i] * inverse, pre[i], z[i], out[i], spread[i]);
      sums.dout[i] += terms.dout;
      sums.dspread[i] += terms.dspread;
      of_z[i] = terms.dz;
      gradient[i] = terms.dpre;
    }
    if (this->norm) add_scaled(gradient, -weights.mean_products({gradient}, {pre})[0] * inverse * inverse, pre);
    if (dz) walk.rank_sums(dz, chunk).write(half, of_z);
    return gradient;
  }

  // dpre · V, of a row and the two rows of V under the lane's own scores.
  //
  // Under the norm its terms cancel (../backward_query.cu). For what is left to be right, dpre enters the product as
  // two parts of bfloat16, one in each half of the product's rows. At rank 1 the most cancels, and a row has only
  // one such sum, so it is taken in float.
  DEVICE Floats<2> own_coscores(const Chunk<C>& chunk, int half, HeadRow dpre) const {
    const PackedRow values = PackedRow::load(chunk.tiles.values(), half);
    if constexpr (C::kRank == 1) {
      const float sum = reduce_quad<Sum>(dot(dpre, values.unpacked()));
      return {sum, sum};
    }
    const PackedRow high = PackedRow::pack(dpre);
    add_scaled(dpre, -1, high.unpacked());
    const PackedRow low = this->norm ? PackedRow::pack(dpre) : PackedRow{};
    Floats<4> sums{};
    UNROLL for (int k = 0; k < 8; k += 2) {
      mma<bf16>(sums.items, high[k], low[k], high[k + 1], low[k + 1], values[k], values[k + 1]);
    }
    return {sums[0] + sums[2], sums[1] + sums[3]};
  }

  // A score as pre took it, which is after γ score + skip was rounded. Where the skip is the larger, that would lose
  // the score, and little cancels.
  static DEVICE float as_rounded(float score, float gamma, float skip) {
    const float weight = widen(narrow<bf16>(fmaf(score, gamma, skip)));
    return fabsf(score * gamma) > fmaxf(fabsf(skip), 1e-30f) ? (weight - skip) * fast_reciprocal(gamma) : score;
  }
};

}  // namespace oajax
