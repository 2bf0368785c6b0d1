// Finds a threshold in a line without sorting it: the highest value at which the measure of the values from there up
// reaches a goal. The measure is a count for top-k, and a mass for top-p.
//
// Values become keys that order as integers. Each round finds one more byte of the threshold's key, from a histogram
// of the values that share the bytes before it. Measures are integers, so the order of their sums does not matter.
#pragma once

#include "common/reduce.cuh"

namespace oajax {

constexpr int kBins = 256;

template <typename T>
DEVICE uint32 ordered_key(float value) {
  constexpr uint32 kSign = 1u << (8 * sizeof(T) - 1);
  const T own = narrow<T>(value + 0);  // -0 ties with 0.
  const uint32 bits = __builtin_bit_cast(Select<sizeof(T) == 2, uint16, uint32>, own);
  return bits ^ (bits & kSign ? 2 * kSign - 1 : kSign);
}

// Lives in shared memory, where only 32-bit atomics are native. Most values of a line fall into a few bins, so
// neighbouring lanes add to different copies of a bin.
template <int kThreads>
struct Histogram {
  static constexpr int kCopies = lesser(kThreads / 16, 16);

  uint32 low[kBins][kCopies], carries[kBins];

  DEVICE void clear() {
    for (int i = threadIdx.x; i < kBins * kCopies; i += kThreads) low[i / kCopies][i % kCopies] = 0;
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) carries[bin] = 0;
    __syncthreads();
  }

  DEVICE void add(int bin, uint32 measure) {
    if (atomicAdd(&low[bin][threadIdx.x % kCopies], measure) + measure < measure) atomicAdd(&carries[bin], 1u);
  }

  // Calls visit(bin, its sum), in one thread for each bin.
  template <typename Visit>
  DEVICE void for_each_bin(Visit visit) const {
    __syncthreads();
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
      uint64 sum = uint64(carries[bin]) << 32;
      UNROLL for (int copy = 0; copy < kCopies; ++copy) sum += low[bin][(copy + bin) % kCopies];  // spread over banks
      visit(bin, sum);
    }
  }
};

// Every warp keeps its own, so that a round needs no barrier after its histogram.
template <typename T>
struct Selection {
  static constexpr int kRounds = sizeof(T);

  int round = 0;
  uint32 key = 0;   // the bytes that are found, and zeros after them
  uint64 goal = 0;  // what the values with those bytes still have to reach

  DEVICE int shift() const { return 8 * (kRounds - 1 - round); }
  DEVICE bool is_candidate(uint32 other) const { return (other ^ key) >> shift() < kBins; }
  DEVICE int bin_of(uint32 other) const { return (other >> shift()) % kBins; }

  // Takes this round's histogram. goal_of(the whole line's measure) is asked in the first round.
  template <typename GoalOf>
  DEVICE void advance(const uint64* bins, GoalOf goal_of) {
    constexpr int kPerLane = kBins / kWarpSize;
    const int highest = kBins - 1 - kPerLane * lane_index();
    uint64 mine[kPerLane], sum = 0;
    UNROLL for (int i = 0; i < kPerLane; ++i) sum += mine[i] = bins[highest - i];
    const uint64 up_to = sum_up_to_my_lane(sum), total = __shfl_sync(kAllLanes, up_to, kWarpSize - 1);
    goal = clamp<uint64>(round ? goal : goal_of(total), 1, total);

    int bin = highest;
    uint64 above = up_to - sum, running = above;
    UNROLL for (int i = 0; i < kPerLane; ++i) {
      running += mine[i];
      bin -= running < goal;
      above = running < goal ? running : above;
    }
    const int reaching_lane = __popc(__ballot_sync(kAllLanes, up_to < goal));
    key |= uint32(__shfl_sync(kAllLanes, bin, reaching_lane)) << shift();
    goal -= __shfl_sync(kAllLanes, above, reaching_lane);
    ++round;
  }
};

}  // namespace oajax
