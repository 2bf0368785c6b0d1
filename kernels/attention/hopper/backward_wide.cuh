// What Hopper's backward kernels for wide heads share. Their registers cannot hold the sums of all three gradients, so
// each takes a part of this table. problem.cuh has the shapes.
//
//            a block owns     and streams     and adds
//   dq       q, dout          k, v            dlogits k
//   dk       k, v             q, dout         dlogitsᵀ q
//   dv       k                q, dout         pᵀ dout
//
// A block owns 128 rows or keys, 64 for each consumer warpgroup, and a producer warp loads. Where heads are few,
// several blocks share what is streamed, and each gives a partial gradient (backward_scheduler.cuh).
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

  // On either side, the factor of the logits and the factor of dout vᵀ.
  template <int kCount, int kOuterCount = kCount>
  struct Factors {
    SwizzledTile<T, kCount, C::kPaddedDim> logit;
    SwizzledTile<T, kOuterCount, C::kPaddedValueDim> outer;
  };

  Problem<C> problem;
  TmaArray query, key, value, dout;

  DEVICE int first_head_of(uint32 flat_head) const { return int(flat_head % uint32(problem.key_heads)) * C::kGroup; }

  template <typename Tiles>
  DEVICE void load_rows(TileLoader& loader, Tiles& tiles, const KeyHead<C>& head, Rows<1> rows, Barrier& full) const {
    const RowBox box{int(head.batch), rows.first_head, rows.first, {0, head.visibility.queries}};
    loader.load(tiles.logit, query, box, full);
    loader.load(tiles.outer, dout, box, full);
  }

  template <typename Tiles>
  DEVICE void load_keys(TileLoader& loader, Tiles& tiles, const KeyHead<C>& head, int first_key, Barrier& full,
                        bool with_values = true) const {
    const RowBox box{int(head.batch), head.index, first_key, head.visibility.keys_in_use()};
    loader.load(tiles.logit, key, box, full);
    if (with_values) loader.load(tiles.outer, value, box, full);
  }

  // For results. No other warp reads these rows.
  template <typename Tiles>
  static DEVICE WarpStaging<T>& staging_in(Tiles& owned) {
    return view_as<WarpStaging<T>>(owned.logit.atoms[0][16 * warp_index()]);
  }
};

}  // namespace oajax
