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
// A pair of tokens in different chunks is rounded differently by the two scans. So at each chunk's edge, Θ gains an
// error in proportion to its size there, which can be hundreds of times that of other tokens. Θ is known again where a
// bracket is left out, and at the span's start. What the sum is then off by is taken out at the edges that it has
// passed, in proportion to the squares of those sizes. Under a milder decay, a bracket that is about as small as the
// error expected by then is mostly error, and that share of it is taken out likewise: this is a Kalman smoother.
// A span without a strong decay has no such large sizes, and streams its sums without it.
//
// A warp owns a span of one head, with its lanes across the angles, and across 32 tokens for all else. Heads vary
// fastest, so a block's warps share sectors, and the first spans, which are usually smoothed, start first.
#include "mamba3/tokens.cuh"

namespace oajax {

template <typename C>
struct Mamba3BackwardTokens {
  static constexpr int kThreads = C::kWarps * kWarpSize, kAngles = C::kAngles;
  static constexpr int kPerLane = next_power_of_two(ceil_div(kAngles, kWarpSize));
  static constexpr int kInFlight = 8;  // tokens
  static constexpr float kTiny = 0x1p-126f, kFadingLogDecay = -2;
  static constexpr float kEdgeError = 256.f / (1 << -C::kNegligibleDecay);  // as a share of Θ: eight roundings
  static_assert(C::kSpan % kWarpSize == 0 && C::kSpan <= 64);
  using Angles = Floats<kPerLane>;

  struct SpanAngles {
    Angles sums[kAngles ? C::kSpan : 1][kWarpSize];  // Θ
    float doubts[C::kSpan];                          // the root of the squared sizes that Θ has passed
  };
  using Shared = Array<SpanAngles, C::kWarps>;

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

  DEVICE void run(Shared& shared) const {
    const int64 warp = int64(blockIdx.x) * C::kWarps + warp_index(), spans = ceil_div(lengths.capacity, C::kSpan);
    const int64 flat_head = warp % (batches * heads), span = flat_head * spans + warp / (batches * heads);
    if (lengths.skips(flat_head / heads)) return;
    const int length = lengths.of(flat_head / heads), start = warp / (batches * heads) * C::kSpan;
    if (start >= length) return;

    Sums sums = anchor(span);
    const Span tokens{start, lesser(start + C::kSpan, length)};
    const Crossings crossings = crossings_of(flat_head, tokens);
    SpanAngles* smoothed = kAngles && crossings.fades ? &shared[warp_index()] : nullptr;
    if (smoothed)
      smooth(*smoothed, flat_head, tokens, crossings, sums.angles, start ? anchor(span - 1).angles : Angles{});
    // An anchor counts the final state as turning with the later tokens. It does not turn, so that part is taken out.
    const Angles unturned = has_final_state ? anchor(flat_head * spans + (length - 1) / C::kSpan).angles : Angles{};
    _Pragma("unroll 1") for (int first = start + C::kSpan - kWarpSize; first >= start; first -= kWarpSize) {
      if (first >= length) continue;
      finish_tokens(smoothed, flat_head, {first, lesser(first + kWarpSize, length)}, unturned, sums);
    }
  }

  // Whether a token's brackets may be mostly error, whether they are left out, and whether nothing at all crosses it.
  struct Crossing {
    bool fades, drops, cuts;
  };

  DEVICE Crossing crossing(int64 flat_head, int token, bool exists) const {
    if (!exists) return {};
    if (token == 0 && !has_initial_state) return {true, true, true};
    const float log_alpha = log_decay[flat_head / heads][int64(token) * heads + flat_head % heads];
    return {log_alpha < kFadingLogDecay, log_alpha * kLog2e < C::kNegligibleDecay, log_alpha <= kLowestLogDecay};
  }

  struct Crossings {
    uint64 fades, drops, cuts;  // a bit for each token of a span
  };

  DEVICE Crossings crossings_of(int64 flat_head, Span tokens) const {
    Crossings all{};
    UNROLL for (int first = 0; first < C::kSpan; first += kWarpSize) {
      const int token = tokens.first + first + lane_index();
      const Crossing mine = crossing(flat_head, token, token < tokens.end);
      all.fades |= uint64(__ballot_sync(kAllLanes, mine.fades)) << first;
      all.drops |= uint64(__ballot_sync(kAllLanes, mine.drops)) << first;
      all.cuts |= uint64(__ballot_sync(kAllLanes, mine.cuts)) << first;
    }
    return all;
  }

