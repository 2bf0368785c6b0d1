// Joins the results of the splits of a row (split_kv.cuh): out = Σ weight out / Σ weight, with weights from their
// statistics.
//
// A block owns a row, and its lanes the columns. In decoding the kernel's time is its trips to memory, so a warp loads
// kAtOnce splits in one trip, and keeps a running peak where a common one would take a trip more.
#include "attention/problem.cuh"
#include "attention/schedule/split_kv.cuh"
#include "attention/softmax/remainders.cuh"

namespace oajax {

template <typename C>
struct AttentionMergeSplits {
  static constexpr int kThreads = C::kWarps * kWarpSize, kWidth = C::kValueDim;
  static constexpr int kPerLane = next_power_of_two(ceil_div(kWidth, kWarpSize));
  using Sums = Floats<kPerLane + 1>;  // The last is that of the weights.
  struct Shared {
    ThreadReduction<kThreads, C::kWarps, kWarpSize, 1> peaks;
    ThreadReduction<kThreads, C::kWarps, kWarpSize, kPerLane + 1> sums;
    ThreadReduction<kThreads, kThreads, 1, 1> anchored_peaks, anchored_splits;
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

  DEVICE void run(Shared& shared) const {
    const uint32 queries = problem.queries, key_heads = problem.key_heads;
    const int64 rows = int64(key_heads) * queries * C::kGroup;
    uint32 index = blockIdx.x;
    const uint32 member = take_coordinate<uint32>(index, C::kGroup), query = take_coordinate(index, queries);
    const uint32 key_head = take_coordinate(index, key_heads);
    const int64 batch = index, out_row = (int64(query) * key_heads + key_head) * C::kGroup + member;
    const int64 first_partial = batch * (splits.most - 1) * rows + blockIdx.x;
    const RowStatistics* partials = &view_as<const RowStatistics>(split_statistics) + first_partial;
    const float* outs = split_outs + (batch * splits.most * rows + out_row) * kWidth;
    const KeyHead<C> head(problem, batch, key_head);
    const uint32 count = splits.count(head.visibility);
    const float rate = head.rate();

    float peak = -kInfinity;
    Sums sums{};
    auto raise_peak = [&](float higher) {
      const float shrink = higher == peak ? 1 : fast_exp2((peak - higher) * rate);
      UNROLL for (int i = 0; i <= kPerLane; ++i) sums[i] *= shrink;
      peak = higher;
    };
    for (uint32 first = warp_index() * C::kAtOnce; first < count; first += C::kWarps * C::kAtOnce) {
      RowStatistics loaded[C::kAtOnce];
      Floats<kPerLane> values[C::kAtOnce];
      UNROLL for (int i = 0; i < C::kAtOnce; ++i) {
        const uint32 split = lesser(first + i, count - 1);
        loaded[i] = partials[split * rows];
        values[i] = load_columns<kPerLane, kWidth>(outs + split * rows * kWidth, lane_index() * kPerLane);
      }
      float highest = peak;
      UNROLL for (RowStatistics partial : loaded) highest =
          fmaxf(highest, partial.is_empty() ? -kInfinity : partial.shift);
      raise_peak(highest);
      UNROLL for (int i = 0; i < C::kAtOnce; ++i) {
        const float exponent = fmaf(loaded[i].shift - peak, rate, loaded[i].log_total);
        const float weight = fast_exp2(first + i < count && !loaded[i].is_empty() ? exponent : -kInfinity);
        UNROLL for (int column = 0; column < kPerLane; ++column) sums[column] += weight * values[i][column];
        sums[kPerLane] += weight;
      }
    }
    Floats<1> highest{peak};
    shared.peaks.template reduce<Max>(highest);
    raise_peak(highest[0]);
    shared.sums.template reduce<Sum>(sums);

    const float total = sums[kPerLane], normalizer = total == 0 ? 0 : fast_reciprocal(total);
    Floats<kPerLane> outputs;
    UNROLL for (int i = 0; i < kPerLane; ++i) outputs[i] = sums[i] * normalizer;
    if (warp_index() == 0) write(batch * rows + out_row, outputs);
    if (threadIdx.x == 0) {
      view_as<RowStatistics>(statistics + 2 * int64(blockIdx.x)) =
          total == 0 ? RowStatistics::empty() : RowStatistics{peak, log2f(total)};
    }
    if constexpr (C::kFindsAnchors) choose_anchor(shared, partials, split_anchors + first_partial, count, rows);
  }

  DEVICE void write(int64 row, const Floats<kPerLane>& sums) const {
    using Low = Remainders<typename C::Out, kWidth>;
    const int first = lane_index() * kPerLane;
    store_columns<kWidth>(out + row * kWidth, first, sums);
    UNROLL for (int i = 0; i < kPerLane && C::kHasRemainders; ++i) {
      auto* bytes = reinterpret_cast<unsigned char*>(remainders + row * Low::kWords + Low::word_of(first + i));
      if (first + i < 16 * Low::kFragments) bytes[Low::byte_of(first + i)] = Low::encode(sums[i], 0);
    }
  }

  // That of the split with the highest shift, among those that have one.
  DEVICE void choose_anchor(Shared& shared, const RowStatistics* partials, const int* candidates, uint32 count,
                            int64 stride) const {
    Floats<1> peak{-kInfinity}, chosen{0};
    for (uint32 split = threadIdx.x; split < count; split += kThreads) {
      if (candidates[split * stride] >= 0) peak[0] = fmaxf(peak[0], partials[split * stride].shift);
    }
    shared.anchored_peaks.template reduce<Max>(peak);
    for (uint32 split = threadIdx.x; split < count; split += kThreads) {
      if (candidates[split * stride] >= 0 && partials[split * stride].shift == peak[0]) chosen[0] = split;
    }
    shared.anchored_splits.template reduce<Max>(chosen);
    if (threadIdx.x == 0) anchors[blockIdx.x] = candidates[int(chosen[0]) * stride];
  }
};

}  // namespace oajax
