// With l = softcap tanh(x / softcap), lse = log Σ exp(l), p = softmax(l) and the smoothing s:
//
//   loss = lse - l[label] - s mean(l - l[label]) + z_loss lse²
//   dx   = dloss (p (1 + 2 z_loss lse) - (1 - s) one_hot(label) - s / classes) dl/dx
//
// Both are 0 for a label that is no class. The forward pass is a kMeasure phase, then a thread for each loss. Without a
// cap and smoothing, that phase is forward.cu's. It saves each line's summary, so the backward pass is a kFinish phase,
// and no line has to fit on chip. Where dloss is known beforehand and a line does fit, one kernel does all of that.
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

struct LineMeasures {
  Summary exponentials;
  float mean;  // of the differences from the pivot
};

// One line's label, and the steps of the formulas above.
template <typename C>
struct LabelledLine {
  struct Reductions {
    LineReduction<C> of_exponentials, of_differences;
  };

  const LossOptions& options;
  int classes, label;

  DEVICE bool counts() const { return label >= 0 && label < classes; }

  DEVICE float labels_logit(const typename C::T* line) const {
    return options.capped(widen(line[clamp(label, 0, classes - 1)]));
  }

  // A kMeasure phase writes its results to the two arrays.
  template <typename Logits>
  DEVICE LineMeasures measure(Reductions& shared, const Slice<C>& slice, const Logits& logits, float pivot,
                              float* summaries = nullptr, float* means = nullptr) const {
    using Mine = Slice<C>;
    const int classes_ahead = clamp<int64>(classes - slice.position, 0, slice.stored);
    // The cap keeps the order of the logits, so this pass needs it only once.
    const Summary top{options.capped(shared.of_exponentials.peaks_of(logits)[0])};
    Floats<1> total{}, mean{};
    const float share = 1.f / classes;
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      const auto values = logits[step];
      Mine::for_each_value([&](int i, int) {
        const bool is_class = Mine::distance(step, i) >= slice.early && Mine::distance(step, i) < classes_ahead;
        const float logit = options.capped(values[i]);
        total[0] += is_class || !options.has_softcap ? top.exp(logit) : 0;  // Without a cap, the others are -inf.
        mean[0] = is_class ? fmaf(logit - pivot, share, mean[0]) : mean[0];
      });
    }
    LineMeasures measures{shared.of_exponentials.of_totals(slice, summaries, {top.peak}, total)[0]};
    if (options.has_smoothing) {
      shared.of_differences.begin();
      measures.mean = shared.of_differences.of_totals(slice, means, {}, mean)[0].total;
    }
    return measures;
  }

  DEVICE float loss(LineMeasures measures, float logit) const {
    if (!counts()) return 0;
    const float shift = measures.exponentials.shift();
    float sum = shift - logit;
    if (options.has_smoothing) {
      const float of_label = options.smoothing < 1 ? (1 - options.smoothing) * sum : 0;
      sum = of_label + options.smoothing * (shift - options.pivot(logit) - measures.mean);
    }
    const float log_total = logf(measures.exponentials.total), lse = shift + log_total;
    return options.has_z_loss ? sum + log_total + options.z_loss * lse * lse : sum + log_total;
  }

  // dx may be x itself, because a thread writes only the values that it holds.
  template <typename Logits>
  DEVICE void write_gradient(const Slice<C>& slice, const Logits& logits, Summary whole, float dloss,
                             const Batched<typename C::T>& dx) const {
    using Mine = Slice<C>;
    const int ahead = clamp<int64>(label - slice.position, -1, slice.stored);
    const float growth = options.has_z_loss ? 1 + 2 * options.z_loss * (whole.shift() + logf(whole.total)) : 1;
    const float inverse = growth / whole.total;
    const float of_each = options.smoothing / classes, of_label = 1 - options.smoothing + of_each;
    auto target = [&](int step, int i) -> float {
      const bool is_label = Mine::distance(step, i) == ahead;
      return !options.has_smoothing ? is_label : is_label ? of_label : of_each;
    };
    logits.write(slice, dx, [&](int step) {
      auto values = logits[step];
      Mine::for_each_value([&](int i, int) {
        const float squashed = options.has_softcap ? options.squashed(values[i]) : 0;
        const float factor = options.has_softcap ? dloss * fmaf(-squashed, squashed, 1) : dloss;
        values[i] = counts() ? factor * (whole.exp(options.capped(values[i])) * inverse - target(step, i)) : 0;
      });
      return values;
    });
  }
};

