// Kernels that test the runtime and the host executor. Some are wrong on purpose.
#include "common/shared_tile.cuh"

namespace oajax {

enum Fault {
  kNone,
  kMissingBarrier,
  kMissingWait,
  kStorePastEnd,
  kStoreBeforeStart,
  kLoadPastEnd,
  kDeadlock,
  kUnwritten
};

// Reverses each row of 64 values through shared memory.
template <typename C>
struct Reverse {
  static constexpr int kThreads = 64;
  struct Shared {
    float values[kThreads];
  };

  const float* x;
  float* y;

  DEVICE void run(Shared& shared) const {
    const int index = blockIdx.x * kThreads + threadIdx.x;
    copy_async<4>(shared.values + threadIdx.x, x + index + (C::kFault == kLoadPastEnd), true);
    if (C::kFault != kMissingWait) wait_copies();
    if (C::kFault != kMissingBarrier && (C::kFault != kDeadlock || threadIdx.x > 0)) __syncthreads();
    const int shift = (C::kFault == kStorePastEnd) - (C::kFault == kStoreBeforeStart);
    if (C::kFault != kUnwritten || index != 5) y[index + shift] = shared.values[kThreads - 1 - threadIdx.x];
    wait_copies();
  }
};

// Adds `value` to every second element.
template <typename C>
struct AddToEven {
  static constexpr int kThreads = C::kThreads;
  using Shared = Nothing;

  float* y;
  int64 value;

  DEVICE void run(Shared&) const {
    if (threadIdx.x < 32) y[blockIdx.x * 64 + 2 * threadIdx.x] += value;
  }
};

}  // namespace oajax
