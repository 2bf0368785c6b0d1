// The tiles and GEMMs of the tangent and the second derivative, whose kernels serve both tiers. A warp owns 16 rows.
//
// All threads load the tiles, as in portable/tiles.cuh. With kWgmma the tiles are swizzled, and a GEMM runs in the
// background from its start to its finish. Otherwise it is done when it has started.
#pragma once

#include "attention/portable/tiles.cuh"
#include "attention/softmax/remainders.cuh"
#include "common/hopper/warpgroup.cuh"

namespace oajax {

// The tangents of the query, the key and the value. The config says which of them are not zero.
template <typename C>
struct Directions {
  Batched<const Storage<typename C::Math>> query, key, value;
};

enum { kPrimal, kTangent };

template <typename C>
struct DerivativeTiles : Tiles<C> {
  using Base = Tiles<C>;
  using Math = Select<kSame<typename C::Math, tf32x3>, tf32x3_fine, typename C::Math>;
  using T = Storage<Math>;
  using Head = KeyHead<C>;
  static constexpr int kLogitTerms = C::kVariesQuery + C::kVariesKey;  // of S' = Q' Kᵀ + Q K'ᵀ

  template <int kWidth>
  using Accumulator = WarpTile<16, round_up(kWidth, C::kWgmma ? 32 : 16)>;
  template <int kRows, int kWidth>
  using Staging = SharedTile<T, kRows, Accumulator<kWidth>::kAcross * 16>;
  template <int kRows, int kWidth>
  using Factor = Select<C::kWgmma, SwizzledTile<T, kRows, round_up(kWidth, kAtomColumns)>,
                        SharedTile<T, kRows, round_up(kWidth, 16)>>;

  // A tile, and then that of its tangent unless that is zero.
  using Queries = Factor<C::kRows, C::kHeadDim>[1 + C::kVariesQuery];
  using Keys = Factor<C::kKeys, C::kHeadDim>[1 + C::kVariesKey];
  using Values = Factor<C::kKeys, C::kValueDim>[1 + C::kVariesValue];

  template <int kPacked>
  static DEVICE void load(Queries& tiles, const Head& head, const Directions<C>& directions, Rows<kPacked> rows) {
    Base::load_query(tiles[kPrimal], head, rows);
    if constexpr (C::kVariesQuery)
      Base::template load_rows_in_use<C::kHeadDim>(tiles[kTangent], head, directions.query, rows);
  }

  static DEVICE void load_keys(Keys& tiles, const Head& head, const Directions<C>& directions, int first) {
    Base::load_key(tiles[kPrimal], head, first);
    if constexpr (C::kVariesKey)
      Base::template load_keys_in_use<C::kHeadDim>(tiles[kTangent], head, directions.key, first);
  }

  static DEVICE void load_values(Values& tiles, const Head& head, const Directions<C>& directions, int first) {
    Base::load_value(tiles[kPrimal], head, first);
    if constexpr (C::kVariesValue)
      Base::template load_keys_in_use<C::kValueDim>(tiles[kTangent], head, directions.value, first);
  }

  // Of this lane's two rows, where a block owns rows. The last row of the array stands for those past it.
  static DEVICE int stored_row(const Head& head, Rows<C::kGroup> rows, int slot) {
    return lesser(16 * warp_index() + Fragment::row(2 * slot), rows.count_before(head.queries()) - 1);
  }

  // As await_tiles(), for tiles that a GEMM reads.
  static DEVICE void await() {
    wait_copies();
    if constexpr (C::kWgmma) fence_async_shared();
    __syncthreads();
  }

  // c becomes the dot products of this warp's rows of `own` with all rows of `other`, or with `adds` gains them.
  template <int kWidth, typename Scores, typename Own, typename Other>
  static DEVICE void start_dots(Scores& c, const Own& own, const Other& other, bool adds) {
    if constexpr (C::kWgmma) {
      start_dot_rows<kWidth>(c, own, warpgroup_index() * kWarpgroupRows, other, adds);
    } else {
      if (!adds) c = {};
      auto left = [&](int, int k) { return load_operand<Math, Side::kLeft>(own, 16 * warp_index(), 16 * k); };
      accumulate_product<Math, false, C::kOwnsKeys>(c, left, other);
    }
  }

  // The same for the dot products of a tile of rows with one of keys, whichever of the two the block owns.
  template <int kWidth, typename Scores, typename OfRows, typename OfKeys>
  static DEVICE void start_pairs(Scores& c, const OfRows& rows, const OfKeys& keys, bool adds = false) {
    if constexpr (C::kOwnsKeys) start_dots<kWidth>(c, keys, rows, adds);
    if constexpr (!C::kOwnsKeys) start_dots<kWidth>(c, rows, keys, adds);
  }

  // S without the scale, with the bits that the forward pass took its statistics from.
  template <typename Scores>
  static DEVICE void start_logits(Scores& c, const Head& head, const Queries& queries, const Keys& keys) {
    if constexpr (C::kWgmma) {
      start_pairs<C::kHeadDim>(c, queries[kPrimal], keys[kPrimal]);
    } else if constexpr (C::kOwnsKeys) {
      c = logit_dots<16, true>(head, keys[kPrimal], 16 * warp_index(), queries[kPrimal]);
    } else {
      c = logit_dots<16, false>(head, queries[kPrimal], 16 * warp_index(), keys[kPrimal]);
    }
  }

  // S' without the scale, as kLogitTerms GEMMs.
  template <typename Scores>
  static DEVICE void start_logit_tangents(Scores& c, const Queries& queries, const Keys& keys) {
    if constexpr (C::kVariesQuery) start_pairs<C::kHeadDim>(c, queries[kTangent], keys[kPrimal]);
    if constexpr (C::kVariesKey) start_pairs<C::kHeadDim>(c, queries[kPrimal], keys[kTangent], C::kVariesQuery);
  }

  // c += a b
  template <typename Sums, typename Packed, typename B>
  static DEVICE void start_add(Sums& c, Packed& a, const B& b) {
    if constexpr (C::kWgmma) {
      start_add_product(c, a, b);
    } else {
      accumulate_product<Math, true, false>(c, [&](int, int k) { return a.fragment[k]; }, b);
    }
  }

  // Waits for all GEMMs but the last kPending. `tiles` are what the others used.
  template <int kPending, typename... Used>
  static DEVICE void finish(Used&... tiles) {
    if constexpr (C::kWgmma) finish_products<kPending>(tiles...);
  }
};

// An output [T, N, Hv] or its tangent, with the bits that its remainders keep.
template <typename C>
struct PreciseRows {
  using T = typename C::Result;
  using Low = Remainders<T, C::kValueDim>;

  Batched<const T> out;
  Batched<const uint32> remainders;

  // Fragment n of this warp's rows.
  DEVICE Fragment load(const KeyHead<C>& head, Rows<C::kGroup> rows, int n) const {
    Fragment fragment;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = DerivativeTiles<C>::stored_row(head, rows, half);
      const T* values = head.template query_rows<C::kValueDim>(out[head.batch], rows)(row);
      const uint32* words = head.template query_rows<Low::kWords>(remainders[head.batch], rows)(row);
      const uint32 word = remainders ? words[Low::word_of(16 * n + Fragment::column(0))] : 0;
      UNROLL for (int i = 0; i < 4; ++i) {
        const float value = load_columns<2, C::kValueDim>(values, 16 * n + Fragment::column(i / 2 * 4))[i % 2];
        fragment.value[Fragment::index(half, i)] = remainders ? Low::restore(value, word, i) : value;
      }
    }
    return fragment;
  }
};

}  // namespace oajax
