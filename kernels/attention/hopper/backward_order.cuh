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

  DEVICE KeyTile locate(uint32 ticket) const {
    const uint32 falling = may_fall ? heads - lesser(heads, wave) : 0;
    if (ticket < falling * tiles) return {ticket / tiles, int(tiles - 1 - ticket % tiles), -1};
    uint32 head, tile;
    Schedule{heads - falling, tiles, wave}.locate(ticket - falling * tiles, head, tile);
    return {falling + head, int(tile), +1};
  }
};

// The row tiles that see a key tile, against the direction of the key tiles. Used by a whole warp.
template <typename C, int kRows, int kKeys>
struct OrderedRowWalk {
  const KeyHead<C>& head;
  KeyTile keys;
  Span tiles;
  int tile;  // -1 when done

  DEVICE OrderedRowWalk(const KeyHead<C>& head, KeyTile keys) : head(head), keys(keys) {
    tiles = tiles_over<kRows>(head.visibility.queries_that_see(span<kKeys>(keys.index)));
    tile = keys.direction > 0 ? tiles.end : tiles.first - 1;
    advance();
  }

  DEVICE void advance() {
    tile = next_related(tiles, tile, head.visibility.key_ids(span<kKeys>(keys.index)),
                        [&](int rows) { return head.visibility.query_ids(span<kRows>(rows)); });
  }

  // The key tile that adds to the current row tile just before this one, or -1.
  DEVICE int predecessor() const {
    const Span rows = span<kRows>(tile);
    return next_related(tiles_over<kKeys>(head.visibility.keys_seen_by(rows)), keys.index,
                        head.visibility.query_ids(rows),
                        [&](int other) { return head.visibility.key_ids(span<kKeys>(other)); });
  }

 private:
  template <int kSize>
  static DEVICE Span span(int tile) {
    return {tile * kSize, (tile + 1) * kSize};
  }

  template <typename IdsOf>
  DEVICE int next_related(Span within, int from, IdRange<typename C::Id> own, IdsOf ids_of) const {
    const int left = keys.direction > 0 ? from - within.first : within.end - 1 - from;
    auto after = [&](int skipped) { return from - (skipped + 1) * keys.direction; };
    const int skipped = head.visibility.skip_unrelated(0, left, own, [&](int n) { return ids_of(after(n)); });
    return skipped < left ? after(skipped) : -1;
  }
};

}  // namespace oajax
