// The first half of Mamba-3's backward pass: the gradients of q, z, skip and the output stage's weights.
//
// It runs the forward scan of scan.cuh again, so that nothing but the inputs is saved. From pre, it takes dy back
// through output_stage.cuh to dpre, which it stores for backward_key_value.cu, and from dpre to dQ
// (reader_gradient.cuh).
//
// For backward_tokens.cu it also leaves dpre · earlier and dγ = dpre · own of each token, and the state after each
// span.
//
// The norm makes dpre orthogonal to pre. As far as a token sees only itself, the terms of dpre · V therefore cancel,
// and the rounding of dpre would be all that is left. So a token's own coscores, dpre[r] · V[s], are summed here before
// dpre is rounded. dγ, dskip and the `own` of dQ and dK all come from them.
#include "mamba3/reader_gradient.cuh"
#include "mamba3/readout.cuh"

namespace oajax {

template <typename C>
struct Mamba3BackwardQuery : Readout<C, true> {
  using Base = Readout<C, true>;
  using Row = typename Base::Row;
  static constexpr int kChannels = Base::kChannels, kRowsPerToken = Base::Scan::kRowsPerToken;
  // Ranks whose sums over the lanes share their shuffles. More would spill registers.
  static constexpr int kTogether = lesser(kRowsPerToken, kChannels > 2 ? 2 : 4);

  ReaderGradient<C, false> query;
  Batched<const typename C::T> dy;
  Batched<typename C::T> dz;
  Batched<float> dmimo_o, dmimo_z, dnorm, dskip;
  Storage<typename C::Math>*dpre, *checkpoints;
  float *own_coscores, *incoming, *dgamma;

  struct WeightSums {
    Row mimo_o[C::kRank], mimo_z[C::kRank], norm, skip;
  };

  DEVICE void run(typename Base::Shared& shared) const {
    const Mamba3Head<C> head(this->in);
    if (head.is_skipped()) return;
    typename Base::Scan scan{shared, head};
    WeightSums sums{};
    typename ReaderGradient<C, false>::BiasSums bias_sums{};

    auto save_state = [&](int span) {
      UNROLL for (int n = 0; n < C::kPaddedState / 16; ++n) {
        store_vector(checkpoints + head.checkpoint_offset(span, n), scan.state.fragment[0][n].value);
      }
    };
    auto fetch = [&](Lookahead ahead) {
      this->fetch(head, ahead);
      head.fetch(ahead, dy);
    };
    scan.run(
        fetch, [&](Token token) { Base::load_token(scan, head, token); },
        [&](Token token) { finish(scan, head, token, sums); },
        [&](Token token) { query.finish(scan, head, token, bias_sums); }, save_state);
    query.store_bias(scan, head, bias_sums);

    auto write = [&](float* row, const Row& mine) {
      const Row total = scan.sum_over_warps(mine);
      if (warp_index() == 0) head.store_head_row(row, total);
    };
    UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
      write(dmimo_o[head.batch] + (head.part_index() * C::kRank + rank) * C::kDim, sums.mimo_o[rank]);
      if (dmimo_z) write(dmimo_z[head.batch] + (head.part_index() * C::kRank + rank) * C::kDim, sums.mimo_z[rank]);
    }
    if (dnorm) write(dnorm[head.batch] + head.part_index() * C::kDim, sums.norm);
    if (dskip) {
      const float total = reduce_lanes<Sum>(scan.sum_over_warps(sums.skip)[0]);
      if (threadIdx.x == 0) dskip[head.batch][head.part_index()] = total;
    }
  }

  DEVICE void finish(typename Base::Scan& scan, const Mamba3Head<C>& head, Token token, WeightSums& sums) const {
    const Row z = this->z ? head.of_token(this->z, token.index) : Row{}, norm_weights = this->norm_weights(head);
    const Row d = token.exists ? head.of_token(dy, token.index) : Row{};
    Row gate_gradient{};
    float through_earlier = 0, through_own = 0;
    UNROLL for (int first = 0; first < C::kRank; first += kTogether) {
      const int count = lesser(kTogether, C::kRank - first);
      Row pre[kTogether] = {}, gradient[kTogether] = {};
      UNROLL for (int j = 0; j < count; ++j) pre[j] = Base::before_norm(scan, head, token, first + j);
      const auto squares = mean_products(pre, pre);
      UNROLL for (int j = 0, rank = first; j < count; ++j, ++rank) {
        const Row out = head.of_rank(this->mimo_o, rank), spread = this->z ? head.of_rank(this->mimo_z, rank) : Row{};
        const float inverse = this->norm ? rsqrtf(squares[j] + this->eps) : 1;
        UNROLL for (int i = 0; i < kChannels; ++i) {
          const auto terms = this->gradients(d[i] * inverse, pre[j][i], z[i], out[i] * norm_weights[i], spread[i]);
          sums.mimo_o[rank][i] += terms.dout * norm_weights[i];
          sums.norm[i] += terms.dout * out[i];
          sums.mimo_z[rank][i] += terms.dspread;
          gate_gradient[i] += terms.dz;
          gradient[j][i] = terms.dpre;
        }
      }
      const auto along_pre = mean_products(gradient, pre);
      Floats<kTogether * kRowsPerToken> coscores{};
      UNROLL for (int j = 0, rank = first; j < count; ++j, ++rank) {
        // Not inverse², whose error is four times as large, and is left over where terms cancel.
        if (this->norm) add_scaled(gradient[j], -along_pre[j] * fast_reciprocal(squares[j] + this->eps), pre[j]);
        float* terms = &coscores[j * kRowsPerToken];
        UNROLL for (int other = 0; other < C::kRank; ++other) terms[other] = dot(gradient[j], scan.value(token, other));
        sums.skip[0] += terms[rank];
        through_earlier += dot(gradient[j], scan.earlier(token, rank));
        through_own += dot(gradient[j], scan.own(token, rank));
      }
      const float coscore = sum_each_in_its_lane(coscores);
      const int rank = first + lane_index() / kRowsPerToken, other = lane_index() % kRowsPerToken;
      if (rank < first + count && other < C::kRank) {
        scan.put_own_coscore(token, rank, other, coscore);
        if (token.exists) own_coscores[head.coscores_offset(token.index) + rank * C::kRank + other] = coscore;
      }
      UNROLL for (int j = 0; j < count; ++j) {
        scan.put_covalue(token, first + j, gradient[j]);
        if (token.exists) store_vector(dpre + head.dpre_offset(token.index, first + j), gradient[j]);
      }
    }
    const float through_either = sum_each_in_its_lane<2>({through_earlier, through_own});
    if (!token.exists) return;
    if (dz) head.store_head_row(dz[head.batch] + head.token_offset(token.index), gate_gradient);
    if (lane_index() < 2) (lane_index() == 0 ? incoming : dgamma)[head.scratch_index(token.index)] = through_either;
  }

  DEVICE Floats<kTogether> mean_products(const Row (&a)[kTogether], const Row (&b)[kTogether]) const {
    Floats<kTogether> means{};
    if (!this->norm) return means;
    UNROLL for (int j = 0; j < kTogether; ++j) means[j] = dot(a[j], b[j]);
    const float mine = sum_each_in_its_lane(means) * (1.f / C::kDim);
    UNROLL for (int j = 0; j < kTogether; ++j) means[j] = kTogether > 1 ? __shfl_sync(kAllLanes, mine, j) : mine;
    return means;
  }
};

}  // namespace oajax
