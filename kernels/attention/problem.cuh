// The operands of attention, and one block's view of them.
//
// query [T, N, H], key [S, K, H], value [S, K, Hv]. The G = N / K query heads of a key head are packed into
// T G rows, token-major: a key tile then serves all of them, and sums over them need no extra pass.
// Per-row arrays are [K, T G].
//
// With a page table, key and value are pools of pages, and S counts the slots that the table's pages have. The value
// may be the key itself: its rows are then kStoredValueDim wide, of which Hv columns count.
#pragma once

#include "attention/masking/dropout.cuh"
#include "attention/masking/visibility.cuh"
#include "attention/narrowed/sizes.cuh"
#include "attention/softmax/online_softmax.cuh"

namespace oajax {

// Rows from `first` on, where each query has kPacked heads from `first_head` on.
template <int kPacked>
struct Rows {
  int first, first_head;

  DEVICE int query(int row) const { return uint32(first + row) / kPacked; }
  DEVICE int head(int row) const { return first_head + uint32(first + row) % kPacked; }
  DEVICE int count_before(int query) const { return query * kPacked - first; }
  DEVICE Span queries(int rows, int limit) const { return {query(0), lesser(query(rows - 1) + 1, limit)}; }
};

// Orders the (head, tile) pairs. The heads of one wave fit in L2 together; within it, all heads take their
// first tile before any takes its second, so that the longest tiles can go first.
struct Rasterization {
  uint32 heads, tiles, wave;

  DEVICE void locate(uint32 index, uint32& head, uint32& tile) const {
    const uint32 first_head = index / (wave * tiles) * wave;
    tile = index % (wave * tiles);
    head = first_head + take_coordinate(tile, lesser(wave, heads - first_head));
  }
};

// Each array here and in Masking is the field of that name in `Inputs` (oajax/_ops/attention/operands.py).
template <typename C>
struct Problem : Masking<C> {
  using T = Storage<typename C::Math>;
  static constexpr bool kIsQuantized = kSame<typename C::Stored, e4m3>;

  Batched<const T> query;
  Batched<const typename C::Stored> key, value;
  Batched<const float> key_scales, value_scales;  // [S, K], if an eight-bit cache has any
  Batched<const int> page_table;
  int pages = 0;  // in the pool
  PairArray<typename C::Bias> bias;
  typename C::ScoreFn score_fn;
  Batched<const float> scale, sinks;
  Batched<const uint32> dropout_seeds;
  uint32 dropout_threshold = 0;
  float dropout_scale = 1;
  Batched<const float> loss_scales;  // [K]: powers of two that keep dlogits within float16's range
  Batched<const int> head_sizes;     // [K] of HeadSizes, in a narrowed call
  float static_scale = 1, softcap = 1;
  bool has_softcap = false;
  bool has_usual_scale = false;  // whether it is static, positive and not extreme
  int key_heads;

  // A slope is the derivative of a logit with respect to scale q·k. It is 1 without a soft cap or a score_fn.
  DEVICE bool has_slopes() const { return has_softcap || C::ScoreFn::kHasSlope; }
  // Whether KeyHead::slope_at can find them.
  DEVICE bool has_only_a_cap() const { return has_softcap && !C::kHasBias && !C::ScoreFn::kExists; }
};

template <typename C>
struct KeyHead {
  static constexpr int kGroup = C::kGroup;

  const Problem<C>& problem;
  int64 batch;
  int index;
  Visibility<C> visibility;
  float scale;

  DEVICE KeyHead(const Problem<C>& problem, int64 batch, int index)
      : problem(problem),
        batch(batch),
        index(index),
        visibility(problem, batch, {index * kGroup, (index + 1) * kGroup}),
        scale(problem.scale ? *problem.scale[batch] : problem.static_scale) {}

  DEVICE KeyHead(const Problem<C>& problem, uint32 flat)
      : KeyHead(problem, flat / uint32(problem.key_heads), flat % uint32(problem.key_heads)) {}

  // For tiles of `count` query heads, which need not be masked or visited for the sake of the others.
  static DEVICE KeyHead for_query_head(const Problem<C>& problem, int64 batch, int query_head, int count = 1) {
    KeyHead head(problem, batch, uint32(query_head) / kGroup);
    head.visibility.heads = {query_head, query_head + count};
    return head;
  }

  // The same for packs of kPacked query heads, which are numbered through the whole batch.
  template <int kPacked>
  static DEVICE KeyHead for_pack(const Problem<C>& problem, uint32 flat) {
    const uint32 packs = problem.key_heads * (kGroup / kPacked);
    return for_query_head(problem, flat / packs, flat % packs * kPacked, kPacked);
  }

  // Whether a tile has a hidden pair.
  template <int kRows, int kKeys, bool kByKey, int kPacked>
  DEVICE bool is_masked(Rows<kPacked> rows, int first_key) const {
    // Rows past the last query hold zeros, and add nothing unless a bias or a score makes their weights overflow.
    constexpr bool kHidesTail = C::ScoreFn::kExists || (C::kHasBias && kByKey);
    return (kHidesTail && rows.query(kRows - 1) >= queries()) ||
           !visibility.sees_all(rows.queries(kRows, visibility.end_query), {first_key, first_key + kKeys});
  }

