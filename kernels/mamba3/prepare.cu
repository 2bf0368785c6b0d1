// The running sums of a sequence: θ = Σ dt angle_rate, and Σ log_decay, with the trapezoid weights.
// Inputs are [L, H] and [L, H or 1, A]; results are [H, L] and [H, L, A].
// With kTurns, the cosines of each 32 angles and then their sines, in bfloat16, take the place of θ.
//
// A block owns a stretch of one head's tokens. A thread has a token for the decay, and for θ a warp has 32 tokens
// and a lane an angle. Where there are several stretches, a first launch finds their totals, and a second, with
// kWrites, starts from those before it.
#include "mamba3/tokens.cuh"

namespace oajax {

template <typename C>
struct Mamba3Prepare {
  static constexpr int kThreads = C::kWarps * kWarpSize, kAngles = C::kAngles;
  static constexpr int kRounds = greater(ceil_div(kAngles, kWarpSize), 1);  // of angles
  struct Shared {
    BlockPrefixSum<kThreads, double> decays;
    Phase of_warps[kRounds][C::kWarps][kWarpSize];
  };

  Batched<const float> log_decay, dt, trap_logit, angle_rate;
  float* decay_totals;  // a DecaySum for each stretch
  Phase* phase_totals;
  float* token_weights;
  Select<C::kTurns, bf16, Phase>* angles;
  Lengths lengths;
  int heads, angle_heads, stretch_length;
  int stretches = 1;

  DEVICE int64 flat_head() const { return blockIdx.x / stretches; }
  DEVICE int64 batch() const { return blockIdx.x / stretches / heads; }
  DEVICE int head() const { return blockIdx.x / stretches % heads; }
  DEVICE int length() const { return lengths.of(batch()); }
  DEVICE int64 scratch_index(int token) const { return flat_head() * lengths.capacity + token; }

  DEVICE float read(const Batched<const float>& array, int token) const {
    return token < length() ? array[batch()][int64(token) * heads + head()] : 0;
  }
  DEVICE DecaySum& decay_total(int back) const {
    return view_as<DecaySum>(decay_totals + 2 * (int64(blockIdx.x) - back));
  }
  DEVICE Phase& phase_total(int back, int angle) const {
    return phase_totals[(int64(blockIdx.x) - back) * kAngles + angle];
  }
  static DEVICE DecaySum split(double x) { return {float(x), float(x - float(x))}; }

  DEVICE void run(Shared& shared) const {
    if (lengths.skips(batch())) return;
    const int index = blockIdx.x % stretches, start = index * stretch_length;
    double decay = 0;
    Phase sums[kRounds] = {};
    _Pragma("unroll 8") for (int back = 1; C::kWrites && back <= index; ++back) {
      decay += double(decay_total(back).high) + decay_total(back).low;
      UNROLL for (int angle = 0; angle < kAngles; angle += kWarpSize) {
        if (angle + lane_index() < kAngles) sums[angle / kWarpSize] += phase_total(back, angle + lane_index());
      }
    }
    for (int first = start; first < start + lesser(stretch_length, length() - start); first += kThreads) {
      bool is_lost = false;
      UNROLL for (int angle = 0; angle < kAngles; angle += kWarpSize) {
        is_lost |= sum_angles(shared.of_warps[angle / kWarpSize], first + warp_index() * kWarpSize,
                              angle + lane_index(), sums[angle / kWarpSize]);
      }
      sum_decays(shared, first + threadIdx.x, is_lost, decay);
      __syncthreads();
    }
    if (C::kWrites || warp_index() > 0) return;
    if (lane_index() == 0) decay_total(0) = split(decay);
    UNROLL for (int angle = 0; angle < kAngles; angle += kWarpSize) {
      if (angle + lane_index() < kAngles) phase_total(0, angle + lane_index()) = sums[angle / kWarpSize];
    }
  }

  // A phase cannot hold a NaN, so the decay passes on that of a lost angle.
  DEVICE void sum_decays(Shared& shared, int token, bool is_lost, double& sum) const {
    const float log_alpha = is_lost ? __uint_as_float(0x7fffffff) : greater(kLowestLogDecay, read(log_decay, token));
    const double mine = log_alpha * 1.4426950408889634;
    const float gamma = read(dt, token) * sigmoid(read(trap_logit, token));
    const float delta = read(dt, token + 1) * sigmoid(-read(trap_logit, token + 1));
    const auto [before, total] = shared.decays(mine);
    if (C::kWrites && token < length()) {
      view_as<TokenWeights>(token_weights + 4 * scratch_index(token)) = {split(sum + before + mine), gamma + delta,
                                                                         gamma};
    }
    sum += total;
  }

  // Returns whether a turn is not finite, at the lane's token or an earlier one of the warp.
  DEVICE bool sum_angles(Phase (&of_warps)[C::kWarps][kWarpSize], int first, int angle, Phase& sum) const {
    const int count = length() - first, stride = angle_heads * kAngles;
    const float* rates = angle_rate[batch()] + int64(first) * stride + head() % angle_heads * kAngles + angle;
    const float steps = read(dt, first + lane_index());
    uint32 mine[kWarpSize];  // rates, and then their running sums
    UNROLL for (int i = 0; i < kWarpSize; ++i, rates += stride) mine[i] =
        stream_words<4>(rates, i < count && angle < kAngles).word[0];
    Phase total = 0;
    bool are_finite = true;
    int finite_tokens = 0;
    UNROLL for (int i = 0; i < kWarpSize; ++i) {
      const float turn = __shfl_sync(kAllLanes, steps, i) * __uint_as_float(mine[i]);
      are_finite &= is_finite(turn);
      finite_tokens += are_finite;
      mine[i] = total += Phase(__float2ll_rn(turn * kPhasePerRadian));
    }
    const float first_lost = -reduce_lanes<Max>(float(-finite_tokens));
    of_warps[warp_index()][lane_index()] = total;
    __syncthreads();
    Phase before = sum;
    UNROLL for (int warp = 0; warp < C::kWarps; ++warp) {
      sum += of_warps[warp][lane_index()];
      before = warp < warp_index() ? sum : before;
    }
    UNROLL for (int i = 0; i < kWarpSize; ++i) {
      if (C::kWrites && i < count) write_angle(scratch_index(first) + i, angle, before + mine[i]);
    }
    return lane_index() >= first_lost;
  }

  DEVICE void write_angle(int64 index, int angle, Phase phase) const {
    if constexpr (C::kTurns) {
      const float radians = int(phase) * (1 / kPhasePerRadian);
      bf16* cosine = angles + index * (2 * kRounds * kWarpSize) + 2 * angle - lane_index();
      cosine[0] = narrow<bf16>(__cosf(radians));
      cosine[kWarpSize] = narrow<bf16>(__sinf(radians));
    } else {
      if (angle < kAngles) angles[index * kAngles + angle] = phase;
    }
  }
};

}  // namespace oajax
