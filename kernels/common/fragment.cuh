// The unit of tensor-core work: a 16 x 16 matrix spread over a warp, as floats or as an operand.
#pragma once

#include "common/shared_tile.cuh"

namespace oajax {

// How products are computed: bf16, f16, or one of these for float inputs.
struct tf32 {};
struct tf32x3 {};       // three TF32 products, for float32 accuracy
struct tf32x3_fine {};  // the same with smaller errors and more instructions, for a longer chain of products

// Three float16 products, for float32 accuracy within float16's range. Each eight values are stored as their eight
// high pieces and then their low ones, which are kLowGain times what rounding left.
struct split_f16 {
  static constexpr float kLowGain = 0x1p11f;
};

template <typename Math>
using Storage = Select<kSame<Math, tf32> || kSame<Math, tf32x3> || kSame<Math, tf32x3_fine>, float,
                       Select<kSame<Math, split_f16>, uint32, Math>>;

// Whether its products have float32's accuracy.
template <typename Math>
constexpr bool kIsExact = kSame<Math, tf32x3> || kSame<Math, tf32x3_fine> || kSame<Math, split_f16>;

// What is as accurate on operands that float16 has the range for.
template <typename Math>
using NarrowMath = Select<kSame<Math, tf32>, f16, split_f16>;

// Laid out as two mma accumulators side by side. The four lanes of a quad share two rows.
struct Fragment {
  Floats<8> value;

  static DEVICE constexpr int half(int index) { return index / 2 % 2; }
  static DEVICE constexpr int index(int half, int i) { return i / 2 * 4 + 2 * half + i % 2; }  // of value i in a row
  static DEVICE int row(int index) { return lane_index() / 4 + 8 * half(index); }
  static DEVICE int column(int index) { return lane_index() % 4 * 2 + 8 * (index / 4) + index % 2; }
};

// A factor of a product, with the summed axis along its columns.
template <typename Math>
struct Operand {
  uint32 pair[4];

  Operand() = default;
  DEVICE explicit Operand(const Fragment& fragment) {
    UNROLL for (int i = 0; i < 4; ++i) pair[i] = pack_pair<Math>(fragment.value[2 * i], fragment.value[2 * i + 1]);
  }
};

template <typename T>
DEVICE Fragment unpacked(const Operand<T>& operand) {
  Fragment fragment;
  UNROLL for (int i = 0; i < 8; ++i) fragment.value[i] = unpack<T>(operand.pair[i / 2], i % 2);
  return fragment;
}
DEVICE Fragment unpacked(const Fragment& fragment) { return fragment; }

template <>
struct Operand<split_f16> {
  Operand<f16> high, low;

  Operand() = default;
  DEVICE explicit Operand(Fragment fragment) : high(fragment) {
    const Fragment rounded = unpacked(high);
    UNROLL for (int i = 0; i < 8; ++i) fragment.value[i] = (fragment.value[i] - rounded.value[i]) * split_f16::kLowGain;
    low = Operand<f16>(fragment);
  }
};

DEVICE float cut_to_tf32(float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); }

// Tensor cores cut a float to TF32. Adding half a unit first makes that a rounding, and keeps inf and NaN.
// The addition rounds towards zero, so that no finite value becomes infinite.
DEVICE float add_half_unit(float x) { return __fmaf_rz(__uint_as_float(__float_as_uint(x) & 0xff800000), 0x1p-11f, x); }

template <>
struct Operand<tf32> {
  uint32 word[8];

  Operand() = default;
  DEVICE explicit Operand(const Fragment& fragment) {
    UNROLL for (int i = 0; i < 8; ++i) word[i] = __float_as_uint(add_half_unit(fragment.value[i]));
  }
};

template <>
struct Operand<tf32x3> {
  uint32 high[8], low[8];

  Operand() = default;
  DEVICE explicit Operand(const Fragment& fragment) {
    UNROLL for (int i = 0; i < 8; ++i) {
      // About half a unit more, in one instruction. `low` makes up for any rounding that this gets wrong.
      high[i] = __float_as_uint(cut_to_tf32(__fmul_rz(fragment.value[i], 1 + 0x1.6p-12f)));
      low[i] = __float_as_uint(fragment.value[i] - __uint_as_float(high[i]));
    }
  }
};

template <>
struct Operand<tf32x3_fine> : Operand<tf32x3> {
  Operand() = default;
  DEVICE explicit Operand(const Fragment& fragment) : Operand<tf32x3>(fragment) {
    UNROLL for (uint32& word : low) word = __float_as_uint(add_half_unit(__uint_as_float(word)));
  }
};

