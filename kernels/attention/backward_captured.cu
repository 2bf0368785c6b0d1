// The gradients of the arrays that score_fn reads: Σ dlogit x the score's partial derivative. problem.cuh has the
// shapes.
//
// A side is a value for each query, or with kByKey for each key. A block owns kRows queries or kKeys keys of one query
// head and streams over the other side, so a side's gradient is a sum along a row of the block's tiles.
//
// A row's dlogits should cancel, but delta is slightly off, and a large derivative such as a distance would magnify
// what is left. So the launch for the queries' sides adds that excess to delta. It corrects its own sums afterwards,
// by the change times the mean derivative, and later launches start from the new delta. All must use the same one:
// in c[i] - c[j], the two sides' gradients cancel, and a running sum behind c would add up any difference.
//
// An entry of a table is read by pairs all over the problem, so its gradient is summed in fixed point. A lane first
// adds up its run of pairs that read one entry. With a clipped distance, that is nearly all of a row.
#include "attention/backward_order.cuh"
#include "attention/centring.cuh"
#include "attention/softmax_gradient.cuh"
#include "attention/tiles.cuh"
#include "common/fixed_point.cuh"

namespace oajax {

template <typename C>
struct AttentionBackwardCaptured {
  using Math = typename C::Math;
  using T = Storage<Math>;
  using Tile = Tiles<C>;
  static constexpr bool kByKey = C::kByKey;
  static constexpr int kThreads = Tile::kThreads, kSides = C::ScoreFn::kSides,
                       kReads = C::kHasReads * C::ScoreFn::kReads;
  static constexpr int kOwned = kByKey ? C::kKeys : C::kRows, kPerWarp = kOwned / C::kWarps;
  using Scores = WarpTile<kPerWarp, kByKey ? C::kRows : C::kKeys>;

  struct Shared : Tile::OneOfEach {
    RowTerms terms[C::kRows];
  };

  struct Run {
    int place;
    float sum;
  };
  struct Sums {
    float of_sides[Scores::kSlots][greater(kSides, 1)];
    float mean_partials[Scores::kSlots][greater(kSides, 1)];
    float of_dlogits[Scores::kSlots];
    Run runs[Scores::kSlots][greater(kReads, 1)];
    FixedPointSums::OfBatch tables[greater(kReads, 1)];

    DEVICE void end_run(int slot, int read) const {
      if (runs[slot][read].sum != 0) tables[read].add(runs[slot][read].place, runs[slot][read].sum);
    }
  };

  Problem<C> problem;
  uint32 tiles;
  Batched<const T> dout;
  Batched<const float> row_terms;
  Batched<float> corrected_terms;
  Centring<C> centring;
  Batched<float> sides[greater(kSides, 1)];  // [N, T] or [N, S]; those of the other kind are absent
  FixedPointSums reads[greater(kReads, 1)];

  DEVICE void run(Shared& shared) const {
    uint32 batch = blockIdx.x;
    const int query_head = take_coordinate<uint32>(batch, problem.key_heads * C::kGroup);
    const int rank = take_coordinate(batch, tiles);
    const auto head = KeyHead<C>::for_query_head(problem, batch, query_head);
    const int first_owned = (kByKey ? rank : tiles - 1 - rank) * kOwned;  // the longest first

    Sums sums{};
    UNROLL for (int read = 0; read < kReads; ++read) sums.tables[read] = reads[read].of(batch, rank);
    if constexpr (kByKey) {
      Tile::load_key(shared.key, head, first_owned);
      Tile::load_value(shared.value, head, first_owned);
      for (RowWalk<C, C::kRows, C::kKeys> walk(head, rank); !walk.done(); walk.advance()) {
        __syncthreads();
        load_rows(shared, head, walk.rows());
        add_tile(sums, shared, head, walk.rows(), first_owned, [] {});
      }
    } else {
      const Rows<1> rows{first_owned, query_head};
      KeyWalk<C, C::kRows, C::kKeys, 1> walk(head, rows);
      auto load_keys = [&] {
        if (walk.done()) return;
        Tile::load_key(shared.key, head, walk.first_key());
        Tile::load_value(shared.value, head, walk.first_key());
      };
      load_rows(shared, head, rows);
      load_keys();
      while (!walk.done()) {
        add_tile(sums, shared, head, rows, walk.first_key(), [&] {
          __syncthreads();
          walk.advance();
          load_keys();
        });
      }
    }
    await_tiles();

    const int length = kByKey ? head.keys() : head.queries();
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) {
      const int own = first_owned + warp_index() * kPerWarp + Scores::row_of(slot);
      float change = 0;
      if (corrected_terms)
        change = correct_delta(shared.terms[own - first_owned], sums.of_dlogits[slot], head, own, query_head);
      UNROLL for (int side = 0; side < kSides; ++side) {
        float total = reduce_quad<Sum>(sums.of_sides[slot][side]);
        if (corrected_terms) total -= change * reduce_quad<Sum>(sums.mean_partials[slot][side]);
        if (sides[side] && own < length && lane_index() % 4 == 0)
          sides[side][batch][int64(query_head) * length + own] = total;
      }
      UNROLL for (int read = 0; read < kReads; ++read) sums.end_run(slot, read);
    }
  }

