// dQ = earlier + γ own, or with kIsKey dK = s earlier + γ own, from the scans of scan.cuh. Turned back by θ,
// they are each head's share of dq or dk, [L, R, H, N], and sum over tokens to the gradient of the bias.
//
// For backward_tokens.cu it also leaves this side's part of dθ. A token's product with itself does not
// depend on θ, so `own` is left out of that instead of being left to cancel.
#include "mamba3/scan.cuh"

namespace oajax {

template <typename C>
struct Mamba3BackwardQueryKey {
  using Head = Mamba3Head<C>;
  using Scan = StateScan<C, C::kIsKey>;
  using Row = typename Head::StateRow;
  using Shared = typename Scan::Shared;
  static constexpr int kThreads = Scan::kThreads;

  Mamba3Inputs<C> in;
  const Storage<typename C::Math>* dpre;
  Batched<typename C::Out> of_heads;
  Batched<float> dbias;
  float* dtheta;

  DEVICE void run(Shared& shared) const {
    const Head head(in);
    Scan scan{shared, head};
    Row bias_sums[C::kRank] = {};

    auto load = [&](Token token) {
      const auto rotation = head.rotation(token.index);
      UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
        const auto gradient = head.load_dpre(dpre, token.index, rank);
        const auto value = head.expanded(token.index, rank);
        scan.put(token, rank, C::kIsKey ? value : gradient, C::kIsKey ? gradient : value,
                 head.template rotated<!C::kIsKey>(token.index, rank, rotation));
      }
    };
    auto finish = [&](Token token) {
      if (!token.exists) return;
      const TokenWeights weights = head.weights(token.index);
      const auto rotation = head.rotation(token.index);
      Floats<Head::kPairs> torques{};
      Row gradients[C::kRank];
      UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
        Row gradient{};
        add_scaled(gradient, C::kIsKey ? weights.onward : 1, scan.earlier(token, rank));
        const Row x = head.template rotated<C::kIsKey>(token.index, rank, rotation);
        UNROLL for (int i = 0; i < Head::kPairs; ++i) {
          torques[i] += torque(x[2 * i], x[2 * i + 1], gradient[2 * i], gradient[2 * i + 1]);
        }
        add_scaled(gradient, weights.own, scan.own(token, rank));
        gradients[rank] = rotation.turn(gradient, -1);
        add_scaled(bias_sums[rank], 1, gradients[rank]);
      }
      UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
        const int64 row = (int64(token.index) * C::kRank + rank) * in.heads + head.index;
        head.store_state_row(of_heads[head.batch] + row * C::kState, gradients[rank]);
      }
      store_columns<C::kPaddedAngles>(dtheta + head.dtheta_offset(token.index), lane_index() * Head::kPairs, torques);
    };
    scan.run([&](Lookahead ahead) { head.fetch_factors(ahead, dpre); }, load, finish, [](int) {});

    UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
      const Row total = scan.sum_over_warps(bias_sums[rank]);
      if (warp_index() == 0)
        head.store_state_row(dbias[head.batch] + (head.part_index() * C::kRank + rank) * C::kState, total);
    }
  }
};

}  // namespace oajax
