// What every forward kernel writes for the rows of a warp.
#pragma once

#include "attention/problem.cuh"
#include "attention/softmax/remainders.cuh"

namespace oajax {

template <int kPacked>
struct WarpRows {
  Rows<kPacked> rows;
  int count;  // of those that exist
  int split;
  uint32 slots = ~0u;  // a bit for each of this lane's rows that is written
};

template <typename C>
struct Results {
  using Out = typename C::Out;
  static constexpr float kGain = C::kIsNarrowed ? kForwardGain : 1;  // of the weights that multiply the values

  Batched<Out> out;            // [splits, T, N, Hv]
  Batched<float> statistics;   // [splits, K, T G]
  Batched<int> anchors;        // the same
  Batched<uint32> remainders;  // [T, N]

  // Writes the rows' statistics, and returns the factors that turn their accumulators into outputs.
  template <typename Tile, bool kFindsAnchors, bool kExact, int kPacked>
  DEVICE auto close(const KeyHead<C>& head, const OnlineSoftmax<Tile, kFindsAnchors, kExact>& softmax,
                    WarpRows<kPacked> mine, bool writes = true) const {
    typename Tile::PerRow normalizers;
    UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
      const int row = Tile::row_of(slot), query_head = mine.rows.head(row);
      const FinishedRow finished = softmax.finish(slot, mine.split == 0 ? head.sink(query_head) : nullptr);
      normalizers[slot] = finished.normalizer * (head.problem.dropout_scale / kGain);
      if (!writes || !(mine.slots >> slot & 1) || row >= mine.count || lane_index() % 4) continue;
      const int64 rows_before = mine.split * (int64(head.problem.key_heads) * head.queries() * C::kGroup);
      const int64 index = rows_before + head.row_index(mine.rows.query(row), query_head);
      view_as<RowStatistics>(statistics[head.batch] + 2 * index) = finished.statistics;
      if (anchors) anchors[head.batch][index] = finished.anchor;
    }
    return normalizers;
  }

  template <typename Tile, int kPacked>
  DEVICE void write_remainders(const KeyHead<C>& head, const Tile& outputs, WarpRows<kPacked> mine) const {
    using Low = Remainders<Out, C::kValueDim>;
    UNROLL for (int slot = 0; slot < Tile::kSlots; ++slot) {
      if (const int row = Tile::row_of(slot); remainders && row < mine.count) {
        Low::store(head.template query_rows<Low::kWords>(remainders[head.batch], mine.rows)(row), outputs, slot);
      }
    }
  }

  template <int kPacked>
  DEVICE auto out_rows(const KeyHead<C>& head, Rows<kPacked> rows, int split) const {
    return head.template query_rows<C::kValueDim>(out[head.batch], rows, split);
  }

  // Straight from the registers, for floats and for rows that are too few to be worth a pass through shared memory.
  template <typename Tile, int kPacked>
  DEVICE void write_columns(const KeyHead<C>& head, const Tile& outputs, WarpRows<kPacked> mine, int first) const {
    outputs.template store_columns<C::kValueDim>(out_rows(head, mine.rows, mine.split), mine.count, first, mine.slots);
  }
};

}  // namespace oajax
