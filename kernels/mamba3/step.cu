// One token of Mamba-3 MIMO, with the output stage:
//
//   S ← α (S + δ Σ_r V'[r] ⊗ K'[r]) + γ Σ_r V[r] ⊗ K[r]        pre[r] = S Q[r] + skip V[r]
//
// where primes mark the last token, which the state holds. The new state may lie where the old one does.
//
// A block owns a head. Its warps take rows of S, with their lanes across the columns, and ask for the first rows
// before anything else, since the kernel is bound by memory.
#include "mamba3/output_stage.cuh"

namespace oajax {

template <typename Element>
struct Mamba3State {
  Batched<Element> theta, ssm, k, v;  // [H, A], [H, P, N], [H, R, N] and [H, P]
};

template <typename C>
struct Mamba3Step : OutputStage<C> {
  using Head = Mamba3Head<C>;
  using StateRow = typename Head::StateRow;
  using HeadRow = typename Head::HeadRow;
  static constexpr int kRank = C::kRank, kWarps = 8, kThreads = kWarps * kWarpSize;
  static constexpr int kRowsAtOnce = lesser(C::kPaddedDim / kWarps, 16 / Head::kPairs);

  struct Shared {
    alignas(16) float queries[kRank][C::kPaddedState], keys[2][kRank][C::kPaddedState];
    alignas(16) float values[2][kRank][C::kPaddedDim], mixed[kRank][C::kPaddedDim];
  };

  Mamba3Inputs<C> in;
  Batched<const float> log_decay, dt, trap_logit, angle_rate;
  int angle_heads;
  Mamba3State<const float> before;
  Mamba3State<float> after;
  Batched<typename C::T> y;

  DEVICE void run(Shared& shared) const {
    const Head head(in);
    const int64 ssm = head.index * (C::kDim * C::kState);
    StateRow rows[kRowsAtOnce];
    auto load_rows = [&](int first) {
      UNROLL for (int i = 0; i < kRowsAtOnce; ++i) {
        rows[i] = Head::load_state_row(before.ssm[head.batch] + ssm + lesser(first + i, C::kDim - 1) * C::kState);
      }
    };
    load_rows(warp_index() * kRowsAtOnce);

    const float step = dt[head.batch][head.index], trap = trap_logit[head.batch][head.index];
    const float alpha = fast_exp2(log_decay[head.batch][head.index] * kLog2e);
    const float weights[2] = {alpha * step * sigmoid(-trap), step * sigmoid(trap)};
    const auto theta = advance_angles(head, step);
    if (warp_index() < kRank) prepare_rank(shared, head, theta, weights);
    __syncthreads();

    for (int first = warp_index() * kRowsAtOnce; first < C::kDim; first += kWarps * kRowsAtOnce) {
      if (first >= kWarps * kRowsAtOnce) load_rows(first);
      UNROLL for (int i = 0; i < kRowsAtOnce; ++i) {
        UNROLL for (int n = 0; n < 2 * Head::kPairs; ++n) rows[i][n] *= alpha;
      }
      UNROLL for (int term = 0; term < 2 * kRank; ++term) {
        const StateRow key = load_vector<2 * Head::kPairs>(my_pairs(shared.keys[term / kRank][term % kRank]));
        const auto values = load_vector<kRowsAtOnce>(shared.values[term / kRank][term % kRank] + first);
        UNROLL for (int i = 0; i < kRowsAtOnce; ++i) add_scaled(rows[i], values[i], key);
      }
      UNROLL for (int i = 0; i < kRowsAtOnce; ++i) {
        if (first + i < C::kDim) Head::store_state_row(after.ssm[head.batch] + ssm + (first + i) * C::kState, rows[i]);
      }
      UNROLL for (int rank = 0; rank < kRank; ++rank) {
        const StateRow query = load_vector<2 * Head::kPairs>(my_pairs(shared.queries[rank]));
        Floats<kRowsAtOnce> dots;
        UNROLL for (int i = 0; i < kRowsAtOnce; ++i) dots[i] = dot(rows[i], query);
        sum_each_over_lanes(dots, [&](int i, float sum) { shared.mixed[rank][first + i] = sum; });
      }
    }
    __syncthreads();
    if (warp_index() == 0) finish(shared, head, theta);
  }

