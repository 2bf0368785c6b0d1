// Lists the tiles of document_tiles.cuh, for a kernel whose even tiles have kRows rows of kPacked heads.
//
// A block owns an even tile, and goes through the runs of ids that have rows in it. For each run it looks through all
// the ids, of which a thread takes kIdsPerRange at a time. Their range mostly tells without loading them.
#include "attention/problem.cuh"

namespace oajax {

template <typename C>
struct AttentionFindDocuments {
  using Id = typename C::Id;
  using List = DocumentList<C::kRows, C::kPacked>;
  static constexpr int kThreads = C::kThreads;

  struct Run {
    Span queries;
    Span keys;  // from the first with its id to the last
    int key_count;
  };
  using Shared = Run;

  Problem<C> problem;
  int* lists;    // [batch, even tiles]
  int shortest;  // of a document, in queries. It is 1, or so many that no document lies inside an even tile.

  DEVICE void run(Shared& shared) const {
    const int rows = problem.queries * C::kPacked;
    uint32 batch = blockIdx.x;
    const int first_row = take_coordinate<uint32>(batch, ceil_div(rows, C::kRows)) * C::kRows;
    const Span even{first_row, lesser(first_row + C::kRows, rows)};
    const int last_query = (even.end - 1) / C::kPacked;

    DocumentTile* next = (&view_as<List>(lists))[blockIdx.x].tiles;
    auto append = [&](DocumentTile tile) {
      if (threadIdx.x == 0) *next = tile;
      next += tile.exists();
    };
    int covered = even.first;  // The rows before it have their tiles.
    auto append_mixed = [&](int end) { append({{covered, end}, {0, problem.keys}, false}); };
    for (int query = even.first / C::kPacked; query <= last_query;) {
      const Run run = run_around(shared, batch, query);
      query = shortest > 1 ? greater(run.queries.end, last_query) : run.queries.end;
      const Span keys = run.key_count ? run.keys : Span{0, 0};
      if (run.key_count != keys.end - keys.first || run.queries.end - run.queries.first < shortest) continue;

      const Span own{run.queries.first * C::kPacked, run.queries.end * C::kPacked};
      const int first = own.first + round_up(greater(even.first - own.first, 0), C::kRows);
      append_mixed(own.first);
      append({{first, lesser(first + C::kRows, own.end)}, keys, true});
      covered = own.end;
    }
    append_mixed(even.end);
    append({});
  }

  DEVICE Run run_around(Shared& shared, int batch, int query) const {
    const Id id = problem.query_ids[batch][query];
    __syncthreads();
    if (threadIdx.x == 0) shared = {{0, problem.queries}, {problem.keys, 0}, 0};
    __syncthreads();
    for (int first = threadIdx.x * kIdsPerRange; first < greater(problem.queries, problem.keys);
         first += kThreads * kIdsPerRange) {
      const uint32 others = ~matches(id, problem.query_ids, problem.query_ranges, batch, first, problem.queries);
      const uint32 keys = matches(id, problem.key_ids, problem.key_ranges, batch, first, problem.keys);
      const uint32 earlier = others & lowest_bits(query - first), later = others & ~earlier;
      if (earlier) atomicMax(&shared.queries.first, first + 32 - __clz(earlier));
      if (later) atomicMin(&shared.queries.end, first + __ffs(later) - 1);
      if (!keys) continue;
      atomicMin(&shared.keys.first, first + __ffs(keys) - 1);
      atomicMax(&shared.keys.end, first + 32 - __clz(keys));
      atomicAdd(&shared.key_count, __popc(keys));
    }
    __syncthreads();
    return shared;
  }

  static DEVICE uint32 lowest_bits(int count) { return (uint64(1) << clamp(count, 0, 32)) - 1; }

  // A bit for each token from `first` on that has this id.
  static DEVICE uint32 matches(Id id, const Batched<const Id>& ids, const Batched<const Id>& ranges, int batch,
                               int first, int length) {
    static_assert(kIdsPerRange == 32);
    if (first >= length) return 0;
    if (ranges) {
      const IdRange<Id> range = range_of(ranges[batch], {first, first + 1});
      if (!range.meets({id, id})) return 0;
      if (range.low == range.high) return lowest_bits(length - first);
    }
    uint32 bits = 0;
    UNROLL for (int i = 0; i < kIdsPerRange; ++i) bits |= uint32(ids[batch][lesser(first + i, length - 1)] == id) << i;
    return bits & lowest_bits(length - first);
  }
};

}  // namespace oajax
