// dq = scale x the accumulator of dq_accumulator.cuh, centred and rounded. problem.cuh has the shapes.
//
// A block owns a tile of it, and each warp 16 of its rows. Blocks go backwards, because what was written last is
// still in L2.
#include "attention/portable/dq_accumulator.cuh"
#include "attention/softmax/centring.cuh"

namespace oajax {

template <typename C>
struct AttentionBackwardPostprocess {
  using Dq = DqAccumulator<C>;
  using Strip = WarpTile<16, Tiles<C>::kDim>;
  using Shared = SharedTile<typename C::Result, C::kRows, Tiles<C>::kDim>;
  static constexpr int kThreads = Dq::kDown * kWarpSize;

  Problem<C> problem;
  const float* dq_accumulator;
  const int* semaphores;
  uint32 key_splits = 1;
  Batched<const float> row_terms;
  Centring<C> centring;
  Batched<typename C::DqPartial> dquery;  // [key_splits, T, N, H]

  DEVICE void run(Shared& staging) const {
    const uint32 tile = gridDim.x - 1 - blockIdx.x;
    uint32 flat_head = tile;
    const int row_tile = take_coordinate<uint32>(flat_head, ceil_div(problem.queries * C::kPacked, C::kRows));
    const int key_split = take_coordinate(flat_head, key_splits);
    const auto head = KeyHead<C>::template for_pack<C::kPacked>(problem, flat_head);
    const Rows<C::kPacked> rows{row_tile * C::kRows, head.visibility.heads.first};

    Strip strip{};
    typename Strip::PerRow row_sums{};
    if (semaphores[tile]) {
      const Dq& acc = (&view_as<const Dq>(dq_accumulator))[tile];
      Strip::for_each_place([&](Place at) { strip[at] = acc.fragments[warp_index()][at.n][at.i][lane_index()]; });
      UNROLL for (const auto& of_slice : acc.row_sums) {
        UNROLL for (int slot = 0; slot < 2; ++slot) row_sums[slot] += of_slice[16 * warp_index() + Strip::row_of(slot)];
      }
    }
    const RowTerms* terms = &view_as<const RowTerms>(row_terms[head.batch]);
    centring.finish(strip, row_sums, head, terms, rows, 16 * warp_index(), key_split);
    const auto memory = head.template query_rows<C::kHeadDim>(dquery[head.batch], rows, key_split);
    Tiles<C>::template write<C::kHeadDim, kThreads>(staging, strip, rows.count_before(head.queries()), memory);
  }
};

}  // namespace oajax
