// The gradients of log_decay, dt, trap_logit and angle_rate, [L, H] and [L, H, A], from what the scans of either tier
// leave for each token. Each is a sum of terms, which different warps or blocks wrote.
//
//   incoming = dpre · earlier,  donward = ds,  dgamma = dγ      [H, L, kTerms]
//   dtheta_query, dtheta_key: the two sides' parts of dθ        [H, L, kParts, A]
//
// A token's decay and turn act on every pair of tokens that straddles it. From one token to the one before,
// that set gains the pairs which end there and loses those which start there:
//
//   dlog_decay_t = incoming_t + (dlog_decay_{t+1} - s_t ds_t)          Θ_t = dθ_query_t + (Θ_{t+1} + dθ_key_t)
//
// What is left in the brackets has passed through the token's decay. Where that is far below the rounding of the
// products, the brackets hold only rounding errors, and are left out.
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
  static constexpr int kInFlight = 8;  // tokens
  static_assert(C::kSpan % kWarpSize == 0);
  using Angles = Floats<kPerLane>;
  using Shared = Nothing;

  Batched<const float> log_decay, dt, trap_logit, angle_rate;
  const float *token_weights, *incoming, *dgamma, *donward, *anchors, *dtheta_query, *dtheta_key;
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
    const float my_outgoing = view_as<const TokenWeights>(token_weights + 4 * own).onward * ds;
    const float my_log_decay = mine == 0 && !has_initial_state ? kLowestLogDecay : log_decay[batch][index];
    const float my_incoming = total(incoming, own);
    float my_decay = 0, through_angles = 0;

    const float* rates = angle_rate[batch] + head % angle_heads * kAngles;
    for (int last = tokens.end - 1; last >= tokens.first; last -= kInFlight) {
      Angles of_query[kInFlight][C::kParts], of_key[kInFlight][C::kParts], token_rates[kInFlight];
      UNROLL for (int back = 0; back < kInFlight; ++back) {
        const int64 token = greater(last - back, tokens.first);
        UNROLL for (int part = 0; part < C::kParts; ++part) {
          const int64 offset = ((of_head + token) * C::kParts + part) * C::kPaddedAngles;
          of_query[back][part] = load_row(dtheta_query + offset);
          of_key[back][part] = load_row(dtheta_key + offset);
        }
        token_rates[back] = load_row(rates + token * angle_heads * kAngles);
      }
      UNROLL for (int back = 0; back < kInFlight; ++back) {
        const int token = last - back;
        if (token < tokens.first) break;
        auto of_token = [&](float mine) { return __shfl_sync(kAllLanes, mine, token - tokens.first); };
        const float step = of_token(my_step), token_log_decay = of_token(my_log_decay);
        sums.decay -= of_token(my_outgoing);
        UNROLL for (int part = 0; part < C::kParts; ++part) add_scaled(sums.angles, 1, of_key[back][part]);
        if (token_log_decay * kLog2e < C::kNegligibleDecay) sums = {};
        sums.decay += of_token(my_incoming);
        UNROLL for (int part = 0; part < C::kParts; ++part) add_scaled(sums.angles, 1, of_query[back][part]);
        if (token_log_decay <= kLowestLogDecay) sums = {};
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
