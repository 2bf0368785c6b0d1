// From a token's pre [R, P] to its y [P]:
//
//   y = Σ_r out silu(z spread) pre inv,    where out = mimo_o norm, spread = mimo_z and inv = (mean pre² + eps)^-½
//
// and back, for both tiers. With g for the gradient of pre at a fixed inv, dpre = g - pre inv² mean(g pre).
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

  struct Gate {
    float value, slope;
  };

  DEVICE Gate gate(float z_value, float spread) const {
    if (!z) return {1, 0};
    const float e = z_value * spread, open = sigmoid(e), value = e * open;
    return {value, open + value * (1 - open)};
  }

  // One channel's terms of the gradients. Those of `out` and `spread` sum over tokens, and that of z over ranks.
  struct Terms {
    float dpre, dz, dout, dspread;  // dpre is g
  };

  DEVICE Terms gradients(float dy_inv, float pre, float z_value, float out, float spread) const {
    const auto [value, slope] = gate(z_value, spread);
    const float dproduct = dy_inv * pre, de = dproduct * out * slope;
    return {dy_inv * out * value, de * spread, dproduct * value, de * z_value};
  }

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
      const float inverse = norm ? rsqrtf(reduce_lanes<Sum>(dot(pre, pre)) * (1.f / C::kDim) + eps) : 1;
      UNROLL for (int i = 0; i < kChannels; ++i) sum[i] +=
          out[i] * gate(gates[i], spread[i]).value * (pre[i] * inverse);
    }
    UNROLL for (int i = 0; i < kChannels; ++i) sum[i] *= scales[i];
    return sum;
  }
};

}  // namespace oajax
