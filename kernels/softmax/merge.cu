// Joins the summaries of a cut line's parts: [lines, parts] to [lines]. A warp owns a line.
#include "softmax/summary.cuh"

namespace oajax {

template <typename C>
struct SoftmaxMergeParts {
  static constexpr int kThreads = C::kWarps * kWarpSize, kInFlight = 8;
  using Shared = Nothing;

  const float* of_parts;
  float* of_lines;
  int64 lines, parts;

  DEVICE void run(Shared&) const {
    const int64 line = int64(blockIdx.x) * C::kWarps + warp_index();
    if (line >= lines) return;
    const Summary* row = &view_as<const Summary>(of_parts) + line * parts;
    Summary mine{-kInfinity, 0};
    for (int64 first = lane_index(); first < parts; first += kInFlight * kWarpSize) {
      Summary loaded[kInFlight], joined{mine.peak};
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        loaded[i] = first + i * kWarpSize < parts ? row[first + i * kWarpSize] : Summary{-kInfinity, 0};
        joined.peak = fmaxf(joined.peak, loaded[i].peak);
      }
      joined.total = mine.total_under(joined);
      UNROLL for (int i = 0; i < kInFlight; ++i) joined.total += loaded[i].total_under(joined);
      mine = joined;
    }
    mine = join_lanes(mine);
    if (lane_index() == 0) view_as<Summary>(of_lines + 2 * line) = mine;
  }
};

}  // namespace oajax
