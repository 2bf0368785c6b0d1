// The step that every backward kernel shares: from a tile of logits and of dp = dout vᵀ to weights and dlogits.
//
//   p = exp(logit - lse)        dlogit = (dp - delta) loss_scale p
//
// Dropout zeroes or scales dp as it did the weight. The loss_scale keeps float16 dlogits in range (problem.cuh). Under
// a soft cap or a score_fn, the gradient of q kᵀ is dlogit times a slope. `differentiate` is the whole step. Some
// kernels call its parts, between their loads.
#pragma once

#include "attention/pairs.cuh"

namespace oajax {

// terms_at(place) gives the RowTerms of the query that a value belongs to.
template <typename C, typename Tile, typename TermsAt>
struct SoftmaxGradient {
  const KeyHead<C>& head;
  TermsAt terms_at;
  float loss_scale;

  // `scores` holds q kᵀ and becomes the weights that multiply dout. `dp` becomes the gradient of q kᵀ. As much as can
  // be is done before await_dp(). shift(logits) comes before the weights are taken.
  template <typename Pairs, typename Bias, typename Shift, typename AwaitDp, typename AddDrift>
  DEVICE void differentiate(const Pairs& pairs, Tile& scores, Tile& dp, Bias bias, Shift shift, AwaitDp await_dp,
                            AddDrift add_drift) const {
    if (!head.problem.has_slopes()) {
      pairs.to_logits(scores, bias);
      shift(scores);
      to_weights(scores);
      await_dp();
      subtract_delta(dp, pairs);
      to_dlogits(dp, scores);
    } else if (head.problem.has_only_a_cap()) {
      await_dp();
      pairs.to_logits(scores, bias);
      Tile::for_each_place([&](Place place) {  // In one pass, so that only one fragment's terms are in registers.
        dp[place] = less_delta(dp[place], pairs, place);
        const float slope = head.slope_at(scores[place]);
        scores[place] = weight(scores[place], place);
        dp[place] = with_slope(dp[place] * scores[place], slope, place, add_drift);
      });
    } else {  // There are no registers to keep the slopes, so they go straight into dp.
      await_dp();
      subtract_delta(dp, pairs);
      pairs.to_logits(scores, bias, &dp);
      shift(scores);
      to_weights(scores);
      to_dlogits(dp, scores);
      Tile::for_each_place([&](Place place) { add_drift(place, dp[place]); });
    }
    pairs.drop(scores);
  }

  DEVICE void to_weights(Tile& logits) const {
    Tile::for_each_place([&](Place place) { logits[place] = weight(logits[place], place); });
  }

  template <typename Pairs>
  DEVICE float after_dropout(float dp, const Pairs& pairs, Place place) const {
    return pairs.keeps(place) ? dp * head.problem.dropout_scale : 0;
  }

  template <typename Pairs>
  DEVICE void subtract_delta(Tile& dp, const Pairs& pairs) const {
    Tile::for_each_place([&](Place place) { dp[place] = less_delta(dp[place], pairs, place); });
  }

  // After subtract_delta.
  DEVICE void to_dlogits(Tile& dp, const Tile& weights) const {
    Tile::for_each_place([&](Place place) { dp[place] *= weights[place]; });
  }

  template <typename AddDrift>
  DEVICE void apply_slopes(Tile& dlogits, const Tile& slopes, AddDrift add_drift) const {
    if (!head.problem.has_slopes()) return;
    Tile::for_each_place(
        [&](Place place) { dlogits[place] = with_slope(dlogits[place], slopes[place], place, add_drift); });
  }

  // In a narrowed problem each row is in its own unit, and the sums over rows need a common one.
  DEVICE void to_common_unit(Tile& weights, Tile& dlogits) const {
    UNROLL for (int n = 0; n < Tile::kAcross; ++n) to_common_unit(weights, dlogits, n);
  }

  // For one column of fragments.
  DEVICE void to_common_unit(Tile& weights, Tile& dlogits, int n) const {
    UNROLL for (int value = 0; value < 8 * Tile::kDown && C::kIsNarrowed; ++value) {
      const Place place{value / 8, n, value % 8};
      weights[place] *= terms_at(place).share * kBackwardGain;
      dlogits[place] *= terms_at(place).share;
    }
  }

 private:
  template <typename Pairs>
  DEVICE float less_delta(float dp, const Pairs& pairs, Place place) const {
    return (after_dropout(dp, pairs, place) - terms_at(place).delta) * loss_scale;
  }

  DEVICE float weight(float logit, Place place) const {
    const RowStatistics row = terms_at(place).statistics;
    return kIsExact<typename C::Math> ? row.fine_probability(logit, head.rate()) : row.probability(logit, head.rate());
  }

  // add_drift(place, term) takes this value's term of its row's drift, which centring.cuh defines.
  template <typename AddDrift>
  DEVICE float with_slope(float dlogit, float slope, Place place, AddDrift add_drift) const {
    add_drift(place, dlogit * (slope - head.peak_slope(terms_at(place).statistics.shift)));
    return dlogit * slope;
  }
};

template <typename Tile, typename C, typename TermsAt>
DEVICE SoftmaxGradient<C, Tile, TermsAt> softmax_gradient(const KeyHead<C>& head, TermsAt terms_at) {
  return {head, terms_at, head.loss_scale()};
}

}  // namespace oajax
