// dq = scale x the float sums of query_sums.cuh, rounded. A block owns a tile.
#include "attention/hopper/query_sums.cuh"

namespace oajax {

template <typename C>
struct AttentionFinishQuery {
  using T = typename C::Math;
  using Sums = QuerySums<C>;
  static constexpr int kThreads = Sums::kThreads;
  using Shared = Array<WarpStaging<T>, kThreads / kWarpSize>;

  Problem<C> problem;
  const float* query_sums;
  const int* flags;
  Batched<T> dquery;

  DEVICE void run(Shared& staging) const {
    const uint32 tile = gridDim.x - 1 - blockIdx.x;  // The last ones written are still in L2.
    uint32 batch = tile;
    const int row_tile = take_coordinate<uint32>(batch, ceil_div(problem.masking.queries, C::kRows));
    const int query_head = take_coordinate<uint32>(batch, problem.key_heads * C::kGroup);
    const KeyHead<C> head(problem, batch, query_head / C::kGroup);

    typename Sums::Part part{};
    if (flags[tile]) part = Sums::load(query_sums + int64(tile) * Sums::kTileSize);
    part.for_each([&](float& x, int, int) { x *= head.scale; });

    const int group = warp_index() / 4, column = Sums::column_panel(group) * kPanelColumns;
    const Rows<1> rows{row_tile * C::kRows + Sums::row_panel(group) * kGroupRows + warp_index() % 4 * 16, query_head};
    const auto memory = head.template query_rows<C::kHeadDim>(dquery[batch], rows);
    write_rows(staging[warp_index()], part, memory(0, column), memory.stride, head.queries() - rows.first,
               C::kHeadDim - column);
  }
};

}  // namespace oajax
