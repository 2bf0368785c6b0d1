// dQ in the forward scan, and dK in the backward one. With the sums of scan.cuh,
//
//   dQ = earlier + γ own        dK = s earlier + γ own
//
// Rotated back by θ, that is this head's share of dq or dk, [L, R, H, N]. Its sum over tokens is the gradient of the
// bias.
//
// It also stores each token's dθ, for backward_tokens.cu. A token's product with itself does not depend on θ, so dθ
// leaves `own` out instead of relying on it to cancel. The other pairs cancel only for Q and K as they were rounded.
#pragma once

#include "mamba3/scan.cuh"

namespace oajax {

template <typename C, bool kBackward>
struct ReaderGradient {
  using Head = Mamba3Head<C>;
  using Scan = ChunkScan<C, kBackward, true>;
  using Row = typename Head::StateRow;
  using BiasSums = Array<Row, C::kRank>;

  Batched<typename C::Share> shares;
  Batched<float> dbias;
  float* dtheta;

  DEVICE void finish(const Scan& scan, const Head& head, Token token, BiasSums& bias_sums) const {
    if (!token.exists) return;
    const TokenWeights weights = head.weights(token.index);
    const auto rotation = head.rotation(token.index);
    Floats<Head::kPairs> torques{};
    Row gradients[C::kRank];
    UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
      Row gradient = scan.template earlier<true>(token, rank);
      const Row x = Scan::as_factor(head.template rotated<kBackward>(token.index, rank, rotation));
      UNROLL for (int i = 0; i < Head::kPairs; ++i) {
        torques[i] += torque(x[2 * i], x[2 * i + 1], gradient[2 * i], gradient[2 * i + 1]);
      }
      add_scaled(gradient, weights.own, scan.template own<true>(token, rank));
      gradients[rank] = rotation.turn(gradient, -1);
      add_scaled(bias_sums[rank], 1, gradients[rank]);
    }
    UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
      const int64 row = (int64(token.index) * C::kRank + rank) * head.in.heads + head.index;
      head.store_state_row(shares[head.batch] + row * C::kState, gradients[rank]);
    }
    store_columns<C::kPaddedAngles>(dtheta + head.dtheta_offset(token.index), lane_index() * Head::kPairs, torques);
  }

  DEVICE void store_bias(Scan& scan, const Head& head, const BiasSums& sums) const {
    UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
      const Row total = scan.sum_over_warps(sums[rank]);
      float* row = dbias[head.batch] + (head.part_index() * C::kRank + rank) * C::kState;
      if (warp_index() == 0) head.store_state_row(row, total);
    }
  }
};

}  // namespace oajax
