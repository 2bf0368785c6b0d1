// Hopper's wgmma: four warps multiply 64 rows at a time, asynchronously, from swizzled shared memory.
// Each warp's share of the result is a WarpTile of 16 rows, as on the portable tier.
#pragma once

#include "common/hopper/ptx.cuh"
#include "common/warp_tile.cuh"

namespace oajax {

constexpr int kWarpgroupThreads = 128, kWarpgroupRows = 64;
constexpr int kAtomColumns = 64;  // 128 bytes

// Through a shuffle, so that the compiler knows it is uniform and keeps descriptors in uniform registers.
DEVICE int warpgroup_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupThreads, 0); }

DEVICE int first_row_of_warp() { return warp_index() % 4 * 16; }

// Atoms of 64 columns. Within a row, 16-byte chunk c lies at c ^ (row % 8).
// In a cluster, an address also holds the block's rank, which kInCluster keeps out of the descriptors.
template <typename T, int kRows_, int kColumns_, bool kInCluster = false>
struct alignas(1024) SwizzledTile {
  using Element = T;
  static constexpr int kRows = kRows_, kColumns = kColumns_, kAtoms = kColumns / kAtomColumns;
  static_assert(sizeof(T) == 2 && kRows % 8 == 0 && kColumns % kAtomColumns == 0);

  T atoms[kAtoms][kRows][kAtomColumns];

  // As in SharedTile. 8 divides all but `down`.
  DEVICE const T* at(int corner_row, int corner_column, int down, int right) const {
    const int column = (corner_column % kAtomColumns + right) ^ uint32(down) % 8 * 8;
    return atoms[corner_column / kAtomColumns][corner_row] + (down * kAtomColumns + column);
  }

  DEVICE T* run_at(uint32 row, uint32 column, int leap = 0) {
    return atoms[column / kAtomColumns][row + leap] + (column % kAtomColumns ^ (row + leap) % 8 * 8);
  }

  // Whole swizzle atoms, from column `first` on.
  template <int kWidth>
  DEVICE const auto& columns(int first) const {
    return view_as<SwizzledTile<T, kRows, kWidth, kInCluster>>(atoms[first / kAtomColumns]);
  }

  // Of the operand that starts there. Groups of 8 rows lie 1024 bytes apart, and mode 1 is the 128-byte swizzle.
  DEVICE uint64 descriptor(int row, int column, uint32 to_next_atom = sizeof(atoms[0])) const {
    const uint32 offset =
        column / kAtomColumns * sizeof(atoms[0]) + row * sizeof(atoms[0][0]) + column % kAtomColumns * sizeof(T);
    const uint32 start = kInCluster ? shared_address(this) % (1 << 18) : shared_address(this);
    const uint32 low = start / 16 + offset / 16 + (to_next_atom / 16 << 16);
    return uint64(1024 / 16 | 1 << 30) << 32 | low;
  }
};

// A right factor of half an atom's columns, which only TMA writes. Mode 2 is the 64-byte swizzle.
template <typename T, int kRows>
struct alignas(1024) HalfAtomTile {
  static constexpr int kAtoms = 1;

  T atoms[kAtoms][kRows][kAtomColumns / 2];

  DEVICE uint64 descriptor(int row, int) const {
    return uint64(512 / 16 | 2u << 30) << 32 | shared_address(this) / 16 + row * sizeof(atoms[0][0]) / 16;
  }
};

// Sets some rows to 0. A whole warp calls this.
template <typename Tile>
DEVICE void clear_rows(Tile& tile, Span rows) {
  _Pragma("unroll 1") for (int row = rows.first + lane_index() / 8; row < rows.end; row += 4) {
    UNROLL for (int atom = 0; atom < Tile::kAtoms; ++atom) {
      store_words(tile.atoms[atom][row] + lane_index() % 8 * 8, Words<16>{});
    }
  }
}

// A lane's address in fragment n of this warp's rows of a tile of 64 rows. Four offsets serve the loads and stores of
// every such tile, where the compiler would keep many more in registers, and spill them.
template <typename Tile>
DEVICE const char* my_address(const Tile& tile, int n) {
  constexpr int kPerAtom = kAtomColumns / 16;
  const auto* mine = tile.at(first_row_of_warp(), n % kPerAtom * 16, lane_index() % 16, lane_index() / 16 * 8);
  return &view_as<const char>(tile.atoms[n / kPerAtom]) + opaque_index((mine - tile.atoms[0][0]) * sizeof(*mine));
}

