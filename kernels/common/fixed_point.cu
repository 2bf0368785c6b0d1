// Turns the sums of fixed_point.cuh into floats. A thread owns one.
#include "common/fixed_point.cuh"

namespace oajax {

template <typename C>
struct AddFixedPointSums {
  static constexpr int kThreads = C::kThreads;
  using Shared = Nothing;

  FixedPointSums sums;
  uint64 batches;

  DEVICE void run(Shared&) const {
    uint64 batch = uint64(blockIdx.x) * kThreads + threadIdx.x;
    const uint64 place = take_coordinate<uint64>(batch, sums.size);
    if (batch >= batches) return;
    int64 total = 0;
    for (uint32 copy = 0; copy < sums.copies; ++copy) total += sums.fixed[batch][copy * sums.size + place];
    sums.special[batch][place] += sums.scaled(total, -*sums.exponent[batch]);
  }
};

}  // namespace oajax
