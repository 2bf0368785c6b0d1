// The gradients of log_decay, dt, trap_logit and angle_rate, [L, H] and [L, H, A], from what the scans of either tier
// leave for each token. Each is a sum of terms, which different warps or blocks wrote.
//
//   incoming   dpre · earlier     [H, L, kTerms]           dgamma    dγ                [H, L, kTerms]
//   donward    ds                 [H, L, kTerms]           dtheta    dθ                [H, L, kParts, A]
//
// A token's decay and turn act on every pair of tokens that straddles it. From one token to the one before,
// that set gains the pairs which end there and loses those which start there:
//
//   dlog_decay_t = dlog_decay_{t+1} + incoming_t - s_t ds_t          Θ_t = Θ_{t+1} + dθ_t
//
// Run over a whole sequence, these sums would gather the rounding error of every later token. They restart after each
// span of kSpan tokens from `anchors` [H, spans, kAnchorTerms, 1 + A]. Earlier tokens reach later results only through
// the state at that boundary. So the gradient of a decay there is the state's dot product with its gradient, and that
// of an angle is their cross product in its two channels.
//
// A warp owns a span of one head, with its lanes across the angles, and across 32 tokens for all else.
#include "mamba3/tokens.cuh"

namespace oajax {

template <typename C>
struct Mamba3BackwardTokens {
  static constexpr int kThreads = C::kWarps * kWarpSize, kAngles = C::kAngles;
  static constexpr int kPerLane = next_power_of_two(ceil_div(kAngles, kWarpSize));
  static constexpr int kInFlight = greater(16 / kPerLane, 8);  // tokens
  static_assert(C::kSpan % kWarpSize == 0);
  using Angles = Floats<kPerLane>;
  using Shared = Nothing;

  Batched<const float> log_decay, dt, trap_logit, angle_rate;
  const float *token_weights, *incoming, *dgamma, *donward, *anchors, *dtheta;
  Batched<float> dlog_decay, ddt, dtrap_logit, dangle_rate;
  Lengths lengths;
  int64 batches;
  int heads, angle_heads;
  bool has_initial_state, has_final_state;

  struct Sums {
    float decay;
    Angles angles;
  };

  static DEVICE Angles load_row(const float* row) {
    Angles mine;
    UNROLL for (int i = 0; i < kPerLane; ++i) {
      mine[i] = stream_vector<1>(row + lane_index() * kPerLane + i, lane_index() * kPerLane + i < kAngles)[0];
    }
    return mine;
  }

  static DEVICE float total(const float* terms, int64 index) {
    const auto values = load_vector<C::kTerms>(terms + index * C::kTerms);
    float sum = 0;
    UNROLL for (int i = 0; i < C::kTerms; ++i) sum += values[i];
    return sum;
  }

  DEVICE Sums anchor(int64 span) const {
    Sums sums{};
    UNROLL for (int term = 0; term < C::kAnchorTerms; ++term) {
      const float* mine = anchors + (span * C::kAnchorTerms + term) * (1 + C::kPaddedAngles);
      sums.decay += mine[0];
      add_scaled(sums.angles, 1, load_row(mine + 1));
    }
    return sums;
  }

  DEVICE void run(Shared&) const {
    const int64 span = int64(blockIdx.x) * C::kWarps + warp_index(), spans = ceil_div(lengths.capacity, C::kSpan);
    const int64 flat_head = span / spans;
    if (flat_head / heads >= batches) return;
    const int length = lengths.of(flat_head / heads), start = span % spans * C::kSpan;
    if (start >= length) return;

    Sums sums = anchor(span);
    // An anchor counts the final state as turning with the later tokens. It does not turn, so that part is taken out.
    const Angles unturned = has_final_state ? anchor(flat_head * spans + (length - 1) / C::kSpan).angles : Angles{};
    _Pragma("unroll 1") for (int first = start + C::kSpan - kWarpSize; first >= start; first -= kWarpSize) {
      if (first < length) finish_tokens(flat_head, {first, lesser(first + kWarpSize, length)}, unturned, sums);
    }
  }

  DEVICE void finish_tokens(int64 flat_head, Span tokens, const Angles& unturned, Sums& sums) const {
    const int64 batch = flat_head / heads, of_head = flat_head * lengths.capacity;
    const int head = flat_head % heads, mine = lesser(tokens.first + lane_index(), tokens.end - 1);
    const int64 own = of_head + mine, index = int64(mine) * heads + head;
    const float my_step = dt[batch][index], ds = total(donward, own);
    const float my_balance = total(incoming, own) - view_as<const TokenWeights>(token_weights + 4 * own).onward * ds;
    const int nothing_crosses = (mine == 0 && !has_initial_state) || log_decay[batch][index] <= kLowestLogDecay;
    float my_decay = 0, through_angles = 0;

    const float* rates = angle_rate[batch] + head % angle_heads * kAngles;
    for (int last = tokens.end - 1; last >= tokens.first; last -= kInFlight) {
      Angles torques[kInFlight][C::kParts], token_rates[kInFlight];
      UNROLL for (int back = 0; back < kInFlight; ++back) {
        const int64 token = greater(last - back, tokens.first);
        UNROLL for (int part = 0; part < C::kParts; ++part) {
          torques[back][part] = load_row(dtheta + ((of_head + token) * C::kParts + part) * C::kPaddedAngles);
        }
        token_rates[back] = load_row(rates + token * angle_heads * kAngles);
      }
      UNROLL for (int back = 0; back < kInFlight; ++back) {
        const int token = last - back;
        if (token < tokens.first) break;
        const float step = __shfl_sync(kAllLanes, my_step, token - tokens.first);
        sums.decay += __shfl_sync(kAllLanes, my_balance, token - tokens.first);
        UNROLL for (int part = 0; part < C::kParts; ++part) add_scaled(sums.angles, 1, torques[back][part]);
        if (__shfl_sync(kAllLanes, nothing_crosses, token - tokens.first)) sums = {};
        Angles turning = sums.angles, drates{};
        add_scaled(turning, -1, unturned);
        add_scaled(drates, step, turning);
        store_columns<kAngles>(dangle_rate[batch] + (int64(token) * heads + head) * kAngles, lane_index() * kPerLane,
                               drates);
        const float through = kAngles ? reduce_lanes<Sum>(dot(turning, token_rates[back])) : 0;
        if (token == mine) {
          my_decay = sums.decay;
          through_angles = through;
        }
      }
    }

    if (tokens.first + lane_index() >= tokens.end) return;
    const float trap = trap_logit[batch][index], present = sigmoid(trap), past = sigmoid(-trap);
    const float through_gamma = ds + total(dgamma, own), through_delta = mine ? total(donward, own - 1) : 0;
    dlog_decay[batch][index] = my_decay;
    ddt[batch][index] = present * through_gamma + past * through_delta + through_angles;
    dtrap_logit[batch][index] = my_step * (through_gamma - through_delta) * present * past;
  }
};

}  // namespace oajax
