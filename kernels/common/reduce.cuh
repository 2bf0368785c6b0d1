// Reductions across threads. Each has a fixed order, and gives every thread the same bits.
#pragma once

#include "common/vector.cuh"

namespace oajax {

DEVICE int lane_index() { return threadIdx.x % kWarpSize; }
DEVICE int warp_index() { return threadIdx.x / kWarpSize; }

struct Sum {
  static constexpr float kIdentity = 0;
  static DEVICE float combine(float a, float b) { return a + b; }
};

struct Max {
  static constexpr float kIdentity = -kInfinity;
  static DEVICE float combine(float a, float b) { return fmaxf(a, b); }
};

struct Greatest {
  static DEVICE int combine(int a, int b) { return greater(a, b); }
};

// Over kCount lanes that lie kStride apart.
template <typename Operator, int kCount = kWarpSize, int kStride = 1, typename Value>
DEVICE Value reduce_lanes(Value value) {
  UNROLL for (int distance = kStride; distance < kCount * kStride; distance *= 2) {
    value = Operator::combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Adds two values across the lanes that differ in `bit`. The lower lane gets the first sum, and the other the second.
DEVICE float sum_one_of(float first, float second, int bit) {
  const bool keeps_second = lane_index() & bit;
  return (keeps_second ? second : first) + __shfl_xor_sync(kAllLanes, keeps_second ? first : second, bit);
}

template <typename Value>
DEVICE Value sum_up_to_my_lane(Value value) {
  UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Value lower = __shfl_sync(kAllLanes, value, lane_index() + kWarpSize - distance);
    if (lane_index() >= distance) value += lower;
  }
  return value;
}

// Lives in shared memory, and serves one call, or calls with a barrier between them.
template <int kThreads, typename Value>
struct BlockPrefixSum {
  struct Sums {
    Value before, total;
  };
  Value of_warp[kThreads / kWarpSize];

  DEVICE Sums operator()(Value mine) {
    const Value up_to = sum_up_to_my_lane(mine);
    if (lane_index() == kWarpSize - 1) of_warp[warp_index()] = up_to;
    __syncthreads();
    const Value below = __shfl_sync(kAllLanes, up_to, lane_index() + kWarpSize - 1);
    Sums sums{lane_index() ? below : 0, 0};
    UNROLL for (int warp = 0; warp < kThreads / kWarpSize; ++warp) {
      sums.before += warp < warp_index() ? of_warp[warp] : 0;
      sums.total += of_warp[warp];
    }
    return sums;
  }
};

// kValues reductions at once, each over kCount threads that lie kStride apart, in a block of kThreads.
// One object serves one call, or calls with a barrier between them.
template <int kThreads, int kCount, int kStride, int kValues>
struct ThreadReduction {
  static constexpr int kLanes = clamp(kWarpSize / kStride, 1, kCount);
  static constexpr int kParts = kCount / kLanes;  // that meet in shared memory
  float parts[kParts > 1 ? kThreads / kLanes : 1][kValues];

  template <typename Operator>
  DEVICE void reduce(Floats<kValues>& values) {
    UNROLL for (int i = 0; i < kValues; ++i) values[i] = reduce_lanes<Operator, kLanes, kStride>(values[i]);
    if constexpr (kParts > 1) {
      const int member = threadIdx.x / kStride % kCount;
      const int group = threadIdx.x / (kStride * kCount) * kStride + threadIdx.x % kStride;
      constexpr int kGroups = kThreads / kCount;
      if (member % kLanes == 0) {
        UNROLL for (int i = 0; i < kValues; ++i) parts[member / kLanes * kGroups + group][i] = values[i];
      }
      __syncthreads();
      UNROLL for (int i = 0; i < kValues; ++i) {
        float total = Operator::kIdentity;
        UNROLL for (int first = 0; first < kParts; first += kLanes) {
          const int part = first + member % kLanes;
          if (part < kParts) total = Operator::combine(total, parts[part * kGroups + group][i]);
        }
        values[i] = reduce_lanes<Operator, kLanes, kStride>(total);
      }
    }
  }
};

}  // namespace oajax
