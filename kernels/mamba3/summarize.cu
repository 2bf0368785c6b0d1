// What each split of a long sequence adds to the state, or with kBackward to its gradient: [H, splits, P, N].
// The scans of scan.cuh then start every split at once, each from the sum of the summaries before it.
#include "mamba3/scan.cuh"

namespace oajax {

template <typename C>
struct Mamba3Summarize {
  using Scan = ChunkScan<C, C::kBackward>;
  using Shared = typename Scan::Shared;
  static constexpr int kThreads = Scan::kThreads;

  Mamba3Inputs<C> in;
  const Storage<typename C::Math>* dpre;
  float* summaries;

  DEVICE void run(Shared& shared) const {
    const Mamba3Head<C> head(in);
    if (head.is_skipped()) return;
    if (head.split == (C::kBackward ? 0 : in.splits - 1)) return;  // No split comes after it.
    Scan scan{shared, head};
    auto fetch = [&](Lookahead ahead) {
      head.template fetch_rotated<!C::kBackward>(ahead);
      C::kBackward ? head.fetch_dpre(ahead, dpre) : head.fetch(ahead, in.v);
    };
    scan.summarize(fetch, [&](Token token) {
      const auto rotation = head.rotation(token.index);
      UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
        scan.put(token, rank, head.template rotated<!C::kBackward>(token.index, rank, rotation),
                 C::kBackward ? head.load_dpre(dpre, token.index, rank) : head.expanded(token.index, rank));
      }
    });
    scan.store_state(summaries + head.summary_offset(head.split));
  }
};

}  // namespace oajax
