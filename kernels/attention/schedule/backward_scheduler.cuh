// The order of the backward pass: who takes which key tile, and in which order they add to a tile of dq.
//
// A chain is a run of key tiles that add to the same accumulator of dq, in the order of their tickets. A block thus
// waits only for blocks that are already running, however few are resident. What is left to choose is an order in which
// it seldom has to:
//
// - Falling: a chain's last key tile goes first, and each walks its rows downwards from the diagonal. A key tile
//   reaches a row tile some steps after its predecessor, even if both start at once, and one head at a time
//   is in L2. But under a causal mask the longest tiles come last, and would leave most of the GPU idle at the end.
// - Rising: the first key tile goes first, and all walk upwards from the last row. The longest go first, but each
//   must start after its predecessor, so a wave of chains is interleaved to space their tickets.
//
// Causal problems fall through all chains but the last wave, which rises.
//
// Usually a chain is a whole head. Where heads are few, each is split along its rows, which gives more blocks work, and
// along its keys, which makes chains shorter. A split of rows gives a partial of dk and dv, and a split of keys a
// partial of dq. A later launch adds the partials.
#pragma once

#include "attention/problem.cuh"

namespace oajax {

constexpr int kAllTiles = 1 << 30;

struct Chain {
  int direction = -1;  // +1 if its key tiles rise
  Span row_tiles = {0, kAllTiles}, key_tiles = {0, kAllTiles};
};

// A head here is a pack of the query heads whose rows share tiles. Packs are numbered through the whole batch.
struct KeyTile {
  uint32 flat_head, flat_split;  // flat_split = flat_head x key_splits + the split of keys
  int index;
  Chain chain;
};

struct BackwardScheduler {
  uint32 chains, tiles, wave;  // `tiles` of keys in each chain
  bool may_fall = false;
  uint32 row_splits = 1, key_splits = 1;
  int rows_of_split = kAllTiles;  // in tiles

  DEVICE uint32 tickets() const { return chains * tiles; }
  DEVICE uint32 flat_splits() const { return chains / row_splits; }
  DEVICE int row_split_of(int row_tile) const { return row_splits == 1 ? 0 : row_tile / rows_of_split; }

  // The last split of keys may have tiles past the last key.
  DEVICE KeyTile locate(uint32 ticket) const {
    uint32 number = ticket / tiles, tile = tiles - 1 - ticket % tiles;
    if (const uint32 falling = falling_chains(); number >= falling) {
      Rasterization{chains - falling, tiles, wave}.locate(ticket - falling * tiles, number, tile);
      number += falling;
    }
    const int row_split = take_coordinate(number, row_splits);
    const Chain own = chain(number, row_split);
    return {number / key_splits, number, own.key_tiles.first + int(tile), own};
  }

  DEVICE Chain chain(uint32 flat_split, int row_split) const {
    Chain found{flat_split * row_splits + row_split < falling_chains() ? -1 : +1};
    const int key_split = flat_split % key_splits;
    if (row_splits > 1) found.row_tiles = {row_split * rows_of_split, (row_split + 1) * rows_of_split};
    if (key_splits > 1) found.key_tiles = {key_split * int(tiles), (key_split + 1) * int(tiles)};
    return found;
  }

  // Some keys of one partial of dk or dv, in an array [S, packs, row_splits, kWidth].
  template <int kWidth, typename T>
  DEVICE RowsInMemory<T, kWidth> partial_keys(T* array, int packs, int pack, int row_tile, int first_key) const {
    const int stride = packs * row_splits * kWidth;
    return {array + (pack * row_splits + row_split_of(row_tile)) * kWidth + int64(first_key) * stride, stride};
  }

 private:
  DEVICE uint32 falling_chains() const { return may_fall ? chains - lesser(chains, wave) : 0; }
};

// Which key tiles of a chain add to which row tiles. Used by a whole warp. -1 stands for no tile.
// The rows are those of the kPacked heads of `head.visibility`.
template <typename C, int kRows, int kKeys, int kPacked = 1>
struct Contributions {
  const KeyHead<C>& head;
  Chain chain;

  DEVICE Rows<kPacked> rows_of(int row_tile) const { return {row_tile * kRows, head.visibility.heads.first}; }

  DEVICE Span row_tiles(int key_tile) const {
    const Span queries = head.visibility.queries_that_see(keys_of(key_tile));
    if (queries.first >= queries.end) return {0, 0};
    return overlap(tiles_over<kRows>({queries.first * kPacked, queries.end * kPacked}), chain.row_tiles);
  }

  // Against the direction of the key tiles.
  DEVICE int next_row_tile(int key_tile, Span within, int from) const {
    const Span keys = keys_of(key_tile);
    const auto ids = head.visibility.key_ids(keys);
    return next_visible(within, from, [&](int tile) {
      return head.visibility.may_see(queries_of(tile), head.visibility.query_ids(queries_of(tile)), keys, ids);
    });
  }

  DEVICE int key_tile_before(int row_tile, int from) const {
    const Span queries = queries_of(row_tile);
    const auto ids = head.visibility.query_ids(queries);
    return next_visible(key_tiles(row_tile), from, [&](int tile) {
      return head.visibility.may_see(queries, ids, keys_of(tile), head.visibility.key_ids(keys_of(tile)));
    });
  }

  DEVICE int last_key_tile(int row_tile) const { return key_tile_before(row_tile, beyond(key_tiles(row_tile))); }

  DEVICE int beyond(Span tiles) const { return chain.direction > 0 ? tiles.end : tiles.first - 1; }

 private:
  static DEVICE Span overlap(Span a, Span b) { return {greater(a.first, b.first), lesser(a.end, b.end)}; }
  static DEVICE Span keys_of(int key_tile) { return {key_tile * kKeys, (key_tile + 1) * kKeys}; }
  DEVICE Span queries_of(int row_tile) const { return rows_of(row_tile).queries(kRows, head.queries()); }

  DEVICE Span key_tiles(int row_tile) const {
    return overlap(tiles_over<kKeys>(head.visibility.keys_seen_by(queries_of(row_tile))), chain.key_tiles);
  }

  template <typename MaySee>
  DEVICE int next_visible(Span within, int from, MaySee may_see) const {
    const int left = chain.direction > 0 ? from - within.first : within.end - 1 - from;
    auto after = [&](int skipped) { return from - (skipped + 1) * chain.direction; };
    const int skipped = head.visibility.skip_hidden(left, [&](int n) { return may_see(after(n)); });
    return skipped < left ? after(skipped) : -1;
  }
};

// The row tiles of a chain that see one of its key tiles.
template <typename C, int kRows, int kKeys, int kPacked = 1>
struct RowWalk {
  Contributions<C, kRows, kKeys, kPacked> contributions;
  int key_tile;
  Span tiles;
  int tile;

  DEVICE RowWalk(const KeyHead<C>& head, int key_tile, Chain chain = {})
      : contributions{head, chain},
        key_tile(key_tile),
        tiles(contributions.row_tiles(key_tile)),
        tile(contributions.beyond(tiles)) {
    advance();
  }

  DEVICE bool done() const { return tile < 0; }
  DEVICE Rows<kPacked> rows() const { return contributions.rows_of(tile); }
  DEVICE void advance() { tile = contributions.next_row_tile(key_tile, tiles, tile); }

  // The key tile that adds to the current row tile just before this one.
  DEVICE int predecessor() const { return contributions.key_tile_before(tile, key_tile); }
};

}  // namespace oajax
