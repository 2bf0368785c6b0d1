// out = softmax(logits(q kᵀ)) v, with the row statistics for the backward pass. problem.cuh has the shapes.
//
// A block owns kRows rows of one key head, and streams over the key tiles that they see. Each warp owns its
// share of the rows. Values load while q kᵀ runs, and the next keys while p v runs.
//
// When there are too few rows to fill the GPU, `splits` blocks share the keys. Each writes a float result of
// its own, and merge_splits.cu joins them.
#include "attention/remainders.cuh"
#include "attention/tiles.cuh"

namespace oajax {

template <typename C>
struct AttentionForward {
  using Math = typename C::Math;
  using Tile = Tiles<C>;
  static constexpr int kThreads = Tile::kThreads, kWarpRows = C::kRows / C::kWarps;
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
  Schedule schedule;
  uint32 splits = 1;
  Batched<typename C::Out> out;  // [splits, T, N, Hv]
  Batched<float> statistics;     // [splits, K, T G]
  Batched<int> anchors;          // the same
  Batched<uint32> remainders;    // [T, N]

  DEVICE void run(Shared& shared) const {
    uint32 block = blockIdx.x, flat_head, rank;
    const int split = take_coordinate(block, splits);
    schedule.locate(block, flat_head, rank);
    const KeyHead<C> head(problem, flat_head);
    const auto rows = head.rows_from((schedule.tiles - 1 - rank) * C::kRows);  // Later rows see more keys.
    const int first = warp_index() * kWarpRows;

    KeyWalk<C, C::kRows, C::kKeys, C::kGroup> walk(head, rows, split, splits);
    auto load_keys = [&] {
      if (walk.done()) return;
      Tile::load_key(shared.in.key, head, walk.first_key());
      Tile::load_bias(shared.in.bias, head, rows, walk.first_key());
    };
    Tile::load_query(shared.in.query, head, rows);
    load_keys();

    WarpTile<kWarpRows, Tile::kValueDim> sums{};
    OnlineSoftmax<Scores, C::kFindsAnchors> softmax(head.rate());
    while (!walk.done()) {
      await_tiles();
      const int first_key = walk.first_key();
      Tile::load_value(shared.in.value, head, first_key);
      const auto pairs = pairs_of<Scores, false>(head, rows, first_key, first, walk.is_masked());
      Scores scores = dot_rows<Math, kWarpRows>(shared.in.query, first, shared.in.key);
      pairs.to_logits(scores, Tile::template bias_of<false>(shared.in.bias, first));
      await_tiles();
      walk.advance();
      load_keys();
      softmax.absorb(scores, first_key).apply_to(sums);
      pairs.drop(scores);
      add_product<Math>(sums, scores, shared.in.value);
    }

    const int stored_rows = rows.count_before(head.queries());
    const int64 earlier_rows = split * (int64(problem.key_heads) * head.queries() * C::kGroup);
    typename Scores::PerRow normalizers;
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      const int row = first + Scores::row_of(slot);
      const FinishedRow finished = softmax.finish(slot, split == 0 ? head.sink(rows.head(row)) : nullptr);
      normalizers[slot] = finished.normalizer * problem.dropout_scale;
      if (row >= stored_rows || lane_index() % 4) continue;
      const int64 index = earlier_rows + head.row_index(rows.first + row);
      view_as<RowStatistics>(statistics[head.batch] + 2 * index) = finished.statistics;
      if (anchors) anchors[head.batch][index] = finished.anchor;
    }
    sums.scale_rows(normalizers);
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      using Low = Remainders<typename C::Out, C::kValueDim>;
      if (const int row = first + Scores::row_of(slot); remainders && row < stored_rows) {
        Low::store(head.template query_rows<Low::kWords>(remainders[head.batch], rows)(row), sums, slot);
      }
    }
    Tile::template write<C::kValueDim>(
        shared.out, sums, stored_rows,
        head.template query_rows<C::kValueDim>(out[head.batch] + earlier_rows * C::kValueDim, rows));
  }
};

}  // namespace oajax
