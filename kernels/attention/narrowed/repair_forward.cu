// Redoes in TF32 the rows that the narrowed forward pass may have got wrong (sizes.cuh). problem.cuh has the shapes.
//
// A block owns kRows rows, as in portable/forward.cu. It replaces a row if its query does not fit, or if the keys that
// have any weight in it include a misfit, or have values of too wide a range. A key that is hidden, by whatever means,
// therefore changes none of the row's bits.
#include "attention/portable/tiles.cuh"
#include "attention/softmax/results.cuh"

namespace oajax {

template <typename C>
struct AttentionRepairForward {
  using Tile = Tiles<C>;
  static constexpr int kThreads = Tile::kThreads;
  using Scores = WarpTile<16, C::kKeys>;

  struct Shared {
    typename Tile::Query query;
    typename Tile::Key key;
    typename Tile::Value value;
    typename Tile::Bias bias;
  };

  Problem<C> problem;
  Rasterization raster;
  Batched<const float> query_sizes, key_sizes, value_sizes;  // from narrow.cu
  Results<C> results;

  DEVICE void run(Shared& shared) const {
    uint32 flat_head, rank;
    raster.locate(blockIdx.x, flat_head, rank);
    const KeyHead<C> head(problem, flat_head);
    if (!head.sizes().may_spoil_outputs()) return;
    const auto rows = head.rows_from((raster.tiles - 1 - rank) * C::kRows);  // Later rows see more keys.
    const int first = 16 * warp_index(), live = rows.count_before(head.visibility.queries);

    RowStatistics narrowed[2] = {RowStatistics::empty(), RowStatistics::empty()};
    SizeRange seen[2] = {};
    UNROLL for (int slot = 0; slot < 2; ++slot) {
      const int row = first + Scores::row_of(slot);
      if (row >= live) continue;
      narrowed[slot] = view_as<RowStatistics>(results.statistics[head.batch] + 2 * head.row_index(rows.first + row));
      const float size = query_sizes[head.batch][int64(rows.head(row)) * head.queries() + rows.query(row)];
      if (size == kInfinity) seen[slot].include(size);
    }

    WarpTile<16, Tile::kValueDim> acc{};
    OnlineSoftmax<Scores, C::kFindsAnchors, kIsExact<typename C::Math>> softmax(head.rate());
    Tile::load_query(shared.query, head, rows);
    for (KeyWalk<C, C::kRows, C::kKeys, C::kGroup> walk(head, rows); !walk.done(); walk.advance()) {
      const int first_key = walk.first_key();
      __syncthreads();
      Tile::load_key(shared.key, head, first_key);
      Tile::load_bias(shared.bias, head, rows, first_key);
      await_tiles();
      Tile::load_value(shared.value, head, first_key);
      const auto pairs = pairs_of<Scores, false>(head, rows, first_key, first, walk.is_masked());
      Scores scores = logit_dots<16, false>(head, shared.query, first, shared.key), as_zeros{};
      pairs.to_logits(scores, Tile::template bias_of<false>(shared.bias, first));
      pairs.to_logits(as_zeros, Tile::template bias_of<false>(shared.bias, first));
      note_sizes(seen, head, first_key, narrowed, scores, as_zeros);
      softmax.absorb(scores, first_key).apply_to(acc);
      pairs.drop(scores);
      await_tiles();
      add_product<typename C::Math>(acc, scores, shared.value);
    }
    wait_copies();

    const uint32 spoilt = seen[0].across_lanes<4>().is_wide() | seen[1].across_lanes<4>().is_wide() << 1;
    const WarpRows<C::kGroup> mine{head.rows_from(rows.first + first), live - first, 0, spoilt};
    acc.scale_rows(results.close(head, softmax, mine));
    results.write_columns(head, acc, mine, 0);
  }

  // A key that does not fit had the logit of a key of zeros, and must have no weight with either logit.
  DEVICE void note_sizes(SizeRange (&seen)[2], const KeyHead<C>& head, int first_key,
                         const RowStatistics (&narrowed)[2], const Scores& logits, const Scores& as_zeros) const {
    Scores::for_each_place([&](Place place) {
      const int64 index = int64(head.index) * head.keys() + lesser(first_key + place.column(), head.keys() - 1);
      const bool is_misfit = key_sizes[head.batch][index] == kInfinity;
      const float size = is_misfit ? kInfinity : value_sizes[head.batch][index];
      const float logit = is_misfit ? max_or_nan(logits[place], as_zeros[place]) : logits[place];
      if (narrowed[place.slot()].probability(logit, head.rate()) != 0) seen[place.slot()].include(size);
    });
  }
};

}  // namespace oajax
