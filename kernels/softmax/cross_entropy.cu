// With the logits l of moments.cuh, lse = log Σ exp(l), p = softmax(l) and the smoothing s:
//
//   loss    = lse - (1 - s) l[label] - s mean(l) + z_loss lse²
//   entropy = -Σ p log p
//   dl      = dloss (p (1 + 2 z_loss lse) - (1 - s) one_hot(label) - s / classes) - dentropy p (log p + entropy)
//
// All are 0 for a label that is no class. The forward pass measures each split of a line, unless the head's GEMM has
// done that, and then joins them. It saves each line's summary, so no line has to fit on chip in either pass.
#include "softmax/moments.cuh"
#include "softmax/summary.cuh"

namespace oajax {

// What all the kernels below take.
template <typename C>
struct LabelledLogits {
  LineShape shape;
  LossOptions options;
  Batched<const typename C::T> x;
  Batched<const int> labels;
  Batched<const float> temperature;

  DEVICE int classes() const { return shape.length - options.padding; }
  DEVICE bool is_class(int label) const { return label >= 0 && label < classes(); }
  DEVICE float rate(int64 line) const { return options.has_temperature ? options.rate_of(*temperature[line]) : 1; }
};

template <typename C>
struct CrossEntropyMeasure : LabelledLogits<C> {
  using Mine = Slice<C>;
  static constexpr int kThreads = Mine::kThreads;
  struct Shared {
    typename Held<C, 0>::Shared x;
    LineReduction<C> line;
    ThreadReduction<kThreads, C::kAlong, 1, 2> pairs[2];
  };

  float* parts;  // Moments, as [lines, splits]

  DEVICE void run(Shared& shared) const {
    const LossOptions& options = this->options;
    const Mine slice(this->shape);
    Held<C, 0> logits(shared.x, slice, this->x);
    const float rate = slice.exists ? this->rate(slice.batch) : 1, share = 1.f / this->classes();
    const int classes_ahead = clamp<int64>(this->classes() - slice.position, 0, slice.stored);
    logits.settle(slice, -kInfinity);

    Moments moments{options.logit(shared.line.peaks_of(logits)[0], rate)};
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      const auto values = logits[step];
      Mine::for_each_value([&](int i, int) {
        const bool is_class = Mine::distance(step, i) >= slice.early && Mine::distance(step, i) < classes_ahead;
        moments.add(options, options.logit(values[i], rate), is_class, share);
      });
    }
    shared.line.totals.template reduce<Sum>(view_as<Floats<1>>(&moments.total));
    auto* reduction = shared.pairs;
    moments.for_each_optional_pair(options, [&](float& x, float& y) {
      Floats<2> pair{x, y};
      (reduction++)->template reduce<Sum>(pair);
      x = pair[0];
      y = pair[1];
    });
    if (slice.leads) (&view_as<Moments>(parts))[slice.flat_line * slice.shape.splits + slice.split] = moments;
  }
};

// kLanes threads share a line.
template <typename C>
struct CrossEntropyLoss : LabelledLogits<C> {
  static constexpr int kThreads = C::kThreads, kLanes = C::kLanes;
  using Shared = Nothing;

  const float* parts;
  float *loss, *summaries, *entropy = nullptr;
  float* slopes = nullptr;  // of the loss and of the entropy, in the temperature

