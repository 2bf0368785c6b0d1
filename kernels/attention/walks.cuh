// The order in which a block visits tiles. Hidden tiles are never loaded.
#pragma once

#include "attention/problem.cuh"

namespace oajax {

// The key tiles that some rows can see, in order.
template <typename C, int kKeys>
struct KeyWalk {
  const KeyHead<C>& head;
  IdRange<typename C::Id> ids;
  Span tiles;

  // A `split` of several takes its share of them.
  DEVICE KeyWalk(const KeyHead<C>& head, Span queries, int split = 0, int splits = 1) : head(head) {
    ids = head.visibility.query_ids(queries);
    tiles = tiles_over<kKeys>(head.visibility.keys_seen_by(queries));
    const int share = ceil_div(tiles.end - tiles.first, splits);
    tiles.first += split * share;
    tiles.end = lesser(tiles.end, tiles.first + share);
    skip();
  }

  DEVICE bool done() const { return tiles.first >= tiles.end; }
  DEVICE int first_key() const { return tiles.first * kKeys; }
  DEVICE void advance() {
    ++tiles.first;
    skip();
  }

  DEVICE void skip() {
    tiles.first = head.visibility.skip_unrelated(tiles.first, tiles.end, ids, [&](int tile) {
      return head.visibility.key_ids({tile * kKeys, (tile + 1) * kKeys});
    });
  }
};

// The row tiles that can see some keys, in order.
template <typename C, int kRows, int kKeys>
struct RowWalk {
  const KeyHead<C>& head;
  IdRange<typename C::Id> ids;
  Span tiles;

  DEVICE RowWalk(const KeyHead<C>& head, int first_key) : head(head) {
    const Span keys{first_key, first_key + kKeys}, queries = head.visibility.queries_that_see(keys);
    ids = head.visibility.key_ids(keys);
    tiles =
        queries.first < queries.end ? tiles_over<kRows>({queries.first * C::kGroup, queries.end * C::kGroup}) : Span{};
    skip();
  }

  DEVICE bool done() const { return tiles.first >= tiles.end; }
  DEVICE Rows<C::kGroup> rows() const { return head.rows_from(tiles.first * kRows); }
  DEVICE void advance() {
    ++tiles.first;
    skip();
  }

  DEVICE void skip() {
    tiles.first = head.visibility.skip_unrelated(tiles.first, tiles.end, ids, [&](int tile) {
      return head.visibility.query_ids(head.rows_from(tile * kRows).queries(kRows, head.queries()));
    });
  }
};

}  // namespace oajax
