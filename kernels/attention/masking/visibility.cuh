// Which query sees which key. Every attention kernel asks here, about whole tiles and about the span that one row sees.
#pragma once

#include "attention/masking/document_tiles.cuh"
#include "attention/masking/tile_map.cuh"
#include "common/reduce.cuh"

namespace oajax {

template <typename Id>
struct IdRange {
  Id low, high;

  DEVICE bool meets(IdRange other) const { return low <= other.high && other.low <= high; }
  DEVICE bool is_one_id_with(IdRange other) const { return low == other.high && other.low == high; }
};

constexpr int kIdsPerRange = 32;

// What is stored for each kIdsPerRange tokens. Both members are minima, because XLA finds two of those in one launch.
template <typename Id>
struct LeastIds {
  Id id, complement;
};

// Covers at least `span`, which is not empty.
template <typename Id>
DEVICE IdRange<Id> range_of(const Id* ranges, Span span) {
  const auto* stored = reinterpret_cast<const LeastIds<Id>*>(ranges);
  const int first = uint32(span.first) / kIdsPerRange, last = uint32(span.end - 1) / kIdsPerRange;
  LeastIds<Id> least = stored[last];
  _Pragma("unroll 1") for (int range = first; range < last; range += 3) {
    UNROLL for (int i = 0; i < 3; ++i) {  // A tile's loads are in flight together.
      const LeastIds<Id> other = stored[lesser(range + i, last)];
      least = {lesser(least.id, other.id), lesser(least.complement, other.complement)};
    }
  }
  return {least.id, Id(~least.complement)};
}

template <typename C>
struct Masking {
  int queries, keys;
  Batched<const int> query_length, key_length, lowest_offset, highest_offset;
  bool has_lowest = false, has_highest = false;
  int64 lowest = 0, highest = 0;  // the bounds on key - query, before their offsets
  bool has_padding = false;       // whether the lengths or the bounds may leave a query or key unused
  Batched<const typename C::Id> query_ids, key_ids, query_ranges, key_ranges;
  typename C::MaskFn mask_fn;
  TileMap mask_tiles, mask_fn_tiles;
};

// The masking of some heads of one batch element. Lengths and offsets are clamped here, so that any value is safe.
template <typename C>
struct Visibility {
  using Id = typename C::Id;

  const Masking<C>& masking;
  int64 batch;
  Span heads;
  int queries, keys, lowest, highest;
  // These change only within a DocumentTile.
  int first_key = 0;  // from which the tiles of keys count
  int end_query = masking.queries;
  bool is_aligned = true, is_one_document = false;

  DEVICE Visibility(const Masking<C>& m, int64 batch, Span heads) : masking(m), batch(batch), heads(heads) {
    queries = m.query_length ? clamp(*m.query_length[batch], 0, m.queries) : m.queries;
    keys = m.key_length ? clamp(*m.key_length[batch], 0, m.keys) : m.keys;
    auto shifted = [&](int64 bound, const Batched<const int>& offset) {
      return clamp<int64>(bound + (offset ? *offset[batch] : 0), -m.queries, m.keys);
    };
    lowest = m.has_lowest ? shifted(m.lowest, m.lowest_offset) : -m.queries;
    highest = m.has_highest ? shifted(m.highest, m.highest_offset) : m.keys;
    if (m.has_lowest && m.has_highest && lowest > highest) keys = 0;  // The spans below assume a band.
  }

  // What the rows after the tile's see is then undefined.
  template <int kPacked>
  DEVICE void enter(const DocumentTile& tile) {
    first_key = tile.keys.first;
    keys = lesser(keys, tile.keys.end);
    end_query = ceil_div<uint32>(tile.rows.end, kPacked);
    is_aligned = false;
    is_one_document = tile.is_one_document;
  }

  DEVICE bool has_segments() const { return bool(masking.query_ids); }
  // Whether a tile within the band can be hidden.
  DEVICE bool may_skip() const {
    return (masking.query_ranges && !is_one_document) || masking.mask_tiles || masking.mask_fn_tiles;
  }

