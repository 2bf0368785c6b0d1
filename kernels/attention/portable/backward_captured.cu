// The gradients of the arrays that score_fn reads: Σ dlogit x the score's partial derivative. problem.cuh has the
// shapes.
//
// A block owns kRows queries or kKeys keys of one query head, and streams over the other side. The gradient of a side
// is then a sum along a row of the block's tiles. On Hopper, kWgmma makes a block of four warps one warpgroup.
//
// A row's dlogits should cancel, but delta is slightly off. A large derivative such as a distance would magnify what is
// left, and so would an entry of a table that holds most of the weight. So the kernel for the queries adds that excess
// to delta, and corrects its sums by the change times Σ weight x derivative. The kernel for the keys starts from the
// new delta. All must use the same one: in c[i] - c[j] the two gradients cancel, and a running sum behind c would add
// up any difference.
#include "attention/portable/tiles.cuh"
#include "attention/schedule/backward_scheduler.cuh"
#include "attention/softmax/centring.cuh"
#include "attention/softmax/softmax_gradient.cuh"
#include "common/fixed_point.cuh"
#include "common/hopper/warpgroup.cuh"

namespace oajax {

// Σ dlogit x derivative over some of a row's pairs.
struct CorrectableSum {
  float sum, of_weights;

  // A hidden pair's derivative may be NaN. A constant one needs no test.
  DEVICE void add(float dlogit, float weight, float derivative) {
    derivative = weight != 0 || scalar::is_finite(derivative) ? derivative : 0;
    sum += dlogit * derivative;
    of_weights += weight * derivative;
  }

  DEVICE float corrected(float change_of_delta) const {
    return of_weights != 0 ? fmaf(-change_of_delta, of_weights, sum) : sum;
  }
};

template <typename C, bool kByKey>
struct CapturedGradient {
  using Math = typename C::Math;
  using Tile = Tiles<C>;
  static constexpr int kThreads = Tile::kThreads, kSides = C::ScoreFn::kSides;
  static constexpr int kOwned = kByKey ? C::kKeys : C::kRows, kPerWarp = kOwned / C::kWarps;
  using Scores = WarpTile<kPerWarp, kByKey ? C::kRows : C::kKeys>;
  using SideSums = CorrectableSum[Scores::kSlots][greater(kSides, 1)];

  template <int kRows, int kWidth>
  using Swizzled = SwizzledTile<Math, kRows, round_up(kWidth, kAtomColumns)>;
  struct SwizzledTiles {
    Swizzled<C::kRows, C::kHeadDim> query;
    Swizzled<C::kRows, C::kValueDim> dout;
    Swizzled<C::kKeys, C::kHeadDim> key;
    Swizzled<C::kKeys, C::kValueDim> value;
    typename Tile::Bias bias;
  };

  struct Shared : Select<C::kWgmma, SwizzledTiles, typename Tile::OneOfEach> {
    RowTerms terms[C::kRows];
    Span quiet[C::kWarps];
  };

  Problem<C> problem;
  uint32 tiles;
  Batched<const Storage<Math>> dout;
  Batched<const float> row_terms;
  Batched<float> sides[greater(kSides, 1)];  // [N, T] or [N, S]; those of the other kind are absent

  DEVICE KeyHead<C> locate(int& rank) const {
    uint32 batch = blockIdx.x;
    const int query_head = take_coordinate<uint32>(batch, problem.key_heads * C::kGroup);
    rank = take_coordinate(batch, tiles);
    return KeyHead<C>::for_query_head(problem, batch, query_head);
  }

  DEVICE void load_rows(Shared& shared, const KeyHead<C>& head, Rows<1> rows) const {
    Tile::load_query(shared.query, head, rows);
    Tile::load_output(shared.dout, head, rows, dout);
    for (int row = threadIdx.x; row < C::kRows; row += kThreads) {
      const float* terms = row_terms[head.batch] + 4 * head.row_index(rows.query(row), rows.first_head);
      copy_async<sizeof(RowTerms)>(shared.terms + row, terms, rows.query(row) < head.visibility.queries);
    }
  }

  static DEVICE void load_keys(Shared& shared, const KeyHead<C>& head, int first_key) {
    Tile::load_key(shared.key, head, first_key);
    Tile::load_value(shared.value, head, first_key);
  }

