// Draws a token from each line. With the logits l of moments.cuh, a token has the weight w = exp(l - max l), and
//
//   token = argmax w / e   over the tokens that the filters keep,
//
// where each e is exponentially distributed, and comes from a hash of the line's seeds and the token. That race is won
// in proportion to w. Rounding changes its winner only in a near tie, whereas a running sum would move every boundary.
//
// select.cuh finds the thresholds of top-k and top-p. A block holds one split of a line (slice.cuh), and with kWhole
// that is all of it. Otherwise each histogram is a stage with a launch of its own, and the race is the last stage.
#include "softmax/moments.cuh"
#include "softmax/select.cuh"
#include "softmax/summary.cuh"

namespace oajax {

// The greater of two has the higher score, or the lower token on a tie. No score is negative.
struct Entrant {
  static DEVICE uint64 of(float score, uint32 token) { return uint64(__float_as_uint(score)) << 32 | ~token; }
  static DEVICE uint64 combine(uint64 a, uint64 b) { return greater(a, b); }
  static DEVICE int token(uint64 entrant) { return ~uint32(entrant); }
};

// As in oajax/reference/sampling.py.
DEVICE float exponential_of(uint32 first_seed, uint32 second_seed, uint32 token) {
  uint32 x = first_seed + token * 0x9E3779B1u;
  x = (x ^ x >> 16) * 0x7FEB352Du;
  x = (x ^ x >> 15 ^ second_seed) * 0x846CA68Bu;
  x = (x ^ x >> 16) * 0x85EBCA77u;
  // This is -log(1 - u) to within 4e-6 of itself, in a third of log1pf's instructions.
  const float u = fminf(fmaf(float(x), 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
  const float series = u * fmaf(u, fmaf(u, fmaf(u, 1 / 4.f, 1 / 3.f), 1 / 2.f), 1);
  return u < 1 / 16.f ? series : fast_log2(1 - u) * (-1 / kLog2e);
}

template <typename C>
struct SamplePeaks {
  static constexpr int kThreads = C::kAlong;
  struct Shared {
    typename Held<C, 0>::Shared x;
    LineReduction<C> line;
  };

  LineShape shape;
  Batched<const typename C::T> x;
  float* peaks;                  // [lines, splits]
  uint64* histograms = nullptr;  // which it clears
  int bins_of_line = 0;

  DEVICE void run(Shared& shared) const {
    const Slice<C> slice(shape);
    Held<C, 0> logits(shared.x, slice, x);
    for (int i = threadIdx.x; i < bins_of_line && slice.split == 0; i += kThreads) {
      histograms[slice.batch * bins_of_line + i] = 0;
    }
    logits.settle(slice, -kInfinity);
    const float peak = shared.line.peaks_of(logits)[0];
    if (slice.leads) peaks[slice.batch * shape.splits + slice.split] = peak;
  }
};

template <typename C>
struct SampleRace {
  using T = typename C::T;
  using Mine = Slice<C>;
  using Logits = Held<C, 0>;
  enum Filter { kTopK, kTopP, kFilters };
  static constexpr int kThreads = C::kAlong, kRounds = Selection<T>::kRounds, kRace = kFilters * kRounds;
  static constexpr bool kIsWhole = C::kPhase == kWhole;
  static constexpr float kPeakMass = 0x1p31f, kLeastFinite = -0x1.fffffep127f;
  static_assert(C::kAcross == 1 && kThreads % kWarpSize == 0);
  struct Shared {
    typename Logits::Shared x;
    LineReduction<C> line;
    Histogram<kThreads> histogram;
    uint64 bins[kIsWhole ? kBins : 1];
    uint32 mailboxes[kRace];
  };

  LineShape shape;
  LossOptions options;
  Batched<const T> x;
  Batched<const uint32> seeds;
  Batched<const float> temperature, top_p, min_p;
  Batched<const int> top_k;
  int stage = kRace;
  const float* peaks = nullptr;
  uint64* histograms = nullptr;  // [lines, kRace, kBins], from zero
  uint64* entrants;              // [lines, splits, warps]

  // A line's options, where an absent one is off.
  struct Line {
    float temperature, top_p, min_p;
    int top_k;
    float peak;

    DEVICE bool is_greedy() const { return !(temperature > 0); }
    DEVICE bool has(int filter) const { return !is_greedy() && (filter == kTopK ? top_k > 0 : top_p < 1); }
  };

  DEVICE void run(Shared& shared) const {
    const Mine slice(shape);
    auto option = [&](const auto& array, auto off) { return array ? *array[slice.batch] : off; };
    Line line{option(temperature, 1.f), option(top_p, 1.f), option(min_p, 0.f), option(top_k, 0)};
    if (stage < kRace && !line.has(stage / kRounds)) return;
    Logits logits(shared.x, slice, x);
    if (kIsWhole) logits.settle(slice, -kInfinity);
    line.peak = kIsWhole ? shared.line.peaks_of(logits)[0] : peak_of_splits(slice.batch);
    auto await_logits = [&] {  // The results of the earlier stages load meanwhile.
      if (!kIsWhole) logits.settle(slice, -kInfinity);
    };

    float lowest = kLeastFinite;  // of the values that are kept, which NaN and -inf never are
    _Pragma("unroll 1") for (int filter = 0; filter < kFilters; ++filter) {
      if (!line.has(filter)) continue;
      auto goal_of = [&](uint64 total) -> uint64 {
        return filter == kTopK ? uint64(line.top_k) : uint64(fmaxf(line.top_p, 0) * float(total));
      };
      auto measure_of = [&](float value) { return filter == kTopK ? 1 : mass_of(value, line); };
      Selection<T> selection;
      _Pragma("unroll 1") while (selection.round < kRounds) {
        const int index = filter * kRounds + selection.round;
        uint64* bins = kIsWhole ? shared.bins : histograms + (slice.batch * kRace + index) * kBins;
        if (kIsWhole || index == stage) {
          shared.histogram.clear();
          await_logits();
          measure(shared.histogram, bins, logits, line, filter, selection, lowest);
        }
        if (index == stage) return;
        selection.advance(bins, shared.mailboxes[index], goal_of, measure_of);
      }
      lowest = fmaxf(selection.threshold(), kLeastFinite);
    }
    await_logits();
    race(slice, logits, line, lowest);
  }

  DEVICE float peak_of_splits(int64 line) const {
    float peak = -kInfinity;
    for (uint32 i = lane_index(); i < shape.splits; i += kWarpSize) peak = fmaxf(peak, peaks[line * shape.splits + i]);
    return reduce_lanes<Max>(peak);
  }

  // Subtracts before it divides, so that no temperature is too low. Then, and beside an infinite peak, only the
  // peak has any weight.
  DEVICE float weight_of(float value, const Line& line) const {
    const float rate = line.is_greedy() ? kInfinity : kLog2e / line.temperature;
    const float weight = fast_exp2((options.logit(value, 1) - options.logit(line.peak, 1)) * rate);
    return value == line.peak ? 1 : fmaxf(weight, 0);
  }

  DEVICE uint32 mass_of(float value, const Line& line) const { return fmaf(weight_of(value, line), kPeakMass, 0.5f); }

  // Calls visit(vector, step).
  template <typename Visit>
  static DEVICE void for_each_vector(const Logits& logits, Visit visit) {
    constexpr int kUnrolled = C::kStaged ? 1 : C::kSteps;  // All steps would overflow the instruction cache.
    _Pragma("unroll kUnrolled") for (int step = 0; step < C::kSteps; ++step) visit(logits[step], step);
  }

  DEVICE void measure(Histogram<kThreads>& histogram, uint64* bins, const Logits& logits, const Line& line, int filter,
                      const Selection<T>& selection, float lowest) const {
    for_each_vector(logits, [&](const auto& values, int) {
      Array<uint32, C::kVector> mine;
      Mine::for_each_value([&](int i, int) { mine[i] = values[i] >= lowest ? selection.bin_of(values[i]) : kBins; });
      if (filter == kTopK || selection.is_last()) return histogram.count(mine);
      histogram.add(mine, [&](int i) { return mass_of(values[i], line); });
    });
    histogram.for_each_bin([&](int bin, uint64 sum) {
      if (kIsWhole) bins[bin] = sum;
      if (!kIsWhole && sum) atomicAdd(bins + bin, sum);
    });
    if (kIsWhole) __syncthreads();
  }

  DEVICE void race(const Mine& slice, const Logits& logits, const Line& line, float lowest) const {
    const uint32 first_seed = seeds[slice.batch][0], second_seed = seeds[slice.batch][1];
    float best = 0;
    uint32 leader = 0;
    for_each_vector(logits, [&](const auto& values, int step) {
      bool has_kept = false;
      Mine::for_each_value([&](int i, int) { has_kept |= values[i] >= lowest; });
      if (!has_kept) return;  // as most vectors of a trained model's line do
      Mine::for_each_value([&](int i, int) {
        const float weight = weight_of(values[i], line);
        const bool is_kept = values[i] >= lowest && !(min_p && weight < line.min_p && values[i] != line.peak);
        const uint32 token = uint32(slice.position) + Mine::distance(step, i);
        const float speed = fast_reciprocal(exponential_of(first_seed, second_seed, token));
        const float score = weight * (line.is_greedy() ? 1 : speed);
        const bool leads = is_kept & (score > best);
        leader = leads ? token : leader;
        best = leads ? score : best;
      });
    });
    const uint64 entrant = reduce_lanes<Entrant>(Entrant::of(best, leader));
    const int64 block = slice.batch * shape.splits + slice.split;
    if (lane_index() == 0) entrants[block * (kThreads / kWarpSize) + warp_index()] = entrant;
  }
};

// A warp owns a line.
template <typename C>
struct SampleWinner {
  static constexpr int kThreads = C::kWarps * kWarpSize;
  using Shared = Nothing;

  const uint64* entrants;
  int* tokens;
  int64 lines, count;

  DEVICE void run(Shared&) const {
    const int64 line = int64(blockIdx.x) * C::kWarps + warp_index();
    if (line >= lines) return;
    uint64 best = 0;
    for (int64 i = lane_index(); i < count; i += kWarpSize) best = greater(best, entrants[line * count + i]);
    best = reduce_lanes<Entrant>(best);
    if (lane_index() == 0) tokens[line] = Entrant::token(best);
  }
};

}  // namespace oajax