template <typename Tile>
DEVICE auto load_my_operand(const Tile& tile, int n) {
  Operand<typename Tile::Element> operand;
  load_matrices<false>(operand.pair[0], operand.pair[1], operand.pair[2], operand.pair[3], my_address(tile, n));
  return operand;
}

template <typename Tile>
DEVICE void store_operand(Tile& tile, int row, int column, const Operand<typename Tile::Element>& operand) {
  store_matrices(&view_as<char>(tile.at(row, column, lane_index() % 16, lane_index() / 16 * 8)), operand.pair);
}

template <typename Tile>
DEVICE void store_my_operand(Tile& tile, int n, const Operand<typename Tile::Element>& operand) {
  store_matrices(&view_as<char>(my_address(tile, n)), operand.pair);
}

// A warp's 16 rows, rounded to be the left factor of a product.
template <typename T, int kColumns>
struct PackedTile {
  Operand<T> fragment[kColumns / 16];

  DEVICE void pack(const WarpTile<16, kColumns>& tile) {
    UNROLL for (int k = 0; k < kColumns / 16; ++k) fragment[k] = Operand<T>(tile.fragment[0][k]);
  }

  DEVICE float operator[](Place place) const { return unpack<T>(fragment[place.n].pair[place.i / 2], place.i % 2); }

  // To rows [first, first + 16) of `tile`.
  template <typename Tile>
  DEVICE void store(Tile& tile, int first) const {
    UNROLL for (int k = 0; k < kColumns / 16; ++k) store_operand(tile, first, 16 * k, fragment[k]);
  }
};

// Keeps the compiler from moving a use of these registers across an asynchronous product's start or wait.
template <int kColumns>
DEVICE void pin(WarpTile<16, kColumns>& tile) {
  tile.for_each([](float& x, int, int) { pin(x); });
}

template <typename T, int kColumns>
DEVICE void pin(PackedTile<T, kColumns>& tile) {
  UNROLL for (int i = 0; i < kColumns / 4; ++i) pin(tile.fragment[i / 4].pair[i % 4]);
}

template <typename T, int kRows, int kColumns, bool kInCluster>
DEVICE void pin(const SwizzledTile<T, kRows, kColumns, kInCluster>&) {}

// Waits until at most kPending of the started products are unfinished. `tiles` are what the others used.
template <int kPending, typename... Tiles>
DEVICE void finish_products(Tiles&... tiles) {
  wgmma_wait<kPending>();
  (pin(tiles), ...);
}

// Starts c = the dot products of rows [first, first + 64) of `a` with every row of `b`, or `adds` them to c. Columns
// from kSizeK on hold zeros, and are skipped.
template <int kSizeK = 1 << 30, typename A, typename B>
DEVICE void start_dot_rows(WarpTile<16, B::kRows>& c, const A& a, int first, const B& b, bool adds = false) {
  static_assert(A::kColumns == B::kColumns);
  wgmma_fence();
  UNROLL for (int k = 0; k < lesser(kSizeK, A::kColumns); k += 16) {
    wgmma<typename A::Element, B::kRows, false, false>(c.fragment[0][0].value.items, a.descriptor(first, k),
                                                       b.descriptor(0, k), adds || k > 0);
  }
  wgmma_commit();
}

// The same with the warpgroup's 64 rows in registers.
template <typename T, typename B>
DEVICE void start_dot_rows(WarpTile<16, B::kRows>& c, PackedTile<T, B::kColumns>& a, int, const B& b) {
  wgmma_fence();
  UNROLL for (int k = 0; k < B::kColumns; k += 16) {
    wgmma<T, B::kRows, false>(c.fragment[0][0].value.items, a.fragment[k / 16].pair, b.descriptor(0, k), k > 0);
  }
  wgmma_commit();
}

// Starts c = rows [first, first + 64) of `a` times b.
template <typename A, typename B>
DEVICE void start_product(WarpTile<16, B::kColumns>& c, const A& a, int first, const B& b) {
  static_assert(A::kColumns == B::kRows);
  wgmma_fence();
  UNROLL for (int k = 0; k < B::kRows; k += 16) {
    wgmma<typename A::Element, B::kColumns, false, true>(c.fragment[0][0].value.items, a.descriptor(first, k),
                                                         b.descriptor(k, 0), k > 0);
  }
  wgmma_commit();
}

