// Softmax over keys that arrive a tile at a time, and the row statistics that let the backward pass redo it.
#pragma once

#include "common/warp_tile.cuh"

namespace oajax {

// p = 2^((logit - shift) rate - log_total). A lone log-sum-exp would lose log_total beside a huge shift.
// A row that sees no key has a log_total that makes every p 0. It is finite, for the sake of jax.debug_infs.
struct alignas(8) RowStatistics {
  static constexpr float kEmpty = 0x1p100f;
  float shift, log_total;

  static DEVICE RowStatistics empty() { return {0, kEmpty}; }
  DEVICE bool is_empty() const { return log_total == kEmpty; }
  DEVICE float probability(float logit, float rate) const { return fast_exp2(fmaf(logit - shift, rate, -log_total)); }

  // The same for float32 accuracy. With all of log_total in it, the exponent's rounding would be the largest error.
  DEVICE float fine_probability(float logit, float rate) const {
    const float whole = fminf(rintf(log_total), 30);
    return fast_exp2(fmaf(logit - shift, rate, whole - log_total)) * fast_exp2(-whole);
  }
};

// What the backward pass knows of a row. delta = Σ dout out - dlse, and dlogit = p (dp - delta).
struct alignas(16) RowTerms {
  RowStatistics statistics;
  float delta;
  float share;  // in a narrowed problem: the row's unit over its head's largest
};

// logit x rate - shift x rate is one instruction, but the rounding of a huge second product would swamp it.
DEVICE bool is_huge_exponent(float shift_times_rate) { return !(fabsf(shift_times_rate) < 64); }

// The factors by which a row's earlier weights shrink when its shift rises.
template <int kSlots>
struct Shrink {
  bool is_needed;  // the same across a warp
  Floats<kSlots> factors;

  template <typename Tile>
  DEVICE void apply_to(Tile& acc) const {
    if (is_needed) acc.scale_rows(factors);
  }
};

struct FinishedRow {
  float normalizer;  // of its weighted sum
  RowStatistics statistics;
  int anchor;
};

// Any shift near a row's peak gives the same softmax. So it is raised only when a logit passes it by kSlack
// powers of two, and most tiles need neither a reduction across lanes nor a rescaling of the accumulator.
//
// The key that raised it last is the row's anchor (centring.cuh), or -1 if there is none.
//
// kExact spends a few instructions to keep the errors of the exponents and of a long total to those of float32
// products.
template <typename Tile, bool kFindsAnchors, bool kExact = false>
struct OnlineSoftmax {
  using PerRow = typename Tile::PerRow;
  // Small, so that a key that outweighs all others is the anchor. Its weight is then 1, which no rounding changes.
  // With less, some warp would hold the others up in most tiles.
  static constexpr float kSlack = 4;

  float rate;                       // from logits to powers of two
  PerRow peak;                      // the shift, or -inf before the row's first visible key
  PerRow total;                     // of this lane's columns
  Array<int, Tile::kSlots> anchor;  // if it is among this lane's columns

  DEVICE explicit OnlineSoftmax(float rate) : rate(rate) {
    UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
      peak[slot] = -kInfinity;
      total[slot] = 0;
      anchor[slot] = -1;
    }
  }

  DEVICE bool must_rise(int slot, const PerRow& highest) const { return (highest[slot] - peak[slot]) * rate > kSlack; }

  // Turns logits into weights.
  DEVICE Shrink<Tile::kSlots> absorb(Tile& logits, int first_key) {
    PerRow highest = peak, offset;
    logits.for_each([&](float logit, int slot, int) { highest[slot] = fmaxf(highest[slot], logit); });
    auto is_huge = [&](int slot) { return is_huge_exponent(kExact ? offset[slot] * rate : offset[slot]); };
    bool is_unusual = false;
    UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
      offset[slot] = kExact ? -peak[slot] : __fmul_rn(peak[slot], -rate);
      is_unusual |= is_huge(slot) | must_rise(slot, highest);
    }

    // The whole warp takes this branch, but it leaves a usual row as it is. No row's bits depend on another row.
    Shrink<Tile::kSlots> shrink{__any_sync(kAllLanes, is_unusual) != 0};
    if (shrink.is_needed) {
      PerRow subtracted;
      bool has_risen[Tile::kSlots];
      UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
        highest[slot] = reduce_quad<Max>(highest[slot]);
        const bool rises = must_rise(slot, highest), subtracts_first = rises || is_huge(slot);
        shrink.factors[slot] = rises ? fast_exp2((peak[slot] - highest[slot]) * rate) : 1;
        total[slot] = __fmul_rn(total[slot], shrink.factors[slot]);
        has_risen[slot] = rises;
        peak[slot] = rises ? highest[slot] : peak[slot];
        subtracted[slot] = subtracts_first && peak[slot] != -kInfinity ? peak[slot] : 0;
        offset[slot] = subtracts_first ? 0 : offset[slot];
      }
      logits.for_each([&](float& logit, int slot, int) { logit = __fadd_rn(logit, -subtracted[slot]); });
      UNROLL for (int slot = 0; slot < Tile::kSlots && kFindsAnchors; ++slot) {
        const int column = logits.find_zero(slot);
        if (has_risen[slot]) anchor[slot] = column < 0 ? -1 : first_key + column;
      }
    }
    logits.for_each([&](float& value, int slot, int) {
      value = fast_exp2(kExact ? __fadd_rn(value, offset[slot]) * rate : fmaf(value, rate, offset[slot]));
      if (!kExact) total[slot] += value;
    });
    if (kExact) count(logits);
    return shrink;
  }

  // These three let warps absorb consecutive tiles side by side. The peak after a tile needs only its highest logits,
  // and its weights can be counted once the total before it is known.
  static DEVICE PerRow highest_of(Tile& logits) {
    PerRow highest;
    UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) highest[slot] = -kInfinity;
    logits.for_each([&](float logit, int slot, int) { highest[slot] = fmaxf(highest[slot], logit); });
    UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) highest[slot] = reduce_quad<Max>(highest[slot]);
    return highest;
  }

  DEVICE PerRow peak_after(PerRow highest) const {
    UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
      if (!must_rise(slot, highest)) highest[slot] = peak[slot];
    }
    return highest;
  }

  DEVICE void count_again(const PerRow& before, const Shrink<Tile::kSlots>& shrink, Tile& weights) {
    UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
      total[slot] = __fmul_rn(before[slot], shrink.is_needed ? shrink.factors[slot] : 1);
    }
    count(weights);
  }

  DEVICE void count(Tile& weights) {
    PerRow of_tile{};
    weights.for_each([&](float weight, int slot, int) { (kExact ? of_tile : total)[slot] += weight; });
    UNROLL for (int slot = 0; slot < Tile::kSlots && kExact; ++slot) total[slot] += of_tile[slot];
  }

  // A sink is a last logit that has no value. All lanes of a row get the same result.
  DEVICE FinishedRow finish(int slot, const float* sink) const {
    float shift = peak[slot], sum = reduce_quad<Sum>(total[slot]), shrink = 1;
    if (sink && *sink != -kInfinity) {
      shift = fmaxf(shift, *sink);
      shrink = fast_exp2((peak[slot] - shift) * rate);
      sum = fmaf(sum, shrink, fast_exp2((*sink - shift) * rate));
    }
    const int found = kFindsAnchors ? reduce_lanes<Greatest, 4>(anchor[slot]) : -1;
    if (sum == 0) return {0, RowStatistics::empty(), -1};
    return {shrink * fast_reciprocal(sum), {shift, log2f(sum)}, found};
  }
};

}  // namespace oajax
