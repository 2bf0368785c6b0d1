// dq = scale x the accumulator of dq_accumulator.cuh, centred and rounded.
//
// This is bound by memory, so it runs inside the backward kernel, beside its GEMMs. Warps take half tiles by ticket,
// and wait until the last key tile has added to theirs. No key tile ever waits for them.
#pragma once

#include "attention/hopper/dq_accumulator.cuh"
#include "attention/schedule/backward_scheduler.cuh"
#include "attention/softmax/centring.cuh"

namespace oajax {

template <typename C>
struct Postprocess {
  using T = typename C::Math;
  using Dq = DqAccumulatorHalf<C>;
  static constexpr int kKeys = 2 * kWarpgroupRows, kRuns = Dq::kRuns, kQuadsAtOnce = kWarpSize / kRuns;
  static constexpr int kPatientNanoseconds = 2000;  // A wait can last for a whole head, and polling costs power.
  using Corrections = typename Centring<C>::Correction[kWarpSize][2];  // by quad and slot

  const float* dq_accumulator;
  const int* semaphores;
  uint32* tickets;  // The first counts key tiles, and the second halves.
  Batched<const float> row_terms;
  Centring<C> centring;
  Batched<typename C::DqPartial> dquery;  // [key_splits, T, N, H]

  // A warp with few registers takes long over a half. So it leaves the last wave, on which the launch ends.
  DEVICE void run_beside_the_gemms(const Problem<C>& problem, const BackwardScheduler& scheduler,
                                   Corrections& shared) const {
    const uint32 early =
        halves_of(problem, (scheduler.chains - lesser(scheduler.chains, scheduler.wave)) / scheduler.row_splits);
    // Each block's warp may take one half more than it is meant to.
    for (uint32 half = 0; half + gridDim.x < early;) half = finish_next<1>(problem, scheduler, shared);
  }

  DEVICE void run_to_the_end(const Problem<C>& problem, const BackwardScheduler& scheduler, Corrections& shared) const {
    while (finish_next<4>(problem, scheduler, shared) < halves_of(problem, scheduler.flat_splits())) continue;
  }

 private:
  static DEVICE uint32 row_tiles(const Problem<C>& problem) { return ceil_div(problem.queries, C::kRows); }
  static DEVICE uint32 halves_of(const Problem<C>& problem, uint32 flat_splits) {
    return flat_splits * row_tiles(problem) * Dq::kHalves;
  }

  // Called by a whole warp, with the registers for kRounds rounds of loads. Returns the ticket that it took.
  template <int kRounds>
  DEVICE uint32 finish_next(const Problem<C>& problem, const BackwardScheduler& scheduler, Corrections& shared) const {
    const uint32 half = take_ticket(tickets + 1);
    if (half >= halves_of(problem, scheduler.flat_splits())) return half;
    uint32 flat_split = half;
    const int warpgroup = take_coordinate<uint32>(flat_split, Dq::kHalves);
    const int row_tile = take_coordinate(flat_split, row_tiles(problem));
    const auto head = KeyHead<C>::template for_pack<1>(problem, flat_split / scheduler.key_splits);
    const Chain chain = scheduler.chain(flat_split, scheduler.row_split_of(row_tile));
    const int last = Contributions<C, C::kRows, kKeys>{head, chain}.last_key_tile(row_tile);
    wait_until_equal(semaphores + half / Dq::kHalves, last + 1, kRounds == 1 ? kPatientNanoseconds : 0);

    const int first_row = row_tile * C::kRows + Dq::row_atom(warpgroup) * kWarpgroupRows;
    const Rows<1> rows{first_row, head.visibility.heads.first};
    const Dq& acc = (&view_as<const Dq>(dq_accumulator))[half];
    finish<kRounds>(head, acc, last >= 0, rows, Dq::column_atom(warpgroup), flat_split % scheduler.key_splits, shared);
    return half;
  }

  template <int kRounds>
  DEVICE void finish(const KeyHead<C>& head, const Dq& acc, bool is_written, Rows<1> rows, int atom, int key_split,
                     Corrections& corrections) const {
    UNROLL for (int run = 0; run < 4; ++run) prefetch(acc.values[run * kWarpSize + lane_index()]);

    // Each lane looks up the corrections of one quad's rows, so that the loop waits for memory only once a round.
    const RowTerms* terms = &view_as<const RowTerms>(row_terms[head.batch]);
    UNROLL for (int slot = 0; slot < 2; ++slot) {
      const float row_sum = is_written ? acc.row_sums[2 * lane_index() + slot] : 0;
      const auto correction = centring.of_row(head, terms, rows, Dq::row_of(lane_index(), slot), row_sum, key_split);
      if (atom * kAtomColumns < C::kHeadDim) prefetch(correction.centre + atom * kAtomColumns);
      centring.prefetch_query(head, rows, Dq::row_of(lane_index(), slot), atom * kAtomColumns);
      corrections[lane_index()][slot] = correction;
    }
    __syncwarp();

    const auto memory = head.template query_rows<C::kHeadDim>(dquery[head.batch], rows, key_split);
    const int run = lane_index() % kRuns, column = atom * kAtomColumns + 8 * run;
    _Pragma("unroll 1") for (int first = lane_index() / kRuns; first < kWarpSize; first += kRounds * kQuadsAtOnce) {
      Array<Floats<8>, 2> values[kRounds];
      UNROLL for (int round = 0; round < kRounds; ++round) {
        const int quad = first + round * kQuadsAtOnce;
        values[round] = is_written ? acc.load(quad, run) : Array<Floats<8>, 2>{};
        UNROLL for (int slot = 0; slot < 2; ++slot) {
          corrections[quad][slot].template apply<8>(values[round][slot].items, column);
        }
      }
      UNROLL for (int i = 0; i < 2 * kRounds; ++i) {
        const int row = Dq::row_of(first + i / 2 * kQuadsAtOnce, i % 2);
        Floats<8>& mine = values[i / 2][i % 2];
        const float unit = corrections[first + i / 2 * kQuadsAtOnce][i % 2].row_unit();
        if (centring.dscale) {
          const float term = centring.dot_with_query(mine, head, rows, row, column) * unit;
          centring.template write_dscale<kRuns>(term, head, rows, row,
                                                key_split * (C::kPaddedDim / kAtomColumns) + atom);
        }
        UNROLL for (float& x : mine.items) x *= head.gradient_scale() * unit;
        if (rows.query(row) < head.queries()) store_columns<C::kHeadDim>(memory(row), column, mine);
      }
    }
    __syncwarp();
  }
};

}  // namespace oajax