  struct Terms {
    Angles of_query[kInFlight][C::kParts], of_key[kInFlight][C::kParts];
  };

  DEVICE Terms load_terms(int64 flat_head, int first, int count) const {
    const int64 offset = (flat_head * lengths.capacity + first) * C::kParts * C::kPaddedAngles;
    Terms terms;
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      UNROLL for (int part = 0; part < C::kParts; ++part) {
        const int row = (i * C::kParts + part) * C::kPaddedAngles;
        terms.of_query[i][part] = load_row(dtheta_query + offset + row, i < count);
        terms.of_key[i][part] = load_row(dtheta_key + offset + row, i < count);
      }
    }
    return terms;
  }

  DEVICE void smooth(SpanAngles& angles, int64 flat_head, Span tokens, Crossings crossings, Angles sums,
                     const Angles& at_start) const {
    const int count = tokens.end - tokens.first;
    const auto [fades, drops, cuts] = crossings;
    float doubt = with_size_of(sums, 0);
    int known = count;  // the token at which Θ was last known
    _Pragma("unroll 1") for (int first = (count - 1) / kInFlight * kInFlight; first >= 0; first -= kInFlight) {
      const auto [of_query, of_key] = load_terms(flat_head, tokens.first + first, count - first);
      UNROLL for (int i = kInFlight - 1; i >= 0; --i) {
        const bool ends_chunk = (i + 1) % lesser(C::kChunk, kInFlight) == 0 && (first + i + 1) % C::kChunk == 0;
        if (ends_chunk && first + i + 1 < count) doubt = with_size_of(sums, doubt);
        UNROLL for (int part = 0; part < C::kParts; ++part) add_scaled(sums, 1, of_key[i][part]);
        if (uint32(fades >> first) & 1 << i) {
          const bool is_dropped = uint32(drops >> first) & 1 << i;
          const float ratio = is_dropped ? 0 : size_of(sums) * fast_reciprocal(kEdgeError * doubt);
          if (ratio < 3) correct(angles, {first + i + 1, known}, ratio, sums, doubt);
          if (is_dropped) known = first + i;
        }
        UNROLL for (int part = 0; part < C::kParts; ++part) add_scaled(sums, 1, of_query[i][part]);
        if (uint32(cuts >> first) & 1 << i) sums = {};
        angles.sums[first + i][lane_index()] = sums;
        if (lane_index() == 0) angles.doubts[first + i] = doubt;
      }
    }
    if (tokens.first == 0) return;
    add_scaled(sums, -1, at_start);
    take_out<kInFlight>(angles, {0, known}, sums, with_size_of(at_start, doubt));
  }

  static DEVICE float size_of(const Angles& sums) {
    float size = 0;
    UNROLL for (int i = 0; i < kPerLane; ++i) size += fabsf(sums[i]);
    return reduce_lanes<Sum>(size);
  }

  // Takes a bracket's likely error out of it and of the later tokens. `ratio` is that of its value to its error.
  static DEVICE void correct(SpanAngles& angles, Span later, float ratio, Angles& bracket, float& doubt) {
    const float root = rsqrtf(1 + ratio * ratio), left = ratio * root;
    Angles error{};
    add_scaled(error, root * root, bracket);
    take_out<1>(angles, later, error, doubt);
    UNROLL for (int i = 0; i < kPerLane; ++i) bracket[i] = left > 0 ? bracket[i] - error[i] : 0;
    doubt = left > 0 ? doubt * left : 0;
    __syncwarp();
    UNROLL for (int first = 0; first < C::kSpan; first += kWarpSize) angles.doubts[first + lane_index()] *= left;
    __syncwarp();
  }

  // The root of doubt² + size², for any scale of the gradients.
  static DEVICE float with_size_of(const Angles& sums, float doubt) {
    const float size = size_of(sums);
    const float larger = fmaxf(fmaxf(size, doubt), kTiny), ratio = fminf(size, doubt) * fast_reciprocal(larger);
    return larger * (1 + ratio * ratio) * rsqrtf(1 + ratio * ratio);
  }

