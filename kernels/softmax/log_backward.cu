// dx = dy - softmax(x) Σ dy along one axis: the gradient of log_softmax. slice.cuh divides the work.
//
// It reads x and each line's saved summary. The exponential of a rounded output would be off by several percent.
// What the mask hides adds nothing to the sum, and gets a gradient of 0.
//
// Its transpose, dx = dy - Σ softmax(x) dy, is the tangent of log_softmax.
#include "softmax/mask.cuh"
#include "softmax/summary.cuh"

namespace oajax {

template <typename C>
struct LogSoftmaxBackward {
  using T = typename C::T;
  using Mine = Slice<C>;
  using Vector = typename Mine::Vector;
  static constexpr int kThreads = Mine::kThreads;
  struct Shared {
    typename Held<C, 0>::Shared x;
    typename Held<C, 1>::Shared dy;
    LineReduction<C> reduction;
  };

  LineShape shape;
  Batched<const T> x, dy;
  Batched<const float> saved;
  LineMask<C> mask;
  Batched<T> dx;
  float* summaries = nullptr;
  bool transposed = false;

  DEVICE void run(Shared& shared) const {
    shared.reduction.begin();
    const Mine slice(shape);
    Held<C, 0> logits(shared.x, slice, x);
    Held<C, 1> cotangents(shared.dy, slice, dy);
    Summary lines[Mine::kLines] = {};
    UNROLL for (int line = 0; line < Mine::kLines; ++line) {
      if (const Summary* of_line = summary_in(saved, slice, line)) lines[line] = *of_line;
    }
    logits.settle(slice, transposed ? -kInfinity : 0);
    cotangents.settle(slice, 0);
    const auto sums = shared.reduction.of_terms(slice, summaries, [&](int step) {
      Vector terms = cotangents[step];
      const Vector of_x = logits[step];
      if (transposed) Mine::for_each_value([&](int i, int line) { terms[i] *= lines[line].exp(of_x[i]); });
      return masked(terms, slice, step);
    });
    if constexpr (C::kPhase == kMeasure) return;

    typename Mine::PerLine factors;
    UNROLL for (int line = 0; line < Mine::kLines; ++line) factors[line] = sums[line].total / lines[line].total;
    logits.write(slice, dx, [&](int step) {
      Vector gradient = cotangents[step];
      const Vector of_x = logits[step];
      Mine::for_each_value(
          [&](int i, int line) { gradient[i] -= (transposed ? 1 : lines[line].exp(of_x[i])) * factors[line]; });
      return masked(gradient, slice, step);
    });
  }

  DEVICE Vector masked(Vector values, const Mine& slice, int step) const {
    if (!mask) return values;
    const Vector kept = mask.load(slice, step);
    Mine::for_each_value([&](int i, int) { values[i] = kept[i] ? values[i] : 0; });
    return values;
  }
};

}  // namespace oajax