  // The other blocks of the SM keep the tensor cores busy while this one takes its exponentials.
  static DEVICE void multiply_by_warpgroups(Scores& dots, Scores& dp, const Shared& shared) {
    const int first = warpgroup_index() * kWarpgroupRows;
    if constexpr (kByKey) {
      start_dot_rows<C::kHeadDim>(dots, shared.key, first, shared.query);
      start_dot_rows<C::kValueDim>(dp, shared.value, first, shared.dout);
    } else {
      start_dot_rows<C::kHeadDim>(dots, shared.query, first, shared.key);
      start_dot_rows<C::kValueDim>(dp, shared.dout, first, shared.value);
    }
    finish_products<0>(dots, dp);
  }

  // Calls load_next() once it has finished with the streamed tiles, and then use(dlogits, weights, score_at).
  template <typename LoadNext, typename Use>
  DEVICE void differentiate(Shared& shared, const KeyHead<C>& head, Rows<1> rows, int first_key, LoadNext load_next,
                            Use use) const {
    const int first = warp_index() * kPerWarp;
    Tile::load_bias(shared.bias, head, rows, first_key);
    const auto pairs = Tile::template pairs<Scores, kByKey>(head, rows, first_key, first);
    const auto gradient = softmax_gradient<Scores>(head, [&](Place place) {
      return shared.terms[kByKey ? place.column() : first + Scores::row_of(place.slot())];
    });
    wait_copies();
    if constexpr (C::kWgmma) fence_async_shared();
    __syncthreads();

    Scores inputs, dlogits;
    if constexpr (C::kWgmma) {
      multiply_by_warpgroups(inputs, dlogits, shared);
    } else if constexpr (kByKey) {
      inputs = logit_dots<kPerWarp, true>(head, shared.key, first, shared.query);
      dlogits = dot_rows<Math, kPerWarp, true>(shared.value, first, shared.dout);
    } else {
      inputs = logit_dots<kPerWarp, false>(head, shared.query, first, shared.key);
      dlogits = dot_rows<Math, kPerWarp>(shared.dout, first, shared.value);
    }
    pairs.cap_and_bias(inputs, Tile::template bias_of<kByKey>(shared.bias, first));
    load_next();
    Scores weights = inputs;
    gradient.subtract_delta(dlogits, pairs);
    pairs.score_and_hide(weights);
    // An infinite cotangent must not reach what only its row's hidden pairs read.
    if (pairs.is_masked)
      dlogits.zip(weights, [](float& dlogit, float logit, int, int) { dlogit = logit != -kInfinity ? dlogit : 0; });
    gradient.to_weights(weights);
    gradient.to_dlogits(dlogits, weights);

    const auto score_fn = problem.score_fn[head.batch];
    pairs.with_scored_pairs([&](auto pair_at) INLINED {
      use(dlogits, weights, [&](Place place) { return score_fn(pair_at(place), inputs[place], pairs.score_factor()); });
    });
  }

  DEVICE void write_sides(const SideSums& sums, const KeyHead<C>& head, int first, int slot, float change) const {
    const int own = first + warp_index() * kPerWarp + Scores::row_of(slot);
    const int length = kByKey ? head.keys() : head.queries();
    UNROLL for (int side = 0; side < kSides; ++side) {
      if (!sides[side]) continue;
      const CorrectableSum& part = sums[slot][side];
      const float total = reduce_quad<Sum>(kByKey ? part.sum : part.corrected(change));
      if (own < length && lane_index() % 4 == 0) {
        sides[side][head.batch][int64(head.visibility.heads.first) * length + own] = total;
      }
    }
  }
};

template <typename C>
struct AttentionBackwardKeySides : CapturedGradient<C, true> {
  using Base = CapturedGradient<C, true>;
  using Scores = typename Base::Scores;

