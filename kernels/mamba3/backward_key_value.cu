// The second half of Mamba-3's backward pass: the gradients of k, v, mimo_v and the initial state.
//
// The backward scan of scan.cuh, over the dpre that backward_query.cu stored, gives dV = s earlier + γ own + skip dpre,
// and dK (reader_gradient.cuh). For backward_tokens.cu it also leaves the gradient of each token's s, and the anchors.
#include "mamba3/reader_gradient.cuh"

namespace oajax {

template <typename C>
struct Mamba3BackwardKeyValue {
  using Head = Mamba3Head<C>;
  using Scan = ChunkScan<C, true, true>;
  using Row = typename Head::HeadRow;
  using Shared = typename Scan::Shared;
  static constexpr int kThreads = Scan::kThreads, kCoscores = C::kRank * C::kRank;
  static constexpr int kRounds = ceil_div(kCoscores, kWarpSize);

  Mamba3Inputs<C> in;
  ReaderGradient<C, true> key;
  const Storage<typename C::Math>*dpre, *checkpoints;
  const float* own_coscores;
  Batched<typename C::T> dv;
  Batched<float> dmimo_v, dinitial_ssm;
  float *donward, *anchors;

  DEVICE void run(Shared& shared) const {
    const Head head(in);
    if (head.is_skipped()) return;
    Scan scan{shared, head};
    Row weight_sums[C::kRank] = {};
    typename ReaderGradient<C, true>::BiasSums bias_sums{};

    auto load = [&](Token token) {
      const auto rotation = head.rotation(token.index);
      UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
        scan.put(token, rank, head.template rotated<true>(token.index, rank, rotation),
                 head.template rotated<false>(token.index, rank, rotation), head.load_dpre(dpre, token.index, rank));
        scan.put_covalue(token, rank, head.expanded(token.index, rank));
      }
    };
    auto finish = [&](Token token) {
      const TokenWeights weights = head.weights(token.index);
      const Row v = token.exists ? head.of_token(in.v, token.index) : Row{};
      const float* of_token = own_coscores + head.coscores_offset(token.index);
      const auto coscores = load_columns<kRounds, kCoscores>(of_token, lane_index() * kRounds);
      Row sum{};
      float through_later = 0;
      UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
        const Row later = scan.earlier(token, rank), own = scan.own(token, rank), direct = scan.value(token, rank);
        const Row mimo_v = head.of_rank(in.mimo_v, rank);
        UNROLL for (int i = 0; i < Head::kChannels; ++i) {
          const float gradient = weights.onward * later[i] + weights.own * own[i] + head.skip() * direct[i];
          sum[i] += gradient * mimo_v[i];
          weight_sums[rank][i] += gradient * v[i];
          through_later += v[i] * mimo_v[i] * later[i];
        }
      }
      through_later = reduce_lanes<Sum>(through_later);
      UNROLL for (int round = 0; round < kRounds; ++round) {  // Transposed, because V is now the covalue.
        const uint32 i = lane_index() * kRounds + round;
        if (i < kCoscores) scan.put_own_coscore(token, i % C::kRank, i / C::kRank, coscores[round]);
      }
      if (!token.exists) return;
      head.store_head_row(dv[head.batch] + head.token_offset(token.index), sum);
      if (lane_index() == 0) donward[head.scratch_index(token.index)] = through_later;
    };
    auto fetch = [&](Lookahead ahead) {
      head.fetch_factors(ahead, dpre);
      ahead.fetch<kCoscores>(own_coscores + head.coscores_offset(ahead.token));
    };
    scan.run(
        fetch, load, finish, [&](Token token) { key.finish(scan, head, token, bias_sums); },
        [&](int span) { anchor(head, scan.state, span); });
    key.store_bias(scan, head, bias_sums);
    if (dinitial_ssm && head.split == 0) scan.store_state(dinitial_ssm[head.batch] + head.ssm_offset());

    UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
      const Row total = scan.sum_over_warps(weight_sums[rank]);
      if (warp_index() == 0)
        head.store_head_row(dmimo_v[head.batch] + (head.part_index() * C::kRank + rank) * C::kDim, total);
    }
  }

  DEVICE void anchor(const Head& head, const typename Scan::State& gradient, int span) const {
    float* mine = anchors + head.anchor_offset(span);
    float along = 0;
    UNROLL for (int n = 0; n < C::kPaddedState / 16; ++n) {
      const auto m = load_vector<8>(checkpoints + head.checkpoint_offset(span, n));
      const Floats<8>& f = gradient.fragment[0][n].value;
      UNROLL for (int i = 0; i < 8; ++i) along += f[i] * m[i];
      UNROLL for (int i = 0; i < 8; i += 4) {
        if (8 * n + i >= C::kAngles) continue;
        const float across = reduce_lanes<Sum, 8, 4>(-torque(m[i], m[i + 1], f[i], f[i + 1]) -
                                                     torque(m[i + 2], m[i + 3], f[i + 2], f[i + 3]));
        if (const int angle = 8 * n + i + lane_index(); lane_index() < 4 && angle < C::kAngles)
          mine[1 + angle] = across;
      }
    }
    along = reduce_lanes<Sum>(along);
    if (lane_index() == 0) mine[0] = along;
  }
};

}  // namespace oajax
