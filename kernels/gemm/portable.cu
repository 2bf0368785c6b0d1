// The GEMMs of gemm.cuh on the portable tier.
//
// A block owns one tile, and each warp 32 of its rows. The next step's operands load while this one's multiply.
#include "gemm/activation.cuh"
#include "gemm/direct_epilogue.cuh"

namespace oajax {

template <typename C, typename Base = GroupedGemm<C>>
struct Gemm : Base {
  using Math = typename C::Math;
  using T = Storage<Math>;
  static constexpr int kWarpRows = 32, kThreads = C::kRows / kWarpRows * kWarpSize, kTileK = C::kTileK;

  // Each tile lies as its operand does in memory.
  struct Operands {
    Select<C::kTransposeA, SharedTile<T, kTileK, C::kRows>, SharedTile<T, C::kRows, kTileK>> a;
    Select<C::kTransposeB, SharedTile<T, C::kColumns, kTileK>, SharedTile<T, kTileK, C::kColumns>> b;
  };
  using Shared = Array<Operands, 2>;

  Batched<const T> a, b;

  DEVICE void run(Shared& shared) const {
    const OutputTile tile = this->locate(blockIdx.x);
    if (tile.rows == 0) return;
    const int down = warp_index() * kWarpRows, steps = ceil_div(tile.k_length, kTileK);
    WarpTile<kWarpRows, C::kColumns> acc{};
    if constexpr (C::kHasBias) this->load_bias(acc, tile);
    if (steps) load(shared[0], tile, 0);
    for (int step = 0; step < steps; ++step) {
      await_tiles();
      if (step + 1 < steps) load(shared[(step + 1) % 2], tile, (step + 1) * kTileK);
      if (down >= tile.rows) continue;
      const Operands& now = shared[step % 2];
      auto left = [&](int m, int k) {
        return load_operand<Math, Side::kLeft, C::kTransposeA>(now.a, down + 16 * m, 16 * k);
      };
      accumulate_product<Math, !C::kTransposeB, false>(acc, left, now.b);
    }
    DirectEpilogue<C, Base>{*this, tile}.run(acc, down);
  }

  DEVICE void load(Operands& operands, const OutputTile& tile, int done) const {
    const int first = tile.k_first + done, left = tile.k_length - done, columns = this->width - tile.column;
    const T* matrix = b[tile.batch] + (C::kTransposeA ? 0 : int64(tile.group) * this->size_k * this->width);
    if constexpr (C::kTransposeA) {
      fill<C::kGatherA>(operands.a, tile, a[tile.batch], this->height, first, left, tile.row, tile.rows);
    } else {
      fill<C::kGatherA>(operands.a, tile, a[tile.batch], this->size_k, tile.row, tile.rows, first, left);
    }
    if constexpr (C::kTransposeB) {
      fill<false>(operands.b, tile, matrix, this->size_k, tile.column, columns, first, left);
    } else if constexpr (C::kSections == 1) {
      fill<C::kGatherB>(operands.b, tile, matrix, this->width, first, left, tile.column, columns);
    } else {
      const int stride = C::kSections * this->width;
      const T* top = b[tile.batch] + (int64(tile.group) * this->size_k + first) * stride;
      fill_tile<kThreads, C::kRun, 1>(operands.b, left, C::kColumns, [&](int down, int right) {
        return top + int64(down) * stride + this->column_of(tile, right, C::kRun);
      });
    }
  }

  template <bool kGathers, typename Tile>
  DEVICE void fill(Tile& to, const OutputTile& tile, const T* matrix, int stride, int row, int rows, int column,
                   int columns) const {
    if constexpr (kGathers) {
      constexpr int kNoPeriod = 2 * kThreads;  // The rows of a tile are no constant distance apart.
      fill_tile<kThreads, C::kRun, kNoPeriod>(to, rows, columns, [&](int down, int right) {
        return matrix + int64(this->token_of(tile.batch, row + lesser(down, rows - 1))) * stride + column + right;
      });
    } else {
      const T* corner = matrix + int64(row) * stride + column;
      fill_tile<kThreads, C::kRun, 1>(to, rows, columns,
                                      [=](int down, int right) { return corner + int64(down) * stride + right; });
    }
  }
};

template <typename C>
using ExpertsUp = Gemm<C, Activate<C>>;
template <typename C>
using ExpertsBackward = Gemm<C, ActivateBackward<C>>;

}  // namespace oajax