  // With kRawLogits, nothing but the scale touches the logits. They are then left as dot products, and the scale's size
  // joins the multiplication that the exponential needs anyway. A traced scale is divided in the same way.
  DEVICE float logit_unit() const {
    if (!C::kRawLogits) return 1;
    if (problem.has_usual_scale) return scale;
    return fabsf(scale) > 0x1p-64f && fabsf(scale) < 0x1p64f ? fabsf(scale) : 1;
  }
  DEVICE float rate() const { return __fmul_rn(logit_unit(), kLog2e); }
  // What the unit leaves of the scale: its sign, or all of an extreme one.
  DEVICE float rest_of_scale() const { return logit_unit() == fabsf(scale) ? (scale < 0 ? -1 : 1) : scale; }

  DEVICE float loss_scale() const {
    if (problem.loss_scales) return problem.loss_scales[batch][index];
    return C::kIsNarrowed ? narrowed_loss_scale() : 1;
  }
  // From a sum of dlogits times keys to dq, but for the row's unit. Then from the other two sums to dk and dv.
  DEVICE float gradient_scale() const { return scale / loss_scale(); }
  DEVICE float dk_scale() const { return gradient_scale() * (C::kIsNarrowed ? sizes().unit.largest() : 1); }
  DEVICE float dv_scale() const {
    return problem.dropout_scale * (C::kIsNarrowed ? sizes().unit.largest() / kBackwardGain : 1);
  }

  DEVICE const HeadSizes& sizes() const { return (&view_as<const HeadSizes>(problem.head_sizes[batch]))[index]; }

  DEVICE float unit_of(const RowTerms& row) const { return C::kIsNarrowed ? row.share * sizes().unit.largest() : 1; }

  // A query or key of this size, times the error of a subnormal in the other, moves a logit by less than 2^-13.
  DEVICE float largest_factor() const { return fminf(0x1p12f / (fabsf(scale) * sqrtf(C::kHeadDim)), kLargestSize); }

  // A dlogit is at most its cotangent's size times this bound, whose last term is for dlse.
  DEVICE float narrowed_loss_scale() const {
    const float bound = fmaf(sizes().value.largest(), C::kValueDim * problem.dropout_scale / 2, 1);
    return inverse_of(power_of_two_within(fminf(bound, 0x1p100f)));
  }

  // The s of centring.cuh, for a row with this shift.
  DEVICE float peak_slope(float shift) const {
    return problem.has_only_a_cap() ? slope_at(shift) : !problem.has_slopes();
  }

  // The slope of the soft cap, from a logit without a bias. It is 0 for a hidden one.
  DEVICE float slope_at(float logit) const {
    const float size = fabsf(logit), inverse = 1 / problem.softcap;
    return __saturatef((problem.softcap - size) * fmaf(size, inverse * inverse, inverse));
  }

  DEVICE const float* sink(int head) const { return problem.sinks ? problem.sinks[batch] + head : nullptr; }

  DEVICE float sink_weight(RowStatistics row, int head) const {
    return problem.sinks ? row.probability(*sink(head), rate()) : 0;
  }

  DEVICE int queries() const { return problem.queries; }
  DEVICE int keys() const { return problem.keys; }
  DEVICE Rows<kGroup> rows_from(int first) const { return {first, index * kGroup}; }
  DEVICE int64 row_index(int row) const { return int64(index) * (queries() * kGroup) + row; }
  DEVICE int64 row_index(int query, uint32 head) const { return row_index(query * kGroup + head % kGroup); }

  // Some rows of an array [splits, T, N, kWidth].
  template <int kWidth, typename Element, int kPacked>
  DEVICE RowsInMemory<Element, kWidth, kPacked> query_rows(Element* array, Rows<kPacked> rows, int split = 0) const {
    const int stride = problem.key_heads * kGroup * kWidth;
    array += int64(split) * queries() * stride;
    return {array + rows.first_head * kWidth + int64(rows.query(0)) * stride, stride, uint32(rows.first) % kPacked};
  }

  // The entry of the page table for a key, or for the last key if it is past that.
  DEVICE int page_of(int key) const {
    if constexpr (C::kPageSize > 0) return problem.page_table[batch][uint32(lesser(key, keys() - 1)) / C::kPageSize];
    return 0;
  }

  // Where a key lies in `key` and `value`. Any entry is safe.
  DEVICE int slot_of(uint32 key, int page) const {
    if constexpr (C::kPageSize > 0) return clamp(page, 0, problem.pages - 1) * C::kPageSize + key % C::kPageSize;
    return key;
  }
  DEVICE int slot_of(int key) const { return slot_of(key, page_of(key)); }

  // Some keys of an array [S, K, kWidth].
  template <int kWidth, typename Element>
  DEVICE RowsInMemory<Element, kWidth> key_rows(Element* array, int first_key) const {
    const int stride = problem.key_heads * kWidth;
    return {array + index * kWidth + int64(first_key) * stride, stride};
  }
};

}  // namespace oajax
