// One warp's pairs of queries and keys, and all that happens to their logits. problem.cuh has the shapes.
//
//   logit = score_fn(softcap tanh(scale q·k / softcap) + bias), or -inf if the pair is hidden
//
// The rows of the warp's tile are the problem's rows, and its columns are keys. With kByKey it is the other way round.
#pragma once

#include "attention/problem.cuh"
#include "attention/softmax/tanh.cuh"

namespace oajax {

// Stands for an array. Indexing one would keep its whole struct in memory until the loops are unrolled, and with it all
// that the struct refers to. By then the kernel's members have too many uses for the compiler to fold them.
template <typename T, int kCount>
struct Registers {
  T last;
  Registers<T, kCount - 1> others;

  DEVICE T operator[](int index) const { return index == kCount - 1 ? last : others[index]; }

  template <typename Make>
  static DEVICE Registers from(Make make) {
    return {make(kCount - 1), Registers<T, kCount - 1>::from(make)};
  }
};

template <typename T>
struct Registers<T, 0> {
  DEVICE T operator[](int) const { return 0; }

  template <typename Make>
  static DEVICE Registers from(Make) {
    return {};
  }
};

template <typename C, typename Tile, bool kByKey, int kPacked>
struct Pairs {
  using ScoreFn = typename C::ScoreFn;
  using Id = typename C::Id;
  using Shown = Registers<uint32, Tile::kSlots>;
  // Whether a row of the tile is one row of a mask's packed bits. Packed columns belong to several heads.
  static constexpr bool kHasWords = !kByKey || kPacked == 1;
  static constexpr bool kHasBiasPairs = !kByKey && C::kBiasRun > 1;  // whether two columns are one aligned load

  const KeyHead<C>& head;
  Rows<kPacked> rows;  // from the block's first on
  int first_key;       // of the block
  int first;           // the warp's first row or key within the block
  bool is_masked;
  // For each row, a bit for each of this lane's columns, as in tile_map.cuh. The dense mask and the ids clear it.
  Shown shown;
  Dropout dropout;

  // It loads the mask and the ids, so make it before waiting for a GEMM.
  DEVICE Pairs(const KeyHead<C>& head, Rows<kPacked> rows, int first_key, int first, bool is_masked, bool may_mix_ids)
      : head(head), rows(rows), first_key(first_key), first(first), is_masked(is_masked) {
    dropout = {head.problem.dropout_seeds[head.batch], head.problem.dropout_threshold};
    const bool compares_ids = head.visibility.has_segments() && is_masked && may_mix_ids;
    const Shown of_ids = compares_ids ? within_segments() : Shown::from([](int) { return ~0u; });
    shown = Shown::from([&](int slot) { return is_masked ? within_mask(first_pair(slot)) & of_ids[slot] : ~0u; });
  }

  DEVICE Pair at(Place place) const {
    const int own = first + Tile::row_of(place.slot()), row = kByKey ? place.column() : own;
    const int key = first_key + (kByKey ? own : place.column());
    return {rows.head(row), rows.query(row), key, head.queries() - 1, head.keys() - 1};
  }

  // The same, as constants added to one corner. The compiler then sees which pairs are equally far apart, and computes
  // a user's function of that distance once for them.
  DEVICE auto from_the_corner() const {
    Pair corner = at({0, 0, 0});
    corner.query = opaque_index(corner.query);
    corner.key = opaque_index(corner.key);
    corner.distance = corner.key - corner.query;
    return [corner, this](Place place) {
      if constexpr (kPacked > 1) return at(place);
      const int down = 8 * place.slot(), right = 16 * place.n + place.i / 4 * 8 + place.i % 2;
      Pair pair = corner;
      pair.query += kByKey ? right : down;
      pair.key += kByKey ? down : right;
      pair.distance += kByKey ? down - right : right - down;
      return pair;
    };
  }

