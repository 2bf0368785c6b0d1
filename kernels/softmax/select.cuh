// Finds a threshold in a line without sorting it: the highest value at which the measure of the values from there up
// reaches a goal. The measure is a count for top-k, and a mass for top-p.
//
// Each round finds one more byte of the threshold, from a histogram of the values that share the bytes before it.
// Measures are integers, so the order of their sums does not matter.
#pragma once

#include "common/reduce.cuh"

namespace oajax {

constexpr int kBins = 256;

// Lives in shared memory, where only 32-bit atomics are native. Most values of a line fall into a few bins, so
// neighbouring lanes add to different copies of a bin.
template <int kThreads>
struct Histogram {
  static constexpr int kCopies = lesser(kThreads / 16, 16);

  uint32 low[kBins + 1][kCopies], carries[kBins];  // The extra bin takes the values that have none, without a branch.

  DEVICE void clear() {
    for (int i = threadIdx.x; i < kBins * kCopies; i += kThreads) low[i / kCopies][i % kCopies] = 0;
    for (int bin = threadIdx.x; bin < kBins; bin += kThreads) carries[bin] = 0;
    __syncthreads();
  }

  // A bin of kBins or more is none.
  template <int kSize>
  DEVICE void count(const Array<uint32, kSize>& bins) {
    UNROLL for (int i = 0; i < kSize; ++i) atomicAdd(my_copy(bins[i]), 1u);
  }

  // All the additions are in flight before the first is tested for a carry.
  template <int kSize, typename MassAt>
  DEVICE void add(const Array<uint32, kSize>& bins, MassAt mass_at) {
    bool overflows[kSize], any = false;
    UNROLL for (int i = 0; i < kSize; ++i) {
      const uint32 mass = mass_at(i);
      any |= overflows[i] = atomicAdd(my_copy(bins[i]), mass) > ~mass;
    }
    if (!any) return;
    UNROLL for (int i = 0; i < kSize; ++i) {
      if (overflows[i] && bins[i] < kBins) atomicAdd(&carries[bins[i]], 1u);
    }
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

 private:
  DEVICE uint32* my_copy(uint32 bin) { return &low[lesser<uint32>(bin, kBins)][threadIdx.x % kCopies]; }
};

template <typename T>
struct Selection {
  static constexpr int kRounds = sizeof(T);

  int round = 0;
  uint32 found = 0;  // the bytes so far, from the top, and zeros after them
  uint64 goal = 0;   // what the values with those bytes still have to reach; only in the first warp

  // In the last round all the values of a bin are equal, so its histogram need only count them.
  DEVICE bool is_last() const { return round == kRounds - 1; }
  DEVICE float threshold() const { return value_of(found); }

  // It is kBins or more for a value that has other bytes.
  DEVICE uint32 bin_of(float value) const { return (bits_of(value) ^ found) >> shift(); }

  // Takes this round's histogram. goal_of(the whole line's measure) is asked in the first round, and measure_of(value)
  // in the last. One warp searches, and tells the block through a word of shared memory.
  template <typename GoalOf, typename MeasureOf>
  DEVICE void advance(const uint64* bins, uint32& mailbox, GoalOf goal_of, MeasureOf measure_of) {
    if (warp_index() == 0) {
      const uint32 bin = search(bins, goal_of, measure_of);
      if (lane_index() == 0) mailbox = bin;
    }
    __syncthreads();
    found |= mailbox << shift();
    ++round;
  }

 private:
  template <typename GoalOf, typename MeasureOf>
  DEVICE uint32 search(const uint64* bins, GoalOf goal_of, MeasureOf measure_of) {
    constexpr int kPerLane = kBins / kWarpSize;
    int rank = kPerLane * lane_index();
    uint64 mine[kPerLane], sum = 0;
    UNROLL for (int i = 0; i < kPerLane; ++i) mine[i] = bins[bin_at(rank + i)];
    UNROLL for (int i = 0; i < kPerLane; ++i) {
      if (is_last()) mine[i] *= measure_of(value_of(found | bin_at(rank + i) << shift()));
      sum += mine[i];
    }
    const uint64 up_to = sum_up_to_my_lane(sum), total = __shfl_sync(kAllLanes, up_to, kWarpSize - 1);
    goal = clamp<uint64>(round ? goal : goal_of(total), 1, total);

    uint64 above = up_to - sum, running = above;
    UNROLL for (int i = 0; i < kPerLane; ++i) {
      running += mine[i];
      rank += running < goal;
      above = running < goal ? running : above;
    }
    const int reaching_lane = __popc(__ballot_sync(kAllLanes, up_to < goal));
    goal -= __shfl_sync(kAllLanes, above, reaching_lane);
    return bin_at(__shfl_sync(kAllLanes, rank, reaching_lane) % kBins);
  }

  DEVICE int shift() const { return 24 - 8 * round; }

  // Of the bins from the highest values down. The bits of a negative value fall as it rises.
  DEVICE uint32 bin_at(int rank) const {
    if (round == 0) return rank < kBins / 2 ? kBins / 2 - 1 - rank : rank;
    return found >> 31 ? rank : kBins - 1 - rank;
  }

  static DEVICE uint32 bits_of(float value) {
    return kSame<T, f16> ? pack_pair<f16>(0, value) : __float_as_uint(value);
  }
  static DEVICE float value_of(uint32 bits) { return kSame<T, f16> ? unpack<f16>(bits, 1) : __uint_as_float(bits); }
};

}  // namespace oajax
