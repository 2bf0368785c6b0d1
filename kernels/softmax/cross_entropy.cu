// loss = log Σ exp(x) - x[label], and dx = dloss (softmax(x) - one_hot(label)). Both are 0 for a label outside the
// line.
//
// The forward pass is the kMeasure phase of forward.cu, then a thread for each loss. It saves each line's summary, so
// the backward pass is a kFinish phase, and no line has to fit on chip.
#include "softmax/summary.cuh"

namespace oajax {

template <typename C>
struct CrossEntropyLoss {
  static constexpr int kThreads = C::kThreads;
  using Shared = Nothing;

  Batched<const typename C::T> x;
  Batched<const int> labels;
  const float* summaries;
  float* loss;
  int64 lines, length;

  DEVICE void run(Shared&) const {
    const int64 line = int64(blockIdx.x) * kThreads + threadIdx.x;
    if (line >= lines) return;
    const Summary whole = view_as<const Summary>(summaries + 2 * line);
    const int label = *labels[line];
    loss[line] = label >= 0 && label < length ? whole.shift() - widen(x[line][label]) + logf(whole.total) : 0;
  }
};

template <typename C>
struct CrossEntropyBackward {
  using T = typename C::T;
  using Mine = Slice<C>;
  static constexpr int kThreads = Mine::kThreads;
  using Shared = typename Held<C, 0>::Shared;

  LineShape shape;
  Batched<const T> x;
  Batched<const int> labels;
  Batched<const float> summaries, dloss;
  Batched<T> dx;

  DEVICE void run(Shared& shared) const {
    const Mine slice(shape);
    if (!slice.exists) return;
    Held<C, 0> logits(shared, slice, x);
    const Summary whole = view_as<const Summary>(summaries[slice.batch]);
    const int label = *labels[slice.batch], ahead = clamp<int64>(label - slice.position, -1, slice.stored);
    const bool counts = label >= 0 && label < shape.length;
    const float cotangent = *dloss[slice.batch], inverse = 1 / whole.total;
    logits.settle(slice, 0);
    logits.write(slice, dx, [&](int step) {
      auto values = logits[step];
      Mine::for_each_value([&](int i, int) {
        values[i] = counts ? cotangent * (whole.exp(values[i]) * inverse - (Mine::distance(step, i) == ahead)) : 0;
      });
      return values;
    });
  }
};

}  // namespace oajax