  // Calls use(pair_at) with the pairs for score_fn. If that clips all distances of the warp's tile alike, they get the
  // same one, and the compiler looks it up in a table only once.
  template <typename Use>
  DEVICE void with_scored_pairs(Use use) const {
    const auto pair_at = from_the_corner();
    if constexpr (ScoreFn::kClips) {
      const Span queries = own_queries(), keys = own_keys();
      const int least = keys.first - (queries.end - 1), most = keys.end - 1 - queries.first;
      if (most <= ScoreFn::kLeastDistance || least >= ScoreFn::kMostDistance) {
        return use([=](Place place) {
          Pair pair = pair_at(place);
          pair.distance = least;
          return pair;
        });
      }
    }
    use(pair_at);
  }

  // Turns dot products into logits. bias(m, n) gives a fragment of the bias, and is called only if there is one.
  // A `gradient` is multiplied by the logits' slopes, leaving out the scale.
  template <typename Bias>
  DEVICE void to_logits(Tile& dots, Bias bias, Tile* gradient = nullptr) const {
    cap_and_bias(dots, bias, gradient);
    score_and_hide(dots, gradient);
  }

  // Roundings are explicit, so that every kernel gets the same bits for a logit. The results still lack score_factor().
  template <typename Bias>
  DEVICE void cap_and_bias(Tile& dots, Bias bias, Tile* gradient = nullptr) const {
    if constexpr (C::kRawLogits) {
      if (head.problem.has_usual_scale || head.rest_of_scale() == 1) return;
      return dots.for_each([&](float& x, int, int) { x = __fmul_rn(x, head.rest_of_scale()); });
    }
    if (head.problem.has_softcap) {
      const float into_cap = head.scale / head.problem.softcap;
      apply_tanh(dots, into_cap);
      if (gradient) gradient->zip(dots, [](float& x, float capped, int, int) { x *= fmaf(-capped, capped, 1); });
    }
    if constexpr (C::kHasBias) {
      UNROLL for (int m = 0; m < Tile::kDown; ++m) {
        UNROLL for (int n = 0; n < Tile::kAcross; ++n) {
          const Fragment added = bias(m, n);
          UNROLL for (int i = 0; i < 8; ++i) dots[{m, n, i}] = fmaf(dots[{m, n, i}], factor(), added.value[i]);
        }
      }
    } else if constexpr (!ScoreFn::kExists) {
      dots.for_each([&](float& x, int, int) { x = __fmul_rn(x, factor()); });
    }
  }

  // score_fn takes the logit as a product, which it can fuse into its own sum.
  DEVICE float score_factor() const { return C::kHasBias ? 1 : factor(); }

  DEVICE void score_and_hide(Tile& dots, Tile* gradient = nullptr) const {
    if constexpr (ScoreFn::kExists) {
      const auto score_fn = head.problem.score_fn[head.batch];
      with_scored_pairs([&](auto pair_at) INLINED {
        Tile::for_each_place([&](Place place) {
          const auto score = score_fn(pair_at(place), dots[place], score_factor());
          dots[place] = C::kHasBias && dots[place] == -kInfinity ? -kInfinity : score.value;
          if (gradient && ScoreFn::kHasSlope) (*gradient)[place] *= score.slope;
        });
      });
    }
    hide(dots);
    if (gradient && ScoreFn::kHasSlope) {  // A hidden pair's slope may be NaN.
      Tile::for_each_place(
          [&](Place place) { (*gradient)[place] = dots[place] == -kInfinity ? 0 : (*gradient)[place]; });
    }
  }

  DEVICE void hide(Tile& logits) const {
    if (!is_masked) return;
    const auto& problem = head.problem;
    const bool cuts_band = !head.visibility.may_skip() || !is_within_band();
    if (cuts_band || problem.mask_tiles || head.visibility.has_segments()) {
      Shown words = shown;
      if (cuts_band) words = Shown::from([&](int slot) { return shown[slot] & within_band(first_pair(slot)); });
      hide_unless(logits, [&](Place place) {
        return words[place.slot()] >> (4 * place.n + place.i / 4 * 2 + place.i % 2) & 1;
      });
    }
    if constexpr (C::MaskFn::kExists) {
      const auto mask_fn = problem.mask_fn[head.batch];
      const auto pair_at = from_the_corner();
      hide_unless(logits, [&](Place place) { return mask_fn(pair_at(place)); });
    }
    if (!kHasWords && problem.mask_tiles) {
      const auto words = problem.mask_tiles.by_query[head.batch];
      hide_unless(logits, [&](Place place) {
        const Pair pair = at(place);
        return bits_from(words, pair.head, pair.clamped_query(), pair.clamped_key()) & 1;
      });
    }
  }

