// A stable counting sort of routes by expert: each route's row, and the sizes of the groups.
//
// Invalid routes share one more bin after the E experts'. A warp owns a tile of consecutive routes. The first launch
// counts each tile's routes by bin, the second sums those counts over the tiles, and the third hands out rows.
// The routes of a decoding step fit in one tile, and one launch does all three.
#include "common/batched.cuh"
#include "common/reduce.cuh"

namespace oajax {

template <typename C>
struct RouteTiles {
  static constexpr int kThreads = C::kWarps * kWarpSize, kExperts = C::kExperts, kBins = kExperts + 1;
  static constexpr int kRounds = 8;  // of loads in flight
  struct Shared {
    uint32 counters[C::kWarps][kBins];
  };

  Batched<const int> indices;
  uint32* counts;  // [batch, bins, tiles]
  int64 batches;
  int routes, tile_length, tiles;

  DEVICE int64 my_flat_index() const { return int64(blockIdx.x) * C::kWarps + warp_index(); }
  DEVICE int64 my_batch() const { return my_flat_index() / tiles; }
  DEVICE int my_tile() const { return my_flat_index() % tiles; }
  DEVICE uint32& my_count(int bin) const { return counts[(my_batch() * kBins + bin) * tiles + my_tile()]; }

  DEVICE void count(uint32* counters) const {
    for (int bin = lane_index(); bin < kBins; bin += kWarpSize) counters[bin] = 0;
    __syncwarp();
    for_each_route([&](int64, int bin) {
      if (bin < kBins) atomicAdd(counters + bin, 1u);
    });
    __syncwarp();
  }

  // Calls visit(route, bin) on 32 routes at a time, in order. Past the last route, the bin is kBins.
  template <typename Visit>
  DEVICE void for_each_route(Visit visit) const {
    const int* mine = indices[my_batch()];
    const int64 start = int64(my_tile()) * tile_length, end = lesser<int64>(start + tile_length, routes);
    for (int64 first = start + lane_index(); first - lane_index() < end; first += kRounds * kWarpSize) {
      uint32 experts[kRounds];
      UNROLL for (int i = 0; i < kRounds; ++i) {
        experts[i] = stream_words<4>(mine + first + i * kWarpSize, first + i * kWarpSize < end).word[0];
      }
      UNROLL for (int i = 0; i < kRounds; ++i) {
        const int64 route = first + i * kWarpSize;
        visit(route, route < end ? int(lesser<uint32>(experts[i], kExperts)) : kBins);
      }
    }
  }
};

template <typename C>
struct CountRoutes : RouteTiles<C> {
  using Base = RouteTiles<C>;

  DEVICE void run(typename Base::Shared& shared) const {
    if (this->my_batch() >= this->batches) return;
    uint32* counters = shared.counters[warp_index()];
    this->count(counters);
    for (int bin = lane_index(); bin < Base::kBins; bin += kWarpSize) this->my_count(bin) = counters[bin];
  }
};

// Replaces each count by the sum of those of earlier tiles. A block owns a bin, and a thread a stretch of tiles.
template <typename C>
struct SumCounts {
  static constexpr int kThreads = 256, kBins = C::kExperts + 1;
  using Shared = BlockPrefixSum<kThreads, uint32>;

  uint32* counts;
  int* group_sizes;
  int tiles;

  DEVICE void run(Shared& prefix) const {
    uint32* row = counts + int64(blockIdx.x) * tiles;
    const int length = ceil_div(tiles, kThreads), first = threadIdx.x * length, end = lesser(first + length, tiles);
    uint32 mine = 0;
    for (int tile = first; tile < end; ++tile) mine += row[tile];
    auto [before, total] = prefix(mine);
    for (int tile = first; tile < end; ++tile) {
      const uint32 count = row[tile];
      row[tile] = before;
      before += count;
    }
    const int64 batch = blockIdx.x / kBins, bin = blockIdx.x % kBins;
    if (threadIdx.x == 0 && bin < C::kExperts) group_sizes[batch * C::kExperts + bin] = total;
  }
};

template <typename C>
struct PlaceRoutes : RouteTiles<C> {
  using Base = RouteTiles<C>;
  static constexpr int kBins = Base::kBins;

  bool is_alone = false;  // whether it counts the routes too
  int *group_sizes, *rows, *route_of_row = nullptr;
  bool* is_valid;

  DEVICE void run(typename Base::Shared& shared) const {
    const int64 batch = this->my_batch();
    if (batch >= this->batches) return;
    uint32* next_row = shared.counters[warp_index()];
    if (is_alone) this->count(next_row);
    uint32 earlier_groups = 0;
    _Pragma("unroll 8") for (int first = 0; first < kBins; first += kWarpSize) {
      const int bin = first + lane_index();
      if (is_alone && bin < C::kExperts) group_sizes[batch * C::kExperts + bin] = next_row[bin];
      const uint32 size = bin >= C::kExperts ? 0 : is_alone ? next_row[bin] : group_sizes[batch * C::kExperts + bin];
      const uint32 up_to = sum_up_to_my_lane(size);
      if (bin < kBins) next_row[bin] = earlier_groups + up_to - size + (is_alone ? 0 : this->my_count(bin));
      earlier_groups += __shfl_sync(kAllLanes, up_to, kWarpSize - 1);
    }

    this->for_each_route([&](int64 route, int bin) {
      const uint32 peers = lanes_with(bin), ahead = __popc(peers & ((1u << lane_index()) - 1));
      __syncwarp();
      const uint32 first_row = bin < kBins ? next_row[bin] : 0;
      __syncwarp();
      if (bin == kBins) return;
      if (ahead == 0) next_row[bin] = first_row + __popc(peers);
      rows[batch * this->routes + route] = first_row + ahead;
      if (route_of_row) route_of_row[batch * this->routes + first_row + ahead] = route;
      is_valid[batch * this->routes + route] = bin < C::kExperts;
    });
  }

  static DEVICE uint32 lanes_with(int bin) {
    uint32 lanes = kAllLanes;
    UNROLL for (int bit = 1; bit <= kBins; bit *= 2) {
      const uint32 set = __ballot_sync(kAllLanes, bin & bit);
      lanes &= bin & bit ? set : ~set;
    }
    return lanes;
  }
};

}  // namespace oajax