  DEVICE Span keys_seen_by(Span some) const {
    const int end = lesser(some.end, queries);
    if (some.first >= end) return {0, 0};
    return {greater(some.first + lowest, 0), lesser(end + highest, keys)};
  }

  // The others may hold anything, as the stale entries of a cache do.
  DEVICE Span keys_in_use() const {
    if (!masking.has_padding) return {0, keys};
    const Span seen = keys_seen_by({0, queries});
    return {masking.has_lowest ? seen.first : 0, seen.end};
  }

  DEVICE Span queries_that_see(Span some) const {
    const int end = lesser(some.end, keys);
    if (some.first >= end) return {0, 0};
    return {greater(some.first - highest, 0), lesser(end - lowest, queries)};
  }

  // Short sequences come without ranges. All their tiles then seem to meet, and outside a document to have several ids.
  DEVICE IdRange<Id> without_ranges() const { return {0, has_segments() && !is_one_document}; }

  DEVICE IdRange<Id> query_ids(Span some) const {
    if (!masking.query_ranges || is_one_document) return without_ranges();
    return range_of(masking.query_ranges[batch], {some.first, lesser(some.end, masking.queries)});
  }

  DEVICE IdRange<Id> key_ids(Span some) const {
    if (!masking.key_ranges || is_one_document) return without_ranges();
    return range_of(masking.key_ranges[batch], {some.first, lesser(some.end, masking.keys)});
  }

  // If a tile of up to 128 x 128 may have several ids, this brings them into L1 for the warps that will mask it.
  // Called by a whole warp.
  DEVICE bool prefetch_ids_if_mixed(Span q, Span k) const {
    if (!has_segments() || query_ids(q).is_one_id_with(key_ids(k))) return false;
    prefetch(masking.query_ids[batch] + lesser(q.first + 4 * lane_index(), masking.queries - 1));
    prefetch(masking.key_ids[batch] + lesser(k.first + 4 * lane_index(), masking.keys - 1));
    return true;
  }

  // Whether the lengths and the band leave every pair visible.
  DEVICE bool band_holds(Span q, Span k) const {
    return q.end <= queries && k.end <= keys && (!masking.has_lowest || k.first - (q.end - 1) >= lowest) &&
           (!masking.has_highest || k.end - 1 - q.first <= highest);
  }

  // Whether every pair is visible, so that the tile needs no masking.
  DEVICE bool sees_all(Span q, Span k) const {
    return band_holds(q, k) && query_ids(q).is_one_id_with(key_ids(k)) && !coverage(q, k).has_hidden;
  }

  // What the masks leave of a tile, as far as their maps tell.
  DEVICE Coverage coverage(Span q, Span k) const {
    q.end = lesser(q.end, masking.queries);
    k.end = lesser(k.end, masking.keys);
    const Coverage dense = masking.mask_tiles.over(batch, heads, q, k);
    const Coverage computed = masking.mask_fn_tiles.over(batch, heads, q, k);
    return {dense.has_visible && computed.has_visible, dense.has_hidden || computed.has_hidden};
  }

  // Whether the ids and the masks may leave a pair of this tile visible. Every walk decides by this, so all agree.
  DEVICE bool may_see(Span q, IdRange<Id> q_ids, Span k, IdRange<Id> k_ids) const {
    return q_ids.meets(k_ids) && coverage(q, k).has_visible;
  }

  // The first tile for which may_see(tile) holds, or `end`. A warp tries 32 tiles at a time.
  template <typename MaySee>
  DEVICE int skip_hidden(int end, MaySee may_see) const {
    if (!may_skip()) return 0;
    for (int tile = 0; tile < end; tile += kWarpSize) {
      const int mine = tile + lane_index();
      const uint32 seen = __ballot_sync(kAllLanes, mine < end && may_see(mine));
      if (seen) return tile + __ffs(seen) - 1;
    }
    return end;
  }
};

// The tiles of kSize that cover `span`.
template <int kSize>
DEVICE Span tiles_over(Span span) {
  return span.first < span.end ? Span{span.first / kSize, ceil_div(span.end, kSize)} : Span{0, 0};
}

}  // namespace oajax
