// Row-major tiles in shared memory, and their copies from and to global memory.
#pragma once

#include "common/reduce.cuh"

namespace oajax {

// Rows are padded so that neither row-wise nor column-wise operand loads meet a bank conflict. Unlike a
// swizzle, padding keeps every address a constant away from one register. Float tiles skew by 8 more every
// fourth row, because their column-wise loads read every second row.
template <typename T, int kRows_, int kColumns_>
struct alignas(16) SharedTile {
  using Element = T;
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  static_assert(kRows % 16 == 0 && kColumns % 16 == 0);

  static constexpr int kPitch = kColumns + (kSame<T, float> ? 8 : 16 / sizeof(T));

  static DEVICE constexpr int offset(uint32 row) { return row * kPitch + kSame<T, float> * (row / 4 * 8); }

  T data[kRows * kPitch + kSame<T, float> * kRows * 2];

  DEVICE T* row(int index) { return data + offset(index); }
  DEVICE const T* row(int index) const { return data + offset(index); }

  // Of a run in row `index + leap`, where the leap is a constant.
  DEVICE T* run_at(int index, int column, int leap = 0) { return row(index) + column + offset(leap); }
  DEVICE const T* run_at(int index, int column, int leap = 0) const { return row(index) + column + offset(leap); }

  // A lane's own offset from a fragment's corner is kept apart, so that the compiler computes it once.
  DEVICE const T* at(int corner_row, int corner_column, int down, int right) const {
    return row(corner_row) + corner_column + (offset(down) + right);
  }

  // 16 divides `first`.
  template <int kCount>
  DEVICE const auto& rows_from(int first) const {
    return view_as<const SharedTile<T, kCount, kColumns>>(row(first));
  }
};

// The same for 16-bit values with almost no padding. Banks need only differ among eight neighbouring rows, so rows
// that lie eight apart follow each other without a gap.
template <typename T, int kRows_, int kColumns_>
struct alignas(16) DenseTile {
  using Element = T;
  static constexpr int kRows = kRows_, kColumns = kColumns_, kStride = kRows / 8 * kColumns + 8;
  static_assert(kRows % 16 == 0 && kColumns % 16 == 0 && sizeof(T) == 2);

  static DEVICE constexpr int offset(uint32 row) { return row % 8 * kStride + row / 8 * kColumns; }

  T data[8 * kStride];

  DEVICE T* row(int index) { return data + offset(index); }
  DEVICE T* run_at(int index, int column, int leap = 0) { return row(index) + column + offset(leap); }
  DEVICE const T* run_at(int index, int column, int leap = 0) const {
    return data + offset(index) + column + offset(leap);
  }

  // 8 divides `corner_row`.
  DEVICE const T* at(int corner_row, int corner_column, int down, int right) const {
    return data + corner_row * (kColumns / 8) + corner_column + (offset(down) + right);
  }
};

// Calls visit(in the tile, in memory, valid) for this thread's share of a tile's runs of kRun columns.
// address(row, column) must advance by a constant every kPeriod rows: a thread then keeps one column, and
// steps both pointers instead of computing them.
template <int kThreads, int kRun, int kPeriod, typename Tile, typename Address, typename Visit>
DEVICE void for_each_run(Tile& tile, Span rows, int columns, Address address, Visit visit) {
  constexpr int kPerRow = Tile::kColumns / kRun, kRuns = Tile::kRows * kPerRow;
  // Idle threads at the end of a row cost less than a division for each run.
  constexpr int kLanes = next_power_of_two(kPerRow), kStep = greater(kThreads / kLanes, 1);
  constexpr int kLeap = greater(kStep, kPeriod);  // the rows after which an address has advanced by a constant
  constexpr bool kDivides =
      kThreads % kLanes == 0 && kLeap % kStep == 0 && kLeap % kPeriod == 0 && Tile::kRows % kLeap == 0;
  const uint32 thread = kThreads == kWarpSize ? lane_index() : threadIdx.x;  // Any warp may fill a tile alone.
  if constexpr (kDivides && Tile::kRows <= 32 * kStep && kLeap <= 4 * kStep) {
    const int row = thread / kLanes, column = thread % kLanes * kRun;
    if (kLanes > kPerRow && column >= Tile::kColumns) return;
    const int rows_left = column < columns ? rows.end - row : 0;
    const int64 stride = address(kLeap, 0) - address(0, 0);
    UNROLL for (int first = 0; first < kLeap; first += kStep) {
      auto* memory = address(row + first, column);
      UNROLL for (int step = first; step < Tile::kRows; step += kLeap, memory += stride) {
        visit(tile.run_at(row, column, step), memory, step < rows_left && (!rows.first || row + step >= rows.first));
      }
    }
  } else {
    _Pragma("unroll 4") for (uint32 run = thread; run < kRuns; run += kThreads) {
      const int row = run / kPerRow, column = run % kPerRow * kRun;
      visit(tile.run_at(row, column), address(row, column), row >= rows.first && row < rows.end && column < columns);
    }
  }
}

// Starts filling `tile` from address(row, column), with zeros outside `rows` x `columns` and above `first_row`.
// Runs of kRun values must be contiguous and aligned. Finish with await_tiles().
template <int kThreads, int kRun, int kPeriod, typename Tile, typename Address>
DEVICE void fill_tile(Tile& tile, int rows, int columns, Address address, int first_row = 0) {
  using T = typename Tile::Element;
  for_each_run<kThreads, kRun, kPeriod>(tile, {first_row, rows}, columns, address,
                                        [](T* to, const T* from, bool valid) {
                                          if constexpr (kRun * sizeof(T) >= 4) {
                                            copy_async<kRun * sizeof(T)>(to, from, valid);
                                          } else {
                                            *to = valid ? *from : T{};
                                          }
                                        });
}

// Makes every started fill visible to the block, and frees the tiles that were read before it.
DEVICE void await_tiles() {
  wait_copies();
  __syncthreads();
}

// The widest run that keeps rows of kWidth values aligned.
template <typename T, int kWidth>
constexpr int kRunOf = alignment_of(kWidth, 16 / sizeof(T));

// Rows in memory that come in contiguous groups of kPeriod, a `stride` apart.
template <typename T, int kWidth, int kPeriod_ = 1>
struct RowsInMemory {
  static constexpr int kPeriod = kPeriod_;
  T* group;  // that holds row 0
  int stride;
  uint32 phase = 0;  // of row 0 within it

  DEVICE T* operator()(int row, int column = 0) const {
    return group + int64((phase + row) / kPeriod) * stride + ((phase + row) % kPeriod * kWidth + column);
  }
};

// Fills `tile` from up to `rows` rows of kWidth values.
template <int kThreads, int kWidth, typename Tile, typename Memory>
DEVICE void load_rows(Tile& tile, int rows, Memory memory, int first_row = 0) {
  fill_tile<kThreads, kRunOf<typename Tile::Element, kWidth>, Memory::kPeriod>(tile, rows, kWidth, memory, first_row);
}

template <int kThreads, int kWidth, typename Tile, typename Memory>
DEVICE void store_rows(const Tile& tile, int rows, Memory memory) {
  using T = typename Tile::Element;
  constexpr int kRun = kRunOf<T, kWidth>;
  for_each_run<kThreads, kRun, Memory::kPeriod>(tile, {0, rows}, kWidth, memory, [](const T* from, T* to, bool valid) {
    if constexpr (kRun == 1) {
      if (valid) *to = *from;
    } else {
      if (valid) store_words(to, view_as<Words<kRun * sizeof(T)>>(from));
    }
  });
}

}  // namespace oajax
