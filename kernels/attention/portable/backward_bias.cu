// dbias = Σ dlogits, over the axes along which the bias is shared. problem.cuh has the shapes.
//
// A block owns one tile of the bias and visits, in a fixed order, every batch element, head and tile that
// reads it. The gradient is thus never expanded. `splits` blocks divide a long visit. The result is [own batch,
// partials, own N, own T, own S], with a partial for each split and each of the tile's places along a shared T or S.
#include "attention/portable/tiles.cuh"
#include "attention/softmax/softmax_gradient.cuh"

namespace oajax {

// An axis is either the bias's own, with `shared` 1, or shared, with `own` 1.
struct BiasAxis {
  uint64 own, shared;
};

template <typename C>
struct AttentionBackwardBias {
  using Math = typename C::Math;
  using T = Storage<Math>;
  using Tile = Tiles<C>;
  static constexpr int kThreads = Tile::kThreads, kWarpRows = C::kRows / C::kWarps;
  using Scores = WarpTile<kWarpRows, C::kKeys>;
  using Shared = typename Tile::OneOfEach;

  Problem<C> problem;
  Batched<const T> dout;
  Batched<const float> row_terms;
  typename C::Out* partials;
  IndexMap to_batch;  // from own batch x shared_batches + shared batch
  uint64 shared_batches;
  uint32 splits;
  BiasAxis heads, row_tiles, key_tiles;
  bool shares_queries, shares_keys;

  DEVICE void run(Shared& shared) const {
    uint64 own_batch = blockIdx.x;
    const int own_key_tile = take_coordinate(own_batch, key_tiles.own);
    const int own_row_tile = take_coordinate(own_batch, row_tiles.own);
    const int own_head = take_coordinate(own_batch, heads.own);
    const uint32 split = take_coordinate<uint64>(own_batch, splits);

    Scores acc{};
    const uint64 visits = shared_batches * heads.shared * row_tiles.shared * key_tiles.shared;
    for (uint64 visit = split; visit < visits; visit += splits) {
      uint64 shared_batch = visit;
      const int key_tile = own_key_tile + (shares_keys ? take_coordinate(shared_batch, key_tiles.shared) : 0);
      const int row_tile = own_row_tile + (shares_queries ? take_coordinate(shared_batch, row_tiles.shared) : 0);
      const int query_head = own_head + take_coordinate(shared_batch, heads.shared);
      const auto head =
          KeyHead<C>::for_query_head(problem, to_batch(own_batch * shared_batches + shared_batch), query_head);
      add_tile(acc, shared, head, {row_tile * C::kRows, query_head}, key_tile * C::kKeys);
    }

    const int queries = shares_queries ? 1 : problem.queries, keys = shares_keys ? 1 : problem.keys;
    acc.for_each([&](float sum, int slot, int column) {
      const int row = warp_index() * kWarpRows + Scores::row_of(slot);
      int64 partial = own_batch * splits + split;
      if (shares_queries) partial = partial * C::kRows + row;
      if (shares_keys) partial = partial * C::kKeys + column;
      const int query = shares_queries ? 0 : own_row_tile * C::kRows + row;
      const int key = shares_keys ? 0 : own_key_tile * C::kKeys + column;
      if (query < queries && key < keys) {
        partials[((partial * heads.own + own_head) * queries + query) * keys + key] = narrow<typename C::Out>(sum);
      }
    });
  }

  DEVICE void add_tile(Scores& acc, Shared& shared, const KeyHead<C>& head, Rows<1> rows, int first_key) const {
    const Span queries = rows.queries(C::kRows, head.queries()), keys{first_key, first_key + C::kKeys};
    const Span seen = head.visibility.keys_seen_by(queries);
    if (seen.first >= keys.end || seen.end <= keys.first) return;
    if (!head.visibility.may_see(queries, head.visibility.query_ids(queries), keys, head.visibility.key_ids(keys)))
      return;

    __syncthreads();
    Tile::load_query(shared.query, head, rows);
    Tile::load_output(shared.dout, head, rows, dout);
    Tile::load_key(shared.key, head, first_key);
    Tile::load_value(shared.value, head, first_key);
    Tile::load_bias(shared.bias, head, rows, first_key);
    const int first = warp_index() * kWarpRows;
    RowTerms terms[Scores::kSlots];
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      const int query = rows.query(first + Scores::row_of(slot));
      const int64 index = head.row_index(query, rows.first_head);
      terms[slot] = {};
      if (query < head.visibility.queries) terms[slot] = view_as<const RowTerms>(row_terms[head.batch] + 4 * index);
    }
    await_tiles();

    const auto gradient = softmax_gradient<Scores>(head, [&](Place place) { return terms[place.slot()]; });
    const auto pairs = Tile::template pairs<Scores, false>(head, rows, first_key, first);
    Scores scores = logit_dots<kWarpRows, false>(head, shared.query, first, shared.key);
    pairs.cap_and_bias(scores, Tile::template bias_of<false>(shared.bias, first));
    if constexpr (!C::ScoreFn::kHasSlope) pairs.score_and_hide(scores);
    Scores dlogits = dot_rows<Math, kWarpRows>(shared.dout, first, shared.value);
    gradient.subtract_delta(dlogits, pairs);
    // The bias comes after the soft cap, so its gradient has only the slope of score_fn.
    if constexpr (C::ScoreFn::kHasSlope) pairs.score_and_hide(scores, &dlogits);
    gradient.to_weights(scores);
    gradient.to_dlogits(dlogits, scores);
    acc.zip(dlogits, [](float& sum, float term, int, int) { sum += term; });
  }
};

}  // namespace oajax
