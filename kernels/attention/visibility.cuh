// Which query sees which key. Every attention kernel asks here, both about single pairs and about whole tiles.
#pragma once

#include "common/batched.cuh"
#include "common/reduce.cuh"

namespace oajax {

// A bias or mask over [N, T, S]. A shared axis has stride 0.
template <typename T>
struct PairArray {
  Batched<const T> array;
  int64 head_stride = 0, query_stride = 0;
  bool varies_with_key = true;

  DEVICE const T* at(int64 batch, int head, int query, int key) const {
    return array[batch] + head * head_stride + query * query_stride + (varies_with_key ? key : 0);
  }
};

template <typename Id>
struct IdRange {
  Id low, high;

  DEVICE bool meets(IdRange other) const { return low <= other.high && other.low <= high; }
  DEVICE bool is_one_id_with(IdRange other) const { return low == other.high && other.low == high; }
};

constexpr int kIdGroup = 32;

// Covers at least `span`, which is not empty. `ranges` has the lowest and highest id of each kIdGroup tokens.
template <typename Id>
DEVICE IdRange<Id> range_of(const Id* ranges, Span span) {
  const auto* groups = reinterpret_cast<const IdRange<Id>*>(ranges);
  IdRange<Id> range = groups[span.first / kIdGroup];
  for (int group = span.first / kIdGroup + 1; group * kIdGroup < span.end; ++group) {
    range = {lesser(range.low, groups[group].low), greater(range.high, groups[group].high)};
  }
  return range;
}

template <typename Id>
struct Masking {
  int queries, keys;
  Batched<const int> query_length, key_length, lowest_offset, highest_offset;
  bool has_lowest = false, has_highest = false;
  int64 lowest = 0, highest = 0;  // the bounds on key - query, before their offsets
  bool has_garbage = false;       // whether the lengths or the bounds may leave a query or key unused
  Batched<const Id> query_ids, key_ids, query_ranges, key_ranges;
  PairArray<bool> mask;
};

// The masking of one batch element. Lengths and offsets are clamped here, so that any value is safe.
template <typename Id>
struct Visibility {
  const Masking<Id>& masking;
  int64 batch;
  int queries, keys, lowest, highest;

  DEVICE Visibility(const Masking<Id>& m, int64 batch) : masking(m), batch(batch) {
    queries = m.query_length ? clamp(*m.query_length[batch], 0, m.queries) : m.queries;
    keys = m.key_length ? clamp(*m.key_length[batch], 0, m.keys) : m.keys;
    auto shifted = [&](int64 bound, const Batched<const int>& offset) {
      return clamp<int64>(bound + (offset ? *offset[batch] : 0), -m.queries, m.keys);
    };
    lowest = m.has_lowest ? shifted(m.lowest, m.lowest_offset) : -m.queries;
    highest = m.has_highest ? shifted(m.highest, m.highest_offset) : m.keys;
    if (m.has_lowest && m.has_highest && lowest > highest) keys = 0;  // The spans below assume a band.
  }

  DEVICE bool has_segments() const { return bool(masking.query_ids); }

  DEVICE Span keys_seen_by(Span some) const {
    const int end = lesser(some.end, queries);
    if (some.first >= end) return {0, 0};
    return {greater(some.first + lowest, 0), lesser(end + highest, keys)};
  }

  // The others may hold anything, as the stale entries of a cache do.
  DEVICE Span keys_in_use() const {
    if (!masking.has_garbage) return {0, keys};
    const Span seen = keys_seen_by({0, queries});
    return {masking.has_lowest ? seen.first : 0, seen.end};
  }

  DEVICE Span queries_that_see(Span some) const {
    const int end = lesser(some.end, keys);
    if (some.first >= end) return {0, 0};
    return {greater(some.first - highest, 0), lesser(end - lowest, queries)};
  }

  DEVICE IdRange<Id> query_ids(Span some) const {
    if (!has_segments()) return {};
    return range_of(masking.query_ranges[batch], {some.first, lesser(some.end, masking.queries)});
  }

  DEVICE IdRange<Id> key_ids(Span some) const {
    if (!has_segments()) return {};
    return range_of(masking.key_ranges[batch], {some.first, lesser(some.end, masking.keys)});
  }

  // Whether every pair is visible, so that the tile needs no masking.
  DEVICE bool sees_all(Span q, Span k) const {
    return !masking.mask.array && q.end <= queries && k.end <= keys &&
           (!masking.has_lowest || k.first - (q.end - 1) >= lowest) &&
           (!masking.has_highest || k.end - 1 - q.first <= highest) && query_ids(q).is_one_id_with(key_ids(k));
  }

  // Loads are clamped instead of guarded, so that the compiler can share them along rows and columns.
  DEVICE bool sees(int head, int query, int key) const {
    int last = masking.has_highest ? lesser(keys - 1, query + highest) : keys - 1;
    if (masking.query_length && query >= queries) last = -1;
    bool visible = key <= last;
    if (masking.has_lowest) visible &= key >= query + lowest;
    query = lesser(query, masking.queries - 1);
    key = lesser(key, masking.keys - 1);
    if (has_segments()) visible &= masking.query_ids[batch][query] == masking.key_ids[batch][key];
    if (masking.mask.array) visible &= *masking.mask.at(batch, head, query, key);
    return visible;
  }

  // The first tile from `tile` on whose ids meet `own`, or `end`. A warp tries 32 tiles at a time.
  template <typename IdsOf>
  DEVICE int skip_unrelated(int tile, int end, IdRange<Id> own, IdsOf ids_of) const {
    if (!has_segments()) return tile;
    for (; tile < end; tile += kWarpSize) {
      const int mine = tile + lane_index();
      const uint32 related = __ballot_sync(kAllLanes, mine < end && ids_of(mine).meets(own));
      if (related) return tile + __ffs(related) - 1;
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
