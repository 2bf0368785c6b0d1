// The RowTerms of every row, with delta = Σ dout out - dlse, and on request their ColumnTerms.
// problem.cuh has the shapes.
//
// kLanes lanes own a row of out. A warp's rows are of one head, as they lie in the results, and the warps of a block
// take adjacent heads, as they lie in out. Blocks go backwards, because what was written last is still in L2.
// The kernel also clears the counters of the one that follows, which saves two launches.
#include "attention/softmax/column_terms.cuh"
#include "attention/softmax/remainders.cuh"

namespace oajax {

template <typename C>
struct AttentionBackwardPreprocess {
  using T = typename C::Result;
  static constexpr int kThreads = C::kThreads, kWarps = kThreads / kWarpSize;
  static constexpr int kLanes = C::kLanes, kWarpRows = kWarpSize / kLanes;
  static constexpr int kRun = 8, kSpan = kLanes * kRun, kRuns = ceil_div(C::kValueDim, kSpan);
  using Low = Remainders<T, C::kValueDim>;
  using Shared = Nothing;

  Problem<C> problem;
  Batched<const T> out, dout;
  Batched<const uint32> remainders;
  Batched<const float> statistics, dlse;
  Batched<float> row_terms, column_terms;
  Batched<const float> units;  // [N, T] in a narrowed problem, whose row_terms are in those
  Batched<float> true_terms;
  int* semaphores = nullptr;
  int64 semaphore_count = 0;
  uint32* tickets = nullptr;

  DEVICE void run(Shared&) const {
    for (int64 at = int64(blockIdx.x) * kThreads + threadIdx.x; at < semaphore_count;
         at += int64(gridDim.x) * kThreads) {
      semaphores[at] = 0;
      if (at == 0) tickets[0] = tickets[1] = 0;
    }
    const uint32 heads = problem.key_heads * C::kGroup, tiles = ceil_div(problem.queries, C::kRows);
    const uint32 warps = tiles * (C::kRows / kWarpRows) * heads;
    uint32 batch = gridDim.x - 1 - blockIdx.x;
    const uint32 warp = take_coordinate(batch, ceil_div(warps, kWarps)) * kWarps + warp_index();
    if (warp >= warps) return;
    // The last tile is filled up with rows whose terms are 0.
    const uint32 place = warp / heads * kWarpRows + lane_index() / kLanes, query_head = warp % heads;
    const uint32 query = lesser<uint32>(place, problem.queries - 1), row = query * heads + query_head;
    const KeyHead<C> head(problem, batch, query_head / C::kGroup);
    const int64 index = head.row_index(query, query_head);
    const auto of_row = view_as<const RowStatistics>(statistics[batch] + 2 * index);

    const bool is_live = int(query) < head.visibility.queries;
    const float unit = units && is_live ? units[batch][int64(query_head) * problem.queries + query] : 0;

    float delta = 0;
    UNROLL for (int run = 0; run < kRuns; ++run) {
      const int column = (run * kLanes + threadIdx.x % kLanes) * kRun;
      if (C::kValueDim % kSpan && column >= C::kValueDim) continue;
      const auto outs = load_columns<kRun, C::kValueDim>(out[batch] + int64(row) * C::kValueDim, column);
      const auto douts = load_columns<kRun, C::kValueDim>(dout[batch] + int64(row) * C::kValueDim, column);
      const uint32* lows = remainders[batch] + int64(row) * Low::kWords + Low::word_of(column);
      UNROLL for (int i = 0; i < kRun; ++i) {
        if constexpr (sizeof(T) == 4) {
          delta += outs[i] * as_multiplied(douts[i], unit);
        } else if (C::kValueDim % kRun == 0 || column + i < C::kValueDim) {
          delta += Low::restore(outs[i], lows[Low::word_of(i)], Low::byte_of(column) + i % 2) * douts[i];
        }
      }
    }
    delta = reduce_lanes<Sum, kLanes>(is_live ? delta : 0);
    if (dlse && !of_row.is_empty()) delta -= dlse[batch][index];
    if (lane_index() % kLanes) return;

    if (true_terms && place == query) view_as<RowTerms>(true_terms[batch] + 4 * index) = {of_row, delta};
    if (units) delta *= inverse_of(unit);
    const float share = units ? unit * inverse_of(head.sizes().unit.largest()) : 0;
    const RowTerms terms = place == query ? RowTerms{of_row, delta, share} : RowTerms{};
    if (place == query) view_as<RowTerms>(row_terms[batch] + 4 * index) = terms;
    if (column_terms) {
      auto* of_head = &view_as<ColumnTerms<C::kRows, C::kIsNarrowed>>(column_terms[batch]) + query_head * tiles;
      of_head[place / C::kRows].set(place % C::kRows, terms, head);
    }
  }

  // dout is rounded as it is for dout vᵀ, from which delta is subtracted.
  static DEVICE float as_multiplied(float dout, float unit) {
    if constexpr (kSame<typename C::Math, f16>) return widen(narrow<f16>(dout * inverse_of(unit))) * unit;
    return kSame<typename C::Math, tf32> ? cut_to_tf32(add_half_unit(dout)) : dout;
  }
};

}  // namespace oajax
