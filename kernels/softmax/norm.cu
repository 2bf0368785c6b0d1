// The RMS norm along the last axis, and with kCentres the layer norm. With c = x, or c = x - mean x:
//
//   y  = r c weight + bias,  where r = 1 / √(mean c² + eps)
//   dx = r (g - r² c mean(g c)),  where g = dy weight, and with kCentres its own mean is subtracted too
//
// slice.cuh divides the work. The weight and the bias are read as a mask is.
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

// A line's mean, as its first value and a rest. One float would lose the digits of a spread that is far smaller.
template <typename C>
struct Centre {
  float first = 0, rest = 0;

  DEVICE Centre(const Slice<C>& slice, const Batched<const typename C::T>& x) {
    if (C::kCentres && slice.exists) first = widen(x[slice.batch][slice.line * slice.shape.length]);
  }

  // It gives 0 outside the line.
  DEVICE auto subtract_from(typename Slice<C>::Vector values, const Slice<C>& slice, int step) const {
    if constexpr (C::kCentres) {
      Slice<C>::for_each_value(
          [&](int i, int) { values[i] = slice.is_inside(step, C::kRagged ? i : 0) ? values[i] - first - rest : 0; });
    }
    return values;
  }
};

// The first of the layer norm's two sums. If a line is split, it has a kMeasure of its own, in which kSum is 0.
template <typename C>
struct FirstSum {
  static constexpr bool kIsLast = C::kPhase == kMeasure && C::kSum == 0;  // of what this launch does

  LineReduction<C> reduction;

  template <typename Terms>
  DEVICE float mean(const Slice<C>& slice, float* stored, Terms terms) {
    const bool is_known = C::kPhase == kMeasure && !kIsLast;
    const auto lines = is_known ? reduction.load(slice, stored) : reduction.of_terms(slice, stored, terms);
    reduction.begin();  // for the second sum
    return lines[0].total / slice.shape.length;
  }
};

template <typename C>
struct NormForward {
  using Mine = Slice<C>;
  static constexpr int kThreads = Mine::kThreads;
  struct Shared {
    typename Held<C, 0>::Shared x;
    LineReduction<C> reduction;
    Select<C::kCentres, FirstSum<C>, Nothing> first_sum;
  };

  LineShape shape;
  Batched<const typename C::T> x;
  LineMask<C> weight, bias;
  Batched<typename C::T> y;
  Batched<float> statistics;  // r, and with kCentres the rest of the Centre
  float eps;
  float *first_summaries = nullptr, *summaries = nullptr;

  DEVICE void run(Shared& shared) const {
    shared.reduction.begin();
    const Mine slice(shape);
    Held<C, 0> inputs(shared.x, slice, x);
    Centre<C> centre(slice, x);
    auto centred = [&](int step) { return centre.subtract_from(inputs[step], slice, step); };
    inputs.settle(slice, 0);
    if constexpr (C::kCentres) {
      centre.rest = shared.first_sum.mean(slice, first_summaries, centred);
      if constexpr (FirstSum<C>::kIsLast) return;
    }
    const auto lines = shared.reduction.of_terms(slice, summaries, [&](int step) {
      auto values = centred(step);
      Mine::for_each_value([&](int i, int) { values[i] = __fmul_rn(values[i], values[i]); });
      return values;
    });
    if constexpr (C::kPhase == kMeasure) return;

    const float factor = rsqrtf(fmaf(lines[0].total, fast_reciprocal(shape.length), eps));
    inputs.write(slice, y, [&](int step) {
      auto values = centred(step);
      Mine::for_each_value([&](int i, int) { values[i] *= factor; });
      values = times_weight(values, weight, slice, step);
      if (!bias) return values;
      const auto terms = bias.load(slice, step);
      Mine::for_each_value([&](int i, int) { values[i] = __fadd_rn(values[i], terms[i]); });
      return values;
    });
    if (slice.leads && slice.split == 0) {
      statistics[slice.batch][0] = factor;
      if (C::kCentres) statistics[slice.batch][1] = centre.rest;
    }
  }
};

template <typename C>
struct NormBackward {
  using Mine = Slice<C>;
  static constexpr int kThreads = Mine::kThreads;
  struct Shared {
    typename Held<C, 0>::Shared x;
    typename Held<C, 1>::Shared dy;
    LineReduction<C> reduction;
    Select<C::kCentres, FirstSum<C>, Nothing> first_sum;
  };