  DEVICE void run(Shared&) const {
    const LossOptions& options = this->options;
    const int64 own = (int64(blockIdx.x) * kThreads + threadIdx.x) / kLanes;
    const int64 line = lesser<int64>(own, this->shape.batches - 1);
    const int label = *this->labels[line], splits = this->shape.splits;
    const Moments whole = join(&view_as<const Moments>(parts) + line * splits, this->is_class(label) ? splits : 0);
    if (own != line || threadIdx.x % kLanes) return;

    auto unless_ignored = [&](float value) { return this->is_class(label) ? value : 0; };
    const float rate = this->rate(line), shift = whole.shift();
    float of_target = options.logit(widen(this->x[line][clamp(label, 0, this->classes() - 1)]), rate) - shift;
    if (options.has_smoothing) {
      of_target = fmaf(options.smoothing, whole.mean, options.smoothing < 1 ? (1 - options.smoothing) * of_target : 0);
    }
    const float log_total = logf(whole.total), lse = shift + log_total, plain = log_total - of_target;
    loss[line] = unless_ignored(options.has_z_loss ? fmaf(options.z_loss * lse, lse, plain) : plain);
    view_as<Summary>(summaries + 2 * line) = {shift, whole.total};
    if (!options.has_moments) return;

    const float expected = whole.first / whole.total, variance = fmaf(-expected, expected, whole.second / whole.total);
    const float of_z_loss = options.has_z_loss ? 2 * options.z_loss * lse * (shift + expected) : 0;
    if (entropy) entropy[line] = unless_ignored(log_total - expected);
    if (slopes) slopes[2 * line] = unless_ignored(rate * (of_target - expected - of_z_loss));
    if (slopes) slopes[2 * line + 1] = unless_ignored(rate * variance);
  }

  DEVICE Moments join(const Moments* splits, int count) const {
    const int first = threadIdx.x % kLanes;
    Moments whole{-kInfinity};
    _Pragma("unroll 8") for (int i = first; i < count; i += kLanes) whole.peak = fmaxf(whole.peak, splits[i].peak);
    whole.peak = reduce_lanes<Max, kLanes>(whole.peak);
    _Pragma("unroll 8") for (int i = first; i < count; i += kLanes) whole.add(this->options, splits[i]);
    whole.sum_lanes<kLanes>(this->options);
    return whole;
  }
};

// dx may be x itself, because a thread writes only the values that it holds.
template <typename C>
struct CrossEntropyBackward : LabelledLogits<C> {
  using Mine = Slice<C>;
  static constexpr int kThreads = Mine::kThreads;
  using Shared = typename Held<C, 0>::Shared;

  Batched<const float> summaries, entropy, dloss, dentropy;
  Batched<typename C::T> dx;
  bool skips_ignored = false;

  DEVICE void run(Shared& shared) const {
    const LossOptions& options = this->options;
    const Mine slice(this->shape);
    if (!slice.exists || (skips_ignored && !this->is_class(*this->labels[slice.batch]))) return;
    Held<C, 0> logits(shared, slice, this->x);
    const int label = *this->labels[slice.batch], ahead = clamp<int64>(label - slice.position, -1, slice.stored);
    const Summary whole = view_as<const Summary>(summaries[slice.batch]);
    const float rate = this->rate(slice.batch), of_loss = *dloss[slice.batch] * rate, log_total = logf(whole.total);
    const float of_entropy = dentropy ? *dentropy[slice.batch] * rate / whole.total : 0;
    const float expected = dentropy ? log_total - *entropy[slice.batch] : 0;
    const float inverse = (options.has_z_loss ? 1 + 2 * options.z_loss * (whole.shift() + log_total) : 1) / whole.total;
    const float of_each = options.smoothing / this->classes(), of_label = 1 - options.smoothing + of_each;
    auto target = [&](int step, int i) -> float {
      const bool is_label = Mine::distance(step, i) == ahead;
      return !options.has_smoothing ? is_label : is_label ? of_label : of_each;
    };
    logits.settle(slice, 0);
    logits.write(slice, dx, [&](int step) {
      auto values = logits[step];
      Mine::for_each_value([&](int i, int) {
        const float d = options.logit(values[i], rate) - whole.shift(), weight = fast_exp2(d * kLog2e);
        float gradient = of_loss * (weight * inverse - target(step, i));
        if (dentropy) gradient = fmaf(weight * (expected - Moments::cut_off(d)), of_entropy, gradient);
        if (options.has_softcap) gradient *= fmaf(-options.squashed(values[i]), options.squashed(values[i]), 1);
        values[i] = this->is_class(label) ? gradient : 0;
      });
      return values;
    });
  }
};

}  // namespace oajax
