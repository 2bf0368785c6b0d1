// Turns group sizes [E] into the cuts of gemm.cuh: with kWholeGroups, `splits` for each group, and else one for each
// tile of rows. A negative size counts as 0, and groups end at the last row.
//
// A block owns a batch element, and a thread a group.
#include "gemm/gemm.cuh"

namespace oajax {

template <typename C>
struct ScheduleGroups {
  static constexpr int kThreads = 256;
  struct Shared {
    BlockPrefixSum<kThreads, int64> rows;
    BlockPrefixSum<kThreads, int> tiles;
    Cut of_group[kThreads];
    int first_tile[kThreads];
  };

  Batched<const int> sizes;
  int* cuts;
  uint32* tickets = nullptr;
  int groups, rows, cuts_per_batch, splits = 1;

  DEVICE void run(Shared& shared) const {
    Cut* mine = &view_as<Cut>(cuts) + int64(blockIdx.x) * cuts_per_batch;
    if (tickets && threadIdx.x == 0) tickets[blockIdx.x] = 0;
    int64 rows_done = 0;
    int tiles_done = 0;
    for (int first_group = 0; first_group <= groups; first_group += kThreads) {
      const int group = first_group + threadIdx.x;
      const int64 size = group < groups ? greater(sizes[blockIdx.x][group], 0) : rows;
      const auto [rows_before, all_rows] = shared.rows(size);
      const int64 start = rows_done + rows_before;
      const Cut cut{group, int(lesser<int64>(start, rows)), int(lesser<int64>(start + size, rows))};
      rows_done += all_rows;
      if constexpr (C::kWholeGroups) {
        if (group < groups && splits == 1) mine[group] = cut;
        if (group < groups && splits > 1) split(cut, mine + group * splits);
      } else {
        const auto [tiles_before, tiles] = shared.tiles(ceil_div(cut.end - cut.first, C::kRows));
        shared.of_group[threadIdx.x] = cut;
        shared.first_tile[threadIdx.x] = tiles_before;
        __syncthreads();
        for (int tile = threadIdx.x; tile < tiles; tile += kThreads) mine[tiles_done + tile] = find(shared, tile);
        tiles_done += tiles;
      }
      __syncthreads();
    }
    if (C::kWholeGroups) tiles_done = groups * splits;
    for (int tile = tiles_done + threadIdx.x; tile < cuts_per_batch; tile += kThreads) mine[tile] = {};
  }

  // Into equal runs of whole steps. To the product, each is a group of its own.
  DEVICE void split(Cut cut, Cut* parts) const {
    constexpr int kStep = 64;
    const int64 length = int64(kStep) * ceil_div(cut.end - cut.first, kStep * splits);
    auto start = [&](int part) { return int(lesser<int64>(cut.first + part * length, cut.end)); };
    for (int part = 0; part < splits; ++part) {
      parts[part] = {cut.group * splits + part, start(part), start(part + 1)};
    }
  }

  // By bisection, so that one huge group is cut by all threads.
  static DEVICE Cut find(const Shared& shared, int tile) {
    int index = 0;
    for (int step = kThreads / 2; step; step /= 2) index += shared.first_tile[index + step] <= tile ? step : 0;
    const Cut group = shared.of_group[index];
    const int first = group.first + (tile - shared.first_tile[index]) * C::kRows;
    return {group.group, first, first + lesser(C::kRows, group.end - first)};
  }
};

}  // namespace oajax
