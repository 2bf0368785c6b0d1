// The GEMMs of scheduler.cuh on the portable tier.
//
// A block owns one tile, and each warp 32 of its rows. With an eight-bit b the rows are few, and each warp owns some of
// the columns instead. The next steps' operands load while this one's multiply.
//
// A warp that widens its columns through all of K sets the time. So other warps do its loads, and with kHalves two
// warps share those columns: one takes the even ones, and the other the odd ones.
#include "gemm/activation.cuh"
#include "gemm/direct_epilogue.cuh"
#include "gemm/quantized_operand.cuh"

namespace oajax {

// An operand in row-major order. With `routes`, its row r is row routes[r] / slots of the array.
template <typename C, int kThreads>
struct CopiedOperand {
  using T = Storage<typename C::Math>;
  using Tile =
      Select<C::kTransposeB, SharedTile<T, C::kColumns, C::kTileK>, SharedTile<T, C::kTileK, C::kColumns>>;  // of b

  Batched<const T> array;
  int width;
  Batched<const int> routes;
  int slots;

  // Starts filling a tile from (row, column) on, with zeros past `rows` x `columns`.
  template <bool kGathers, typename To>
  DEVICE void fill(To& to, int batch, int64 row, int rows, int column, int columns) const {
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
  DEVICE void fill_sections(Tile& to, const OutputTile& tile, int64 row, int rows) const {
    const T* top = array[tile.batch] + row * width;
    fill_tile<kThreads, C::kRun, 1>(to, rows, C::kColumns, [&](int down, int right) {
      return top + int64(down) * width + column_of<C>(tile, width / C::kSections, right, C::kRun);
    });
  }

  static DEVICE const Tile& part_of(const Tile& tile, int, int) { return tile; }
};

template <typename C, typename Epilogue = Store<C>>
struct Gemm {
  using Math = typename C::Math;
  using T = Storage<Math>;
  static constexpr int kWarpRows = C::kWarpRows, kOwners = C::kRows / kWarpRows * C::kWarpsAcross;
  static constexpr int kThreads = (C::kLoaders + kOwners * (1 + C::kHalves)) * kWarpSize;
  static constexpr int kLoading = C::kLoaders ? C::kLoaders * kWarpSize : kThreads;  // the first threads
  static constexpr int kTileK = C::kTileK, kStages = C::kStages;
  static constexpr bool kIsInterleaved = C::kWidensB && !C::kTransposeB;
  using LoadB = Select<C::kWidensB, QuantizedOperand<C, kLoading>, CopiedOperand<C, kLoading>>;
  using Accumulator = WarpTile<kWarpRows, C::kColumns>;

  // Each tile lies as its operand does in memory.
  struct Operands {
    Select<C::kTransposeA, SharedTile<T, kTileK, C::kRows>, SharedTile<T, C::kRows, kTileK>> a;
    typename LoadB::Tile b;
  };
  using Shared = Array<Operands, kStages>;

  TileScheduler<C> scheduler;
  CopiedOperand<C, kLoading> a;
  LoadB b;
  Epilogue epilogue;

  DEVICE void run(Shared& shared) const {
    const OutputTile tile = scheduler.locate(blockIdx.x);
    if (!tile.exists()) return;
    const int steps = ceil_div(tile.k_length, kTileK), warp = warp_index() - C::kLoaders;
    auto start = [&](uint32 step) {
      if (step < steps) load(shared[step % kStages], tile, step * kTileK);
      commit_copies();
    };
    auto await_and_start = [&](uint32 step) {
      wait_copy_groups<kStages - 2>();
      __syncthreads();
      start(step + kStages - 1);
    };
    _Pragma("unroll 1") for (int step = 0; step < kStages - 1 && threadIdx.x < kLoading; ++step) start(step);
    if (C::kLoaders && warp < 0) {
      for (uint32 step = 0; step < steps; ++step) await_and_start(step);
      return join_halves(shared, nullptr, 0, 0);
    }

    const int owner = uint32(warp) % kOwners, parity = C::kHalves ? uint32(warp) / kOwners : 0;
    const int down = owner / C::kWarpsAcross * kWarpRows, across = owner % C::kWarpsAcross;
    OutputTile mine = tile;
    mine.column += across * kTileWidth<C> + parity;
    Accumulator acc{};
    if constexpr (C::kHasBias) epilogue.template load_bias<kIsInterleaved>(acc, mine);
    for (uint32 step = 0; step < steps; ++step) {
      C::kLoaders ? __syncthreads() : await_and_start(step);
      if (down >= tile.rows) continue;
      const Operands& now = shared[step % kStages];
      auto left = [&](int m, int k) {
        return load_operand<Math, Side::kLeft, C::kTransposeA>(now.a, down + 16 * m, 16 * k);
      };
      accumulate_product<Math, !C::kTransposeB, false>(acc, left, b.part_of(now.b, across, parity));
    }
    join_halves(shared, &acc, owner, parity);
    if (parity || (C::kWarpsAcross > 1 && mine.column >= scheduler.width)) return;
    if constexpr (kIsInterleaved) deinterleave(acc);
    DirectEpilogue<C, Epilogue>{epilogue, mine}.run(acc, down);
  }

  // The warp with the even columns gets the odd ones. Called by the whole block.
  static DEVICE void join_halves(Shared& shared, Accumulator* acc, int owner, int parity) {
    if constexpr (C::kHalves) {
      Accumulator& passed = (&view_as<Accumulator>(&shared))[owner * kWarpSize + lane_index()];
      __syncthreads();
      if (parity) passed = *acc;
      __syncthreads();
      if (!acc || parity) return;
      acc->for_each_place([&](Place at) { (*acc)[at] = at.i < 4 ? (*acc)[at] : passed[{at.m, at.n, at.i - 4}]; });
    }
  }

  DEVICE void load(Operands& operands, const OutputTile& tile, int done) const {
    const int first = tile.k_first + done, left = tile.k_length - done, columns = scheduler.width - tile.column;
    if constexpr (C::kTransposeA) {
      a.template fill<C::kGatherA>(operands.a, tile.batch, first, left, tile.row, tile.rows);
    } else {
      a.template fill<C::kGatherA>(operands.a, tile.batch, tile.row, tile.rows, first, left);
    }
    const int64 group = C::kTransposeA ? 0 : tile.group;
    if constexpr (C::kWidensB) {
      b.fill(operands.b, tile, done);
    } else if constexpr (C::kTransposeB) {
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
