// Softmax over keys that arrive a tile at a time, and the row statistics that let the backward pass redo it.
#pragma once

#include "common/warp_tile.cuh"

namespace oajax {

// p = 2^((logit - shift) rate - log_total). A lone log-sum-exp would lose log_total beside a huge shift.
// A row that sees no key has shift 0 and an infinite log_total, so that every p is 0.
struct alignas(8) RowStatistics {
  float shift, log_total;

  DEVICE bool is_empty() const { return log_total == kInfinity; }
  DEVICE float probability(float logit, float rate) const { return fast_exp2(fmaf(logit - shift, rate, -log_total)); }
};

// What the backward pass knows of a row. delta = Σ dout out - dlse, and dlogit = p (dp - delta).
struct alignas(16) RowTerms {
  RowStatistics statistics;
  float delta, dscale;
};

// The factors by which a row's earlier weights shrink when its shift rises.
template <int kSlots>
struct Shrink {
  bool is_needed;  // the same across a warp
  Floats<kSlots> factors;

  template <typename Tile>
  DEVICE void apply_to(Tile& sums) const {
    if (is_needed) sums.scale_rows(factors);
  }
};

// Any shift near a row's peak gives the same softmax. So it is raised only when a logit passes it by kSlack
// powers of two, and most tiles need neither a reduction across lanes nor a rescaling of the sums.
template <typename Tile>
struct OnlineSoftmax {
  using PerRow = typename Tile::PerRow;
  static constexpr float kSlack = 8;  // float16 weights have room for 2^8
  // logit x rate - shift x rate is one instruction, but the rounding of a huge second product would swamp it.
  static constexpr float kHugeExponent = 64;

  float rate;    // from logits to powers of two
  PerRow peak;   // the shift, or -inf before the row's first visible key
  PerRow total;  // of this lane's columns

  DEVICE explicit OnlineSoftmax(float rate) : rate(rate) {
    UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) peak[slot] = -kInfinity, total[slot] = 0;
  }

  // A sink is a first logit that has no value.
  DEVICE void start_with_sink(int slot, float sink) {
    peak[slot] = sink;
    total[slot] = lane_index() % 4 == 0 && sink != -kInfinity;
  }

  // Turns logits into weights.
  DEVICE Shrink<Tile::kSlots> absorb(Tile& logits) {
    PerRow highest = peak, offset;
    logits.for_each([&](float logit, int slot, int) { highest[slot] = fmaxf(highest[slot], logit); });
    bool is_unusual = false;
    UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
      offset[slot] = __fmul_rn(peak[slot], -rate);
      is_unusual |= !(fabsf(offset[slot]) < kHugeExponent) | (fmaf(highest[slot], rate, offset[slot]) > kSlack);
    }

    Shrink<Tile::kSlots> shrink{__any_sync(kAllLanes, is_unusual) != 0};
    if (shrink.is_needed) {
      PerRow shift;
      UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
        highest[slot] = reduce_quad<Max>(highest[slot]);
        shift[slot] = highest[slot] == -kInfinity ? 0 : highest[slot];
        shrink.factors[slot] = fast_exp2((peak[slot] - shift[slot]) * rate);
        total[slot] *= shrink.factors[slot];
      }
      logits.for_each([&](float& logit, int slot, int) { logit -= shift[slot]; });
      peak = highest, offset = {};
    }
    logits.for_each([&](float& value, int slot, int) {
      value = fast_exp2(fmaf(value, rate, offset[slot]));
      total[slot] += value;
    });
    return shrink;
  }

  // Returns the factors that normalise the weighted sums, and calls report(slot, statistics) on one lane a row.
  template <typename Report>
  DEVICE PerRow finish(Report report) const {
    PerRow factors;
    UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
      const float sum = reduce_quad<Sum>(total[slot]);
      factors[slot] = sum == 0 ? 0 : fast_reciprocal(sum);
      if (lane_index() % 4 == 0)
        report(slot, sum == 0 ? RowStatistics{0, kInfinity} : RowStatistics{peak[slot], log2f(sum)});
    }
    return factors;
  }
};

}  // namespace oajax
