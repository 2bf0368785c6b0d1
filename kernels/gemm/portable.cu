// The GEMMs of scheduler.cuh on the portable tier.
//
// A block owns one tile, and each warp 32 of its rows. The next step's operands load while this one's multiply.
#include "gemm/activation.cuh"
#include "gemm/direct_epilogue.cuh"

namespace oajax {

// An operand in row-major order. With `routes`, its row r is row routes[r] / slots of the array.
template <typename C, int kThreads>
struct CopiedOperand {
  using T = Storage<typename C::Math>;

  Batched<const T> array;
  int width;
  Batched<const int> routes;
  int slots;

  // Starts filling a tile from (row, column) on, with zeros past `rows` x `columns`.
  template <bool kGathers, typename Tile>
  DEVICE void fill(Tile& to, int batch, int64 row, int rows, int column, int columns) const {
    if constexpr (kGathers) {
      constexpr int kNoPeriod = 2 * kThreads;  // The rows of a tile are no constant distance apart.
      fill_tile<kThreads, C::kRun, kNoPeriod>(to, rows, columns, [&](int down, int right) {
        const uint32 route = routes[batch][int(row) + lesser(down, rows - 1)];
        return array[batch] + int64(route / uint32(slots)) * width + column + right;
      });
    } else {
      const T* corner = array[batch] + row * width + column;
      fill_tile<kThreads, C::kRun, 1>(to, rows, columns,
                                      [&](int down, int right) { return corner + int64(down) * width + right; });
    }
  }

  // The same with the tile's columns of each section.
  template <typename Tile>
  DEVICE void fill_sections(Tile& to, const OutputTile& tile, int64 row, int rows) const {
    const T* top = array[tile.batch] + row * width;
    fill_tile<kThreads, C::kRun, 1>(to, rows, C::kColumns, [&](int down, int right) {
      return top + int64(down) * width + column_of<C>(tile, width / C::kSections, right, C::kRun);
    });
  }
};

template <typename C, typename Epilogue = Store<C>>
struct Gemm {
  using Math = typename C::Math;
  using T = Storage<Math>;
  static constexpr int kWarpRows = 32, kThreads = C::kRows / kWarpRows * kWarpSize, kTileK = C::kTileK;

  // Each tile lies as its operand does in memory.
  struct Operands {
    Select<C::kTransposeA, SharedTile<T, kTileK, C::kRows>, SharedTile<T, C::kRows, kTileK>> a;
    Select<C::kTransposeB, SharedTile<T, C::kColumns, kTileK>, SharedTile<T, kTileK, C::kColumns>> b;
  };
  using Shared = Array<Operands, 2>;

  TileScheduler<C> scheduler;
  CopiedOperand<C, kThreads> a, b;
  Epilogue epilogue;

  DEVICE void run(Shared& shared) const {
    const OutputTile tile = scheduler.locate(blockIdx.x);
    if (!tile.exists()) return;
    const int down = warp_index() * kWarpRows, steps = ceil_div(tile.k_length, kTileK);
    WarpTile<kWarpRows, C::kColumns> acc{};
    if constexpr (C::kHasBias) epilogue.load_bias(acc, tile);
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
    DirectEpilogue<C, Epilogue>{epilogue, tile}.run(acc, down);
  }

  DEVICE void load(Operands& operands, const OutputTile& tile, int done) const {
    const int first = tile.k_first + done, left = tile.k_length - done, columns = scheduler.width - tile.column;
    if constexpr (C::kTransposeA) {
      a.template fill<C::kGatherA>(operands.a, tile.batch, first, left, tile.row, tile.rows);
    } else {
      a.template fill<C::kGatherA>(operands.a, tile.batch, tile.row, tile.rows, first, left);
    }
    const int64 group = C::kTransposeA ? 0 : tile.group;
    if constexpr (C::kTransposeB) {
      b.template fill<false>(operands.b, tile.batch, group * scheduler.width + tile.column, columns, first, left);
    } else if constexpr (C::kSections == 1) {
      b.template fill<C::kGatherB>(operands.b, tile.batch, group * scheduler.size_k + first, left, tile.column,
                                   columns);
    } else {
      b.fill_sections(operands.b, tile, group * scheduler.size_k + first, left);
    }
  }
};

template <typename C>
using ExpertsUp = Gemm<C, Activate<C>>;
template <typename C>
using ExpertsBackward = Gemm<C, ActivateBackward<C>>;

}  // namespace oajax
