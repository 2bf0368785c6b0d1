// The order of Hopper's backward pass: who takes which key tile, and in which order they add to a tile of dq.
//
// Key tiles add in the order of their tickets. A block thus waits only for blocks that are already running,
// however few are resident. What is left to choose is an order in which it seldom has to:
//
// - Falling: a head's last key tile goes first, and each walks its rows downwards from the diagonal. A key tile
//   reaches a row tile some steps after its predecessor, even if both start at once, and one head at a time
//   is in L2. But under a causal mask the longest tiles come last, and would leave most of the GPU idle at the end.
// - Rising: the first key tile goes first, and all walk upwards from the last row. The longest go first, but each
//   must start after its predecessor, so a wave of heads is interleaved to space their tickets.
//
// Causal problems fall through all heads but the last wave, which rises.
#pragma once

#include "attention/problem.cuh"

namespace oajax {

struct KeyTile {
  uint32 flat_head;
  int index, direction;  // +1 if the head's key tiles rise
};

struct BackwardOrder {
  uint32 heads, tiles, wave;
  bool may_fall;

  DEVICE int direction(uint32 flat_head) const { return flat_head < falling_heads() ? -1 : +1; }

  DEVICE KeyTile locate(uint32 ticket) const {
    const uint32 falling = falling_heads();
    if (ticket < falling * tiles) return {ticket / tiles, int(tiles - 1 - ticket % tiles), -1};
    uint32 head, tile;
    Schedule{heads - falling, tiles, wave}.locate(ticket - falling * tiles, head, tile);
    return {falling + head, int(tile), +1};
  }

 private:
  DEVICE uint32 falling_heads() const { return may_fall ? heads - lesser(heads, wave) : 0; }
};

// Which key tiles of a head add to which row tiles. Used by a whole warp. -1 stands for no tile.
template <typename C, int kRows, int kKeys>
struct Contributions {
  const KeyHead<C>& head;
  int direction;

  DEVICE Span row_tiles(int key_tile) const {
    return tiles_over<kRows>(head.visibility.queries_that_see(span<kKeys>(key_tile)));
  }

  // Against the direction of the key tiles.
  DEVICE int next_row_tile(int key_tile, Span within, int from) const {
    const Span keys = span<kKeys>(key_tile);
    const auto ids = head.visibility.key_ids(keys);
    return next_visible(within, from, [&](int tile) {
      return head.visibility.may_see(span<kRows>(tile), head.visibility.query_ids(span<kRows>(tile)), keys, ids);
    });
  }

  DEVICE int key_tile_before(int row_tile, int from) const {
    const Span queries = span<kRows>(row_tile);
    const auto ids = head.visibility.query_ids(queries);
    return next_visible(key_tiles(row_tile), from, [&](int tile) {
      return head.visibility.may_see(queries, ids, span<kKeys>(tile), head.visibility.key_ids(span<kKeys>(tile)));
    });
  }

  DEVICE int last_key_tile(int row_tile) const { return key_tile_before(row_tile, beyond(key_tiles(row_tile))); }

  DEVICE int beyond(Span tiles) const { return direction > 0 ? tiles.end : tiles.first - 1; }

 private:
  template <int kSize>
  static DEVICE Span span(int tile) {
    return {tile * kSize, (tile + 1) * kSize};
  }

  DEVICE Span key_tiles(int row_tile) const {
    return tiles_over<kKeys>(head.visibility.keys_seen_by(span<kRows>(row_tile)));
  }

  template <typename MaySee>
  DEVICE int next_visible(Span within, int from, MaySee may_see) const {
    const int left = direction > 0 ? from - within.first : within.end - 1 - from;
    auto after = [&](int skipped) { return from - (skipped + 1) * direction; };
    const int skipped = head.visibility.skip_hidden(0, left, [&](int n) { return may_see(after(n)); });
    return skipped < left ? after(skipped) : -1;
  }
};

// The row tiles that see a key tile.
template <typename C, int kRows, int kKeys>
struct OrderedRowWalk {
  Contributions<C, kRows, kKeys> contributions;
  int key_tile;
  Span tiles;
  int tile;  // -1 when done

  DEVICE OrderedRowWalk(const KeyHead<C>& head, KeyTile keys)
      : contributions{head, keys.direction},
        key_tile(keys.index),
        tiles(contributions.row_tiles(key_tile)),
        tile(contributions.beyond(tiles)) {
    advance();
  }

  DEVICE void advance() { tile = contributions.next_row_tile(key_tile, tiles, tile); }

  // The key tile that adds to the current row tile just before this one.
  DEVICE int predecessor() const { return contributions.key_tile_before(tile, key_tile); }
};

}  // namespace oajax
