// A float matrix in one warp's registers, and its products with tiles in shared memory.
#pragma once

#include "common/fragment.cuh"

namespace oajax {

// Value i of fragment (m, n) of a WarpTile. In an unrolled loop, all three are known at compile time.
struct Place {
  int m, n, i;

  DEVICE int slot() const { return 2 * m + Fragment::half(i); }
  DEVICE int column() const { return 16 * n + Fragment::column(i); }
};

template <int kRows, int kColumns>
struct WarpTile {
  static constexpr int kDown = kRows / 16, kAcross = kColumns / 16;
  static constexpr int kSlots = 2 * kDown;  // the rows of which a lane holds a part
  using PerRow = Floats<kSlots>;

  Fragment fragment[kDown][kAcross];

  static DEVICE int row_of(int slot) { return lane_index() / 4 + 8 * slot; }

  DEVICE float& operator[](Place place) { return fragment[place.m][place.n].value[place.i]; }
  DEVICE float operator[](Place place) const { return fragment[place.m][place.n].value[place.i]; }

  template <typename Visit>
  static DEVICE void for_each_place(Visit visit) {
    UNROLL for (int m = 0; m < kDown; ++m) {
      UNROLL for (int n = 0; n < kAcross; ++n) { UNROLL for (int i = 0; i < 8; ++i) visit(Place{m, n, i}); }
    }
  }

  // Calls visit(value, slot, column) on this lane's values.
  template <typename Visit>
  DEVICE void for_each(Visit visit) {
    zip(*this, [&](float& value, float&, int slot, int column) { visit(value, slot, column); });
  }

  // Calls visit(value, other's value, slot, column).
  template <typename Other, typename Visit>
  DEVICE void zip(Other&& other, Visit visit) {
    for_each_place([&](Place place) { visit((*this)[place], other[place], place.slot(), place.column()); });
  }

  // In a row with no positive value, the first of this lane's columns that holds +0, or -1. The bits of all other
  // values are huge as integers, and Hopper adds and takes the minimum in one instruction.
  DEVICE int find_zero(int slot) const {
    uint32 least = ~0u;
    UNROLL for (int n = 0; n < kAcross; ++n) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const uint32 bits = __float_as_uint(fragment[slot / 2][n].value[Fragment::index(slot % 2, i)]);
        least = lesser(least, bits + (16 * n + i / 2 * 8 + i % 2));
      }
    }
    return least < 16 * kAcross ? least + Fragment::column(0) : -1;
  }

  DEVICE void scale(float factor) {
    for_each([&](float& value, int, int) { value *= factor; });
  }

  DEVICE void scale_rows(const PerRow& factors) {
    for_each([&](float& value, int slot, int) { value *= factors[slot]; });
  }

  // From rows [first, first + kRows) of `tile`, or of its transpose.
  template <bool kTransposed = false, typename Tile>
  DEVICE void load(const Tile& tile, int first) {
    UNROLL for (int m = 0; m < kDown; ++m) {
      UNROLL for (int n = 0; n < kAcross; ++n) fragment[m][n] =
          load_fragment<kTransposed>(tile, first + 16 * m, 16 * n);
    }
  }

  template <typename Tile>
  DEVICE void store(Tile& tile, int first, int left = 0) const {
    UNROLL for (int m = 0; m < kDown; ++m) {
      UNROLL for (int n = 0; n < kAcross; ++n) store_fragment(tile, first + 16 * m, left + 16 * n, fragment[m][n]);
    }
  }

  // Straight from the first `rows` rows of `memory`. The other rows stay as they are.
  template <typename Memory>
  DEVICE void load_columns(Memory memory, int rows) {
    for_each_pair(rows, [&](Place left, Place right) {
      const auto two = load_vector<2>(memory(row_of(left.slot()), left.column()));
      (*this)[left] = two[0];
      (*this)[right] = two[1];
    });
  }

  // Straight to the first `rows` rows of `memory`, which are kWidth wide, from their column `first` on. `slots` has a
  // bit for each of this lane's rows that is wanted.
  template <int kWidth, typename Memory>
  DEVICE void store_columns(Memory memory, int rows, int first = 0, uint32 slots = ~0u) const {
    for_each_pair(rows, [&](Place left, Place right) {
      if (!(slots >> left.slot() & 1)) return;
      const Floats<2> two{(*this)[left], (*this)[right]};
      oajax::store_columns<kWidth>(memory(row_of(left.slot())), first + left.column(), two);
    });
  }

  // Calls visit(left, right) on this lane's neighbouring values in the first `rows` rows.
  template <typename Visit>
  static DEVICE void for_each_pair(int rows, Visit visit) {
    UNROLL for (int slot = 0; slot < kSlots; ++slot) {
      if (8 * slot >= rows || row_of(slot) >= rows) continue;
      UNROLL for (int pair = 0; pair < 2 * kAcross; ++pair) {
        const Place left{slot / 2, pair / 2, Fragment::index(slot % 2, pair % 2 * 2)};
        visit(left, Place{left.m, left.n, left.i + 1});
      }
    }
  }
};

