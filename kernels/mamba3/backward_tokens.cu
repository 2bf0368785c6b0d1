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
  Batched<const int> document_starts;
  Lengths lengths;
  int64 batches;
  int heads, angle_heads;
  bool has_initial_state, has_final_state;

  struct Sums {
    float decay;
    Angles angles;
  };

  static DEVICE Angles load_row(const float* row, bool exists = true) {
    Angles mine;
    UNROLL for (int i = 0; i < kPerLane; ++i) {
      mine[i] = stream_vector<1>(row + lane_index() * kPerLane + i, exists && lane_index() * kPerLane + i < kAngles)[0];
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
    if (flat_head / heads >= batches || lengths.skips(flat_head / heads)) return;
    const int length = lengths.of(flat_head / heads), start = span % spans * C::kSpan;
    if (start >= length) return;

    Sums sums = anchor(span);
    // An anchor counts the final state as turning with the later tokens. It does not turn, so that part is taken out.
    const Angles unturned = has_final_state ? anchor(flat_head * spans + (length - 1) / C::kSpan).angles : Angles{};
    _Pragma("unroll 1") for (int first = start + C::kSpan - kWarpSize; first >= start; first -= kWarpSize) {
      if (first < length) finish_tokens(flat_head, {first, lesser(first + kWarpSize, length)}, unturned, sums);
    }
  }

  // Of up to 32 tokens, with a bit for each in `drops`, whose brackets are left out, and in `cuts`, which nothing
  // crosses.
  struct Group {
    int64 batch, first_in_scratch;
    int head, first, count;
    uint32 drops, cuts;
  };

  DEVICE void finish_tokens(int64 flat_head, Span tokens, const Angles& unturned, Sums& sums) const {
    const int64 batch = flat_head / heads;
    const int head = flat_head % heads, mine = lesser(tokens.first + lane_index(), tokens.end - 1);
    const int64 own = flat_head * lengths.capacity + mine, index = int64(mine) * heads + head;
    const bool exists = tokens.first + lane_index() < tokens.end;
    const float step = dt[batch][index], ds = total(donward, own), trap = trap_logit[batch][index];
    const float through_gamma = ds + total(dgamma, own), through_delta = mine ? total(donward, own - 1) : 0;
    const float log_alpha = mine == 0 && !has_initial_state ? kLowestLogDecay : log_decay[batch][index];
    const bool drops = exists && log_alpha * kLog2e < C::kNegligibleDecay,
               cuts = exists && log_alpha <= kLowestLogDecay;

    const float outgoing = drops ? 0 : view_as<const TokenWeights>(token_weights + 4 * own).onward * ds;
    const float dlog_alpha = sum_from_my_lane(exists && !cuts ? total(incoming, own) - outgoing : 0, drops, sums.decay);
    sums.decay = __shfl_sync(kAllLanes, dlog_alpha, 0);
    const Group group{batch,
                      flat_head * lengths.capacity + tokens.first,
                      head,
                      tokens.first,
                      tokens.end - tokens.first,
                      __ballot_sync(kAllLanes, drops),
                      __ballot_sync(kAllLanes, cuts)};
    const float through_angles = kAngles ? finish_angles(group, step, unturned, sums.angles) : 0;

    if (!exists) return;
    const float present = sigmoid(trap), past = sigmoid(-trap);
    dlog_decay[batch][index] = dlog_alpha;
    ddt[batch][index] = present * through_gamma + past * through_delta + through_angles;
    dtrap_logit[batch][index] = step * (through_gamma - through_delta) * present * past;
  }

  // The sum of the values up to the next lane that `stops`. If none does, `beyond` is added.
  static DEVICE float sum_from_my_lane(float value, bool stops, float beyond) {
    const uint32 stops_ahead = __ballot_sync(kAllLanes, stops) >> lane_index();
    const int reach = stops_ahead ? __ffs(stops_ahead) : kWarpSize - lane_index();
    UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const float later = __shfl_sync(kAllLanes, value, lane_index() + distance);
      if (distance < reach) value += later;
    }
    return stops_ahead ? value : value + beyond;
  }

  // Stores dangle_rate = Θ dt, and returns Θ · angle_rate of this lane's token.
  DEVICE float finish_angles(const Group& group, float my_step, const Angles& unturned, Angles& sums) const {
    const int rate_stride = angle_heads * kAngles, gradient_stride = heads * kAngles;
    // The turns of earlier documents count as constants in the final state (states.py).
    const int last_start = document_starts && has_final_state ? document_starts[group.batch][lengths.capacity - 1] : 0;
    float mine = 0;
    _Pragma("unroll 1") for (int first = kWarpSize - kInFlight; first >= 0; first -= kInFlight) {
      const int64 token = group.first + first, offset = (group.first_in_scratch + first) * C::kParts * C::kPaddedAngles;
      const float* rates = angle_rate[group.batch] + token * rate_stride + group.head % angle_heads * kAngles;
      float* drates = dangle_rate[group.batch] + token * gradient_stride + group.head * kAngles;
      Angles of_query[kInFlight][C::kParts], of_key[kInFlight][C::kParts], token_rates[kInFlight];
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        UNROLL for (int part = 0; part < C::kParts; ++part) {
          const int row = (i * C::kParts + part) * C::kPaddedAngles;
          of_query[i][part] = load_row(dtheta_query + offset + row, first + i < group.count);
          of_key[i][part] = load_row(dtheta_key + offset + row, first + i < group.count);
        }
        token_rates[i] = load_row(rates + i * rate_stride, first + i < group.count);
      }

      Floats<kInFlight> through;
      UNROLL for (int i = kInFlight - 1; i >= 0; --i) {
        UNROLL for (int part = 0; part < C::kParts; ++part) add_scaled(sums, 1, of_key[i][part]);
        if (group.drops >> first & 1 << i) sums = {};
        UNROLL for (int part = 0; part < C::kParts; ++part) add_scaled(sums, 1, of_query[i][part]);
        if (group.cuts >> first & 1 << i) sums = {};
        Angles turning = sums, gradient{};
        add_scaled(turning, document_starts && token + i < last_start ? 0 : -1, unturned);
        add_scaled(gradient, __shfl_sync(kAllLanes, my_step, first + i), turning);
        if (first + i < group.count)
          store_columns<kAngles>(drates + i * gradient_stride, lane_index() * kPerLane, gradient);
        through[i] = dot(turning, token_rates[i]);
      }
      const float of_token = sum_each_in_its_lane(through);
      if (lane_index() / kInFlight * kInFlight == first) mine = of_token;
    }
    return mine;
  }
};

}  // namespace oajax
