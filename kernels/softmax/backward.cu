// dx = scale y (dy - Σ dy y) along one axis, from the saved output alone. slice.cuh divides the work.
#include "softmax/slice.cuh"

namespace oajax {

template <typename C>
struct SoftmaxBackward {
  using T = typename C::T;
  using Mine = Slice<C>;
  static constexpr int kThreads = Mine::kThreads;
  using Shared = typename Mine::Reduction;

  LineShape shape;
  Batched<const T> y, dy;
  Batched<T> dx;
  Batched<float> dots;  // Σ dy y of each line, for the gradient of a mask
  float scale = 1;
  float* summaries = nullptr;  // of each part when measuring, and of each line when finishing

  DEVICE void run(Shared& reduction) const {
    const Mine slice(shape);
    const auto outputs = slice.load(y[slice.batch] + slice.offset);
    auto gradients = slice.load(dy[slice.batch] + slice.offset);
    typename Mine::PerLine dot{};

    if constexpr (C::kPhase == kFinish) {
      UNROLL for (int line = 0; line < Mine::kLines; ++line) {
        if (slice.stored > 0) dot[line] = view_as<Summary>(summaries + 2 * (slice.flat_line + line)).total;
      }
    } else {
      Mine::for_each([&](int step, int i, int line) { dot[line] += outputs[step][i] * gradients[step][i]; });
      reduction.template reduce<Sum>(dot);
    }

    if constexpr (C::kPhase == kMeasure) {
      UNROLL for (int line = 0; line < Mine::kLines; ++line) {
        float* mine = summaries + 2 * ((slice.flat_line + line) * shape.parts + slice.part);
        if (slice.leads) view_as<Summary>(mine) = {0, dot[line]};
      }
    } else {
      Mine::for_each([&](int step, int i, int line) {
        gradients[step][i] = scale * outputs[step][i] * (gradients[step][i] - dot[line]);
      });
      slice.store(dx[slice.batch] + slice.offset, gradients);
      if (dots && slice.leads && slice.part == 0) dots[slice.batch][slice.line] = dot[0];
    }
  }
};

}  // namespace oajax
