// y = softmax(scale x + mask) along one axis, or with kLog its logarithm. slice.cuh divides the work.
//
// What a bool mask hides is 0, or -inf, whatever the rest of its line. A line of -inf is NaN as in JAX, unless
// `is_masked_softmax`. Staged values keep their dtype, so they take no scale and no float mask.
#include "softmax/mask.cuh"
#include "softmax/summary.cuh"

namespace oajax {

template <typename C>
struct SoftmaxForward {
  using T = typename C::T;
  using Mask = typename C::Mask;
  using Mine = Slice<C>;
  using Vector = typename Mine::Vector;
  static constexpr int kThreads = Mine::kThreads;
  struct Shared {
    typename Held<C, 0>::Shared x;
    LineReduction<C> reduction;
  };

  LineShape shape;
  Batched<const T> x;
  Batched<T> y;
  Batched<float> saved;  // each line's Summary, for the gradient of the logarithm
  LineMask<C> mask;
  bool is_masked_softmax = false;
  float scale = 1;
  float* summaries = nullptr;

  DEVICE void run(Shared& shared) const {
    shared.reduction.begin();
    const Mine slice(shape);
    Held<C, 0> logits(shared.x, slice, x);
    if (C::kStaged || !(mask || is_masked_softmax)) logits.settle(slice, -kInfinity);
    if (mask || is_masked_softmax) apply_mask(slice, logits);
    const auto lines = shared.reduction.of_exponentials(slice, summaries, logits);
    if constexpr (C::kPhase == kMeasure) return;

    typename Mine::PerLine normalizer;
    bool has_nan = false;
    UNROLL for (int line = 0; line < Mine::kLines; ++line) {
      const float total = lines[line].total;
      normalizer[line] = C::kLog ? logf(total) : is_masked_softmax && total == 0 ? 0 : fast_reciprocal(total);
      has_nan |= !(total > 0);
      if (!saved || !slice.is_first || slice.split > 0) continue;
      if (Summary* to = summary_in(saved, slice, line)) *to = {lines[line].shift(), total};
    }
    logits.write(slice, y, [&](int step) {
      Vector values = logits[step];
      Mine::for_each_value([&](int i, int line) {
        values[i] = C::kLog ? values[i] - lines[line].shift() - normalizer[line]
                            : lines[line].exp(values[i]) * normalizer[line];
      });
      if (mask && !is_masked_softmax && has_nan) {
        const Vector kept = mask.load(slice, step);
        Mine::for_each_value([&](int i, int) { values[i] = kept[i] ? values[i] : C::kLog ? -kInfinity : 0; });
      }
      return values;
    });
  }

  DEVICE void apply_mask(const Mine& slice, Held<C, 0>& logits) const {
    constexpr bool kAdds = !kSame<Mask, bool>;
    constexpr int kInFlight = C::kStaged ? 4 : C::kSteps;
    UNROLL for (int first = 0; first < C::kSteps; first += kInFlight) {
      Vector masks[kInFlight] = {};
      UNROLL for (int step = first; step < lesser(first + kInFlight, C::kSteps); ++step) {
        if (mask) masks[step - first] = mask.load(slice, step);
      }
      UNROLL for (int step = first; step < lesser(first + kInFlight, C::kSteps); ++step) {
        Vector values = logits[step];
        Mine::for_each_value([&](int i, int) {
          const float of_mask = masks[step - first][i];
          const bool is_past = Mine::distance(step, shape.causal ? i : 0) >= slice.visible;
          values[i] = kAdds ? fmaf(values[i], scale, of_mask) : __fmul_rn(values[i], scale);
          if (is_past || (mask && !kAdds && !of_mask)) values[i] = -kInfinity;
        });
        logits.set(step, values);
      }
    }
  }
};

}  // namespace oajax
