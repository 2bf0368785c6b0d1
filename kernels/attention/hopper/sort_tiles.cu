// Lists the items of tile_scheduler.cuh by their filled lengths, the longest first, and leaves out splits that have no
// keys. No block then starts a long sequence when the others are about to finish.
//
// One block sorts them by counting. Items of about one length may come in any order, which changes no result.
#include "attention/hopper/tile_scheduler.cuh"

namespace oajax {

template <typename C>
struct AttentionSortTiles {
  static constexpr int kThreads = C::kThreads, kClasses = 64;  // two for each power of two
  struct Shared {
    uint32 places[kClasses];
    BlockPrefixSum<kThreads, uint32> prefix_sum;
  };

  Problem<C> problem;
  TileScheduler<C> scheduler;

  DEVICE void run(Shared& shared) const {
    const bool has_class = threadIdx.x < kClasses;
    if (has_class) shared.places[threadIdx.x] = 0;
    __syncthreads();
    take_places(shared, [](uint32, uint32) {});
    __syncthreads();
    const auto counts = shared.prefix_sum(has_class ? shared.places[threadIdx.x] : 0);
    if (has_class) shared.places[threadIdx.x] = counts.before;
    __syncthreads();
    take_places(shared, [&](uint32 place, uint32 item) { scheduler.sorted[1 + place] = item; });
    if (threadIdx.x == 0) {
      scheduler.sorted[0] = counts.total;
      *scheduler.tickets = 0;
    }
  }

  // Calls visit(place, item) for each item, with the next free place of its class.
  template <typename Visit>
  DEVICE void take_places(Shared& shared, Visit visit) const {
    for (uint32 index = threadIdx.x; index < scheduler.row_tiles(); index += kThreads) {
      const RowTile tile = scheduler.locate(problem, index);
      const auto visibility = scheduler.head_of(problem, tile).visibility;
      const Span tiles =
          tiles_over<C::kKeys>(visibility.keys_seen_by({tile.first_query, tile.first_query + scheduler.kQueries}));
      const uint32 splits = scheduler.splits.count(visibility);
      const float steps = 1 + (tiles.end - tiles.first) / splits;
      const uint32 size_class = (__float_as_uint(steps) - __float_as_uint(1)) >> 22;
      const uint32 first = atomicAdd(&shared.places[kClasses - 1 - size_class], splits);
      for (uint32 split = 0; split < splits; ++split) visit(first + split, split * scheduler.row_tiles() + index);
    }
  }
};

}  // namespace oajax
