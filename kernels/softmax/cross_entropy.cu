// With l = softcap tanh(x / softcap), lse = log Σ exp(l), p = softmax(l) and the smoothing s:
//
//   loss = lse - l[label] - s mean(l - l[label]) + z_loss lse²
//   dx   = dloss (p (1 + 2 z_loss lse) - (1 - s) one_hot(label) - s / classes) dl/dx
//
// Both are 0 for a label that is no class. The forward pass is a kMeasure phase, then a thread for each loss. Without a
// cap and smoothing, that phase is forward.cu's. It saves each line's summary, so the backward pass is a kFinish phase,
// and no line has to fit on chip.
#include "softmax/summary.cuh"

namespace oajax {

struct LossOptions {
  bool has_softcap = false, has_z_loss = false, has_smoothing = false;
  float softcap, z_loss, smoothing;
  int padding = 0;  // the values of -inf after a line's classes

  DEVICE float squashed(float x) const { return tanhf(x * (1 / softcap)); }
  DEVICE float capped(float x) const { return has_softcap ? __fmul_rn(softcap, squashed(x)) : x; }

  // The mean is taken of differences from the label's logit, so that a large part that all logits share cancels first.
  static DEVICE float pivot(float labels_logit) { return labels_logit > -kInfinity ? labels_logit : 0; }
};

template <typename C>
struct CrossEntropyMeasure {
  using Mine = Slice<C>;
  static constexpr int kThreads = Mine::kThreads;
  struct Shared {
    typename Held<C, 0>::Shared x;
    LineReduction<C> of_exponentials, of_differences;
  };

  LineShape shape;
  LossOptions options;
  Batched<const typename C::T> x;
  Batched<const int> labels;
  float *summaries, *means = nullptr;

  DEVICE void run(Shared& shared) const {
    const Mine slice(shape);
    Held<C, 0> logits(shared.x, slice, x);
    const int classes = shape.length - options.padding;
    const int classes_ahead = clamp<int64>(classes - slice.position, 0, slice.stored);
    const float pivot = options.has_smoothing && slice.exists ? pivot_of(slice.batch, classes) : 0;
    logits.settle(slice, -kInfinity);

    // The cap keeps the order of the logits, so this pass needs it only once.
    const Summary top{options.capped(shared.of_exponentials.peaks_of(logits)[0])};
    Floats<1> total{}, mean{};
    const float share = 1.f / classes;
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      const auto values = logits[step];
      Mine::for_each_value([&](int i, int) {
        const bool is_class = Mine::distance(step, i) >= slice.early && Mine::distance(step, i) < classes_ahead;
        const float logit = options.capped(values[i]);
        total[0] += is_class ? top.exp(logit) : 0;
        mean[0] = is_class ? fmaf(logit - pivot, share, mean[0]) : mean[0];
      });
    }
    shared.of_exponentials.of_totals(slice, summaries, {top.peak}, total);
    if (options.has_smoothing) shared.of_differences.of_totals(slice, means, {}, mean);
  }

  DEVICE float pivot_of(int64 line, int classes) const {
    return options.pivot(options.capped(widen(x[line][clamp(*labels[line], 0, classes - 1)])));
  }
};

template <typename C>
struct CrossEntropyLoss {
  static constexpr int kThreads = C::kThreads;
  using Shared = Nothing;

  LossOptions options;
  Batched<const typename C::T> x;
  Batched<const int> labels;
  const float *summaries, *means = nullptr;
  float* loss;
  int64 lines, length;

  DEVICE void run(Shared&) const {
    const int64 line = int64(blockIdx.x) * kThreads + threadIdx.x;
    if (line >= lines) return;
    const Summary whole = view_as<const Summary>(summaries + 2 * line);
    const int label = *labels[line];
    loss[line] = label >= 0 && label < length - options.padding ? loss_of(line, whole, label) : 0;
  }

  DEVICE float loss_of(int64 line, Summary whole, int label) const {
    const float shift = whole.shift(), logit = options.capped(widen(x[line][label]));
    float sum = shift - logit;
    if (options.has_smoothing) {
      const float mean = view_as<const Summary>(means + 2 * line).total;
      const float of_label = options.smoothing < 1 ? (1 - options.smoothing) * sum : 0;
      sum = of_label + options.smoothing * (shift - options.pivot(logit) - mean);
    }
    const float log_total = logf(whole.total), lse = shift + log_total;
    return options.has_z_loss ? sum + log_total + options.z_loss * lse * lse : sum + log_total;
  }
};

template <typename C>
struct CrossEntropyBackward {
  using T = typename C::T;
  using Mine = Slice<C>;
  static constexpr int kThreads = Mine::kThreads;
  using Shared = typename Held<C, 0>::Shared;

  LineShape shape;
  LossOptions options;
  Batched<const T> x;
  Batched<const int> labels;
  Batched<const float> summaries, dloss;
  Batched<T> dx;  // may be x itself, because a thread writes only the values that it has read

  DEVICE void run(Shared& shared) const {
    const Mine slice(shape);
    if (!slice.exists) return;
    Held<C, 0> logits(shared, slice, x);
    const Summary whole = view_as<const Summary>(summaries[slice.batch]);
    const int label = *labels[slice.batch], ahead = clamp<int64>(label - slice.position, -1, slice.stored);
    const int64 classes = shape.length - options.padding;
    const bool counts = label >= 0 && label < classes;
    const float cotangent = *dloss[slice.batch];
    const float growth = options.has_z_loss ? 1 + 2 * options.z_loss * (whole.shift() + logf(whole.total)) : 1;
    const float inverse = growth / whole.total;
    const float of_each = options.smoothing / classes, of_label = 1 - options.smoothing + of_each;
    auto target = [&](int step, int i) -> float {
      const bool is_label = Mine::distance(step, i) == ahead;
      return !options.has_smoothing ? is_label : is_label ? of_label : of_each;
    };
    logits.settle(slice, 0);
    logits.write(slice, dx, [&](int step) {
      auto values = logits[step];
      Mine::for_each_value([&](int i, int) {
        const float squashed = options.has_softcap ? options.squashed(values[i]) : 0;
        const float factor = options.has_softcap ? cotangent * fmaf(-squashed, squashed, 1) : cotangent;
        values[i] = counts ? factor * (whole.exp(options.capped(values[i])) * inverse - target(step, i)) : 0;
      });
      return values;
    });
  }
};

}  // namespace oajax
