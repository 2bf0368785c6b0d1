// The epilogue of the head's first GEMM. It stores the logits, and measures each row of each tile as rounded, which
// saves a pass over them. The columns after the classes become -inf.
#pragma once

#include "gemm/epilogue.cuh"
#include "softmax/moments.cuh"

namespace oajax {

template <typename C>
struct MeasureLogits : Store<C> {
  static constexpr bool kSurveys = true;

  LossOptions options;
  Batched<const float> temperature;  // of each row
  Batched<float> parts;              // Moments, as [rows, tiles of columns]

  struct Rows {
    int first;
    float temperature_or_rate[2];
    Moments moments[2];
  };

  DEVICE Rows begin_rows(const OutputTile& tile, int down) const {
    Rows rows{down};
    UNROLL for (int half = 0; half < 2 && options.has_temperature; ++half) {
      const int row = down + Fragment::row(2 * half);
      rows.temperature_or_rate[half] = row < tile.rows ? temperature[tile.batch][tile.row + row] : 1;
    }
    return rows;
  }

  // Finds the peaks.
  template <int kFragments>
  DEVICE void survey(const OutputTile& tile, const typename Store<C>::Rounded (&held)[kFragments], Rows& rows) const {
    using T = typename C::Out;
    Operand<T> peaks;
    UNROLL for (uint32& pair : peaks.pair) pair = pack_pair<T>(-kInfinity, -kInfinity);
    with_classes(tile, C::kColumns, [&](auto is_class) INLINED {
      UNROLL for (int n = 0; n < kFragments; ++n) {
        UNROLL for (int i = 0; i < 4; ++i) {
          const uint32 kept = is_class(16 * n, 2 * i + 1) ? ~0u : is_class(16 * n, 2 * i) ? 0xffff : 0;
          peaks.pair[i] = max_pairs<T>(peaks.pair[i], held[n].pair[i] & kept | peaks.pair[i] & ~kept);
        }
      }
    });
    const Fragment widened = unpacked(peaks);
    UNROLL for (int half = 0; half < 2; ++half) {
      const float rate = rows.temperature_or_rate[half] = options.rate_of(rows.temperature_or_rate[half]);
      float peak = -kInfinity;
      UNROLL for (int i = 0; i < 4; ++i) peak = fmaxf(peak, widened.value[Fragment::index(half, i)]);
      rows.moments[half].peak = options.logit(reduce_quad<Max>(peak), rate);
    }
  }

  DEVICE auto finish(const OutputTile& tile, int right, const Fragment* acc, const Fragment*, Rows& rows) const {
    Fragment values = acc[0];
    with_classes(tile, right + 16, [&](auto is_class) INLINED {
      UNROLL for (int i = 0; i < 8; ++i) {
        const int half = Fragment::half(i);
        values.value[i] = is_class(right, i) ? values.value[i] : -kInfinity;
        const float logit = options.logit(values.value[i], rows.temperature_or_rate[half]);
        rows.moments[half].add(options, logit, is_class(right, i), 1.f / classes());
      }
    });
    return Array<Fragment, 1>{values};
  }

  DEVICE void end_rows(const OutputTile& tile, Rows& rows) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      rows.moments[half].template sum_lanes<4>(options);
      const int row = rows.first + Fragment::row(2 * half);
      const int64 index = int64(tile.row + row) * ceil_div(this->width, C::kColumns) + tile.column / C::kColumns;
      if (row < tile.rows && lane_index() % 4 == 0) (&view_as<Moments>(parts[tile.batch]))[index] = rows.moments[half];
    }
  }

 private:
  DEVICE int classes() const { return this->width - options.padding; }

  // Calls use(is_class) for the tile's columns before `end`, where is_class(right, i) is for value i of the fragment at
  // that column. Only the last tile tests anything.
  template <typename Use>
  DEVICE void with_classes(const OutputTile& tile, int end, Use use) const {
    const int count = classes() - tile.column;
    if (end <= count) return use([](int, int) { return true; });
    use([&](int right, int i) { return right + Fragment::column(i) < count; });
  }
};

}  // namespace oajax