// Columns [8 step, 8 step + 8) of a and b. The instruction expects a lane to hold columns t and t + 4, and a
// Fragment holds 2t and 2t + 1; the order within a sum is free as long as both factors agree.
DEVICE void mma_tf32(float* c, const uint32* a, const uint32* b, int step, int half) {
  a += 4 * step;
  b += 4 * step + 2 * half;
  mma<float>(c, a[0], a[2], a[1], a[3], b[0], b[1]);
}

// c += a bᵀ. With kMirrored, the result has exactly the bits of the transpose of b aᵀ.
template <bool kMirrored = false, typename Math>
DEVICE void multiply_add(Fragment& c, const Operand<Math>& a, const Operand<Math>& b) {
  UNROLL for (int half = 0; half < 2; ++half) {
    float* sums = &c.value[4 * half];
    if constexpr (kSame<Math, tf32>) {
      UNROLL for (int step = 0; step < 2; ++step) mma_tf32(sums, a.word, b.word, step, half);
    } else if constexpr (kSame<Math, tf32x3>) {
      // Tensor cores truncate their sums, so a long one is carried outside them, and small terms go first.
      float part[4] = {};
      UNROLL for (int step = 0; step < 2; ++step) {
        mma_tf32(part, kMirrored ? a.high : a.low, kMirrored ? b.low : b.high, step, half);
        mma_tf32(part, kMirrored ? a.low : a.high, kMirrored ? b.high : b.low, step, half);
      }
      UNROLL for (int step = 0; step < 2; ++step) mma_tf32(part, a.high, b.high, step, half);
      UNROLL for (int i = 0; i < 4; ++i) sums[i] += part[i];
    } else if constexpr (kSame<Math, tf32x3_fine>) {
      UNROLL for (int step = 0; step < 2; ++step) {  // Each term then passes through one truncation.
        float part[4] = {};
        mma_tf32(part, kMirrored ? a.high : a.low, kMirrored ? b.low : b.high, step, half);
        mma_tf32(part, kMirrored ? a.low : a.high, kMirrored ? b.high : b.low, step, half);
        mma_tf32(part, a.high, b.high, step, half);
        UNROLL for (int i = 0; i < 4; ++i) sums[i] += part[i];
      }
    } else {
      mma<Math>(sums, a.pair[0], a.pair[1], a.pair[2], a.pair[3], b.pair[half], b.pair[2 + half]);
    }
  }
}

// multiply_add for a chain of products into one fragment, which finish() ends.
template <typename Math>
struct ProductChain {
  template <bool kMirrored = false>
  DEVICE void add(Fragment& c, const Operand<Math>& a, const Operand<Math>& b) {
    multiply_add<kMirrored>(c, a, b);
  }
  DEVICE void finish(Fragment&) {}
};

// The truncation of the small terms is too small to matter, so only the large ones leave the tensor cores in each step.
template <>
struct ProductChain<split_f16> {
  Fragment small{};

  template <bool kMirrored = false>
  DEVICE void add(Fragment& c, const Operand<split_f16>& a, const Operand<split_f16>& b) {
    Fragment large{};
    multiply_add(small, kMirrored ? a.high : a.low, kMirrored ? b.low : b.high);
    multiply_add(large, a.high, b.high);
    multiply_add(small, kMirrored ? a.low : a.high, kMirrored ? b.high : b.low);
    UNROLL for (int i = 0; i < 8; ++i) c.value[i] += large.value[i];
  }
  DEVICE void finish(Fragment& c) {
    UNROLL for (int i = 0; i < 8; ++i) c.value[i] = fmaf(small.value[i], 1 / split_f16::kLowGain, c.value[i]);
  }
};

enum class Side { kLeft, kRight };

// Rows [row, row + 16) and columns [column, column + 16) of a 16-bit tile, or of its transpose. The side of
// the product decides which pairs must land in adjacent registers. In a split tile, `piece` 1 is the low one.
template <Side kSide, bool kTransposed, typename Tile>
DEVICE void load_pairs(uint32 (&pair)[4], const Tile& tile, int row, int column, int piece = 0) {
  const int lane = lane_index(), first = lane / 8 % 2 * 8, second = lane / 16 * 8;
  const int down = kSide == Side::kLeft ? first : second, right = kSide == Side::kLeft ? second : first;
  const auto* start =
      kTransposed ? tile.at(column, row, right + lane % 8, down) : tile.at(row, column, down + lane % 8, right);
  constexpr int kSecond = kSide == Side::kLeft ? 1 : 2;
  load_matrices<kTransposed>(pair[0], pair[kSecond], pair[3 - kSecond], pair[3], start + 4 * piece);
}

