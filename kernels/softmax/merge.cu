// Joins the summaries of a line's splits: [lines, splits] to [lines]. A warp owns a line.
//
// With a fold, both arrays have [batches, fold, width] lines. Those that differ only in their fold are one line.
#include "softmax/summary.cuh"

namespace oajax {

template <typename C>
struct SoftmaxMergeSplits {
  static constexpr int kThreads = C::kWarps * kWarpSize, kInFlight = 8;
  using Shared = Nothing;

  const float* partials;
  float* of_lines;
  int64 lines, splits;
  uint32 fold = 1, width = 1;

  DEVICE void run(Shared&) const {
    const int64 line = int64(blockIdx.x) * C::kWarps + warp_index();
    if (line >= lines) return;
    auto folded = [&](int64 index) { return (line / width * fold + index) * width + line % width; };
    auto load = [&](int64 split) {
      return view_as<const Summary>(partials + 2 * (folded(split % fold) * splits + split / fold));
    };
    Summary mine{-kInfinity, 0};
    for (int64 first = lane_index(); first < splits * fold; first += kInFlight * kWarpSize) {
      Summary loaded[kInFlight], joined{mine.peak};
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        loaded[i] = first + i * kWarpSize < splits * fold ? load(first + i * kWarpSize) : Summary{-kInfinity, 0};
        joined.peak = fmaxf(joined.peak, loaded[i].peak);
      }
      joined.total = mine.total_under(joined);
      UNROLL for (int i = 0; i < kInFlight; ++i) joined.total += loaded[i].total_under(joined);
      mine = joined;
    }
    mine = join_lanes(mine);
    if (lane_index() < int(fold)) view_as<Summary>(of_lines + 2 * folded(lane_index())) = mine;
  }
};

}  // namespace oajax
