// How a consumer warp on Hopper gets its part of the bias. Each kind gives fragment n of the warp's tile as bias(0, n).
//
// Shared memory is too full for a pipeline of bias tiles. So a warp copies its own part, into memory that it has to
// spare. Where it has none, or the bias is not aligned, it loads each value itself, which is several times slower.
#pragma once

#include "attention/pairs.cuh"
#include "common/hopper/warpgroup.cuh"

namespace oajax {

template <typename Pairs>
DEVICE auto load_bias(const Pairs& pairs) {
  return [&pairs, view = pairs.head.problem.bias[pairs.head.batch]](int, int n) {
    Fragment fragment;
    UNROLL for (int i = 0; i < 8; i += 2) {
      const Pair pair = pairs.at({0, n, i});
      Floats<2> two;
      if constexpr (Pairs::kHasBiasPairs) {
        two = load_vector<2>(view.at(pair.head, pair.clamped_query(), lesser(pair.key, pair.last_key - 1)));
      } else {
        two = {widen(view[pair]), widen(view[pairs.at({0, n, i + 1})])};
      }
      fragment.value[i] = two[0];
      fragment.value[i + 1] = two[1];
    }
    return fragment;
  };
}

// Called by the producer, some steps before the consumers need the tile.
template <int kRows, int kKeys, typename C, int kPacked>
DEVICE void prefetch_bias(const KeyHead<C>& head, Rows<kPacked> rows, int first_key) {
  if constexpr (C::kHasBias) {
    const auto view = head.problem.bias[head.batch];
    UNROLL for (int row = 0; row < (view.query_stride || kPacked > 1 ? kRows : 1); row += kWarpSize) {
      UNROLL for (int key = 0; key < kKeys; key += 128 / sizeof(typename C::Bias)) {
        const int query = lesser(rows.query(row + lane_index()), head.queries() - 1);
        prefetch_to_l2(view.at(rows.head(row + lane_index()), query, lesser(first_key + key, head.keys() - 1)));
      }
    }
  }
}

// A warp's kFragments squares of 16 queries by 16 keys, in kSegments runs of shared memory that lie kStride bytes
// apart. If they do not all fit, the later ones take the place of the earlier.
template <typename C, bool kByKey, int kFragments, int kSegments, int kStride>
struct StagedBias {
  using Element = typename C::Bias;
  static constexpr int kSegmentBytes = 2048, kPerChunk = 16 / sizeof(Element), kSquareBytes = 256 * sizeof(Element);
  static constexpr int kAtOnce = lesser(kFragments, kSegments* kSegmentBytes / kSquareBytes);

  char* memory;
  PairView<Element> view;
  Pair corner;  // the warp's first

  // From square `first` on.
  DEVICE void start(int first = 0) const {
    __syncwarp();
    UNROLL for (int n = first; n < first + kAtOnce; ++n) {
      UNROLL for (int round = 0; round < 256; round += kWarpSize * kPerChunk) {
        const int place = round + lane_index() * kPerChunk, row = place / 16, column = place % 16;
        const int query = corner.query + row + kByKey * 16 * n, key = corner.key + column + !kByKey * 16 * n;
        const bool exists = query <= corner.last_query && key <= corner.last_key;
        copy_async<16>(Square{square(n)}.at(0, 0, row, column), view.at(corner.head, query, key), exists);
      }
    }
  }

  // In the order of n.
  DEVICE Fragment operator()(int, int n) const {
    if (n % kAtOnce == 0) {
      if (n > 0) start(n);
      wait_copies();
      __syncwarp();
    }
    const Square mine{square(n)};
    if constexpr (sizeof(Element) == 2) {
      return load_fragment<kByKey>(mine, 0, 0);
    } else {
      Fragment fragment;
      UNROLL for (int i = 0; i < 8; ++i) {
        const int row = Fragment::row(i), column = Fragment::column(i);
        fragment.value[i] = *mine.at(0, 0, kByKey ? column : row, kByKey ? row : column);
      }
      return fragment;
    }
  }

 private:
  // The halves of some rows are swapped, against bank conflicts.
  struct Square {
    using Element = typename C::Bias;
    Element* data;

    DEVICE Element* at(int, int, uint32 row, int column) const {
      return data + 16 * row + (column ^ row * sizeof(Element) / 8 % 2 * 8);
    }
  };

  DEVICE Element* square(int n) const {
    const int offset = n % kAtOnce * kSquareBytes;
    return reinterpret_cast<Element*>(memory + offset / kSegmentBytes * kStride + offset % kSegmentBytes);
  }
};

template <typename C, typename Staged, typename Pairs>
DEVICE auto staged_or_loaded(const Staged& staged, const Pairs& pairs) {
  if constexpr (C::kStagesBias) {
    return staged;
  } else {
    return load_bias(pairs);
  }
}

}  // namespace oajax
