// dx = scale y (dy - Σ dy y) along one axis, from the saved output alone. slice.cuh divides the work.
#include "softmax/summary.cuh"

namespace oajax {

template <typename C>
struct SoftmaxBackward {
  using T = typename C::T;
  using Mine = Slice<C>;
  static constexpr int kThreads = Mine::kThreads;
  struct Shared {
    typename Held<C, 0>::Shared y;
    typename Held<C, 1>::Shared dy;
    LineReduction<C> reduction;
  };

  LineShape shape;
  Batched<const T> y, dy;
  Batched<T> dx;
  Batched<float> dots;          // Σ dy y of each line, for the gradient of a mask
  bool zero_is_hidden = false;  // Where y is 0, dy then never matters, even if it is NaN.
  float scale = 1;
  float* summaries = nullptr;

  DEVICE float times(float output, float factor) const { return zero_is_hidden && output == 0 ? 0 : output * factor; }

  DEVICE void run(Shared& shared) const {
    shared.reduction.begin();
    const Mine slice(shape);
    Held<C, 0> outputs(shared.y, slice, y);
    Held<C, 1> cotangents(shared.dy, slice, dy);
    outputs.settle(slice, 0);
    cotangents.settle(slice, 0);
    const auto lines = shared.reduction.of_terms(slice, summaries, [&](int step) {
      auto terms = cotangents[step];
      const auto of_y = outputs[step];
      Mine::for_each_value([&](int i, int) { terms[i] = times(of_y[i], terms[i]); });
      return terms;
    });
    if constexpr (C::kPhase == kMeasure) return;

    outputs.write(slice, dx, [&](int step) {
      auto gradient = cotangents[step];
      const auto of_y = outputs[step];
      Mine::for_each_value(
          [&](int i, int line) { gradient[i] = times(scale * of_y[i], gradient[i] - lines[line].total); });
      return gradient;
    });
    if (dots && slice.leads && slice.split == 0) dots[slice.batch][slice.line] = lines[0].total;
  }
};

}  // namespace oajax
