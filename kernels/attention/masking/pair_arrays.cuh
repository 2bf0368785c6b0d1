// A pair of a query and a key, the arrays that it indexes, and what a user's mask_fn and score_fn give for it.
//
// oajax/_ops/attention/masking/generated.py writes the structs that take the place of NoMaskFn and NoScoreFn. Indexing
// one with a batch element gives the function.
#pragma once

#include "common/batched.cuh"
#include "common/scalar.cuh"

namespace oajax {

// At the edge of a tile, a pair may lie past the last query or key.
struct Pair {
  int head, query, key;
  int last_query, last_key;
  int distance = key - query;

  // Loads are clamped instead of guarded, so that the compiler can share them along rows and columns.
  DEVICE int clamped_query() const { return lesser(query, last_query); }
  DEVICE int clamped_key() const { return lesser(key, last_key); }
};

// One batch element of a PairArray.
template <typename T>
struct PairView {
  const T* data;
  int64 head_stride, query_stride;
  bool varies_with_key;

  DEVICE const T* at(int head, int query, int key) const {
    return data + head * head_stride + query * query_stride + (varies_with_key ? key : 0);
  }

  DEVICE T operator[](const Pair& pair) const { return *at(pair.head, pair.clamped_query(), pair.clamped_key()); }
};

// An array [N, T, S]. A shared axis has stride 0.
//
// Take a batch element before a loop over a tile's values. With that code in the loop too, the compiler gives up on
// keeping the kernel's members in registers, and takes minutes.
template <typename T>
struct PairArray {
  Batched<const T> array;
  int64 head_stride = 0, query_stride = 0;
  bool varies_with_key = true;

  DEVICE PairView<T> operator[](int64 batch) const {
    return {array[batch], head_stride, query_stride, varies_with_key};
  }
};

// A score and its partial derivatives. The compiler drops those that a kernel does not use.
template <int kSides, int kReads>
struct Score {
  float value, slope;                  // The slope is with respect to the logit.
  float of_sides[greater(kSides, 1)];  // with respect to the floats that XLA computed for a query or a key
  float of_reads[greater(kReads, 1)];  // with respect to the entries that it read from tables
  int places[greater(kReads, 1)];      // of those entries
};

struct NoMaskFn {
  static constexpr bool kExists = false;

  DEVICE auto operator[](int64) const {
    return [](const Pair&) { return true; };
  }
};

struct NoScoreFn {
  static constexpr bool kExists = false, kHasSlope = false;
};

}  // namespace oajax
