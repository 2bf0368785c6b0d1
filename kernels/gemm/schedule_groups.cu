// Turns group sizes [E] into the row ranges of scheduler.cuh: with kWholeGroups, `splits` for each group, and else one
// for each tile of rows. A negative size counts as 0, and groups end at the last row.
//
// A block owns a batch element, and a thread a group.
#include "gemm/scheduler.cuh"

namespace oajax {

template <typename C>
struct ScheduleGroups {
  static constexpr int kThreads = 256;
  struct Shared {
    BlockPrefixSum<kThreads, int64> rows;
    BlockPrefixSum<kThreads, int> tiles;
    RowRange of_group[kThreads];
    int first_tile[kThreads];
  };

  Batched<const int> sizes;
  int* ranges;
  uint32* tickets = nullptr;
  int groups, rows, ranges_per_batch, splits = 1;

  DEVICE void run(Shared& shared) const {
    RowRange* mine = &view_as<RowRange>(ranges) + int64(blockIdx.x) * ranges_per_batch;
    if (tickets && threadIdx.x == 0) tickets[blockIdx.x] = 0;
    int64 rows_done = 0;
    int tiles_done = 0;
    for (int first_group = 0; first_group <= groups; first_group += kThreads) {
      const int group = first_group + threadIdx.x;
      const int64 size = group < groups ? greater(sizes[blockIdx.x][group], 0) : rows;
      const auto [rows_before, all_rows] = shared.rows(size);
      const int64 start = rows_done + rows_before;
      const RowRange range{group, int(lesser<int64>(start, rows)), int(lesser<int64>(start + size, rows))};
      rows_done += all_rows;
      if constexpr (C::kWholeGroups) {
        if (group < groups && splits == 1) mine[group] = range;
        if (group < groups && splits > 1) split(range, mine + group * splits);
      } else {
        const auto [tiles_before, tiles] = shared.tiles(ceil_div(range.end - range.first, C::kRows));
        shared.of_group[threadIdx.x] = range;
        shared.first_tile[threadIdx.x] = tiles_before;
        __syncthreads();
        for (int tile = threadIdx.x; tile < tiles; tile += kThreads) mine[tiles_done + tile] = find(shared, tile);
        tiles_done += tiles;
      }
      __syncthreads();
    }
    if (C::kWholeGroups) tiles_done = groups * splits;
    for (int tile = tiles_done + threadIdx.x; tile < ranges_per_batch; tile += kThreads) mine[tile] = {};
  }

  // For split-K, into equal runs of whole steps. To the GEMM, each is a group of its own.
  DEVICE void split(RowRange range, RowRange* of_splits) const {
    constexpr int kStep = 64;
    const int64 length = int64(kStep) * ceil_div(range.end - range.first, kStep * splits);
    auto start = [&](int index) { return int(lesser<int64>(range.first + index * length, range.end)); };
    for (int index = 0; index < splits; ++index) {
      of_splits[index] = {range.group * splits + index, start(index), start(index + 1)};
    }
  }

  // By bisection, so that one huge group is shared by all threads.
  static DEVICE RowRange find(const Shared& shared, int tile) {
    int index = 0;
    for (int step = kThreads / 2; step; step /= 2) index += shared.first_tile[index + step] <= tile ? step : 0;
    const RowRange group = shared.of_group[index];
    const int first = group.first + (tile - shared.first_tile[index]) * C::kRows;
    return {group.group, first, first + lesser(C::kRows, group.end - first)};
  }
};

}  // namespace oajax
