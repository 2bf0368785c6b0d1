// The portable tier's tiles: kRows rows by kKeys keys, with head dims padded to 16.
//
// Rows past a length, and keys that are not in use, are loaded as zeros: a weight of 0 would not hide a NaN there.
#pragma once

#include "attention/narrowed/logits.cuh"
#include "attention/pairs.cuh"
#include "attention/schedule/walks.cuh"
#include "common/quantized_tile.cuh"

namespace oajax {

// A warp has registers for an accumulator of this many columns. Wider values are split between blocks.
constexpr int kWidestAccumulator = 256;

template <typename C>
struct Tiles {
  using T = Storage<typename C::Math>;
  using Head = KeyHead<C>;
  static constexpr int kThreads = C::kWarps * kWarpSize, kRows = C::kRows, kKeys = C::kKeys;
  static constexpr int kDim = round_up(C::kHeadDim, 16),
                       kValueDim = lesser(round_up(C::kValueDim, 16), kWidestAccumulator);

  using Query = SharedTile<T, kRows, kDim>;
  using Output = SharedTile<T, kRows, kValueDim>;
  template <int kCount, int kWidth>
  using OfKeys =
      Select<Problem<C>::kIsQuantized, QuantizedTile<kCount, kWidth, 1, kWidth>, SharedTile<T, kCount, kWidth>>;
  using Key = OfKeys<kKeys, kDim>;
  using Value = OfKeys<kKeys, kValueDim>;
  using Bias = Select<C::kHasBias, SharedTile<typename C::Bias, kRows, kKeys>, Nothing>;

  struct OneOfEach {
    Query query;
    Output dout;
    Key key;
    Value value;
    Bias bias;
  };

  template <typename Tile, int kPacked>
  static DEVICE void load_query(Tile& tile, const Head& head, Rows<kPacked> rows) {
    load_rows_in_use<C::kHeadDim>(tile, head, head.problem.query, rows);
  }

  template <typename Tile, int kPacked>
  static DEVICE void load_output(Tile& tile, const Head& head, Rows<kPacked> rows, const Batched<const T>& array) {
    load_rows_in_use<C::kValueDim>(tile, head, array, rows);
  }

  template <int kWidth, typename Tile, int kPacked>
  static DEVICE void load_rows_in_use(Tile& tile, const Head& head, const Batched<const T>& array, Rows<kPacked> rows) {
    load_rows<kThreads, kWidth>(tile, rows.count_before(head.visibility.queries),
                                head.template query_rows<kWidth>(array[head.batch], rows));
  }

  template <typename Tile>
  static DEVICE void load_key(Tile& tile, const Head& head, int first) {
    load_keys_in_use<C::kHeadDim>(with_scales(tile, head, head.problem.key_scales, first), head, head.problem.key,
                                  first);
  }

  template <typename Tile>
  static DEVICE void load_value(Tile& tile, const Head& head, int first, int first_column = 0) {
    auto& values = with_scales(tile, head, head.problem.value_scales, first);
    load_keys_in_use<C::kStoredValueDim>(values, head, head.problem.value, first, first_column);
  }

  // Starts loading any scales that the tile has, and gives the place for its values.
  template <typename Tile>
  static DEVICE auto& with_scales(Tile& tile, const Head& head, const Batched<const float>& scales, int first) {
    if constexpr (Problem<C>::kIsQuantized) {
      const Span used = head.visibility.keys_in_use();
      tile.template fill_scales<kThreads>(bool(scales), [&](int row, int) {
        const float* scale = head.template key_rows<1>(scales[head.batch], head.slot_of(first + row))(0);
        return first + row >= used.first && first + row < used.end ? scale : nullptr;
      });
      return tile.values;
    } else {
      return tile;
    }
  }

  template <int kWidth, typename Tile, typename Stored>
  static DEVICE void load_keys_in_use(Tile& tile, const Head& head, const Batched<const Stored>& array, int first,
                                      int first_column = 0) {
    const Span used = head.visibility.keys_in_use();
    auto fill = [&](auto rows) {
      fill_tile<kThreads, kRunOf<Stored, kWidth>, decltype(rows)::kPeriod>(
          tile, used.end - first, kWidth - first_column, rows, used.first ? used.first - first : 0);
    };
    if constexpr (C::kPageSize % Tile::kRows == 0) {
      fill(head.template key_rows<kWidth>(array[head.batch] + first_column, head.slot_of(first)));
    } else if constexpr (C::kPageSize % 16 == 0 && Tile::kRows % C::kPageSize == 0 && kThreads == kWarpSize) {
      UNROLL for (int row = 0; row < Tile::kRows;
                  row += C::kPageSize) {  // A lone warp cannot afford a lookup for each row.
        using Page = SharedTile<Stored, C::kPageSize, Tile::kColumns>;
        load_keys_in_use<kWidth>(view_as<Page>(tile.row(row)), head, array, first + row, first_column);
      }
    } else {
      fill(RowsInPages<kWidth>{head, array[head.batch] + first_column, first});
    }
  }

  // Keys from `first` on, in a tile that crosses the ends of pages.
  template <int kWidth>
  struct RowsInPages {
    static constexpr int kPeriod = 1 << 20;  // longer than any tile: each row has a lookup of its own
    const Head& head;
    const typename C::Stored* pool;
    int first;

    DEVICE auto* operator()(int row, int column) const {
      return head.template key_rows<kWidth>(pool, head.slot_of(first + row))(0, column);
    }
  };

  template <int kPacked>
  static DEVICE void load_bias(Bias& tile, const Head& head, Rows<kPacked> rows, int first_key) {
    if constexpr (C::kHasBias) {
      fill_tile<kThreads, C::kBiasRun, kPacked>(
          tile, rows.count_before(head.visibility.queries), head.keys() - first_key, [&](int row, int column) {
            return head.problem.bias[head.batch].at(rows.head(row), rows.query(row), first_key + column);
          });
    }
  }

  // For a warp that holds rows, or with kByKey keys, from `first` on within the block's tile. With kByKey, its rows
  // may start at `first_row`.
  template <typename Scores, bool kByKey, int kPacked>
  static DEVICE auto pairs(const Head& head, Rows<kPacked> rows, int first_key, int first, int first_row = 0) {
    const bool is_masked = head.template is_masked<kRows, kKeys, kByKey>(rows, first_key);
    rows.first += first_row;
    return pairs_of<Scores, kByKey>(head, rows, first_key, first, is_masked);
  }

  template <bool kByKey>
  static DEVICE auto bias_of(const Bias& tile, int first, int left = 0) {
    return [&tile, first, left](int m, int n) {
      if constexpr (C::kHasBias) return load_fragment<kByKey>(tile, first + 16 * m, left + 16 * n);
    };
  }

  // Writes the warps' tiles through shared memory, so that stores are whole vectors. Wider results do not fit there.
  // A warp's tile, if it has one, starts at row `first`.
  template <int kWidth, int kWriters = kThreads, typename Staging, typename Tile, typename Memory>
  static DEVICE void write(Staging& staging, const Tile& tile, int rows, Memory memory,
                           int first = warp_index() * Tile::kDown * 16, bool has_tile = true) {
    await_tiles();
    if constexpr (!kSame<decltype(memory(0)), typename Staging::Element*>) {
      if (has_tile) tile.template store_columns<kWidth>([&](int row) { return memory(first + row); }, rows - first);
    } else {
      if (has_tile) tile.store(staging, first);
      __syncthreads();
      store_rows<kWriters, kWidth>(staging, rows, memory);
    }
  }
};

}  // namespace oajax
