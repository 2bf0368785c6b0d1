// The step that every backward kernel shares: from a tile of logits and of dp = dout vᵀ to weights and dlogits.
//
//   p = exp(logit - lse)        dlogit = (dp - delta) gain p
//
// The gain keeps float16 dlogits in range (problem.cuh). Under a soft cap, the gradient of q kᵀ is dlogit times the
// cap's slope. `differentiate` is the whole step. A kernel calls its parts to run some of them while it waits for
// a product.
#pragma once

#include "attention/problem.cuh"

namespace oajax {

// terms_at(place) gives the RowTerms of the query that a value belongs to.
template <typename C, typename Tile, typename TermsAt>
struct SoftmaxGradient {
  const KeyHead<C>& head;
  TermsAt terms_at;
  float gain;

  // `scores` holds logits and becomes p, and `dp` becomes the gradient of q kᵀ. The logits have no bias.
  template <typename AddDrift>
  DEVICE void differentiate(Tile& scores, Tile& dp, AddDrift add_drift) const {
    subtract_delta(dp);
    Tile::for_each_place([&](Place place) {
      const float slope = head.slope_at(scores[place]);
      scores[place] = weight(scores[place], place);
      dp[place] *= scores[place];
      if (head.problem.has_softcap) dp[place] = through_cap(dp[place], slope, place, add_drift);
    });
  }

  DEVICE void to_weights(Tile& logits) const {
    Tile::for_each_place([&](Place place) { logits[place] = weight(logits[place], place); });
  }

  DEVICE void subtract_delta(Tile& dp) const {
    Tile::for_each_place([&](Place place) { dp[place] = (dp[place] - terms_at(place).delta) * gain; });
  }

  // After subtract_delta.
  DEVICE void to_dlogits(Tile& dp, const Tile& weights) const {
    Tile::for_each_place([&](Place place) { dp[place] *= weights[place]; });
  }

  template <typename AddDrift>
  DEVICE void apply_slopes(Tile& dlogits, const Tile& slopes, AddDrift add_drift) const {
    if (!head.problem.has_softcap) return;
    Tile::for_each_place(
        [&](Place place) { dlogits[place] = through_cap(dlogits[place], slopes[place], place, add_drift); });
  }

 private:
  DEVICE float weight(float logit, Place place) const {
    return terms_at(place).statistics.probability(logit, head.rate());
  }

  // add_drift(place, term) takes this value's term of its row's drift, which centring.cuh defines.
  template <typename AddDrift>
  DEVICE float through_cap(float dlogit, float slope, Place place, AddDrift add_drift) const {
    add_drift(place, dlogit * (slope - head.slope_at(terms_at(place).statistics.shift)));
    return dlogit * slope;
  }
};

template <typename Tile, typename C, typename TermsAt>
DEVICE SoftmaxGradient<C, Tile, TermsAt> softmax_gradient(const KeyHead<C>& head, TermsAt terms_at) {
  return {head, terms_at, head.gain()};
}

}  // namespace oajax
