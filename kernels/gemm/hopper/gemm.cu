// The products of ../gemm.cuh on Hopper.
//
// Blocks are persistent, and take tiles by ticket, or in turn if they are few and equal. One thread loads their
// operands, running ahead into the next tile. Two more warps load a gathered operand. Each consumer warpgroup owns 64
// rows, and writes one tile's results between the steps of the next.
#include "common/hopper/pipeline.cuh"
#include "gemm/activation.cuh"
#include "gemm/direct_epilogue.cuh"
#include "gemm/hopper/deferred_epilogue.cuh"
#include "gemm/hopper/gather.cuh"

namespace oajax {

template <typename C, typename Base = GroupedGemm<C>>
struct HopperRaggedDot : Base {
  using T = typename C::Math;
  static constexpr bool kGathers = C::kGatherA || C::kGatherB;
  static constexpr int kGroups = C::kRows / kWarpgroupRows;
  using Block = WarpSpecialized<40, kGroups>;
  static constexpr int kThreads = Block::kThreads, kDepth = C::kDepth, kColumns = C::kColumns;
  static_assert(kDepth == kWarpgroupRows || !C::kTransposeA);
  using Sums = WarpTile<16, kColumns>;
  using Deferred = DeferredEpilogue<C, Base>;
  static constexpr bool kDefers = kSame<typename C::Out, T> && C::kWholeVectors;

  // Each tile lies as its operand does in memory. A warpgroup's part of a is square where it is transposed.
  struct Operands {
    SwizzledTile<T, kWarpgroupRows, kDepth> a[kGroups];
    Select<C::kTransposeB, SwizzledTile<T, kColumns, kDepth>, SwizzledTile<T, kDepth, kColumns>> b;
  };

  struct Shared {
    Operands operands[C::kStages];
    typename Deferred::Staging staging[Block::kWarps];
    OutputTile tiles[2];
    Pipeline<C::kStages> steps;
    Signals<C::kStages> gathered;
    Pipeline<2> orders;
  };

  TmaArray a, b;
  Batched<const T> tokens;  // in place of the gathered one
  uint32* tickets = nullptr;
  uint32 tiles;

  DEVICE void run(Shared& shared) const {
    Block::set_up_barriers([&] {
      shared.steps.initialize(1 + kGathers, Block::kWarps);
      if (kGathers) shared.gathered.initialize(kGatherThreads);
      shared.orders.initialize(1, Block::kConsumers + kGathers * (kGatherThreads + kWarpSize));
    });
    auto producer = [&](int warp) INLINED {
      if (warp == 0) produce(shared);
      if constexpr (kGathers) {
        if (warp == 1) publish_gathered(shared);
        if (warp >= 2) gather(shared);
      }
    };
    Block::take_roles(producer, [&](int group) INLINED { consume(shared, group); });
  }

  static DEVICE OutputTile take_order(Shared& shared, uint32 order) {
    shared.orders.wait_full(order);
    const OutputTile mine = shared.tiles[shared.orders.stage(order)];
    shared.orders.release(order);
    // Values that the compiler knows to be uniform stay out of the threads' own registers.
    auto uniform = [](int x) { return __shfl_sync(kAllLanes, x, 0); };
    return {uniform(mine.batch), uniform(mine.group), uniform(mine.row),   uniform(mine.column),
            uniform(mine.rows),  uniform(mine.first), uniform(mine.length)};
  }

  DEVICE void produce(Shared& shared) const {
    uint32 use = 0, order = 0;
    auto announce = [&](const OutputTile& tile) {
      shared.orders.wait_free(order);
      shared.tiles[shared.orders.stage(order)] = tile;
      shared.orders.full.send(order);
    };
    for (uint32 ticket = blockIdx.x; ticket < tiles; ticket = __shfl_sync(kAllLanes, ticket, 0)) {
      const OutputTile tile = this->locate(ticket);
      ticket = gridDim.x + (tickets && lane_index() == 0 ? atomicAdd(tickets, 1u) : ticket);
      if (tile.rows == 0) continue;
      if (elect_one()) {
        announce(tile);
        for (uint32 done = 0, step = use; done < tile.length; done += kDepth, ++step) {
          shared.steps.wait_free(step);
          load(shared.operands[shared.steps.stage(step)], tile, done, shared.steps.full[shared.steps.stage(step)]);
        }
      }
      use += ceil_div(tile.length, kDepth);
      ++order;
    }
    if (elect_one()) announce({});
  }

  // In the gradient of the matrices, a group's last step must not read the next group's rows: 0 times a NaN there
  // would be NaN. TMA fills in zeros only outside an axis, so those tensor maps have an extra axis, a window of 64 rows
  // that starts at any row. A step of n rows starts 64 - n rows before its window, and gets zeros for those.
  static DEVICE int place_in_window(const OutputTile& tile, int done) { return lesser(tile.length - done - kDepth, 0); }

  DEVICE void load(Operands& operands, const OutputTile& tile, int done, Barrier& full) const {
    const int halves = C::kGatherA ? 0 : ceil_div(tile.rows, kWarpgroupRows), in_window = place_in_window(tile, done);
    full.arrive_expecting(halves * C::kBoxRows * kDepth * sizeof(T) + (C::kGatherB ? 0 : sizeof(operands.b)));
    for (int half = 0; half < halves; ++half) {
      const int row = tile.row + half * kWarpgroupRows;
      if constexpr (C::kTransposeA) {
        start_tile(operands.a[half], a, tile.batch, tile.first + done, in_window, full, row);
      } else {
        start_tile(operands.a[half], a, tile.batch, 0, row, full, done);
      }
    }
    if constexpr (C::kTransposeA) {
      if (!C::kGatherB) start_tile(operands.b, b, tile.batch, tile.first + done, in_window, full, tile.column);
    } else if constexpr (C::kTransposeB) {
      start_tile(operands.b, b, tile.batch, tile.group, tile.column, full, done);
    } else {
      auto* parts = &view_as<SwizzledTile<T, kDepth, Base::kTileWidth>>(&operands.b);
      UNROLL for (int part = 0; part < Base::kParts; ++part) {
        start_tile(parts[part], b, tile.batch, tile.group, done, full, part * this->width + tile.column);
      }
    }
  }

