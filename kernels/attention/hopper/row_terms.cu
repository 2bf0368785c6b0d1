// The RowTerms of every row, with delta = Σ dout out - dlse. problem.cuh has the shapes.
//
// Eight lanes own a row of out, which they take in memory order.
#include "attention/problem.cuh"

namespace oajax {

template <typename C>
struct AttentionRowTerms {
  using T = typename C::Math;
  static constexpr int kThreads = C::kThreads, kLanes = 8, kRun = 8;
  using Shared = Nothing;

  Problem<C> problem;
  Batched<const T> out, dout;
  Batched<const float> statistics, dlse;
  Batched<float> row_terms;
  uint64 rows;

  DEVICE void run(Shared&) const {
    const uint64 mine = (uint64(blockIdx.x) * kThreads + threadIdx.x) / kLanes, heads = problem.key_heads * C::kGroup;
    uint64 batch = lesser(mine, rows - 1);
    const int query_head = take_coordinate(batch, heads),
              query = take_coordinate<uint64>(batch, problem.masking.queries);
    const KeyHead<C> head(problem, batch, query_head / C::kGroup);
    const int64 offset = (query * heads + query_head) * C::kValueDim, index = head.row_index(query, query_head);
    const auto of_row = view_as<const RowStatistics>(statistics[batch] + 2 * index);

    float delta = 0;
    UNROLL for (int first = 0; first < C::kValueDim; first += kLanes * kRun) {
      const int column = first + threadIdx.x % kLanes * kRun;
      const auto a = load_columns<kRun, C::kValueDim>(out[batch] + offset, column);
      const auto b = load_columns<kRun, C::kValueDim>(dout[batch] + offset, column);
      UNROLL for (int i = 0; i < kRun; ++i) delta += a[i] * b[i];
    }
    delta = reduce_lanes<Sum, kLanes>(query < head.visibility.queries ? delta : 0);
    if (dlse && !of_row.is_empty()) delta -= dlse[batch][index];
    if (mine < rows && threadIdx.x % kLanes == 0) view_as<RowTerms>(row_terms[batch] + 4 * index) = {of_row, delta, 0};
  }
};

}  // namespace oajax
