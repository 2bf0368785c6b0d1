// y of Mamba-3 MIMO, and the state after the last token. scan.cuh has the recurrence and the division of work.
#include "mamba3/readout.cuh"

namespace oajax {

template <typename C>
struct Mamba3Forward : Readout<C> {
  using Base = Readout<C>;

  Batched<typename C::T> y;
  Batched<float> final_ssm;

  DEVICE void run(typename Base::Shared& shared) const {
    const Mamba3Head<C> head(this->in);
    if (head.is_skipped()) return;
    typename Base::Scan scan{shared, head};
    auto finish = [&](Token token) {
      const auto sum =
          this->project(head, token.index, [&](int rank) { return Base::before_norm(scan, head, token, rank); });
      if (token.exists) head.store_head_row(y[head.batch] + head.token_offset(token.index), sum);
    };
    scan.run([&](Lookahead ahead) { this->fetch(head, ahead); },
             [&](Token token) { Base::load_token(scan, head, token); }, finish);
    if (final_ssm && head.split == this->in.splits - 1) scan.store_state(final_ssm[head.batch] + head.ssm_offset());
  }
};

}  // namespace oajax
