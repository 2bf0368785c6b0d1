// The lowest and highest segment id of each kIdGroup tokens, by which attention skips unrelated tiles.
//
// A warp owns a group.
#include "attention/visibility.cuh"

namespace oajax {

template <typename C>
struct AttentionIdRanges {
  using Id = typename C::Id;
  static constexpr int kThreads = C::kWarps * kWarpSize;
  using Shared = Nothing;
  static_assert(kIdGroup == kWarpSize);

  Batched<const Id> ids;
  Id* ranges;
  int64 batches;
  int length;

  DEVICE void run(Shared&) const {
    const int64 index = int64(blockIdx.x) * C::kWarps + warp_index(), groups = ceil_div(length, kIdGroup);
    if (index >= batches * groups) return;
    Id low = ids[index / groups][lesser<int>(index % groups * kIdGroup + lane_index(), length - 1)], high = low;
    UNROLL for (int distance = 1; distance < kWarpSize; distance *= 2) {
      low = lesser(low, __shfl_xor_sync(kAllLanes, low, distance));
      high = greater(high, __shfl_xor_sync(kAllLanes, high, distance));
    }
    if (lane_index() == 0) ranges[2 * index] = low, ranges[2 * index + 1] = high;
  }
};

}  // namespace oajax
