// Joins the results of blocks that shared a row's keys: out = Σ_s share_s out_s, with shares from the statistics.
//
// A block owns a row. Its warps take every kWarps-th split, and their lanes the columns.
#include "attention/problem.cuh"
#include "attention/remainders.cuh"
#include "attention/splits.cuh"

namespace oajax {

template <typename C>
struct AttentionMergeSplits {
  static constexpr int kThreads = C::kWarps * kWarpSize, kWidth = C::kValueDim;
  static constexpr int kPerLane = next_power_of_two(ceil_div(kWidth, kWarpSize));
  struct Shared {
    ThreadReduction<kThreads, kThreads, 1, 1> peaks, totals, anchored_peaks, anchored_splits;
    ThreadReduction<kThreads, C::kWarps, kWarpSize, kPerLane> columns;
  };

  Problem<C> problem;
  Splits splits;
  const float* split_outs;        // [batch, splits, T, N, Hv]
  const float* split_statistics;  // [batch, splits, K, T G]
  const int* split_anchors;       // the same
  typename C::Out* out;
  float* statistics;
  int* anchors;
  uint32* remainders;
  float rate;

  DEVICE void run(Shared& shared) const {
    const uint32 queries = problem.queries, key_heads = problem.key_heads;
    const int64 rows = int64(key_heads) * queries * C::kGroup;
    uint32 index = blockIdx.x;
    const uint32 member = take_coordinate<uint32>(index, C::kGroup), query = take_coordinate(index, queries);
    const uint32 key_head = take_coordinate(index, key_heads);
    const int64 batch = index, out_row = (int64(query) * key_heads + key_head) * C::kGroup + member;
    const int64 first_part = batch * (splits.most - 1) * rows + blockIdx.x;
    const RowStatistics* parts = &view_as<const RowStatistics>(split_statistics) + first_part;
    const float* outs = split_outs + (batch * splits.most * rows + out_row) * kWidth;
    const uint32 count = splits.count(Visibility<C>(problem, batch, {}));

    // The kernel is a few trips to memory long, so these go together with the statistics.
    for (uint32 split = warp_index(); split < count; split += C::kWarps) {
      prefetch(outs + split * rows * kWidth + lesser(lane_index() * kPerLane, kWidth - 1));
    }
    Floats<1> peak{-kInfinity}, total{};
    for (uint32 split = threadIdx.x; split < count; split += kThreads) {
      if (!parts[split * rows].is_empty()) peak[0] = fmaxf(peak[0], parts[split * rows].shift);
    }
    shared.peaks.template reduce<Max>(peak);
    auto weight = [&](RowStatistics part) {
      return part.is_empty() ? 0 : fast_exp2(fmaf(part.shift - peak[0], rate, part.log_total));
    };
    for (uint32 split = threadIdx.x; split < count; split += kThreads) total[0] += weight(parts[split * rows]);
    shared.totals.template reduce<Sum>(total);

    Floats<kPerLane> sums{};
    _Pragma("unroll 4") for (uint32 split = warp_index(); split < count; split += C::kWarps) {
      const float share = total[0] == 0 ? 0 : weight(parts[split * rows]) / total[0];
      const auto values = load_columns<kPerLane, kWidth>(outs + split * rows * kWidth, lane_index() * kPerLane);
      UNROLL for (int i = 0; i < kPerLane; ++i) sums[i] += share * values[i];
    }
    shared.columns.template reduce<Sum>(sums);
    if (warp_index() == 0) write(batch * rows + out_row, sums);
    if (threadIdx.x == 0) {
      view_as<RowStatistics>(statistics + 2 * int64(blockIdx.x)) =
          total[0] == 0 ? RowStatistics::empty() : RowStatistics{peak[0], log2f(total[0])};
    }
    if constexpr (C::kFindsAnchors) choose_anchor(shared, parts, split_anchors + first_part, count, rows);
  }

  DEVICE void write(int64 row, const Floats<kPerLane>& sums) const {
    using Low = Remainders<typename C::Out, kWidth>;
    const int first = lane_index() * kPerLane;
    store_columns<kWidth>(out + row * kWidth, first, sums);
    UNROLL for (int i = 0; i < kPerLane && C::kHasRemainders; ++i) {
      auto* bytes = reinterpret_cast<unsigned char*>(remainders + row * Low::kWords + Low::word_of(first + i));
      if (first + i < 16 * Low::kPatches) bytes[Low::byte_of(first + i)] = Low::encode(sums[i], 0);
    }
  }

  // That of the split with the highest shift, among those that have one.
  DEVICE void choose_anchor(Shared& shared, const RowStatistics* parts, const int* candidates, uint32 count,
                            int64 stride) const {
    Floats<1> peak{-kInfinity}, chosen{0};
    for (uint32 split = threadIdx.x; split < count; split += kThreads) {
      if (candidates[split * stride] >= 0) peak[0] = fmaxf(peak[0], parts[split * stride].shift);
    }
    shared.anchored_peaks.template reduce<Max>(peak);
    for (uint32 split = threadIdx.x; split < count; split += kThreads) {
      if (candidates[split * stride] >= 0 && parts[split * stride].shift == peak[0]) chosen[0] = split;
    }
    shared.anchored_splits.template reduce<Max>(chosen);
    if (threadIdx.x == 0) anchors[blockIdx.x] = candidates[int(chosen[0]) * stride];
  }
};

}  // namespace oajax
