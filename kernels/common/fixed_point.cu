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
    int64 counts[FixedPointSums::kBins] = {};
    for (uint32 copy = 0; copy < sums.copies; ++copy) {
      UNROLL for (int bin = 0; bin < FixedPointSums::kBins; ++bin) {
        if (bin < sums.bins()) counts[bin] += sums.fixed[batch][int64(copy * sums.bins() + bin) * sums.size + place];
      }
    }
    double total = 0;
    UNROLL for (int bin = 0; bin < FixedPointSums::kBins; ++bin) {
      const int ceiling = sums.ceilings ? sums.ceilings[batch][place] : sums.ceiling_of(bin);
      if (bin < sums.bins()) total += double(counts[bin]) * sums.power_of_two(sums.unit_under(ceiling, sums.digits));
    }
    sums.special[batch][place] += float(total);
  }
};

}  // namespace oajax
