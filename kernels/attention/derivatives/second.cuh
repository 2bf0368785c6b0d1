// The second derivative: the tangents of the backward pass's dq, dk and dv, for a fixed cotangent. With primes for
// tangents, S the logits, P the probabilities, and the scale left out:
//
//   E = dO Vᵀ - delta                  dS = P ∘ E          P' = P ∘ (S' - lse')
//   E' = dO V'ᵀ - delta'               dS' = P' ∘ E + P ∘ E'
//
//   dQ' = dS' K + dS K'                dK' = dS'ᵀ Q + dSᵀ Q'                dV' = P'ᵀ dO
//
// delta = Σ dO O - dlse, and delta' = Σ dO O'. tangent.cu gives O' and lse'. The logits have no soft cap and no slopes.
// second_query.cu and second_key_value.cu each compute the first two lines, which are here.
#pragma once

#include "attention/derivatives/tiles.cuh"

namespace oajax {

// What second_query.cu finds out about a row, and leaves for second_key_value.cu.
struct alignas(16) SecondTerms {
  RowStatistics statistics;
  float delta, delta_tangent, lse_tangent;
};

// One warp's part of a tile. The comments say what each member holds at first, and after differentiate().
template <typename C>
struct SecondStep {
  using Tile = DerivativeTiles<C>;
  static constexpr int kStreamed = C::kOwnsKeys ? C::kRows : C::kKeys;
  static constexpr bool kVariesLogits = Tile::kLogitTerms > 0;
  using Scores = WarpTile<16, kStreamed>;
  using Packed = PackedTile<typename Tile::Math, kStreamed>;

  Scores weights;          // q kᵀ, then P
  Scores weight_tangents;  // its tangent, then P' after dropout
  Scores dlogits;          // dO Vᵀ, then dS
  Scores dlogit_tangents;  // dO V'ᵀ, then dS'

  // E matters only if the logits vary.
  template <typename Douts>
  DEVICE void start_dp(const Douts& douts, const typename Tile::Values& values) {
    if constexpr (kVariesLogits) Tile::template start_pairs<C::kValueDim>(dlogits, douts, values[kPrimal]);
    if constexpr (C::kVariesValue) Tile::template start_pairs<C::kValueDim>(dlogit_tangents, douts, values[kTangent]);
  }

  // Waits until only kPending GEMMs are left, of which that for S must be none.
  template <int kPending, typename Pairs, typename Bias, typename TermsAt>
  DEVICE void find_weights(const Pairs& pairs, Bias bias, TermsAt terms_at) {
    Tile::template finish<kPending>(weights);
    pairs.to_logits(weights, bias);
    Scores::for_each_place([&](Place place) {
      weights[place] = terms_at(place).statistics.probability(weights[place], pairs.head.rate());
    });
  }

  template <typename Pairs, typename TermsAt>
  DEVICE void differentiate(const Pairs& pairs, TermsAt terms_at) {
    if constexpr (kVariesLogits) {
      Tile::template finish<0>(weight_tangents, dlogits);
      pairs.clear_hidden(weight_tangents, weights);
    }
    if constexpr (C::kVariesValue) Tile::template finish<0>(dlogit_tangents);
    const float loss_scale = pairs.head.loss_scale();
    Scores::for_each_place([&](Place place) {
      const SecondTerms terms = terms_at(place);
      const bool is_kept = pairs.keeps(place);
      auto excess = [&](float dp, float delta) {
        return ((is_kept ? dp * pairs.head.problem.dropout_scale : 0) - delta) * loss_scale;
      };
      const float weight = weights[place];
      dlogit_tangents[place] = weight * excess(C::kVariesValue ? dlogit_tangents[place] : 0, terms.delta_tangent);
      if constexpr (kVariesLogits) {
        // Rounded as lse' was, so that a row with one key gets exactly 0.
        const float centred = __fmul_rn(weight_tangents[place], pairs.head.scale) - terms.lse_tangent;
        dlogits[place] = weight * excess(dlogits[place], terms.delta);
        dlogit_tangents[place] = fmaf(dlogits[place], centred, dlogit_tangents[place]);
        weight_tangents[place] = is_kept ? weight * centred : 0;
      }
    });
  }
};

}  // namespace oajax
