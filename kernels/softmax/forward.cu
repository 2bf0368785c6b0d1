// y = softmax(scale x + mask) along one axis. slice.cuh divides the work.
//
// Plain softmax has no scale, mask or causality, and leaves a row of -inf as NaN, as JAX does.
#include "softmax/slice.cuh"

namespace oajax {

template <typename C>
struct SoftmaxForward {
  using T = typename C::T;
  using Mask = typename C::Mask;
  using Mine = Slice<C>;
  static constexpr int kThreads = Mine::kThreads;
  struct Shared {
    typename Mine::Reduction peaks, totals;
  };

  LineShape shape;
  Batched<const T> x;
  Batched<T> y;
  Batched<const Mask> mask;
  int64 mask_line_stride = 0;
  bool mask_is_per_line = false, empty_is_zero = false;
  float scale = 1;
  float* summaries = nullptr;  // of each part when measuring, and of each line when finishing

  DEVICE void run(Shared& shared) const {
    const Mine slice(shape);
    auto values = logits(slice);
    typename Mine::PerLine peak, total{};

    if constexpr (C::kPhase == kFinish) {
      UNROLL for (int line = 0; line < Mine::kLines; ++line) {
        const Summary whole = slice.stored > 0 ? view_as<Summary>(summaries + 2 * (slice.flat_line + line)) : Summary{};
        peak[line] = whole.peak, total[line] = whole.total;
      }
    } else {
      UNROLL for (int line = 0; line < Mine::kLines; ++line) peak[line] = -kInfinity;
      Mine::for_each([&](int step, int i, int line) { peak[line] = fmaxf(peak[line], values[step][i]); });
      shared.peaks.template reduce<Max>(peak);
    }

    Mine::for_each([&](int step, int i, int line) {
      values[step][i] = shifted_exp(values[step][i], shift_of(peak[line]));
      if constexpr (C::kPhase != kFinish) total[line] += values[step][i];
    });
    if constexpr (C::kPhase != kFinish) shared.totals.template reduce<Sum>(total);

    if constexpr (C::kPhase == kMeasure) {
      UNROLL for (int line = 0; line < Mine::kLines; ++line) {
        float* mine = summaries + 2 * ((slice.flat_line + line) * shape.parts + slice.part);
        if (slice.leads) view_as<Summary>(mine) = {peak[line], total[line]};
      }
    } else {
      UNROLL for (int line = 0; line < Mine::kLines; ++line) {
        total[line] = empty_is_zero && total[line] == 0 ? 0 : fast_reciprocal(total[line]);
      }
      Mine::for_each([&](int step, int i, int line) { values[step][i] *= total[line]; });
      slice.store(y[slice.batch] + slice.offset, values);
    }
  }

  DEVICE typename Mine::Values logits(const Mine& slice) const {
    auto values = slice.load(x[slice.batch] + slice.offset);
    typename Mine::Values masks{};
    if (mask) {
      const Mask* line = mask[slice.batch] + slice.line * mask_line_stride;
      if (!mask_is_per_line)
        masks = slice.load(line + slice.position);
      else if (slice.visible > 0)
        Mine::for_each([&](int step, int i, int) { masks[step][i] = widen(*line); });
    }
    Mine::for_each([&](int step, int i, int) {
      float& value = values[step][i];
      value = mask && !kSame<Mask, bool> ? fmaf(value, scale, masks[step][i]) : __fmul_rn(value, scale);
      const bool kept = !mask || !kSame<Mask, bool> || masks[step][i] != 0;
      if (!kept || step * Mine::kStep + (shape.causal ? i : 0) >= slice.visible) value = -kInfinity;
    });
    return values;
  }
};

}  // namespace oajax