template <bool kTransposed = false, typename Tile>
DEVICE Fragment load_fragment(const Tile& tile, int row, int column) {
  using T = typename Tile::Element;
  Fragment fragment;
  if constexpr (sizeof(T) == 2) {
    Operand<T> packed;
    load_pairs<Side::kLeft, kTransposed>(packed.pair, tile, row, column);
    fragment = unpacked(packed);
  } else if constexpr (kTransposed) {
    const float* start = tile.row(column) + row + (Tile::offset(Fragment::column(0)) + Fragment::row(0));
    UNROLL for (int i = 0; i < 8; ++i) fragment.value[i] =
        start[Tile::offset(i / 4 * 8 + i % 2) + 8 * Fragment::half(i)];
  } else {
    const float* start = tile.row(row) + column + (Tile::offset(Fragment::row(0)) + Fragment::column(0));
    UNROLL for (int i = 0; i < 8; i += 2) {
      const auto two = load_vector<2>(start + Tile::offset(8 * Fragment::half(i)) + i / 4 * 8);
      fragment.value[i] = two[0];
      fragment.value[i + 1] = two[1];
    }
  }
  return fragment;
}

template <typename Math, Side kSide, bool kTransposed = false, typename Tile>
DEVICE Operand<Math> load_operand(const Tile& tile, int row, int column) {
  static_assert(kSame<typename Tile::Element, Storage<Math>>);
  if constexpr (sizeof(Storage<Math>) == 2) {
    Operand<Math> operand;
    load_pairs<kSide, kTransposed>(operand.pair, tile, row, column);
    return operand;
  } else if constexpr (kSame<Math, split_f16>) {
    Operand<Math> operand;
    load_pairs<kSide, kTransposed>(operand.high.pair, tile, row, column);
    load_pairs<kSide, kTransposed>(operand.low.pair, tile, row, column, 1);
    return operand;
  } else {
    return Operand<Math>(load_fragment<kTransposed>(tile, row, column));
  }
}

// A tile that only products read. Whoever stores a value rounds it, instead of every warp that loads it.
template <typename Math, int kRows, int kColumns>
struct FactorTile : SharedTile<Storage<Math>, kRows, kColumns> {
  template <int kSize>
  static DEVICE Floats<kSize> to_store(Floats<kSize> values) {
    UNROLL for (int i = 0; i < kSize; ++i) values[i] = kSame<Math, tf32> ? add_half_unit(values[i]) : values[i];
    return values;
  }

  // What the products make of stored values.
  template <int kSize>
  static DEVICE Floats<kSize> as_rounded(Floats<kSize> values) {
    UNROLL for (int i = 0; i < kSize; ++i) values[i] = kSame<Math, tf32> ? cut_to_tf32(values[i]) : values[i];
    return values;
  }
};

template <typename Math, Side kSide, bool kTransposed = false, int kRows, int kColumns>
DEVICE Operand<tf32> load_operand(const FactorTile<tf32, kRows, kColumns>& tile, int row, int column) {
  const Fragment fragment = load_fragment<kTransposed>(tile, row, column);
  Operand<tf32> operand;
  UNROLL for (int i = 0; i < 8; ++i) operand.word[i] = __float_as_uint(fragment.value[i]);
  return operand;
}

template <typename Tile>
DEVICE void store_fragment(Tile& tile, int row, int column, const Fragment& fragment) {
  auto* start = tile.row(row) + column + (Tile::offset(Fragment::row(0)) + Fragment::column(0));
  UNROLL for (int i = 0; i < 8; i += 2) {
    store_vector<2>(start + Tile::offset(8 * Fragment::half(i)) + i / 4 * 8,
                    {fragment.value[i], fragment.value[i + 1]});
  }
}

template <int kRows, int kColumns>
DEVICE void store_fragment(SharedTile<uint32, kRows, kColumns>& tile, int row, int column, const Fragment& fragment) {
  const Operand<split_f16> pieces(fragment);
  UNROLL for (int i = 0; i < 4; ++i) {
    uint32* to = tile.row(row + Fragment::row(2 * i)) + column + i / 2 * 8 + lane_index() % 4;
    to[0] = pieces.high.pair[i];
    to[4] = pieces.low.pair[i];
  }
}

}  // namespace oajax
