// Joins the summaries of a cut line's parts: [lines, parts] to [lines]. A warp owns a line.
#include "softmax/slice.cuh"

namespace oajax {

template <typename C>
struct SoftmaxMergeParts {
  static constexpr int kThreads = C::kWarps * kWarpSize;
  using Shared = Nothing;

  const float* of_parts;
  float* of_lines;
  int64 lines, parts;

  DEVICE void run(Shared&) const {
    const int64 line = int64(blockIdx.x) * C::kWarps + warp_index();
    if (line >= lines) return;
    const Summary* mine = &view_as<const Summary>(of_parts) + line * parts;
    float peak = -kInfinity, total = 0;
    for (int64 part = lane_index(); part < parts; part += kWarpSize) peak = fmaxf(peak, mine[part].peak);
    peak = reduce_lanes<Max>(peak);
    for (int64 part = lane_index(); part < parts; part += kWarpSize) {
      total += mine[part].total * shifted_exp(mine[part].peak, shift_of(peak));
    }
    total = reduce_lanes<Sum>(total);
    if (lane_index() == 0) view_as<Summary>(of_lines + 2 * line) = {peak, total};
  }
};

}  // namespace oajax
