// Compares the visibility code with a brute-force mask, on every small problem. The tiles are tiny, so that each
// edge of the band and of the lengths meets each place in a tile. It prints the first difference.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "attention/schedule/backward_scheduler.cuh"
#include "attention/schedule/walks.cuh"

using namespace oajax;

namespace {

constexpr int kLongest = 7, kRows = 2, kKeys = 3, kUnbounded = kLongest + 2;

template <int kGroup_>
struct Config {
  using Math = bf16;
  using Stored = bf16;
  using Bias = float;
  using Id = int;
  using MaskFn = NoMaskFn;
  using ScoreFn = NoScoreFn;
  static constexpr bool kHasBias = false;
  static constexpr int kGroup = kGroup_, kHeadDim = 16, kValueDim = 16;
};

struct Case {
  int queries, keys, query_length, key_length, lowest, highest;

  bool sees(int query, int key) const {
    return query < query_length && key < key_length && (lowest == kUnbounded || key - query >= lowest) &&
           (highest == kUnbounded || key - query <= highest);
  }

  int count(Span q, Span k) const {
    int pairs = 0;
    for (int query = q.first; query < q.end; ++query) {
      for (int key = k.first; key < k.end; ++key) pairs += sees(query, key);
    }
    return pairs;
  }
} current;

void expect(bool holds, const char* what) {
  if (holds) return;
  const auto [queries, keys, query_length, key_length, lowest, highest] = current;
  std::printf("%s: T %d, S %d, lengths %d and %d, band %d to %d\n", what, queries, keys, query_length, key_length,
              lowest, highest);
  std::exit(1);
}

bool contains(Span span, int x) { return span.first <= x && x < span.end; }
Span tile(int index, int size) { return {index * size, (index + 1) * size}; }

void check_spans(const Visibility<Config<1>>& visibility) {
  for (int query = 0; query < current.queries; ++query) {
    for (int key = 0; key < current.keys; ++key) {
      const Span q = tile(query / kRows, kRows), k = tile(key / kKeys, kKeys);
      expect(contains(visibility.keys_seen_by({query, query + 1}), key) == current.sees(query, key), "a query's span");
      expect(contains(visibility.queries_that_see({key, key + 1}), query) == current.sees(query, key), "a key's span");
      expect(visibility.sees_all(q, k) == (current.count(q, k) == kRows * kKeys), "sees_all");
      expect(contains(visibility.keys_seen_by(q), key) == (current.count(q, {key, key + 1}) > 0), "keys_seen_by");
      expect(contains(visibility.queries_that_see(k), query) == (current.count({query, query + 1}, k) > 0),
             "queries_that_see");
      expect(contains(visibility.keys_in_use(), key) == (current.count({0, current.queries}, {key, key + 1}) > 0),
             "keys_in_use");
    }
  }
}

// Each walk visits exactly the tiles that have a visible pair.
template <typename C>
void check_walks(const KeyHead<C>& head) {
  const int row_tiles = ceil_div(current.queries * C::kGroup, kRows), key_tiles = ceil_div(current.keys, kKeys);
  int by_rows[2 * kLongest][kLongest] = {}, by_keys[2 * kLongest][kLongest] = {};
  auto queries_of = [&](int rows) { return head.rows_from(rows * kRows).queries(kRows, current.queries); };
  for (int rows = 0; rows < row_tiles; ++rows) {
    for (int split = 0; split < C::kGroup; ++split) {  // The grouped configuration also splits its keys.
      for (KeyWalk<C, kRows, kKeys, C::kGroup> walk(head, head.rows_from(rows * kRows), split, C::kGroup); !walk.done();
           walk.advance()) {
        ++by_rows[rows][walk.first_key() / kKeys];
      }
    }
  }
  for (int keys = 0; keys < key_tiles; ++keys) {
    for (RowWalk<C, kRows, kKeys, C::kGroup> walk(head, keys); !walk.done(); walk.advance()) {
      ++by_keys[walk.rows().first / kRows][keys];
    }
    for (int rows = 0; rows < row_tiles; ++rows) {
      const int is_visible = current.count(queries_of(rows), tile(keys, kKeys)) > 0;
      expect(by_rows[rows][keys] == is_visible, "KeyWalk");
      expect(by_keys[rows][keys] == is_visible, "RowWalk");
    }
  }
}

// A wrong predecessor hangs the GPU.
template <typename C>
void check_order(const KeyHead<C>& head, Chain chain) {
  const int key_tiles = ceil_div(current.keys, kKeys), row_tiles = ceil_div(current.queries * C::kGroup, kRows);
  std::vector<int> last_to_add(row_tiles, -1);
  for (int ticket = 0; ticket < key_tiles; ++ticket) {
    const int keys = chain.direction > 0 ? ticket : key_tiles - 1 - ticket;
    if (!contains(chain.key_tiles, keys)) continue;
    for (RowWalk<C, kRows, kKeys, C::kGroup> walk(head, keys, chain); !walk.done(); walk.advance()) {
      expect(walk.predecessor() == last_to_add[walk.tile], "predecessor");
      last_to_add[walk.tile] = keys;
    }
    for (int rows = 0; rows < row_tiles; ++rows) {
      const Span queries = head.rows_from(rows * kRows).queries(kRows, current.queries);
      const bool is_visible = contains(chain.row_tiles, rows) && current.count(queries, tile(keys, kKeys)) > 0;
      expect((last_to_add[rows] == keys) == is_visible, "a chain's RowWalk");
    }
  }
  const Contributions<C, kRows, kKeys, C::kGroup> contributions{head, chain};
  for (int rows = 0; rows < row_tiles; ++rows) {
    expect(!contains(chain.row_tiles, rows) || contributions.last_key_tile(rows) == last_to_add[rows], "last_key_tile");
  }
}

template <typename C>
Problem<C> current_problem() {
  static const int offset = 3;
  Masking<C> masking{current.queries, current.keys};
  masking.query_length = {&current.query_length, {}, current.query_length < current.queries};
  masking.key_length = {&current.key_length, {}, current.key_length < current.keys};
  masking.lowest_offset = masking.highest_offset = {&offset, {}, true};
  masking.has_lowest = current.lowest != kUnbounded;
  masking.has_highest = current.highest != kUnbounded;
  masking.lowest = current.lowest - offset;
  masking.highest = current.highest - offset;
  masking.has_padding = true;
  return {masking};
}

void check_current() {
  const auto plain = current_problem<Config<1>>();
  const auto grouped = current_problem<Config<3>>();
  const KeyHead head(plain, 0, 0);
  check_spans(head.visibility);
  check_walks(head);
  if (current.queries <= 4) check_walks(KeyHead(grouped, 0, 0));
  for (int direction : {+1, -1}) {
    check_order(head, {direction});
    check_order(head, {direction, {1, 3}, {1, 3}});
    check_order(KeyHead(grouped, 0, 0), {direction, {2, 7}, {0, 2}});
  }
}

// Two documents, with their border and the ends of the spans at every place around the ranges of ids.
void check_segments() {
  constexpr int kLength = 3 * kIdsPerRange - 5;
  current = {kLength, kLength, kLength, kLength, kUnbounded, kUnbounded};
  std::vector<Span> spans;
  const int edges[] = {
      0, 1, kIdsPerRange - 1, kIdsPerRange, kIdsPerRange + 1, 2 * kIdsPerRange, 2 * kIdsPerRange + 1, kLength};
  for (int first : edges) {
    for (int end : edges) {
      if (first < end) spans.push_back({first, end});
    }
  }
  for (int border = 0; border <= kLength; ++border) {
    int ids[kLength];
    IdRange<int> ranges[3];
    for (int i = 0; i < kLength; ++i) ids[i] = i >= border;
    for (int i = 0; i < 3; ++i) ranges[i] = {ids[i * kIdsPerRange], ~ids[lesser((i + 1) * kIdsPerRange, kLength) - 1]};
    Masking<Config<1>> masking{kLength, kLength};
    masking.query_ids = masking.key_ids = {ids, {}, true};
    masking.query_ranges = masking.key_ranges = {&ranges[0].low, {}, true};
    const Visibility<Config<1>> visibility(masking, 0, {0, 1});
    for (Span q : spans) {
      for (Span k : spans) {
        const bool some = ids[q.first] <= ids[k.end - 1] && ids[k.first] <= ids[q.end - 1];
        const bool all = ids[q.first] == ids[k.end - 1] && ids[k.first] == ids[q.end - 1];
        expect(!some || visibility.query_ids(q).meets(visibility.key_ids(k)), "a tile of one document is skipped");
        expect(all || !visibility.sees_all(q, k), "a tile of two documents is not masked");
      }
    }
  }
}

}  // namespace

// Only segment ids and masks make a walk ask its warp.
Index3 threadIdx;
void host::meet_warp(void*, void (*)(void* const*)) { std::abort(); }

int main() {
  int cases = 0;
  auto& [queries, keys, query_length, key_length, lowest, highest] = current;
  for (queries = 1; queries <= kLongest; ++queries)
    for (keys = 1; keys <= kLongest; ++keys)
      for (query_length = 0; query_length <= queries; ++query_length)
        for (key_length = 0; key_length <= keys; ++key_length)
          for (lowest = -kUnbounded + 1; lowest <= kUnbounded; ++lowest)
            for (highest = -kUnbounded + 1; highest <= kUnbounded; ++highest, ++cases) check_current();
  check_segments();
  std::printf("%d cases\n", cases);
}