// Completes a reduction along rows, whose values lie in the four lanes of a quad.
template <typename Operator>
DEVICE float reduce_quad(float value) {
  return reduce_lanes<Operator, 4>(value);
}

// c += a bᵀ, where a's fragment (m, k) is left(m, k) and b is a whole tile or its transpose.
template <typename Math, bool kTransposed, bool kMirrored, int kRows, int kColumns, typename Left, typename Tile>
DEVICE void accumulate_product(WarpTile<kRows, kColumns>& c, Left left, const Tile& b) {
  static_assert(kColumns == (kTransposed ? Tile::kColumns : Tile::kRows));
  constexpr int kSteps = (kTransposed ? Tile::kRows : Tile::kColumns) / 16, kDown = kRows / 16, kAcross = kColumns / 16;
  // An open chain of split_f16 takes registers, so a wide result is made a column of fragments at a time.
  constexpr int kAtOnce = kSame<Math, split_f16> && kSteps < kAcross ? 1 : kAcross;
  Operand<Math> a[kSteps][kDown];
  UNROLL for (int first = 0; first < kAcross; first += kAtOnce) {
    ProductChain<Math> chains[kDown][kAtOnce];
    UNROLL for (int k = 0; k < kSteps; ++k) {
      UNROLL for (int m = 0; m < kDown && first == 0; ++m) a[k][m] = left(m, k);
      UNROLL for (int n = 0; n < kAtOnce; ++n) {
        const auto right = load_operand<Math, Side::kRight, kTransposed>(b, 16 * (first + n), 16 * k);
        UNROLL for (int m = 0; m < kDown; ++m) {
          chains[m][n].template add<kMirrored>(c.fragment[m][first + n], a[k][m], right);
          if (k == kSteps - 1) chains[m][n].finish(c.fragment[m][first + n]);
        }
      }
    }
  }
}

// The dot products of rows [first, first + kRows) of `a` with every row of `b`.
template <typename Math, int kRows, bool kMirrored = false, typename A, typename B>
DEVICE WarpTile<kRows, B::kRows> dot_rows(const A& a, int first, const B& b) {
  static_assert(A::kColumns == B::kColumns);
  WarpTile<kRows, B::kRows> c{};
  accumulate_product<Math, false, kMirrored>(
      c, [&](int m, int k) { return load_operand<Math, Side::kLeft>(a, first + 16 * m, 16 * k); }, b);
  return c;
}

// c += a b
template <typename Math, int kRows, int kColumns, typename B>
DEVICE void add_product(WarpTile<kRows, kColumns>& c, const WarpTile<kRows, B::kRows>& a, const B& b) {
  accumulate_product<Math, true, false>(c, [&](int m, int k) { return Operand<Math>(a.fragment[m][k]); }, b);
}

}  // namespace oajax
