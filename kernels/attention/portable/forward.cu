// out = softmax(logits(q kᵀ)) v, with the row statistics for the backward pass. problem.cuh has the shapes.
//
// A block owns kRows rows of one key head, and streams over the key tiles that they see. Each warp owns
// some of the rows. Values load while q kᵀ runs, and the next keys while p v runs.
//
// Several blocks may split the keys (split_kv.cuh), or the columns of values that are too wide for one. With documents,
// a block takes several tiles of rows in turn (document_tiles.cuh).
#include "attention/portable/tiles.cuh"
#include "attention/schedule/split_kv.cuh"
#include "attention/softmax/results.cuh"

namespace oajax {

template <typename C>
struct AttentionForward {
  using Math = typename C::Math;
  using Tile = Tiles<C>;
  static constexpr int kThreads = Tile::kThreads, kWarpRows = C::kRows / C::kWarps;
  static constexpr uint32 kColumnTiles = ceil_div(C::kValueDim, kWidestAccumulator);
  using Scores = WarpTile<kWarpRows, C::kKeys>;

  union Shared {
    struct {
      typename Tile::Query query;
      typename Tile::Key key;
      typename Tile::Value value;
      typename Tile::Bias bias;
    } in;
    SharedTile<typename C::Out, C::kRows, Tile::kValueDim> out;
  };

  Problem<C> problem;
  Rasterization raster;
  Splits splits;
  Results<C> results;
  const int* documents;  // with kHasDocuments, a DocumentList for each even tile

  DEVICE void run(Shared& shared) const {
    uint32 block = blockIdx.x, flat_head, rank;
    const int first_column = take_coordinate(block, kColumnTiles) * kWidestAccumulator;
    const int split = take_coordinate<uint32>(block, splits.most);
    raster.locate(block, flat_head, rank);
    const KeyHead<C> head(problem, flat_head);
    const int even_tile = raster.tiles - 1 - rank;  // Later rows see more keys.
    if constexpr (C::kHasDocuments) {
      const auto& list =
          (&view_as<const DocumentList<C::kRows, C::kGroup>>(documents))[head.batch * raster.tiles + even_tile];
      for (const DocumentTile* tile = list.tiles; tile->exists(); ++tile) {
        KeyHead<C> within = head;
        within.visibility.template enter<C::kGroup>(*tile);
        attend(shared, within, tile->rows, split, first_column);
        await_tiles();
      }
    } else {
      attend(shared, head, {even_tile * C::kRows, head.queries() * C::kGroup}, split, first_column);
    }
  }

  // To the first kRows of these rows.
  DEVICE void attend(Shared& shared, const KeyHead<C>& head, Span stored, int split, int first_column) const {
    const auto rows = head.rows_from(stored.first);
    const int first = warp_index() * kWarpRows;
    const int split_count = splits.count(head.visibility);
    if (split >= split_count) return;

    KeyWalk<C, C::kRows, C::kKeys, C::kGroup> walk(head, rows, split, split_count);
    auto load_keys = [&] {
      if (walk.done()) return;
      Tile::load_key(shared.in.key, head, walk.first_key());
      Tile::load_bias(shared.in.bias, head, rows, walk.first_key());
    };
    Tile::load_query(shared.in.query, head, rows);
    load_keys();

    WarpTile<kWarpRows, Tile::kValueDim> acc{};
    OnlineSoftmax<Scores, C::kFindsAnchors, kIsExact<typename C::Math>> softmax(head.rate());
    while (!walk.done()) {
      await_tiles();
      const int first_key = walk.first_key();
      Tile::load_value(shared.in.value, head, first_key, first_column);
      const auto pairs =
          pairs_of<Scores, false>(head, rows, first_key, first, walk.is_masked(), !head.visibility.is_one_document);
      Scores scores = dot_rows<Math, kWarpRows>(shared.in.query, first, shared.in.key);
      pairs.to_logits(scores, Tile::template bias_of<false>(shared.in.bias, first));
      await_tiles();
      walk.advance();
      load_keys();
      softmax.absorb(scores, first_key).apply_to(acc);
      pairs.drop(scores);
      scores.scale(results.kGain);
      add_product<Math>(acc, scores, shared.in.value);
    }

    if constexpr (Problem<C>::kIsQuantized) deinterleave(acc);
    const int stored_rows = stored.end - stored.first;
    const WarpRows<C::kGroup> mine{head.rows_from(rows.first + first), stored_rows - first, split};
    acc.scale_rows(results.close(head, softmax, mine, first_column == 0));
    if constexpr (kColumnTiles == 1) {
      results.write_remainders(head, acc, mine);
      Tile::template write<C::kValueDim>(shared.out, acc, stored_rows, results.out_rows(head, rows, split));
    } else {
      results.write_columns(head, acc, mine, first_column);
    }
  }
};

}  // namespace oajax