  template <int kUnroll>
  static DEVICE void take_out(SpanAngles& angles, Span tokens, const Angles& error, float doubt) {
    if (!(doubt > 0)) return;
    __syncwarp();
    const float inverse = fast_reciprocal(doubt);
    _Pragma("unroll kUnroll") for (int token = tokens.first; token < tokens.end; ++token) {
      const float share = angles.doubts[token] * inverse;
      add_scaled(angles.sums[token][lane_index()], -share * share, error);
    }
  }

  // Of up to 32 tokens.
  struct Group {
    int64 batch;
    int head, first, count;
  };

  DEVICE void finish_tokens(const SpanAngles* smoothed, int64 flat_head, Span tokens, const Angles& unturned,
                            Sums& sums) const {
    const int64 batch = flat_head / heads;
    const int head = flat_head % heads, mine = lesser(tokens.first + lane_index(), tokens.end - 1);
    const int64 own = flat_head * lengths.capacity + mine, index = int64(mine) * heads + head;
    const bool exists = tokens.first + lane_index() < tokens.end;
    const float step = dt[batch][index], ds = total(donward, own), trap = trap_logit[batch][index];
    const float through_gamma = ds + total(dgamma, own), through_delta = mine ? total(donward, own - 1) : 0;
    const auto [fades, drops, cuts] = crossing(flat_head, mine, exists);

    const float outgoing = drops ? 0 : view_as<const TokenWeights>(token_weights + 4 * own).onward * ds;
    const float dlog_alpha = sum_from_my_lane(exists && !cuts ? total(incoming, own) - outgoing : 0, drops, sums.decay);
    sums.decay = __shfl_sync(kAllLanes, dlog_alpha, 0);
    const Group group{batch, head, tokens.first, tokens.end - tokens.first};
    const float through_angles = kAngles ? finish_angles(smoothed, group, step, unturned, sums.angles) : 0;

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
  DEVICE float finish_angles(const SpanAngles* smoothed, const Group& group, float my_step, const Angles& unturned,
                             Angles& sums) const {
    const int rate_stride = angle_heads * kAngles, gradient_stride = heads * kAngles;
    // The turns of earlier documents count as constants in the final state (states.py).
    const int last_start = document_starts && has_final_state ? document_starts[group.batch][lengths.capacity - 1] : 0;
    float mine = 0;
    _Pragma("unroll 1") for (int first = (group.count - 1) / kInFlight * kInFlight; first >= 0; first -= kInFlight) {
      const int64 token = group.first + first;
      const float* rates = angle_rate[group.batch] + token * rate_stride + group.head % angle_heads * kAngles;
      float* drates = dangle_rate[group.batch] + token * gradient_stride + group.head * kAngles;
      const auto terms = load_terms(group.batch * heads + group.head, token, smoothed ? 0 : group.count - first);
      Angles token_rates[kInFlight];
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        token_rates[i] = load_row(rates + i * rate_stride, first + i < group.count);
      }

      Floats<kInFlight> through;
      UNROLL for (int i = kInFlight - 1; i >= 0; --i) {
        const bool exists = first + i < group.count;
        UNROLL for (int part = 0; part < C::kParts; ++part) add_scaled(sums, 1, terms.of_key[i][part]);
        UNROLL for (int part = 0; part < C::kParts; ++part) add_scaled(sums, 1, terms.of_query[i][part]);
        Angles turning = smoothed && exists ? smoothed->sums[uint32(token) % C::kSpan + i][lane_index()] : sums,
               gradient{};
        add_scaled(turning, document_starts && token + i < last_start ? 0 : -1, unturned);
        add_scaled(gradient, __shfl_sync(kAllLanes, my_step, first + i), turning);
        if (exists) store_columns<kAngles>(drates + i * gradient_stride, lane_index() * kPerLane, gradient);
        through[i] = dot(turning, token_rates[i]);
      }
      const float of_token = sum_each_in_its_lane(through);
      if (lane_index() / kInFlight * kInFlight == first) mine = of_token;
    }
    return mine;
  }
};

}  // namespace oajax
