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
// A warp owns a span of one head, with its lanes across the angles, and across the tokens for all else.
#include "mamba3/tokens.cuh"

namespace oajax {

template <typename C>
struct Mamba3BackwardTokens {
  static constexpr int kThreads = C::kWarps * kWarpSize, kAngles = C::kAngles;
  static constexpr int kPerLane = next_power_of_two(ceil_div(kAngles, kWarpSize));
  static constexpr int kInFlight = 8;  // tokens
  static_assert(C::kSpan == kWarpSize);
  using Angles = Floats<kPerLane>;
  using Shared = Nothing;

  Batched<const float> log_decay, dt, trap_logit, angle_rate;
  const float *token_weights, *incoming, *dgamma, *donward, *anchors, *dtheta_query, *dtheta_key;
  Batched<float> dlog_decay, ddt, dtrap_logit, dangle_rate;
  int64 batches;
  int length, heads, angle_heads;
  bool has_initial_state, has_final_state;

  struct TokenAngles {
    Angles of_query, of_key, rates;
  };

  static DEVICE Angles load_row(const float* row) {
    Angles mine;
    UNROLL for (int i = 0; i < kPerLane; ++i) {
      mine[i] = stream_vector<1>(row + lane_index() * kPerLane + i, lane_index() * kPerLane + i < kAngles)[0];
    }
    return mine;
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
    // An anchor counts the final state as turning with the later tokens. It does not turn, so that part is taken out.
    if (has_final_state) add_anchors((flat_head + 1) * spans - 1, unused, of_final_state);

    const int mine = lesser(first + lane_index(), end - 1);
    const int64 own = flat_head * length + mine, index = int64(mine) * heads + head;
    const float my_step = dt[batch][index], ds = donward[own];
    const float my_balance = incoming[own] - view_as<const TokenWeights>(token_weights + 4 * own).onward * ds;
    const int nothing_crosses = (mine == 0 && !has_initial_state) || log_decay[batch][index] <= kLowestLogDecay;
    float my_decay = 0, through_angles = 0;

    auto load_angles = [&, rates = angle_rate[batch] + head % angle_heads * kAngles](int64 token) -> TokenAngles {
      if (!kAngles) return {};
      const int64 offset = (flat_head * length + token) * kAngles;
      return {load_row(dtheta_query + offset), load_row(dtheta_key + offset),
              load_row(rates + token * angle_heads * kAngles)};
    };
    for (int last = end - 1; last >= first; last -= kInFlight) {
      TokenAngles loaded[kInFlight];
      UNROLL for (int i = 0; i < kInFlight; ++i) loaded[i] = load_angles(greater(last - i, first));
      UNROLL for (int back = 0; back < kInFlight; ++back) {
        const int token = last - back;
        if (token < first) break;
        const bool cut = __shfl_sync(kAllLanes, nothing_crosses, token - first);
        const float step = __shfl_sync(kAllLanes, my_step, token - first);
        decay_sum = cut ? 0 : decay_sum + __shfl_sync(kAllLanes, my_balance, token - first);
        Angles drates;
        float through = 0;
        UNROLL for (int i = 0; i < kPerLane; ++i) {
          angle_sums[i] = cut ? 0 : angle_sums[i] + (loaded[back].of_query[i] + loaded[back].of_key[i]);
          drates[i] = (angle_sums[i] - of_final_state[i]) * step;
          through += (angle_sums[i] - of_final_state[i]) * loaded[back].rates[i];
        }
        float* row = dangle_rate[batch] + (int64(token) * heads + head) * kAngles;
        if (kAngles) {
          store_columns<kAngles>(row, lane_index() * kPerLane, drates);
          through = reduce_lanes<Sum>(through);
        }
        if (token == mine) {
          my_decay = decay_sum;
          through_angles = through;
        }
      }
    }

    if (first + lane_index() >= end) return;
    const float trap = trap_logit[batch][index], present = sigmoid(trap), past = sigmoid(-trap);
    const float through_gamma = ds + dgamma[own], through_delta = mine ? donward[own - 1] : 0;
    dlog_decay[batch][index] = my_decay;
    ddt[batch][index] = present * through_gamma + past * through_delta + through_angles;
    dtrap_logit[batch][index] = my_step * (through_gamma - through_delta) * present * past;
  }
};

}  // namespace oajax
