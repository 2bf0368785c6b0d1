// The order in which a block that owns rows visits key tiles. Hidden tiles are never loaded.
// backward_scheduler.cuh has the walk of a block that owns keys.
#pragma once

#include "attention/problem.cuh"

namespace oajax {

// The key tiles that some rows can see. Used by a whole warp.
//
// Ids and masks take loads to ask about. So each lane asks about one tile, and the answers serve the next 32 tiles.
template <typename C, int kRows, int kKeys, int kPacked>
struct KeyWalk {
  // Scores such as ALiBi's grow towards the diagonal. Starting there, a row's shift need not rise in every tile.
  static constexpr bool kFalls = C::ScoreFn::kExists;

  const KeyHead<C>& head;
  Rows<kPacked> rows;
  Span tiles;           // the steps that are left
  int origin, stride;   // Step t visits key tile origin + t stride.
  int window;           // the first of the 32 steps that have answers
  uint32 seen, masked;  // a bit for each

  // Splits take the tiles in turn, so they are equally long wherever a mask leaves keys visible.
  DEVICE KeyWalk(const KeyHead<C>& head, Rows<kPacked> rows, int split = 0, int splits = 1) : head(head), rows(rows) {
    const Span seen_keys = head.visibility.keys_seen_by(queries());
    const int start = head.visibility.first_key;
    const Span all = tiles_over<kKeys>({greater(seen_keys.first - start, 0), seen_keys.end - start});
    tiles = {0, ceil_div(all.end - all.first - split, splits)};
    origin = kFalls ? all.end - 1 - split : all.first + split;
    stride = kFalls ? -splits : splits;
    window = -kWarpSize;
    seen = 0;
    skip();
  }

  DEVICE bool done() const { return tiles.first >= tiles.end; }
  DEVICE int first_key() const { return first_key_of(tiles.first); }
  DEVICE bool is_masked() const {
    return head.visibility.may_skip() ? masked >> (tiles.first - window) & 1 : has_hidden_pair(tiles.first);
  }
  DEVICE void advance() {
    ++tiles.first;
    seen &= seen - 1;
    skip();
  }

 private:
  DEVICE int first_key_of(int tile) const { return head.visibility.first_key + (origin + tile * stride) * kKeys; }
  DEVICE Span queries() const { return rows.queries(kRows, head.visibility.end_query); }
  DEVICE bool has_hidden_pair(int tile) const {
    return head.template is_masked<kRows, kKeys, false>(rows, first_key_of(tile));
  }

  DEVICE void skip() {
    const auto& visibility = head.visibility;
    if (!visibility.may_skip()) return;
    while (!seen && window + kWarpSize < tiles.end) {
      window += kWarpSize;
      const int mine = window + lane_index();
      const Span keys{first_key_of(mine), first_key_of(mine) + kKeys};
      const bool is_seen = mine < tiles.end && visibility.may_see(queries(), visibility.query_ids(queries()), keys,
                                                                  visibility.key_ids(keys));
      seen = __ballot_sync(kAllLanes, is_seen);
      masked = __ballot_sync(kAllLanes, is_seen && has_hidden_pair(mine));
    }
    tiles.first = seen ? window + __ffs(seen) - 1 : tiles.end;
  }
};

}  // namespace oajax
