// What a cross-entropy needs to know of a line's logits. Whoever holds a part of a line measures that part, and
// cross_entropy.cu joins the parts.
#pragma once

#include "common/reduce.cuh"

namespace oajax {

// A value x has the logit l = softcap tanh(x / softcap) / temperature.
struct LossOptions {
  bool has_softcap = false, has_temperature = false, has_z_loss = false, has_smoothing = false;
  bool has_moments = false;  // the entropy and the derivatives in the temperature need them
  float softcap, z_loss, smoothing;
  int padding = 0;  // the values after a line's classes

  static DEVICE float rate_of(float temperature) { return temperature > 0 ? 1 / temperature : kInfinity * 0; }

  DEVICE float squashed(float x) const { return tanhf(x * (1 / softcap)); }

  // It keeps the order of the values.
  DEVICE float logit(float x, float rate) const {
    const float capped = has_softcap ? __fmul_rn(softcap, squashed(x)) : x;
    return has_temperature ? __fmul_rn(capped, rate) : capped;
  }
};

// Sums over some classes, where d = l - shift().
struct alignas(8) Moments {
  float peak, total;    // Σ e^d
  float first, second;  // Σ e^d d and Σ e^d d²
  float mean, share;    // Σ d and Σ 1, over the line's number of classes

  // e^d is 0 from here on. With d cut off, so are its products for a logit of -inf.
  static DEVICE float cut_off(float d) { return fmaxf(d, -128); }

  DEVICE float shift() const { return peak == -kInfinity ? 0 : peak; }

  // What is no class must come as a value of -inf.
  DEVICE void add(const LossOptions& options, float logit, bool is_class, float share_of_one) {
    const float d = logit - shift(), weight = is_class || !options.has_softcap ? fast_exp2(d * kLog2e) : 0;
    total += weight;
    if (options.has_moments) {
      const float term = weight * cut_off(d);
      first += term;
      second = fmaf(term, cut_off(d), second);
    }
    if (options.has_smoothing && is_class) {
      mean = fmaf(d, share_of_one, mean);
      share += share_of_one;
    }
  }

  // A part whose peak is no higher.
  DEVICE void add(const LossOptions& options, const Moments& part) {
    const float weight = shifted_exp(part.peak, shift()), step = cut_off(part.peak - shift());
    total = fmaf(weight, part.total, total);
    if (options.has_moments) {
      const float moved = fmaf(step, part.total, part.first);
      first = fmaf(weight, moved, first);
      second = fmaf(weight, fmaf(step, moved + part.first, part.second), second);
    }
    if (options.has_smoothing) mean += fmaf(part.shift() - shift(), part.share, part.mean);
  }

  // Calls sum(x, y) on each pair of the sums that these options keep, except the total.
  template <typename Sum>
  DEVICE void for_each_optional_pair(const LossOptions& options, Sum sum) {
    if (options.has_moments) sum(first, second);
    if (options.has_smoothing) sum(mean, share);
  }

  // Over kCount neighbouring lanes with the same peak.
  template <int kCount>
  DEVICE void sum_lanes(const LossOptions& options) {
    total = reduce_lanes<Sum, kCount>(total);
    for_each_optional_pair(options, [](float& x, float& y) {
      x = reduce_lanes<Sum, kCount>(x);
      y = reduce_lanes<Sum, kCount>(y);
    });
  }
};

}  // namespace oajax
