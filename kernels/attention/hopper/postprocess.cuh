// dq = scale x the float sums of dq_accumulator.cuh, centred and rounded.
//
// This is bound by memory, so it runs inside the backward kernel, beside its products. Warps take parts by ticket, and
// wait until the last key tile has added to theirs. No key tile ever waits for them.
#pragma once

#include "attention/hopper/dq_accumulator.cuh"
#include "attention/schedule/backward_scheduler.cuh"
#include "attention/softmax/centring.cuh"

namespace oajax {

template <typename C>
struct Postprocess {
  using T = typename C::Math;
  using Sums = QuerySums<C>;
  static constexpr int kRuns = Sums::kRuns, kQuadsAtOnce = kWarpSize / kRuns;
  static constexpr int kPatientNanoseconds = 2000;  // A wait can last for a whole head, and polling costs power.
  using Corrections = typename Centring<C>::Correction[kWarpSize][2];  // by quad and slot

  const float* dq_accumulator;
  const int* flags;
  uint32* tickets;  // The first counts key tiles, and the second parts.
  Batched<const float> row_terms;
  Centring<C> centring;
  Batched<T> dquery;  // [key_shares, T, N, H]

  // A warp with few registers takes long over a part. So it leaves the last wave, whose parts the launch ends on.
  template <int kKeys>
  DEVICE void run_beside_the_products(const Problem<C>& problem, const BackwardScheduler& order,
                                      Corrections& shared) const {
    const uint32 early = parts_of(problem, (order.chains - lesser(order.chains, order.wave)) / order.row_shares);
    // Each block's warp may take one part more than it is meant to.
    for (uint32 part = 0; part + gridDim.x < early;) part = finish_next<kKeys, 1>(problem, order, shared);
  }

  template <int kKeys>
  DEVICE void run_to_the_end(const Problem<C>& problem, const BackwardScheduler& order, Corrections& shared) const {
    while (finish_next<kKeys, 4>(problem, order, shared) < parts_of(problem, order.flat_shares())) continue;
  }

 private:
  static DEVICE uint32 row_tiles(const Problem<C>& problem) { return ceil_div(problem.queries, C::kRows); }
  static DEVICE uint32 parts_of(const Problem<C>& problem, uint32 flat_shares) {
    return flat_shares * row_tiles(problem) * Sums::kParts;
  }

  // Called by a whole warp, with the registers for kRounds rounds of loads. Returns the ticket that it took.
  template <int kKeys, int kRounds>
  DEVICE uint32 finish_next(const Problem<C>& problem, const BackwardScheduler& order, Corrections& shared) const {
    const uint32 part = take_ticket(tickets + 1);
    if (part >= parts_of(problem, order.flat_shares())) return part;
    uint32 flat_share = part;
    const int group = take_coordinate<uint32>(flat_share, Sums::kParts);
    const int row_tile = take_coordinate(flat_share, row_tiles(problem));
    const auto head = KeyHead<C>::template for_pack<1>(problem, flat_share / order.key_shares);
    const Chain chain = order.chain(flat_share, order.row_share_of(row_tile));
    const int last = Contributions<C, C::kRows, kKeys>{head, chain}.last_key_tile(row_tile);
    wait_until_equal(flags + part / Sums::kParts, last + 1, kRounds == 1 ? kPatientNanoseconds : 0);

    const int first_row = row_tile * C::kRows + Sums::row_atom(group) * kWarpgroupRows;
    const Rows<1> rows{first_row, head.visibility.heads.first};
    const Sums& sums = (&view_as<const Sums>(dq_accumulator))[part];
    finish<kRounds>(head, sums, last >= 0, rows, Sums::column_atom(group), flat_share % order.key_shares, shared);
    return part;
  }

  template <int kRounds>
  DEVICE void finish(const KeyHead<C>& head, const Sums& sums, bool is_written, Rows<1> rows, int atom, int share,
                     Corrections& corrections) const {
    UNROLL for (int run = 0; run < 4; ++run) prefetch(sums.values[run * kWarpSize + lane_index()]);

    // Each lane looks up the corrections of one quad's rows, so that the loop waits for memory only once a round.
    const RowTerms* terms = &view_as<const RowTerms>(row_terms[head.batch]);
    UNROLL for (int slot = 0; slot < 2; ++slot) {
      const float row_sum = is_written ? sums.row_sums[2 * lane_index() + slot] : 0;
      const auto correction = centring.of_row(head, terms, rows, Sums::row_of(lane_index(), slot), row_sum, share);
      if (atom * kAtomColumns < C::kHeadDim) prefetch(correction.centre + atom * kAtomColumns);
      corrections[lane_index()][slot] = correction;
    }
    __syncwarp();

    const auto memory = head.template query_rows<C::kHeadDim>(dquery[head.batch], rows, share);
    const int run = lane_index() % kRuns, column = atom * kAtomColumns + 8 * run;
    _Pragma("unroll 1") for (int first = lane_index() / kRuns; first < kWarpSize; first += kRounds * kQuadsAtOnce) {
      Array<Floats<8>, 2> values[kRounds];
      UNROLL for (int round = 0; round < kRounds; ++round) {
        const int quad = first + round * kQuadsAtOnce;
        values[round] = is_written ? sums.load(quad, run) : Array<Floats<8>, 2>{};
        UNROLL for (int slot = 0; slot < 2; ++slot) {
          corrections[quad][slot].template apply<8>(values[round][slot].items, column);
        }
      }
      UNROLL for (int i = 0; i < 2 * kRounds; ++i) {
        const int row = Sums::row_of(first + i / 2 * kQuadsAtOnce, i % 2);
        Floats<8>& mine = values[i / 2][i % 2];
        for (float& x : mine.items) x *= head.gradient_scale();
        if (rows.query(row) < head.queries()) store_columns<C::kHeadDim>(memory(row), column, mine);
      }
    }
    __syncwarp();
  }
};

}  // namespace oajax
