// What Hopper's backward kernels for wide heads share. Their registers cannot hold accumulators for all three
// gradients, so each takes some lines of this table. problem.cuh has the shapes.
//
//            a block owns     and streams     and adds
//   dq       q, dout          k, v            dlogits k
//   dk       k, v             q, dout         dlogitsᵀ q
//   dv       k                q, dout         pᵀ dout
//
// A block owns 128 rows or keys, 64 for each consumer warpgroup, and a producer warp loads. Where heads are few,
// several blocks split what is streamed, and each gives a partial gradient (backward_scheduler.cuh).
#pragma once

#include "attention/hopper/bias.cuh"
#include "attention/softmax/softmax_gradient.cuh"
#include "common/hopper/pipeline.cuh"

namespace oajax {

template <typename C>
struct BackwardWide {
  using T = typename C::Math;
  static constexpr int kOwned = 2 * kWarpgroupRows, kStreamed = C::kStreamed, kStages = C::kStages;
  using Scores = WarpTile<16, kStreamed>;

  // On either side, the operand of q kᵀ and the operand of dp = dout vᵀ.
  template <int kCount, int kDpCount = kCount>
  struct Operands {
    SwizzledTile<T, kCount, C::kPaddedDim> of_logits;
    SwizzledTile<T, kDpCount, C::kPaddedValueDim> of_dp;
  };

  Problem<C> problem;
  TmaArray query, key, value, dout;

  DEVICE int first_head_of(uint32 flat_head) const { return int(flat_head % uint32(problem.key_heads)) * C::kGroup; }

  template <typename Tiles>
  DEVICE void load_rows(TileLoader& loader, Tiles& tiles, const KeyHead<C>& head, Rows<1> rows, Barrier& full) const {
    const RowBox box{int(head.batch), rows.first_head, rows.first, {0, head.visibility.queries}};
    loader.load(tiles.of_logits, query, box, full);
    loader.load(tiles.of_dp, dout, box, full);
  }

  template <typename Tiles>
  DEVICE void load_keys(TileLoader& loader, Tiles& tiles, const KeyHead<C>& head, int first_key, Barrier& full,
                        bool with_values = true) const {
    const RowBox box{int(head.batch), head.index, first_key, head.visibility.keys_in_use()};
    loader.load(tiles.of_logits, key, box, full);
    if (with_values) loader.load(tiles.of_dp, value, box, full);
  }

  // For results. No other warp reads these rows.
  template <typename Tiles>
  static DEVICE WarpStaging<T>& staging_in(Tiles& owned) {
    return view_as<WarpStaging<T>>(owned.of_logits.atoms[0][16 * warp_index()]);
  }
};

}  // namespace oajax