  static DEVICE float* my_pairs(float* row) { return row + lane_index() * 2 * Head::kPairs; }

  // Sums each value over the warp. Lanes swap halves of their values, so it takes kCount shuffles instead of 5 kCount.
  template <int kCount, typename Report>
  static DEVICE void sum_each_over_lanes(Floats<kCount> values, Report report) {
    UNROLL for (int half = kCount / 2; half > 0; half /= 2) {
      const bool upper = lane_index() & half;
      UNROLL for (int i = 0; i < half; ++i) {
        values[i] = (upper ? values[i + half] : values[i]) +
                    __shfl_xor_sync(kAllLanes, upper ? values[i] : values[i + half], half);
      }
    }
    const float sum = reduce_lanes<Sum, kWarpSize / kCount, kCount>(values[0]);
    if (lane_index() < kCount) report(lane_index(), sum);
  }

  DEVICE Floats<Head::kPairs> advance_angles(const Head& head, float step) const {
    Floats<Head::kPairs> theta{};
    if constexpr (C::kAngles > 0) {
      const int first = lane_index() * Head::kPairs;
      theta = load_columns<Head::kPairs, C::kAngles>(before.theta[head.batch] + head.index * C::kAngles, first);
      add_scaled(theta, step,
                 load_columns<Head::kPairs, C::kAngles>(angle_rate[head.batch] + head.index % angle_heads * C::kAngles,
                                                        first));
      // 2π in two parts, so that wrapping adds no error of its own.
      UNROLL for (int i = 0; i < Head::kPairs; ++i) {
        const float turns = rintf(theta[i] * 0.15915494f);
        theta[i] = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, theta[i]));
      }
    }
    return theta;
  }

  DEVICE void prepare_rank(Shared& shared, const Head& head, const Floats<Head::kPairs>& theta,
                           const float* weights) const {
    const int rank = warp_index(), row = head.rank_index(rank) * C::kState;
    typename Head::Rotation rotation;
    UNROLL for (int i = 0; i < Head::kPairs; ++i) sincospif(theta[i] * 0.31830989f, &rotation.sin[i], &rotation.cos[i]);
    const StateRow keys[2] = {Head::load_state_row(before.k[head.batch] + row),
                              head.template rotated<true>(0, rank, rotation)};
    const HeadRow v[2] = {Head::load_head_row(before.v[head.batch] + head.index * C::kDim), head.of_token(in.v, 0)};
    const HeadRow mimo_v = head.of_rank(in.mimo_v, rank);
    store_vector(my_pairs(shared.queries[rank]), head.template rotated<false>(0, rank, rotation));
    UNROLL for (int token = 0; token < 2; ++token) {
      HeadRow values;
      UNROLL for (int i = 0; i < Head::kChannels; ++i) values[i] = weights[token] * v[token][i] * mimo_v[i];
      store_vector(shared.values[token][rank] + lane_index() * Head::kChannels, values);
      store_vector(my_pairs(shared.keys[token][rank]), keys[token]);
    }
    Head::store_state_row(after.k[head.batch] + row, keys[1]);
  }

  DEVICE void finish(Shared& shared, const Head& head, const Floats<Head::kPairs>& theta) const {
    const HeadRow sum = this->project(head, 0, [&](int rank) {
      HeadRow pre = load_columns<Head::kChannels, C::kDim>(shared.mixed[rank], lane_index() * Head::kChannels);
      if (in.skip) add_scaled(pre, head.skip(), head.expanded(0, rank));
      return pre;
    });
    Head::store_head_row(y[head.batch] + head.token_offset(0), sum);
    Head::store_head_row(after.v[head.batch] + head.index * C::kDim, head.of_token(in.v, 0));
    store_columns<C::kAngles>(after.theta[head.batch] + head.index * C::kAngles, lane_index() * Head::kPairs, theta);
  }
};

}  // namespace oajax