  LineShape shape;
  Batched<const typename C::T> x, dy;
  LineMask<C> weight;
  Batched<const float> statistics;
  Batched<typename C::T> dx;
  float *first_summaries = nullptr, *summaries = nullptr;

  DEVICE void run(Shared& shared) const {
    differentiate(shared, Mine(shape), [](int, int, float, float) {});
  }

  // Calls visit(step, i, r c, dy) on this thread's values.
  template <typename Visit>
  DEVICE void differentiate(Shared& shared, const Mine& slice, Visit visit) const {
    shared.reduction.begin();
    Held<C, 0> inputs(shared.x, slice, x);
    Held<C, 1> cotangents(shared.dy, slice, dy);
    const float* of_line = statistics[slice.batch] + slice.line * (1 + C::kCentres);
    const float factor = slice.exists ? of_line[0] : 0;
    Centre<C> centre(slice, x);
    if (C::kCentres && slice.exists) centre.rest = of_line[1];
    auto centred = [&](int step) { return centre.subtract_from(inputs[step], slice, step); };
    auto weighted = [&](int step) { return times_weight(cotangents[step], weight, slice, step); };
    inputs.settle(slice, 0);
    cotangents.settle(slice, 0);
    float own_mean = 0;
    if constexpr (C::kCentres) {
      own_mean = shared.first_sum.mean(slice, first_summaries, weighted);
      if constexpr (FirstSum<C>::kIsLast) return;
    }
    const auto lines = shared.reduction.of_terms(slice, summaries, [&](int step) {
      auto terms = weighted(step);
      const auto values = centred(step);
      Mine::for_each_value([&](int i, int) { terms[i] *= values[i] * factor; });
      return terms;
    });
    if constexpr (C::kPhase == kMeasure) return;

    const float mean = lines[0].total / shape.length;
    inputs.write(slice, dx, [&](int step) {
      auto gradient = weighted(step);
      const auto values = centred(step), of_results = cotangents[step];
      Mine::for_each_value([&](int i, int) {
        gradient[i] = factor * (gradient[i] - own_mean - values[i] * factor * mean);
        visit(step, i, values[i] * factor, of_results[i]);
      });
      return gradient;
    });
  }
};

// It also sums dweight = Σ r c dy and dbias = Σ dy, which would otherwise read both arrays again. A batch element's
// `parts` blocks take its lines in turn, and each set of threads that shares a line writes a partial.
template <typename C>
struct NormBackwardWithSums : NormBackward<C> {
  using Mine = Slice<C>;
  static constexpr int kSums = 1 + C::kCentres;
  using Shared = typename NormBackward<C>::Shared[2];  // One is free while threads still read the other.

  float* partials;  // [batch, parts, kAcross, kSums, D]
  uint32 parts;

  DEVICE void run(Shared& shared) const {
    const LineShape& shape = this->shape;
    uint32 batch = blockIdx.x;
    const uint32 part = take_coordinate(batch, parts);
    auto slice_of = [&](uint32 round) {
      Mine slice({1, shape.lines, shape.length}, part + round * parts);
      slice.batch = batch;
      return slice;
    };
    typename Mine::Vector sums[kSums][C::kSteps] = {};
    for (uint32 round = 0; uint64(part + round * parts) * C::kAcross < shape.lines; ++round) {
      prefetch_lines(slice_of(round + 1));
      this->differentiate(shared[round % 2], slice_of(round), [&](int step, int i, float normalized, float dy) {
        sums[0][step][i] = fmaf(normalized, dy, sums[0][step][i]);
        if constexpr (C::kCentres) sums[1][step][i] += dy;
      });
    }
    const int first = threadIdx.x % C::kAlong * C::kVector;
    float* mine = partials + (int64(blockIdx.x) * C::kAcross + threadIdx.x / C::kAlong) * kSums * shape.length + first;
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      UNROLL for (int sum = 0; sum < kSums && first + step * Mine::kStep < shape.length; ++sum) {
        store_vector(mine + sum * shape.length + step * Mine::kStep, sums[sum][step]);
      }
    }
  }

  // The registers leave room for few blocks on an SM, which alone would not keep the memory busy.
  DEVICE void prefetch_lines(const Mine& slice) const {
    UNROLL for (int step = 0; step < C::kSteps && step * Mine::kStep < slice.stored; ++step) {
      prefetch_to_l2(this->x[slice.batch] + slice.offset + step * Mine::kStep);
      prefetch_to_l2(this->dy[slice.batch] + slice.offset + step * Mine::kStep);
    }
  }
};

}  // namespace oajax