  DEVICE void run(typename Base::Shared& shared) const {
    int rank;
    const auto head = this->locate(rank);
    const int first_key = rank * C::kKeys;
    typename Base::SideSums sums{};
    auto add_terms = [&](const Scores& dlogits, const Scores& weights, auto score_at) {
      Scores::for_each_place([&](Place place) {
        const auto score = score_at(place);
        UNROLL for (int side = 0; side < Base::kSides; ++side) {
          sums[place.slot()][side].add(dlogits[place], weights[place], score.of_sides[side]);
        }
      });
    };
    this->load_keys(shared, head, first_key);
    for (RowWalk<C, C::kRows, C::kKeys, 1> walk(head, rank); !walk.done(); walk.advance()) {
      __syncthreads();
      this->load_rows(shared, head, walk.rows());
      this->differentiate(shared, head, walk.rows(), first_key, [] {}, add_terms);
    }
    await_tiles();
    UNROLL for (int slot = 0; slot < Scores::kSlots; ++slot) this->write_sides(sums, head, first_key, slot, 0);
  }
};

// The gradients of the queries' sides and of the tables, and the corrected delta.
//
// An entry of a table is read by pairs all over the problem, so its gradient is summed in fixed point, where nothing
// can be corrected afterwards. The first sweep over the keys therefore keeps only one run for each lane and row: the
// terms of a span of quiet tiles, in which it reads the same entry throughout. With a clipped distance, that is nearly
// all of a row. A second sweep visits the other tiles again, with the corrected delta.
template <typename C>
struct AttentionBackwardCaptured : CapturedGradient<C, false> {
  using Base = CapturedGradient<C, false>;
  using Scores = typename Base::Scores;
  using Shared = typename Base::Shared;
  static constexpr int kSlots = Scores::kSlots, kReads = C::ScoreFn::kReads;

  struct Run : CorrectableSum {
    int place;
  };
  struct Sums {
    typename Base::SideSums of_sides;
    float of_dlogits[kSlots];
    Run runs[kSlots][greater(kReads, 1)];
    Span quiet;  // in steps of a sweep
  };

  Batched<float> corrected_terms;
  Centring<C> centring;
  FixedPointSums reads[greater(kReads, 1)];

  DEVICE void run(Shared& shared) const {
    int rank;
    const auto head = this->locate(rank);
    // Later rows see more keys, so they go first.
    const Rows<1> rows{int(this->tiles - 1 - rank) * C::kRows, head.visibility.heads.first};
    Sums sums{};
    this->load_rows(shared, head, rows);
    sweep(shared, head, rows, {0, 0}, [&](Span steps, auto&... tile) { add_uncorrected(sums, steps, tile...); });
    if (lane_index() == 0) shared.quiet[warp_index()] = sums.quiet;
    await_tiles();

    UNROLL for (int slot = 0; slot < kSlots; ++slot) {
      const int row = warp_index() * Base::kPerWarp + Scores::row_of(slot);
      const float change = correct_delta(shared.terms[row], sums.of_dlogits[slot], head, rows, row);
      this->write_sides(sums.of_sides, head, rows.first, slot, change);
      UNROLL for (int read = 0; read < kReads; ++read) sums.runs[slot][read].sum =
          sums.runs[slot][read].corrected(change);
    }
    if constexpr (kReads > 0) add_to_tables(shared, sums, head, rows, rank);
  }

  // Calls use(steps, dlogits, weights, score_at) on each tile that is not `skipped`. `steps` runs from that tile's to
  // a bound on the last.
  template <typename Use>
  DEVICE void sweep(Shared& shared, const KeyHead<C>& head, Rows<1> rows, Span skipped, Use use) const {
    KeyWalk<C, C::kRows, C::kKeys, 1> walk(head, rows);
    int next = 0;
    auto load_keys = [&] {
      for (; next >= skipped.first && next < skipped.end; ++next) walk.advance();
      if (!walk.done()) this->load_keys(shared, head, walk.first_key());
    };
    auto load_next = [&] {
      __syncthreads();
      walk.advance();
      ++next;
      load_keys();
    };
    load_keys();
    while (!walk.done()) {
      const Span steps{next, walk.tiles.end};
      this->differentiate(shared, head, rows, walk.first_key(), load_next,
                          [&, steps](const auto&... tile) { use(steps, tile...); });
    }
  }

