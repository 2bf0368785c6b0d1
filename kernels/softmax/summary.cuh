// The one reduction of this family: from each thread's values to a summary of its whole lines.
#pragma once

#include "common/hopper/ptx.cuh"
#include "softmax/held.cuh"

namespace oajax {

// A sum of exponentials, as exp(peak) x total. A plain sum has peak 0.
struct alignas(8) Summary {
  float peak, total;

  DEVICE float shift() const { return peak == -kInfinity ? 0 : peak; }
  DEVICE float exp(float x) const { return shifted_exp(x, shift()); }
  DEVICE float total_under(const Summary& whole) const { return total * whole.exp(peak); }
};

// Joins one summary from each lane.
DEVICE Summary join_lanes(Summary mine) {
  const Summary whole{reduce_lanes<Max>(mine.peak)};
  return {whole.peak, reduce_lanes<Sum>(mine.total_under(whole))};
}

// The entry for one of this thread's lines in an array of summaries, or null if it has no such line.
template <typename C, typename Float>
DEVICE Summary* summary_in(const Batched<Float>& array, const Slice<C>& slice, int line) {
  if constexpr (C::kPacked) {
    const uint64 flat = Packed<C>::flat_line(line);
    return flat < slice.shape.batches * slice.shape.lines ? &view_as<Summary>(array.data) + flat : nullptr;
  }
  return slice.exists ? &view_as<Summary>(array[slice.batch]) + slice.line + line : nullptr;
}

// Lives in shared memory.
template <typename C>
struct LineReduction {
  using Mine = Slice<C>;
  using Summaries = Array<Summary, Mine::kLines>;
  static_assert(C::kCluster == 1 || (C::kAcross == 1 && !C::kInner && C::kPhase == kWhole));

  ThreadReduction<Mine::kThreads, C::kAlong, C::kInner ? C::kAcross : 1, Mine::kLines> peaks, totals;
  Summary partials[C::kCluster];

  static DEVICE void begin() {
    if constexpr (C::kCluster > 1) announce_block();
  }

  // Of exp(values). `stored` holds each split's summary after kMeasure, and each line's before kFinish.
  template <typename Values>
  DEVICE Summaries of_exponentials(const Mine& slice, float* stored, const Values& values) {
    if constexpr (C::kPhase == kFinish) return load(slice, stored);
    const auto peak = peaks_of(values);
    return sum(slice, stored, peak, [&](int step) {
      auto x = values[step];
      Mine::for_each_value([&](int i, int line) { x[i] = Summary{peak[line]}.exp(x[i]); });
      return x;
    });
  }

  // Of the vectors terms(step).
  template <typename Terms>
  DEVICE Summaries of_terms(const Mine& slice, float* stored, Terms terms) {
    if constexpr (C::kPhase == kFinish) return load(slice, stored);
    return sum(slice, stored, {}, terms);
  }

  template <typename Values>
  DEVICE typename Mine::PerLine peaks_of(const Values& values) {
    typename Mine::PerLine peak;
    UNROLL for (int line = 0; line < Mine::kLines; ++line) peak[line] = -kInfinity;
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      const auto x = values[step];
      Mine::for_each_value([&](int i, int line) { peak[line] = fmaxf(peak[line], x[i]); });
    }
    peaks.template reduce<Max>(peak);
    return peak;
  }

  static DEVICE Summaries load(const Mine& slice, const float* stored) {
    Summaries lines{};
    UNROLL for (int line = 0; line < Mine::kLines; ++line) {
      if (slice.exists) lines[line] = view_as<const Summary>(stored + 2 * (slice.flat_line + line));
    }
    return lines;
  }

 private:
  // Of totals that each thread has taken under the same peak.
  DEVICE Summaries of_totals(const Mine& slice, float* stored, const typename Mine::PerLine& peak,
                             typename Mine::PerLine& total) {
    totals.template reduce<Sum>(total);
    Summaries lines;
    UNROLL for (int line = 0; line < Mine::kLines; ++line) {
      lines[line] = {peak[line], total[line]};
      if (C::kPhase == kMeasure && slice.leads) {
        view_as<Summary>(stored + 2 * ((slice.flat_line + line) * slice.shape.splits + slice.split)) = lines[line];
      }
    }
    if constexpr (C::kCluster > 1) lines[0] = join_cluster(slice.split, lines[0]);
    return lines;
  }

  template <typename Terms>
  DEVICE Summaries sum(const Mine& slice, float* stored, const typename Mine::PerLine& peak, Terms terms) {
    constexpr int kRun = C::kSteps > 32 ? 8 : C::kSteps;  // Many values are added in runs, which round less.
    typename Mine::PerLine total{};
    UNROLL for (int first = 0; first < C::kSteps; first += kRun) {
      typename Mine::PerLine of_run{};
      UNROLL for (int step = first; step < lesser(first + kRun, C::kSteps); ++step) {
        const auto x = terms(step);
        Mine::for_each_value([&](int i, int line) { of_run[line] += x[i]; });
      }
      UNROLL for (int line = 0; line < Mine::kLines; ++line) total[line] =
          first ? total[line] + of_run[line] : of_run[line];
    }
    return of_totals(slice, stored, peak, total);
  }

  // Each block sends its summary to all, so none is read after it has ended.
  DEVICE Summary join_cluster(int split, Summary mine) {
    await_blocks();
    if (threadIdx.x < C::kCluster) store_in_block(threadIdx.x, &partials[split], __builtin_bit_cast(Words<8>, mine));
    cluster_sync();
    return join_lanes(lane_index() < C::kCluster ? partials[lane_index()] : Summary{-kInfinity, 0});
  }
};

}  // namespace oajax
