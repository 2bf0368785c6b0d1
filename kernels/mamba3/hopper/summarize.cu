// What each split of a long sequence adds to the state, or to its gradient, on Hopper. ../summarize.cu says why.
//
// One warpgroup carries the state through the split (carrier.cuh), and another supplies it.
#include "mamba3/hopper/carrier.cuh"

namespace oajax {

template <typename C>
struct Mamba3HopperSummarize {
  static constexpr int kThreads = 2 * kWarpgroupThreads;
  using Shared = ChunkPipeline<C>;

  Mamba3Inputs<C> in;
  ChunkSources sources;
  float* summaries;

  DEVICE void run(Shared& pipeline) const {
    const Mamba3Head<C> head(in);
    if (head.is_skipped()) return;
    if (head.split == (C::kBackward ? 0 : in.splits - 1)) return;  // No split comes after it.
    const ChunkWalk<C, C::kBackward> walk{pipeline, sources, head};
    walk.begin(1);
    if (warpgroup_index() == 1) return walk.supply();
    Carrier<C, C::kBackward, false> carrier{walk};
    carrier.run([](const Chunk<C>&) {});
    carrier.store_state(summaries + head.summary_offset(head.split));
  }
};

}  // namespace oajax
