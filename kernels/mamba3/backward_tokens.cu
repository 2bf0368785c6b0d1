// The gradients of log_decay, dt, trap_logit and angle_rate, [L, H] and [L, H, A].
//
// A token's decay and turn act on every pair of tokens that straddles it. From one token to the one before,
// that set gains the pairs which end there and loses those which start there:
//
//   dlog_decay_t = dlog_decay_{t+1} + dpre_t · earlier_t - s_t ds_t          Θ_t = Θ_{t+1} + dθ_t
//
// Run over a whole sequence, these sums would gather the rounding error of every later token. They restart
// after each span of kSpan tokens from anchors, which backward_value.cu computes directly from the states.
//
// A warp owns a span of one head, with its lanes across the angles.
#include "mamba3/tokens.cuh"

namespace oajax {

template <typename C>
struct Mamba3BackwardTokens {
  static constexpr int kThreads = C::kWarps * kWarpSize, kAngles = C::kAngles;
  static constexpr int kPerLane = next_power_of_two(ceil_div(kAngles, kWarpSize));
  using Angles = Floats<kPerLane>;
  using Shared = Nothing;

  Batched<const float> log_decay, dt, trap_logit, angle_rate;
  const float *token_weights, *incoming, *dweights, *anchors, *dtheta_query, *dtheta_key;
  Batched<float> dlog_decay, ddt, dtrap_logit, dangle_rate;
  int64 batches;
  int length, heads, angle_heads;
  bool has_initial_state, has_final_state;

  static DEVICE Angles load_angles(const float* row) {
    return load_columns<kPerLane, kAngles>(row, lane_index() * kPerLane);
  }

  DEVICE void add_anchors(int64 span, float& decay, Angles& angles) const {
    UNROLL for (int part = 0; part < C::kAnchorParts; ++part) {
      const float* anchor = anchors + (span * C::kAnchorParts + part) * (1 + kAngles);
      decay += anchor[0];
      UNROLL for (int i = 0; i < kPerLane; ++i) {
        if (const int angle = lane_index() * kPerLane + i; angle < kAngles) angles[i] += anchor[1 + angle];
      }
    }
  }

  DEVICE void run(Shared&) const {
    const int64 span = int64(blockIdx.x) * C::kWarps + warp_index(), spans = ceil_div(length, C::kSpan);
    const int64 flat_head = span / spans, batch = flat_head / heads;
    if (batch >= batches) return;
    const int head = flat_head % heads, first = span % spans * C::kSpan, end = lesser(first + C::kSpan, length);

    float decay_sum = 0, unused = 0;
    Angles angle_sums{}, of_final_state{};
    add_anchors(span, decay_sum, angle_sums);
    // An anchor turns the final state's gradient along with the later tokens, but that gradient stays put.
    if (has_final_state) add_anchors((flat_head + 1) * spans - 1, unused, of_final_state);

    for (int64 token = end - 1; token >= first; --token) {
      const int64 own = flat_head * length + token, index = token * heads + head;
      const float step = dt[batch][index], trap = trap_logit[batch][index];
      const float donward = dweights[2 * own], dgamma = donward + dweights[2 * own + 1];
      const float ddelta = token ? dweights[2 * own - 2] : 0;
      decay_sum += incoming[own] - view_as<const TokenWeights>(token_weights + 4 * own).onward * donward;
      const bool nothing_crosses = (token == 0 && !has_initial_state) || log_decay[batch][index] <= kLowestLogDecay;
      if (nothing_crosses) decay_sum = 0;

      float through_angles = 0;
      if constexpr (kAngles > 0) {
        const Angles of_query = load_angles(dtheta_query + own * kAngles),
                     of_key = load_angles(dtheta_key + own * kAngles);
        const Angles rates = load_angles(angle_rate[batch] + (token * angle_heads + head % angle_heads) * kAngles);
        Angles drates;
        UNROLL for (int i = 0; i < kPerLane; ++i) {
          angle_sums[i] = nothing_crosses ? 0 : angle_sums[i] + (of_query[i] + of_key[i]);
          drates[i] = (angle_sums[i] - of_final_state[i]) * step;
          through_angles += (angle_sums[i] - of_final_state[i]) * rates[i];
        }
        store_columns<kAngles>(dangle_rate[batch] + index * kAngles, lane_index() * kPerLane, drates);
        through_angles = reduce_lanes<Sum>(through_angles);
      }
      if (lane_index() == 0) {
        const float present = sigmoid(trap), past = sigmoid(-trap);
        dlog_decay[batch][index] = decay_sum;
        ddt[batch][index] = present * dgamma + past * ddelta + through_angles;
        dtrap_logit[batch][index] = step * (dgamma - ddelta) * present * past;
      }
    }
  }
};

}  // namespace oajax
