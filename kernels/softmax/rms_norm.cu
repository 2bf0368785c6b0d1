// y = r x weight along the last axis, where r = 1 / √(mean x² + eps), and with g = dy weight its gradient
// dx = r (g - r² x mean(g x)). slice.cuh divides the work. The weight is read as a mask is.
#include "softmax/mask.cuh"
#include "softmax/summary.cuh"

namespace oajax {

template <typename C>
DEVICE auto times_weight(typename Slice<C>::Vector values, const LineMask<C>& weight, const Slice<C>& slice, int step) {
  if (!weight) return values;
  const auto factors = weight.load(slice, step);
  Slice<C>::for_each_value([&](int i, int) { values[i] = __fmul_rn(values[i], factors[i]); });
  return values;
}

template <typename C>
struct RmsNormForward {
  using Mine = Slice<C>;
  static constexpr int kThreads = Mine::kThreads;
  struct Shared {
    typename Held<C, 0>::Shared x;
    LineReduction<C> reduction;
  };

  LineShape shape;
  Batched<const typename C::T> x;
  LineMask<C> weight;
  Batched<typename C::T> y;
  Batched<float> factors;  // r
  float eps;
  float* summaries = nullptr;

  DEVICE void run(Shared& shared) const {
    shared.reduction.begin();
    const Mine slice(shape);
    Held<C, 0> inputs(shared.x, slice, x);
    inputs.settle(slice, 0);
    const auto lines = shared.reduction.of_terms(slice, summaries, [&](int step) {
      auto values = inputs[step];
      Mine::for_each_value([&](int i, int) { values[i] = __fmul_rn(values[i], values[i]); });
      return values;
    });
    if constexpr (C::kPhase == kMeasure) return;

    const float factor = rsqrtf(fmaf(lines[0].total, fast_reciprocal(shape.length), eps));
    inputs.write(slice, y, [&](int step) {
      auto values = inputs[step];
      Mine::for_each_value([&](int i, int) { values[i] *= factor; });
      return times_weight(values, weight, slice, step);
    });
    if (slice.leads && slice.split == 0) *factors[slice.batch] = factor;
  }
};

template <typename C>
struct RmsNormBackward {
  using Mine = Slice<C>;
  static constexpr int kThreads = Mine::kThreads;
  struct Shared {
    typename Held<C, 0>::Shared x;
    typename Held<C, 1>::Shared dy;
    LineReduction<C> reduction;
  };

  LineShape shape;
  Batched<const typename C::T> x, dy;
  LineMask<C> weight;
  Batched<const float> factors;
  Batched<typename C::T> dx;
  float* summaries = nullptr;

  DEVICE void run(Shared& shared) const {
    shared.reduction.begin();
    const Mine slice(shape);
    Held<C, 0> inputs(shared.x, slice, x);
    Held<C, 1> cotangents(shared.dy, slice, dy);
    const float factor = slice.exists ? *factors[slice.batch] : 0;
    inputs.settle(slice, 0);
    cotangents.settle(slice, 0);
    const auto lines = shared.reduction.of_terms(slice, summaries, [&](int step) {
      auto terms = times_weight(cotangents[step], weight, slice, step);
      const auto values = inputs[step];
      Mine::for_each_value([&](int i, int) { terms[i] *= values[i] * factor; });
      return terms;
    });
    if constexpr (C::kPhase == kMeasure) return;

    const float mean = lines[0].total / shape.length;
    inputs.write(slice, dx, [&](int step) {
      auto gradient = times_weight(cotangents[step], weight, slice, step);
      const auto values = inputs[step];
      Mine::for_each_value([&](int i, int) { gradient[i] = factor * (gradient[i] - values[i] * factor * mean); });
      return gradient;
    });
  }
};

}  // namespace oajax
