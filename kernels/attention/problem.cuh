// The operands of attention, and one block's view of them.
//
// query [T, N, H], key [S, K, H], value [S, K, Hv]. The G = N / K query heads of a key head are packed into
// T G rows, token-major: a key tile then serves all of them, and sums over them need no extra pass.
// Per-row arrays are [K, T G].
#pragma once

#include "attention/online_softmax.cuh"
#include "attention/visibility.cuh"

namespace oajax {

// Rows from `first` on, where each query has kGroup heads from `first_head` on.
template <int kGroup>
struct Rows {
  int first, first_head;

  DEVICE int query(int row) const { return uint32(first + row) / kGroup; }
  DEVICE int head(int row) const { return first_head + uint32(first + row) % kGroup; }
  DEVICE int count_before(int query) const { return query * kGroup - first; }
  DEVICE Span queries(int rows, int limit) const { return {query(0), lesser(query(rows - 1) + 1, limit)}; }
};

// Orders the (head, tile) pairs. The heads of one wave fit in L2 together; within it, all heads take their
// first tile before any takes its second, so that the longest tiles can go first.
struct Schedule {
  uint32 heads, tiles, wave;

  DEVICE void locate(uint32 index, uint32& head, uint32& tile) const {
    const uint32 first_head = index / (wave * tiles) * wave;
    tile = index % (wave * tiles);
    head = first_head + take_coordinate(tile, lesser(wave, heads - first_head));
  }
};

// Each array here and in Masking is the field of that name in `Inputs` (oajax/_ops/attention/operands.py).
template <typename C>
struct Problem : Masking<typename C::Id> {
  using T = Storage<typename C::Math>;

  Batched<const T> query, key, value;
  PairArray<typename C::Bias> bias;
  Batched<const float> scale, sinks;
  Batched<const float> gains;  // [K]: powers of two that keep dlogits within float16's range
  float static_scale = 1, softcap = 1;
  bool has_softcap = false;
  int key_heads;
};

template <typename C>
struct KeyHead {
  using T = Storage<typename C::Math>;
  static constexpr int kGroup = C::kGroup, kDim = C::kHeadDim, kValueDim = C::kValueDim;

  const Problem<C>& problem;
  int64 batch;
  int index;
  Visibility<typename C::Id> visibility;
  float scale;

  DEVICE KeyHead(const Problem<C>& problem, int64 batch, int index)
      : problem(problem),
        batch(batch),
        index(index),
        visibility(problem, batch),
        scale(problem.scale ? *problem.scale[batch] : problem.static_scale) {}

  DEVICE KeyHead(const Problem<C>& problem, uint32 flat)
      : KeyHead(problem, flat / uint32(problem.key_heads), flat % uint32(problem.key_heads)) {}

  // With kRawLogits, the scale is positive and nothing else touches the logits. They are then left as dot
  // products, and the scale joins the multiplication that the exponential needs anyway.
  DEVICE float rate() const { return C::kRawLogits ? scale * kLog2e : kLog2e; }

  DEVICE float gain() const { return problem.gains ? problem.gains[batch][index] : 1; }
  // From a sum of dlogits times keys or queries to a gradient.
  DEVICE float gradient_scale() const { return scale / gain(); }

  // The slope of the soft cap, from a logit without a bias. It is 0 for a hidden one.
  DEVICE float slope_at(float logit) const {
    const float cap = problem.softcap, inverse = 1 / cap;
    return fmaxf((cap - logit) * inverse * ((cap + logit) * inverse), 0);
  }

  DEVICE const float* sink(int head) const { return problem.sinks ? problem.sinks[batch] + head : nullptr; }

  DEVICE int queries() const { return problem.queries; }
  DEVICE int keys() const { return problem.keys; }
  DEVICE Rows<kGroup> rows_from(int first) const { return {first, index * kGroup}; }
  DEVICE int64 row_index(int row) const { return int64(index) * (queries() * kGroup) + row; }
  DEVICE int64 row_index(int query, uint32 head) const { return row_index(query * kGroup + head % kGroup); }

  // Some rows of an array [T, N, kWidth].
  template <int kWidth, typename Element, int kPacked>
  DEVICE RowsInMemory<Element, kWidth, kPacked> query_rows(Element* array, Rows<kPacked> rows) const {
    const int stride = problem.key_heads * kGroup * kWidth;
    return {array + rows.first_head * kWidth + int64(rows.query(0)) * stride, stride, uint32(rows.first) % kPacked};
  }

  // Some keys of an array [S, K, kWidth].
  template <int kWidth, typename Element>
  DEVICE RowsInMemory<Element, kWidth> key_rows(Element* array, int first_key) const {
    const int stride = problem.key_heads * kWidth;
    return {array + index * kWidth + int64(first_key) * stride, stride};
  }

  // Turns dot products into masked logits. position(slot, column) gives the row and the key of a value.
  // A `gradient` is multiplied by the slope of the soft cap.
  template <typename Tile, int kPacked, typename Position>
  DEVICE void to_logits(Tile& dots, Rows<kPacked> rows, bool masked, Position position, const Tile* bias = nullptr,
                        Tile* gradient = nullptr) const {
    if constexpr (!C::kRawLogits) {
      // Explicit roundings, so that every kernel gets the same bits for a logit.
      if (problem.has_softcap) {
        const float into_cap = scale / problem.softcap;
        Tile::for_each_place([&](Place place) {
          dots[place] = tanhf(__fmul_rn(dots[place], into_cap));
          if (gradient) (*gradient)[place] *= fmaf(-dots[place], dots[place], 1);
        });
      }
      const float factor = problem.has_softcap ? problem.softcap : scale;
      Tile::for_each_place([&](Place place) {
        dots[place] = C::kHasBias ? fmaf(dots[place], factor, (*bias)[place]) : __fmul_rn(dots[place], factor);
      });
    }
    if (masked) {
      dots.for_each([&](float& x, int slot, int column) {
        const auto [row, key] = position(slot, column);
        if (!visibility.sees(rows.head(row), rows.query(row), key)) x = -kInfinity;
      });
    }
  }
};

struct RowAndKey {
  int row, key;
};

}  // namespace oajax