  // Zeroes what a weight of 0 is about to multiply, if it may be NaN because its pair is hidden.
  DEVICE void clear_hidden(Tile& factors, const Tile& weights) const {
    if (is_masked)
      factors.zip(weights, [](float& factor, float weight, int, int) { factor = weight != 0 ? factor : 0; });
  }

  DEVICE bool keeps(Place place) const {
    if (!head.problem.dropout_seeds) return true;
    if constexpr (kPacked == 1) {  // Four values of a fragment then share a hash, which the compiler computes once.
      const bool is_lower = Fragment::half(place.i), is_right = place.i / 4;
      const uint32 hash = dropout.hash(at({place.m, place.n, place.i % 2}));
      return dropout.keeps(hash, kByKey ? is_right : is_lower, kByKey ? is_lower : is_right);
    }
    Pair corner = at(place);
    const bool is_later_query = corner.query & 8, is_later_key = kByKey ? Fragment::half(place.i) : place.i / 4;
    corner.query &= ~8;
    corner.key = at({place.m, place.n, place.i % 2}).key;
    return dropout.keeps(dropout.hash(corner), is_later_query, is_later_key);
  }

  // The kept weights are not scaled here: the accumulator is.
  DEVICE void drop(Tile& weights) const {
    Tile::for_each_place([&](Place place) { weights[place] = keeps(place) ? weights[place] : 0; });
  }

 private:
  DEVICE float factor() const { return head.problem.has_softcap ? head.problem.softcap : head.scale; }

  template <typename IsVisible>
  static DEVICE void hide_unless(Tile& logits, IsVisible is_visible) {
    Tile::for_each_place([&](Place place) { logits[place] = is_visible(place) ? logits[place] : -kInfinity; });
  }

  DEVICE Pair first_pair(int slot) const { return at({slot / 2, 0, Fragment::index(slot % 2, 0)}); }

  DEVICE Span own_queries() const {
    const int first_row = kByKey ? 0 : first, last_row = first_row + 16 * (kByKey ? Tile::kAcross : Tile::kDown) - 1;
    return {rows.query(first_row), rows.query(last_row) + 1};
  }

  DEVICE Span own_keys() const {
    const int key = first_key + (kByKey ? first : 0);
    return {key, key + 16 * (kByKey ? Tile::kDown : Tile::kAcross)};
  }

  DEVICE bool is_within_band() const {
    const Span keys = own_keys();
    return head.visibility.band_holds(own_queries(), keys);
  }

  // These give a word of `shown`. `pair` is the first of a row's pairs that this lane holds.
  DEVICE uint32 within_band(const Pair& pair) const {
    auto columns_before = [](int column) {
      const uint32 end = clamp(column, 0, 16 * Tile::kAcross);
      return uint32((uint64(1) << (end / 8 * 2 + clamp(int(end % 8) - Fragment::column(0), 0, 2))) - 1);
    };
    if constexpr (kByKey) {
      const Span queries = head.visibility.queries_that_see({pair.key, pair.key + 1});
      const int earliest = lesser(queries.first, head.queries()), end = greater(queries.end, 0);  // so none overflows
      const uint32 too_early = head.problem.has_highest ? columns_before(rows.count_before(earliest)) : 0;
      return columns_before(rows.count_before(end)) & ~too_early;
    }
    const Span keys = head.visibility.keys_seen_by({pair.query, pair.query + 1});
    const uint32 too_early = head.problem.has_lowest ? columns_before(keys.first - first_key) : 0;
    return columns_before(keys.end - first_key) & ~too_early;
  }

