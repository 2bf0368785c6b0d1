// Keeps the part that all keys share out of dq. problem.cuh has the shapes.
//
// dq = Σ dlogit k, and a row's dlogits add up to 0, so the shared part cancels. But the dlogits that enter the GEMM
// are rounded, and add up to some excess instead. In trained models the shared part can be a hundred times the rest,
// and the excess times that outweighs dq. So the kernels sum the rounded dlogits too, and compute
//
//   dq = Σ dlogit k - excess x centre
//
// The centre is the row's anchor, one of its heaviest keys. Unlike a mean, it holds nothing of a key that is hidden.
//
// A sink or dlse gives the row a true sum that is not 0. So does a soft cap or a score_fn, whose slopes multiply the
// dlogits. For any s, Σ dlogit slope = s Σ dlogit + drift, where drift = Σ dlogit (slope - s). Under a cap alone, s is
// the slope at the row's peak. Otherwise that slope is not known, and s is 0.
//
// The gradient of a traced scale is Σ dq q before dq is scaled, so it cancels in the same way.
#pragma once

#include "attention/problem.cuh"

namespace oajax {

template <typename C>
struct Centring {
  using T = typename C::Result;

  Batched<const T> query, key;  // as the caller gave them
  Batched<const int> anchors;   // [K, T G]
  Batched<const float> dlse;
  // [T, N, H], in place of the anchors when other launches add the terms of other keys. This launch then subtracts
  // its whole sum, and the sums of all launches add up to the excess.
  Batched<const T> centres;
  Batched<float> dscale;  // [partials, K, T G]

  // What one row subtracts. No load waits behind a branch, so several rows' loads are in flight at once.
  struct alignas(C::kIsNarrowed ? 8 : 16) Correction {
    const T* centre;
    float excess;
    bool applies;
    Select<C::kIsNarrowed, float, bool> unit = 1;

    template <int kSize>
    DEVICE void apply(float* acc, int first_column) const {
      const auto values = load_columns<kSize, C::kHeadDim>(centre, first_column);
      UNROLL for (int i = 0; i < kSize; ++i) acc[i] = applies ? fmaf(-excess, values[i], acc[i]) : acc[i];
    }

    DEVICE float row_unit() const { return C::kIsNarrowed ? unit : 1; }

    template <typename Tile>
    DEVICE void apply_to_row(Tile& acc, int slot) const {
      UNROLL for (int n = 0; n < Tile::kAcross; ++n) {
        UNROLL for (int i = 0; i < 4; i += 2) {
          const int at = Fragment::index(slot % 2, i);
          apply<2>(&acc.fragment[slot / 2][n].value[at], 16 * n + Fragment::column(at));
        }
      }
    }
  };

  // `row_sum` is of the rounded dlogits, less the drift. Where dq comes in partials, the first has the true sum.
  template <int kPacked>
  DEVICE Correction of_row(const KeyHead<C>& head, const RowTerms* terms, Rows<kPacked> rows, int row, float row_sum,
                           int split) const {
    const int64 index = head.row_index(lesser(rows.query(row), head.queries() - 1), rows.head(row));
    const int anchor = centres ? 0 : anchors[head.batch][index];
    const bool applies = rows.query(row) < head.visibility.queries && anchor >= 0;
    const T* centre = centres ? head.template query_rows<C::kHeadDim>(centres[head.batch], rows)(row)
                              : head.template key_rows<C::kHeadDim>(key[head.batch], anchor)(0);
    float excess = row_sum;
    if ((dlse || head.problem.sinks) && split == 0) {
      excess -= true_sum(head, terms[index], index, rows.head(row)) * head.peak_slope(terms[index].statistics.shift);
    }
    const T* any_memory = key[head.batch];
    Correction correction{applies ? centre : any_memory, excess, applies};
    if constexpr (C::kIsNarrowed) correction.unit = head.unit_of(terms[index]);
    return correction;
  }

  // Turns an accumulator that holds rows from `first` on into dq.
  template <typename Tile, int kPacked>
  DEVICE void finish(Tile& acc, const typename Tile::PerRow& row_sums, const KeyHead<C>& head, const RowTerms* terms,
                     Rows<kPacked> rows, int first, int split = 0) const {
    typename Tile::PerRow factors;
    UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
      const int row = first + Tile::row_of(slot);
      const Correction correction = of_row(head, terms, rows, row, row_sums[slot], split);
      correction.apply_to_row(acc, slot);
      factors[slot] = head.gradient_scale() * correction.row_unit();
      if (!dscale) continue;
      float sum = 0;
      UNROLL for (int pair = 0; pair < 2 * Tile::kAcross; ++pair) {
        const Place left{slot / 2, pair / 2, Fragment::index(slot % 2, pair % 2 * 2)};
        sum += dot_with_query<2>({acc[left], acc[{left.m, left.n, left.i + 1}]}, head, rows, row, left.column());
      }
      write_dscale<4>(sum * correction.row_unit(), head, rows, row, split);
    }
    acc.scale_rows(factors);
  }

  template <int kSize, int kPacked>
  DEVICE float dot_with_query(const Floats<kSize>& dq, const KeyHead<C>& head, Rows<kPacked> rows, int row,
                              int first_column) const {
    const float sum = dot(dq, load_columns<kSize, C::kHeadDim>(query_of(head, rows, row), first_column));
    return rows.query(row) < head.visibility.queries ? sum : 0;
  }

  DEVICE void prefetch_query(const KeyHead<C>& head, Rows<1> rows, int row, int column) const {
    if (dscale && column < C::kHeadDim) prefetch(query_of(head, rows, row) + column);
  }

  // A row past the end gets the first, so that no load waits behind a branch.
  template <int kPacked>
  DEVICE const T* query_of(const KeyHead<C>& head, Rows<kPacked> rows, int row) const {
    const T* first = query[head.batch];
    return rows.query(row) < head.queries() ? head.template query_rows<C::kHeadDim>(first, rows)(row) : first;
  }

  // kLanes neighbouring lanes hold the terms of a row.
  template <int kLanes, int kPacked>
  DEVICE void write_dscale(float term, const KeyHead<C>& head, Rows<kPacked> rows, int row, int partial) const {
    const float sum = reduce_lanes<Sum, kLanes>(term) / head.loss_scale();
    if (rows.query(row) >= head.queries() || lane_index() % kLanes) return;
    const int64 before = partial * (int64(head.problem.key_heads) * head.queries() * C::kGroup);
    dscale[head.batch][before + head.row_index(rows.query(row), rows.head(row))] = sum;
  }

  // What a row's dlogits should add up to.
  DEVICE float true_sum(const KeyHead<C>& head, const RowTerms& terms, int64 index, int query_head) const {
    float sum = dlse ? dlse[head.batch][index] * inverse_of(head.unit_of(terms)) : 0;
    if (head.problem.sinks) sum += head.sink_weight(terms.statistics, query_head) * terms.delta;
    return sum * head.loss_scale();
  }
};

}  // namespace oajax
