// Joins the results of blocks that shared a row's keys: out = Σ_s share_s out_s, with shares from the statistics.
//
// A block owns a row. Its warps take every kWarps-th split, and their lanes the columns.
#include "attention/online_softmax.cuh"
#include "common/batched.cuh"

namespace oajax {

template <typename C>
struct AttentionMergeSplits {
  static constexpr int kThreads = C::kWarps * kWarpSize, kWidth = C::kValueDim;
  static constexpr int kPerLane = next_power_of_two(ceil_div(kWidth, kWarpSize));
  struct Shared {
    ThreadReduction<kThreads, kThreads, 1, 1> peaks, totals;
    ThreadReduction<kThreads, C::kWarps, kWarpSize, kPerLane> columns;
  };

  const float* split_outs;        // [batch, splits, T, N, Hv]
  const float* split_statistics;  // [batch, splits, K, T G]
  typename C::Out* out;
  float* statistics;
  uint32 splits, queries, key_heads;
  float rate;

  DEVICE void run(Shared& shared) const {
    const int64 rows = int64(key_heads) * queries * C::kGroup;
    uint32 index = blockIdx.x;
    const uint32 member = take_coordinate<uint32>(index, C::kGroup), query = take_coordinate(index, queries);
    const uint32 key_head = take_coordinate(index, key_heads);
    const int64 batch = index, out_row = (int64(query) * key_heads + key_head) * C::kGroup + member;
    const RowStatistics* parts =
        &view_as<const RowStatistics>(split_statistics) + batch * (splits - 1) * rows + blockIdx.x;

    Floats<1> peak{-kInfinity}, total{};
    for (uint32 split = threadIdx.x; split < splits; split += kThreads) {
      if (!parts[split * rows].is_empty()) peak[0] = fmaxf(peak[0], parts[split * rows].shift);
    }
    shared.peaks.template reduce<Max>(peak);
    auto weight = [&](RowStatistics part) {
      return part.is_empty() ? 0 : fast_exp2(fmaf(part.shift - peak[0], rate, part.log_total));
    };
    for (uint32 split = threadIdx.x; split < splits; split += kThreads) total[0] += weight(parts[split * rows]);
    shared.totals.template reduce<Sum>(total);

    Floats<kPerLane> sums{};
    _Pragma("unroll 4") for (uint32 split = warp_index(); split < splits; split += C::kWarps) {
      const float share = total[0] == 0 ? 0 : weight(parts[split * rows]) / total[0];
      const float* row = split_outs + ((batch * splits + split) * rows + out_row) * kWidth;
      const auto values = load_columns<kPerLane, kWidth>(row, lane_index() * kPerLane);
      UNROLL for (int i = 0; i < kPerLane; ++i) sums[i] += share * values[i];
    }
    shared.columns.template reduce<Sum>(sums);
    if (warp_index() == 0)
      store_columns<kWidth>(out + (batch * rows + out_row) * kWidth, lane_index() * kPerLane, sums);
    if (threadIdx.x == 0) {
      view_as<RowStatistics>(statistics + 2 * int64(blockIdx.x)) =
          total[0] == 0 ? RowStatistics{0, kInfinity} : RowStatistics{peak[0], log2f(total[0])};
    }
  }
};

}  // namespace oajax