  // Returns the change, as it was rounded. The four lanes of a row each bring their part of its dlogits' sum.
  DEVICE float correct_delta(RowTerms terms, float of_dlogits, const KeyHead<C>& head, int query,
                             int query_head) const {
    const float sum = reduce_quad<Sum>(of_dlogits), delta = terms.delta;
    if (query >= head.queries()) return 0;
    const int64 index = head.row_index(query, query_head);
    if (query < head.visibility.queries && !terms.statistics.is_empty()) {
      terms.delta += sum - centring.true_sum(head, terms, index, query_head);
    }
    if (lane_index() % 4 == 0) view_as<RowTerms>(corrected_terms[head.batch] + 4 * index) = terms;
    return terms.delta - delta;
  }

  DEVICE void load_rows(Shared& shared, const KeyHead<C>& head, Rows<1> rows) const {
    Tile::load_query(shared.query, head, rows);
    Tile::load_output(shared.dout, head, rows, dout);
    for (int row = threadIdx.x; row < C::kRows; row += kThreads) {
      const float* terms = row_terms[head.batch] + 4 * head.row_index(rows.query(row), rows.first_head);
      copy_async<sizeof(RowTerms)>(shared.terms + row, terms, rows.query(row) < head.visibility.queries);
    }
  }

  // It calls load_next() once it has finished with the streamed tiles.
  template <typename LoadNext>
  DEVICE void add_tile(Sums& sums, Shared& shared, const KeyHead<C>& head, Rows<1> rows, int first_key,
                       LoadNext load_next) const {
    const int first = warp_index() * kPerWarp;
    Tile::load_bias(shared.bias, head, rows, first_key);
    const auto pairs = Tile::template pairs<Scores, kByKey>(head, rows, first_key, first);
    const auto gradient = softmax_gradient<Scores>(head, [&](Place place) {
      return shared.terms[kByKey ? place.column() : first + Scores::row_of(place.slot())];
    });
    await_tiles();

    Scores inputs, dlogits;
    if constexpr (kByKey) {
      inputs = dot_rows<Math, kPerWarp, true>(shared.key, first, shared.query);
      dlogits = dot_rows<Math, kPerWarp, true>(shared.value, first, shared.dout);
    } else {
      inputs = dot_rows<Math, kPerWarp>(shared.query, first, shared.key);
      dlogits = dot_rows<Math, kPerWarp>(shared.dout, first, shared.value);
    }
    pairs.cap_and_bias(inputs, Tile::template bias_of<kByKey>(shared.bias, first));
    load_next();
    Scores weights = inputs;
    pairs.score_and_hide(weights);
    gradient.to_weights(weights);
    gradient.subtract_delta(dlogits, pairs);
    gradient.to_dlogits(dlogits, weights);

    const auto score_fn = problem.score_fn[head.batch];
    const auto pair_at = pairs.from_the_corner();
    auto score_at = [&](Place place) { return score_fn(pair_at(place), inputs[place], pairs.score_factor()); };
    // A hidden pair's partial derivatives may be NaN.
    auto term = [&](Place place, float partial) { return weights[place] == 0 ? 0 : dlogits[place] * partial; };
    if (kByKey || corrected_terms) {
      Scores::for_each_place([&](Place place) {
        const auto score = score_at(place);
        UNROLL for (int side = 0; side < kSides; ++side) {
          const float partial = weights[place] == 0 ? 0 : score.of_sides[side];
          sums.of_sides[place.slot()][side] += term(place, partial);
          sums.mean_partials[place.slot()][side] += weights[place] * partial;
        }
        sums.of_dlogits[place.slot()] += term(place, 1);
      });
    }
    if constexpr (kReads > 0) {
      bool ends_a_run = false;
      Scores::for_each_place([&](Place place) {
        const auto score = score_at(place);
        UNROLL for (int read = 0; read < kReads; ++read) {
          ends_a_run |= score.places[read] != sums.runs[place.slot()][read].place;
        }
      });
      auto add_terms = [&](bool may_end) {
        Scores::for_each_place([&](Place place) {
          const auto score = score_at(place);
          UNROLL for (int read = 0; read < kReads; ++read) {
            Run& run = sums.runs[place.slot()][read];
            if (may_end && run.place != score.places[read]) {
              sums.end_run(place.slot(), read);
              run = {score.places[read], 0};
            }
            run.sum += term(place, score.of_reads[read]);
          }
        });
      };
      if (__any_sync(kAllLanes, ends_a_run)) {
        add_terms(true);
      } else {
        add_terms(false);  // without a branch for each value
      }
    }
  }
};

}  // namespace oajax