  DEVICE void gather(Shared& shared) const {
    for (uint32 use = 0, order = 0;; ++order) {
      const OutputTile tile = take_order(shared, order);
      if (tile.rows == 0) return wait_copies();
      const int* routes = this->routes[tile.batch];
      const Span rows =
          C::kTransposeA ? Span{tile.first, tile.first + tile.length} : Span{tile.row, tile.row + tile.rows};
      if (tile.length == 0) continue;

      // Where the sum runs over the rows, each step has others, which are looked up one step ahead. The other operand
      // has zeros where a step has no rows.
      auto look_up = [&](int offset) { return RowSources::look_up(routes, rows.first + offset, rows); };
      auto of_step = [&](int done) { return look_up(done + place_in_window(tile, done)); };
      RowSources sources[2] = {C::kTransposeA ? of_step(0) : look_up(0), look_up(kWarpgroupRows)};
      for (int done = 0; done < tile.length; done += kDepth, ++use) {
        const RowSources next = C::kTransposeA ? of_step(done + kDepth) : sources[0];
        shared.steps.wait_free(use);
        start_gathering(shared.operands[shared.steps.stage(use)], sources, tile, done);
        sources[0] = next;
        shared.gathered[shared.steps.stage(use)].arrive_after_copies();
      }
    }
  }

  // The tensor cores see gathered rows only after a proxy fence. In any other warp, that would wait for other accesses.
  DEVICE void publish_gathered(Shared& shared) const {
    for (uint32 use = 0, order = 0;; ++order) {
      const OutputTile tile = take_order(shared, order);
      if (tile.rows == 0) return;
      for (int done = 0; done < tile.length; done += kDepth, ++use) {
        shared.gathered.wait(use);
        fence_async_shared();
        if (elect_one()) shared.steps.full.send(use);
      }
    }
  }

  DEVICE void start_gathering(Operands& operands, const RowSources* sources, const OutputTile& tile, int done) const {
    const T* matrix = tokens[tile.batch];
    if constexpr (C::kGatherB) {
      sources[0].start_copies(operands.b, matrix, this->slots, this->width, tile.column);
    } else if constexpr (C::kTransposeA) {
      auto& both = view_as<SwizzledTile<T, kDepth, C::kRows>>(operands.a);
      sources[0].start_copies(both, matrix, this->slots, this->height, tile.row);
    } else {
      UNROLL for (int half = 0; half < kGroups; ++half) {
        sources[half].start_copies(operands.a[half], matrix, this->slots, this->depth, done);
      }
    }
  }

  DEVICE void consume(Shared& shared, int group) const {
    auto release = [&](uint32 use) {
      if (lane_index() == 0) shared.steps.release(use);
    };
    const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
    Deferred epilogue{*this, shared.staging[warp], 16 * warp};
    for (uint32 use = 0, order = 0;; ++order) {
      const OutputTile tile = take_order(shared, order);
      const uint32 start = use, end = use + ceil_div(tile.length, kDepth);
      const bool has_rows = tile.rows > group * kWarpgroupRows;
      for (; !has_rows && use != end; ++use) {  // The other warpgroup gets the tensor cores to itself.
        shared.steps.wait_full(use);
        __syncwarp();
        release(use);
      }

      Sums sums{};
      if constexpr (C::kHasBias) this->load_bias(sums, tile);
      for (; use != end; ++use) {
        shared.steps.wait_full(use);
        start_step(sums, shared.operands[shared.steps.stage(use)], group);
        wgmma_wait<1>();
        if (use != start) release(use - 1);
        if constexpr (kDefers) {
          if (epilogue.is_pending()) epilogue.advance();
        }
      }
      if constexpr (kDefers) {
        while (epilogue.is_pending()) epilogue.advance();
      }
      finish_products<0>(sums);
      if (tile.rows == 0) return;
      if (has_rows && use != start) release(use - 1);
      if constexpr (kDefers) {
        epilogue.hold(sums, tile);
      } else {
        DirectEpilogue<C, Base>{*this, tile}.run(sums, 16 * warp);
      }
    }
  }

  static DEVICE void start_step(Sums& sums, const Operands& operands, int group) {
    pin(sums);
    wgmma_fence();
    UNROLL for (int k = 0; k < kDepth; k += 16) {
      const uint64 left = C::kTransposeA ? operands.a[group].descriptor(k, 0) : operands.a[group].descriptor(0, k);
      const uint64 right = C::kTransposeB ? operands.b.descriptor(0, k) : operands.b.descriptor(k, 0);
      wgmma<T, kColumns, C::kTransposeA, !C::kTransposeB>(sums.fragment[0][0].value.items, left, right, true);
    }
    wgmma_commit();
  }
};

template <typename C>
using HopperExpertsUp = HopperRaggedDot<C, Activate<C>>;
template <typename C>
using HopperExpertsBackward = HopperRaggedDot<C, ActivateBackward<C>>;

}  // namespace oajax
