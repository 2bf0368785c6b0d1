// The scan for pre = earlier + γ own + skip V, which the forward pass and the start of the backward pass share.
#pragma once

#include "mamba3/output_stage.cuh"
#include "mamba3/scan.cuh"

namespace oajax {

template <typename C, bool kHasCovalues = false>
struct Readout : OutputStage<C> {
  using Head = Mamba3Head<C>;
  using Scan = ChunkScan<C, false, kHasCovalues>;
  using Row = typename Head::HeadRow;
  using Shared = typename Scan::Shared;
  static constexpr int kThreads = Scan::kThreads;

  Mamba3Inputs<C> in;

  DEVICE void fetch(const Head& head, Lookahead ahead) const {
    head.template fetch_rotated<false>(ahead);
    head.template fetch_rotated<true>(ahead);
    head.fetch(ahead, in.v);
    if (this->z) head.fetch(ahead, this->z);
  }

  static DEVICE void load_token(Scan& scan, const Head& head, Token token) {
    const auto rotation = head.rotation(token.index);
    UNROLL for (int rank = 0; rank < C::kRank; ++rank) {
      scan.put(token, rank, head.template rotated<false>(token.index, rank, rotation),
               head.template rotated<true>(token.index, rank, rotation), head.expanded(token.index, rank));
    }
  }

  static DEVICE Row before_norm(const Scan& scan, const Head& head, Token token, int rank) {
    Row pre = scan.earlier(token, rank);
    add_scaled(pre, head.weights(token.index).own, scan.own(token, rank));
    if (head.in.skip) add_scaled(pre, head.skip(), scan.value(token, rank));
    return pre;
  }
};

}  // namespace oajax
