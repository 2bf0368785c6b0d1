// From a token's pre [R, P] to its y [P]:
//
//   y = Σ_r mimo_o silu(z mimo_z) pre inv norm,    where inv = (mean pre² + eps)^-½
#pragma once

#include "mamba3/head.cuh"

namespace oajax {

template <typename C>
struct OutputStage {
  using Head = Mamba3Head<C>;
  using Row = typename Head::HeadRow;
  static constexpr int kChannels = Head::kChannels;

  Batched<const typename C::T> z;
  Batched<const float> mimo_o, mimo_z, norm;
  float eps = 0;

  static DEVICE float mean_product(const Row& a, const Row& b) {
    return reduce_lanes<Sum>(dot(a, b)) * (1.f / C::kDim);
  }

  DEVICE float inverse_rms(const Row& pre) const { return norm ? rsqrtf(mean_product(pre, pre) + eps) : 1; }

  DEVICE Row norm_weights(const Head& head) const {
    Row weights;
    UNROLL for (int i = 0; i < kChannels; ++i) weights[i] = 1;
    return norm ? Head::load_head_row(norm[head.batch] + head.index * C::kDim) : weights;
  }

  template <typename PreOf>
  DEVICE Row project(const Head& head, int token, PreOf pre_of) const {
    const Row gates = z ? head.of_token(z, token) : Row{}, scales = norm_weights(head);
    Row sum{};
    UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
      const Row pre = pre_of(rank), out = head.of_rank(mimo_o, rank), spread = z ? head.of_rank(mimo_z, rank) : Row{};
      const float inverse = inverse_rms(pre);
      UNROLL for (int i = 0; i < kChannels; ++i) {
        const float e = gates[i] * spread[i];
        sum[i] += out[i] * (z ? e * sigmoid(e) : 1) * (pre[i] * inverse);
      }
    }
    UNROLL for (int i = 0; i < kChannels; ++i) sum[i] *= scales[i];
    return sum;
  }
};

}  // namespace oajax