  DEVICE uint32 within_mask(const Pair& pair) const {
    const TileMap& tiles = head.problem.mask_tiles;
    if (!kHasWords || !tiles) return ~0u;
    const auto words = (kByKey ? tiles.by_key : tiles.by_query)[head.batch];
    if (!head.visibility.is_aligned) {
      return unaligned_bits_from(words, pair.head, pair.clamped_query(), pair.key, pair.last_key);
    }
    return bits_from(words, pair.head, kByKey ? pair.clamped_key() : pair.clamped_query(),
                     kByKey ? pair.query : pair.key);
  }

  // Lane b loads the ids of the four columns that bit b stands for, one for each lane of a quad.
  DEVICE Shown within_segments() const {
    const Id *query_ids = head.problem.query_ids[head.batch], *key_ids = head.problem.key_ids[head.batch];
    const Pair corner = first_pair(0);
    const auto block = rows;
    const int block_key = first_key, own = first + Tile::row_of(0);
    auto query_id = [=](int row) { return query_ids[lesser(block.query(row), corner.last_query)]; };
    auto key_id = [=](int key) { return key_ids[lesser(block_key + key, corner.last_key)]; };
    const auto of_columns = Registers<Id, 4>::from([=](int lane) {
      const int column = lane_index() / 2 * 8 + 2 * lane + lane_index() % 2;
      return kByKey ? query_id(column) : key_id(column);
    });
    const auto of_rows = Registers<Id, Tile::kSlots>::from(
        [=](int slot) { return kByKey ? key_id(own + 8 * slot) : query_id(own + 8 * slot); });
    return match_ids(of_rows, of_columns);
  }

  // Four votes give the words of all rows with one id, and a warp's rows have few different ones.
  static DEVICE Shown match_ids(Registers<Id, Tile::kSlots> of_rows, Registers<Id, 4> of_columns) {
    Shown words{};
    uint32 slots_left = (1 << Tile::kSlots) - 1;
    Id next = of_rows[0];
    for (uint32 lanes_left = kAllLanes; lanes_left; lanes_left = __ballot_sync(kAllLanes, slots_left)) {
      const Id id = __shfl_sync(kAllLanes, next, __ffs(lanes_left) - 1);
      uint32 word = 0;
      UNROLL for (int lane = 0; lane < 4; ++lane) {
        const uint32 votes = __ballot_sync(kAllLanes, of_columns[lane] == id);
        word = lane == lane_index() % 4 ? votes : word;
      }
      words = Shown::from([&](int slot) { return of_rows[slot] == id ? word : words[slot]; });
      UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
        if (of_rows[slot] == id) slots_left &= ~(1 << slot);
        if (slots_left >> slot & 1) next = of_rows[slot];
      }
    }
    return words;
  }
};

// What Pairs::to_logits multiplies a gradient by, for one visible pair.
template <typename C>
DEVICE float slope_of(const KeyHead<C>& head, const Pair& pair, float dot) {
  const auto& problem = head.problem;
  const float capped = problem.has_softcap ? tanhf(dot * head.scale / problem.softcap) : 0;
  float slope = 1 - capped * capped;
  if constexpr (C::ScoreFn::kHasSlope) {
    float logit = problem.has_softcap ? capped * problem.softcap : dot * head.scale;
    if constexpr (C::kHasBias) logit += widen(problem.bias[head.batch][pair]);
    slope *= problem.score_fn[head.batch](pair, logit, 1).slope;
  }
  return slope;
}

template <typename Tile, bool kByKey, typename C, int kPacked>
DEVICE Pairs<C, Tile, kByKey, kPacked> pairs_of(const KeyHead<C>& head, Rows<kPacked> rows, int first_key, int first,
                                                bool is_masked, bool may_mix_ids = true) {
  return {head, rows, first_key, first, is_masked, may_mix_ids};
}

}  // namespace oajax
