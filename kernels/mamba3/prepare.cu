// The running sums of a sequence: θ = Σ dt angle_rate, and Σ log_decay, with the trapezoid weights.
// Inputs are [L, H] and [L, H or 1, A]; results are [H, L] and [H, L, A].
//
// A warp owns a stretch of one head's tokens, with its lanes across 32 tokens for the decay and across the angles
// for θ. A first launch finds each stretch's totals, and a second, with kWrites, starts from those before it.
#include "mamba3/tokens.cuh"

namespace oajax {

template <typename C>
struct Mamba3Prepare {
  static constexpr int kThreads = C::kWarps * kWarpSize, kAngles = C::kAngles;
  using Shared = Nothing;

  Batched<const float> log_decay, dt, trap_logit, angle_rate;
  float* decay_totals;  // a DecaySum for each stretch
  Phase* phase_totals;
  float* token_weights;
  Phase* phases;
  int64 batches;
  int length, heads, angle_heads, stretch_length;

  struct Stretch {
    int64 flat, flat_head, batch;
    int index, head, first, end;
  };

  DEVICE void run(Shared&) const {
    const int64 flat = int64(blockIdx.x) * C::kWarps + warp_index(), stretches = ceil_div(length, stretch_length);
    const int index = flat % stretches, first = index * stretch_length;
    const int64 flat_head = flat / stretches;
    const Stretch mine{flat,
                       flat_head,
                       flat_head / heads,
                       index,
                       int(flat_head % heads),
                       first,
                       lesser(first + stretch_length, length)};
    if (mine.batch >= batches) return;
    sum_decays(mine);
    UNROLL for (int angle = 0; angle < kAngles; angle += kWarpSize) sum_angles(mine, angle + lane_index());
  }

  DEVICE float read(const Batched<const float>& array, const Stretch& mine, int64 token) const {
    return token < length ? array[mine.batch][token * heads + mine.head] : 0;
  }

  DEVICE void sum_decays(const Stretch& mine) const {
    auto split = [](double x) { return DecaySum{float(x), float(x - float(x))}; };
    DecaySum* totals = &view_as<DecaySum>(decay_totals) + mine.flat;
    double sum = 0;
    if constexpr (C::kWrites) {
      for (int back = 1 + lane_index(); back <= mine.index; back += kWarpSize)
        sum += double(totals[-back].high) + totals[-back].low;
      sum = __shfl_sync(kAllLanes, sum_up_to_my_lane(sum), kWarpSize - 1);
    }
    for (int token = mine.first + lane_index(); token - lane_index() < mine.end; token += kWarpSize) {
      sum += sum_up_to_my_lane(greater(kLowestLogDecay, read(log_decay, mine, token)) * 1.4426950408889634);
      if (C::kWrites && token < mine.end) {
        const float gamma = read(dt, mine, token) * sigmoid(read(trap_logit, mine, token));
        const float delta = read(dt, mine, token + 1) * sigmoid(-read(trap_logit, mine, token + 1));
        view_as<TokenWeights>(token_weights + 4 * (mine.flat_head * length + token)) = {split(sum), gamma + delta,
                                                                                        gamma};
      }
      sum = __shfl_sync(kAllLanes, sum, kWarpSize - 1);
    }
    if (!C::kWrites && lane_index() == 0) *totals = split(sum);
  }

  DEVICE void sum_angles(const Stretch& mine, int angle) const {
    const bool exists = angle < kAngles;
    const float* rates = angle_rate[mine.batch] + mine.head % angle_heads * kAngles + angle;
    Phase* totals = phase_totals + mine.flat * kAngles + angle;
    Phase sum = 0;
    if (C::kWrites && exists) {
      _Pragma("unroll 8") for (int back = 1; back <= mine.index; ++back) sum += totals[-back * kAngles];
    }
    for (int64 first = mine.first; first < mine.end; first += kWarpSize) {
      const float steps = read(dt, mine, first + lane_index());
      float rate[kWarpSize];
      UNROLL for (int i = 0; i < kWarpSize; ++i) {
        rate[i] = stream_vector<1>(rates + (first + i) * (angle_heads * kAngles), exists && first + i < length)[0];
      }
      UNROLL for (int i = 0; i < kWarpSize; ++i) {
        sum += Phase(__float2ll_rn(__shfl_sync(kAllLanes, steps, i) * rate[i] * kPhasePerRadian));
        if (C::kWrites && exists && first + i < length)
          phases[(mine.flat_head * length + first + i) * kAngles + angle] = sum;
      }
    }
    if (!C::kWrites && exists) *totals = sum;
  }
};

}  // namespace oajax