  template <typename ScoreAt>
  static DEVICE void add_uncorrected(Sums& sums, Span steps, const Scores& dlogits, const Scores& weights,
                                     ScoreAt score_at) {
    const int step = steps.first;
    // A span that has ended gives way if a longer one may follow.
    if (step == 0 || (sums.quiet.end < step && sums.quiet.end - sums.quiet.first < steps.end - step)) {
      sums.quiet = {step, step};
      UNROLL for (int slot = 0; slot < kSlots; ++slot) {
        const auto score = score_at({slot / 2, 0, Fragment::index(slot % 2, 0)});
        UNROLL for (int read = 0; read < kReads; ++read) sums.runs[slot][read] = {{}, score.places[read]};
      }
    }
    float of_dlogits[kSlots] = {};
    CorrectableSum of_reads[kSlots][greater(kReads, 1)] = {};
    bool ends_a_run = false;
    Scores::for_each_place([&](Place place) {
      const auto score = score_at(place);
      of_dlogits[place.slot()] += dlogits[place];
      UNROLL for (int side = 0; side < Base::kSides; ++side) {
        sums.of_sides[place.slot()][side].add(dlogits[place], weights[place], score.of_sides[side]);
      }
      UNROLL for (int read = 0; read < kReads; ++read) {
        of_reads[place.slot()][read].add(dlogits[place], weights[place], score.of_reads[read]);
        ends_a_run |= score.places[read] != sums.runs[place.slot()][read].place;
      }
    });
    UNROLL for (int slot = 0; slot < kSlots; ++slot) sums.of_dlogits[slot] += of_dlogits[slot];
    if (kReads == 0 || __any_sync(kAllLanes, ends_a_run) || step != sums.quiet.end) return;
    ++sums.quiet.end;
    UNROLL for (int slot = 0; slot < kSlots; ++slot) {
      UNROLL for (int read = 0; read < kReads; ++read) {
        sums.runs[slot][read].sum += of_reads[slot][read].sum;
        sums.runs[slot][read].of_weights += of_reads[slot][read].of_weights;
      }
    }
  }

  // Returns the change, as it was rounded. The four lanes of a row each bring their part of its dlogits' sum.
  DEVICE float correct_delta(RowTerms& stored, float of_dlogits, const KeyHead<C>& head, Rows<1> rows, int row) const {
    RowTerms terms = stored;
    const float sum = reduce_quad<Sum>(of_dlogits), delta = terms.delta;
    const int64 index = head.row_index(rows.query(row), rows.first_head);
    if (rows.query(row) < head.visibility.queries && !terms.statistics.is_empty()) {
      terms.delta += sum - centring.true_sum(head, terms, index, rows.first_head);
    }
    __syncwarp();
    if (rows.query(row) < head.queries() && lane_index() % 4 == 0) {
      view_as<RowTerms>(corrected_terms[head.batch] + 4 * index) = stored = terms;
    }
    return terms.delta - delta;
  }

  // Each place of an upper row comes just before the one 8 down and 8 to the right of it.
  template <typename Visit>
  static DEVICE void for_each_place_by_diagonals(Visit visit) {
    constexpr int kColumns = 4 * Scores::kAcross;  // of a lane
    UNROLL for (int m = 0; m < Scores::kDown; ++m) {
      UNROLL for (int upper = -2, lower = 0; upper < kColumns; ++upper, ++lower) {
        if (upper >= 0) visit(Place{m, upper / 4, Fragment::index(0, upper % 4)});
        if (lower < kColumns) visit(Place{m, lower / 4, Fragment::index(1, lower % 4)});
      }
    }
  }

  DEVICE void add_to_tables(Shared& shared, Sums& sums, const KeyHead<C>& head, Rows<1> rows, int rank) const {
    FixedPointSums::OfBatch tables[kReads];
    UNROLL for (int read = 0; read < kReads; ++read) tables[read] = reads[read].of(head.batch, rank);
    auto end_run = [&](const Run& run, int read) {
      if (run.sum != 0) tables[read].add(run.place, run.sum);
    };
    Span skipped = sums.quiet;
    UNROLL for (Span other : shared.quiet)
        skipped = {greater(skipped.first, other.first), lesser(skipped.end, other.end)};

    sweep(shared, head, rows, skipped, [&](Span steps, const Scores& dlogits, const Scores& weights, auto score_at) {
      if (steps.first >= sums.quiet.first && steps.first < sums.quiet.end) return;
      // If entries go by distance, a lane's two rows read each in turn. One run for both then halves the additions.
      constexpr bool kSharesRuns = C::ScoreFn::kClips;
      for_each_place_by_diagonals([&](Place place) {
        const auto score = score_at(place);
        UNROLL for (int read = 0; read < kReads; ++read) {
          Run& run = sums.runs[kSharesRuns ? 2 * place.m : place.slot()][read];
          if (run.place != score.places[read]) {
            end_run(run, read);
            run = {{}, score.places[read]};
          }
          run.add(dlogits[place], weights[place], score.of_reads[read]);
        }
      });
    });
    UNROLL for (int slot = 0; slot < kSlots; ++slot) {
      UNROLL for (int read = 0; read < kReads; ++read) end_run(sums.runs[slot][read], read);
    }
  }
};

}  // namespace oajax