// What all the kernels below take.
template <typename C>
struct LabelledLogits {
  LineShape shape;
  LossOptions options;
  Batched<const typename C::T> x;
  Batched<const int> labels;

  DEVICE LabelledLine<C> line_at(int64 index) const {
    return {options, int(shape.length - options.padding), index < shape.batches ? *labels[index] : -1};
  }
};

template <typename C>
struct CrossEntropyMeasure : LabelledLogits<C> {
  static constexpr int kThreads = Slice<C>::kThreads;
  struct Shared {
    typename Held<C, 0>::Shared x;
    typename LabelledLine<C>::Reductions reductions;
  };

  float *summaries, *means = nullptr;

  DEVICE void run(Shared& shared) const {
    const Slice<C> slice(this->shape);
    Held<C, 0> logits(shared.x, slice, this->x);
    const auto line = this->line_at(slice.batch);
    const float pivot = slice.exists ? LossOptions::pivot(line.labels_logit(this->x[slice.batch])) : 0;
    logits.settle(slice, -kInfinity);
    line.measure(shared.reductions, slice, logits, pivot, summaries, means);
  }
};

template <typename C>
struct CrossEntropyLoss : LabelledLogits<C> {
  static constexpr int kThreads = C::kThreads;
  using Shared = Nothing;

  const float *summaries, *means = nullptr;
  float* loss;

  DEVICE void run(Shared&) const {
    const int64 index = int64(blockIdx.x) * kThreads + threadIdx.x;
    if (index >= this->shape.batches) return;
    const auto line = this->line_at(index);
    const float mean = this->options.has_smoothing ? view_as<const Summary>(means + 2 * index).total : 0;
    loss[index] = line.loss({view_as<const Summary>(summaries + 2 * index), mean}, line.labels_logit(this->x[index]));
  }
};

template <typename C>
struct CrossEntropyBackward : LabelledLogits<C> {
  static constexpr int kThreads = Slice<C>::kThreads;
  using Shared = typename Held<C, 0>::Shared;

  Batched<const float> summaries, dloss;
  Batched<typename C::T> dx;

  DEVICE void run(Shared& shared) const {
    const Slice<C> slice(this->shape);
    if (!slice.exists) return;
    Held<C, 0> logits(shared, slice, this->x);
    const auto line = this->line_at(slice.batch);
    const Summary whole = view_as<const Summary>(summaries[slice.batch]);
    const float cotangent = *dloss[slice.batch];
    logits.settle(slice, 0);
    line.write_gradient(slice, logits, whole, cotangent, dx);
  }
};

template <typename C>
struct CrossEntropyAndGradient : LabelledLogits<C> {
  static constexpr int kThreads = Slice<C>::kThreads;
  using Shared = typename CrossEntropyMeasure<C>::Shared;

  Batched<const float> dloss;
  float* loss;
  Batched<typename C::T> dx;

  DEVICE void run(Shared& shared) const {
    shared.reductions.of_exponentials.begin();
    const Slice<C> slice(this->shape);
    Held<C, 0> logits(shared.x, slice, this->x);
    const auto line = this->line_at(slice.batch);
    const float logit = slice.exists ? line.labels_logit(this->x[slice.batch]) : 0;
    const float cotangent = slice.exists ? *dloss[slice.batch] : 0;
    logits.settle(slice, -kInfinity);
    __syncwarp();  // With the reduction's barriers, it keeps the gradient off the label's logit until that is read.
    const LineMeasures measures = line.measure(shared.reductions, slice, logits, LossOptions::pivot(logit));
    if (slice.leads && slice.split == 0) loss[slice.batch] = line.loss(measures, logit);
    line.write_gradient(slice, logits, measures.exponentials, cotangent, dx);
  }
};

}  // namespace oajax