// Starts c += a b, for as many columns of `b` as c has.
template <typename T, int kColumns, typename B>
DEVICE void start_add_product(WarpTile<16, kColumns>& c, PackedTile<T, B::kRows>& a, const B& b) {
  static_assert(kColumns % 32 == 0 && kColumns <= B::kColumns);
  constexpr int kIn128 = kColumns / 128 * 128, kIn64 = kColumns / 64 * 64;
  pin(c);
  pin(a);
  wgmma_fence();
  UNROLL for (int k = 0; k < B::kRows; k += 16) {
    auto sums = [&](int column) { return c.fragment[0][column / 16].value.items; };
    const auto& left = a.fragment[k / 16].pair;
    UNROLL for (int n = 0; n < kIn128; n += 128) wgmma<T, 128, true>(sums(n), left, b.descriptor(k, n), true);
    if constexpr (kIn64 > kIn128) wgmma<T, 64, true>(sums(kIn128), left, b.descriptor(k, kIn128), true);
    if constexpr (kColumns > kIn64) wgmma<T, 32, true>(sums(kIn64), left, b.descriptor(k, kIn64), true);
  }
  wgmma_commit();
}

// A swizzle atom of a product, with eight more columns that each hold the row's sum of the left factor.
struct AtomAndSums {
  WarpTile<16, kAtomColumns> atom;
  Floats<4> sums;

  DEVICE float sum(int slot) const { return sums[2 * slot]; }
};

DEVICE void pin(AtomAndSums& c) {
  pin(c.atom);
  UNROLL for (int i = 0; i < 4; ++i) pin(c.sums[i]);
}

template <typename T>
struct Ones : SwizzledTile<T, 16, kAtomColumns> {
  // Called by the whole block, before a proxy fence.
  DEVICE void fill() {
    const uint32 two = pack_pair<T>(1, 1);
    if (threadIdx.x < sizeof(*this) / 16)
      store_words(this->atoms[0][0] + 8 * threadIdx.x, Words<16>{two, two, two, two});
  }
};

// Starts c = the dot products of one swizzle atom of columns of `a` with one of `b`. `ones` stands in for the next
// swizzle atom of `b`, and must lie after it. The sums then cost an eighth more, where a product of their own would
// read `a` again.
template <typename A, typename B, typename T>
DEVICE void start_dot_columns(AtomAndSums& c, const A& a, int a_atom, const B& b, int b_atom, const Ones<T>& ones) {
  static_assert(A::kRows == B::kRows);
  wgmma_fence();
  UNROLL for (int k = 0; k < A::kRows; k += 16) {
    const int to_ones = (ones.atoms[0][0] - b.atoms[b_atom][k]) * sizeof(T);
    wgmma<T, kAtomColumns + 8, true, true>(c.atom.fragment[0][0].value.items, a.descriptor(k, a_atom * kAtomColumns),
                                           b.descriptor(k, b_atom * kAtomColumns, to_ones), k > 0);
  }
  wgmma_commit();
}

template <typename T>
using WarpStaging = SwizzledTile<T, 16, kAtomColumns>;

// Writes a warp's tile, a swizzle atom at a time through its own `staging`, so that each row goes out in 128 bytes.
// Wider partials go straight from the registers.
template <int kWidth, typename T, int kColumns, typename Memory>
DEVICE void write_rows(WarpStaging<T>& staging, const WarpTile<16, kColumns>& tile, Memory memory, int rows) {
  if constexpr (sizeof(*memory(0)) > sizeof(T)) return tile.template store_columns<kWidth>(memory, rows);
  const int row = lane_index() / 8, column = lane_index() % 8 * 8;
  UNROLL for (int atom = 0; atom < kColumns; atom += kAtomColumns) {
    UNROLL for (int k = 0; k < lesser(kAtomColumns, kColumns - atom); k += 16) {
      store_operand(staging, 0, k, Operand<T>(tile.fragment[0][(atom + k) / 16]));
    }
    __syncwarp();
    UNROLL for (int down = 0; down < 16; down += 4) {
      const auto chunk = view_as<Words<16>>(staging.at(0, 0, row + down, column));
      if (row + down < rows && atom + column < kWidth) store_words(memory(row + down, column) + atom, chunk);
    }
    __syncwarp();
  }
}

}  // namespace oajax
