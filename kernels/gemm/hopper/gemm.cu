// The GEMMs of ../gemm.cuh on Hopper.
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
struct HopperGemm : Base {
  using T = typename C::Math;
  static constexpr bool kGathers = C::kGatherA || C::kGatherB;
  static constexpr int kWarpgroups = C::kRows / kWarpgroupRows;
  using Block = WarpSpecialized<40, kWarpgroups>;
  static constexpr int kThreads = Block::kThreads, kTileK = C::kTileK, kColumns = C::kColumns;
  static_assert(kTileK == kWarpgroupRows || !C::kTransposeA);
  using Accumulator = WarpTile<16, kColumns>;
  using Deferred = DeferredEpilogue<C, Base>;
  static constexpr bool kDefers = kSame<typename C::Out, T> && C::kWholeVectors;

  // Each tile lies as its operand does in memory. Where a is transposed, a warpgroup's tile of it is square.
  struct Operands {
    SwizzledTile<T, kWarpgroupRows, kTileK> a[kWarpgroups];
    Select<C::kTransposeB, SwizzledTile<T, kColumns, kTileK>, SwizzledTile<T, kTileK, kColumns>> b;
  };

  struct Shared {
    Operands operands[C::kStages];
    typename Deferred::Staging staging[Block::kWarps];
    OutputTile tiles[2];
    Pipeline<C::kStages> pipeline;
    Signals<C::kStages> gathered;
    Pipeline<2> tile_pipeline;
  };

  TmaArray a, b;
  Batched<const T> tokens;  // in place of the gathered one
  uint32* tickets = nullptr;
  uint32 tiles;

  DEVICE void run(Shared& shared) const {
    Block::set_up_barriers([&] {
      shared.pipeline.initialize(1 + kGathers, Block::kWarps);
      if (kGathers) shared.gathered.initialize(kGatherThreads);
      shared.tile_pipeline.initialize(1, Block::kConsumers + kGathers * (kGatherThreads + kWarpSize));
    });
    auto producer = [&](int warp) INLINED {
      if (warp == 0) produce(shared);
      if constexpr (kGathers) {
        if (warp == 1) publish_gathered(shared);
        if (warp >= 2) gather(shared);
      }
    };
    Block::take_roles(producer, [&](int warpgroup) INLINED { consume(shared, warpgroup); });
  }

  static DEVICE OutputTile take_tile(Shared& shared, uint32 tile_state) {
    shared.tile_pipeline.wait_full(tile_state);
    const OutputTile mine = shared.tiles[shared.tile_pipeline.stage(tile_state)];
    shared.tile_pipeline.release(tile_state);
    // Values that the compiler knows to be uniform stay out of the threads' own registers.
    auto uniform = [](int x) { return __shfl_sync(kAllLanes, x, 0); };
    return {uniform(mine.batch), uniform(mine.group),   uniform(mine.row),     uniform(mine.column),
            uniform(mine.rows),  uniform(mine.k_first), uniform(mine.k_length)};
  }

  DEVICE void produce(Shared& shared) const {
    uint32 state = 0, tile_state = 0;
    auto announce = [&](const OutputTile& tile) {
      shared.tile_pipeline.wait_free(tile_state);
      shared.tiles[shared.tile_pipeline.stage(tile_state)] = tile;
      shared.tile_pipeline.full.send(tile_state);
    };
    for (uint32 ticket = blockIdx.x; ticket < tiles; ticket = __shfl_sync(kAllLanes, ticket, 0)) {
      const OutputTile tile = this->locate(ticket);
      ticket = gridDim.x + (tickets && lane_index() == 0 ? atomicAdd(tickets, 1u) : ticket);
      if (tile.rows == 0) continue;
      if (elect_one()) {
        announce(tile);
        for (uint32 done = 0, next = state; done < tile.k_length; done += kTileK, ++next) {
          shared.pipeline.wait_free(next);
          load(shared.operands[shared.pipeline.stage(next)], tile, done,
               shared.pipeline.full[shared.pipeline.stage(next)]);
        }
      }
      state += ceil_div(tile.k_length, kTileK);
      ++tile_state;
    }
    if (elect_one()) announce({});
  }

  // In a weight gradient, a group's last step must not read the next group's rows: 0 times a NaN there would be NaN.
  // TMA fills in zeros only outside an axis, so those tensor maps have an extra axis, a window of 64 rows that
  // starts at any row. A step of n rows starts 64 - n rows before its window, and gets zeros for those.
  static DEVICE int place_in_window(const OutputTile& tile, int done) {
    return lesser(tile.k_length - done - kTileK, 0);
  }

  DEVICE void load(Operands& operands, const OutputTile& tile, int done, Barrier& full) const {
    const int halves = C::kGatherA ? 0 : ceil_div(tile.rows, kWarpgroupRows), in_window = place_in_window(tile, done);
    full.arrive_expecting(halves * C::kBoxRows * kTileK * sizeof(T) + (C::kGatherB ? 0 : sizeof(operands.b)));
    for (int half = 0; half < halves; ++half) {
      const int row = tile.row + half * kWarpgroupRows;
      if constexpr (C::kTransposeA) {
        start_tile(operands.a[half], a, tile.batch, tile.k_first + done, in_window, full, row);
      } else {
        start_tile(operands.a[half], a, tile.batch, 0, row, full, done);
      }
    }
    if constexpr (C::kTransposeA) {
      if (!C::kGatherB) start_tile(operands.b, b, tile.batch, tile.k_first + done, in_window, full, tile.column);
    } else if constexpr (C::kTransposeB) {
      start_tile(operands.b, b, tile.batch, tile.group, tile.column, full, done);
    } else {
      auto* sections = &view_as<SwizzledTile<T, kTileK, Base::kTileWidth>>(&operands.b);
      UNROLL for (int section = 0; section < Base::kSections; ++section) {
        start_tile(sections[section], b, tile.batch, tile.group, done, full, section * this->width + tile.column);
      }
    }
  }

  DEVICE void gather(Shared& shared) const {
    for (uint32 state = 0, tile_state = 0;; ++tile_state) {
      const OutputTile tile = take_tile(shared, tile_state);
      if (tile.rows == 0) return wait_copies();
      const int* routes = this->routes[tile.batch];
      const Span rows =
          C::kTransposeA ? Span{tile.k_first, tile.k_first + tile.k_length} : Span{tile.row, tile.row + tile.rows};
      if (tile.k_length == 0) continue;

      // Where K runs over the rows, each step has others, which are looked up one step ahead. The other operand
      // has zeros where a step has no rows.
      auto look_up = [&](int offset) { return RowSources::look_up(routes, rows.first + offset, rows); };
      auto of_step = [&](int done) { return look_up(done + place_in_window(tile, done)); };
      RowSources sources[2] = {C::kTransposeA ? of_step(0) : look_up(0), look_up(kWarpgroupRows)};
      for (int done = 0; done < tile.k_length; done += kTileK, ++state) {
        const RowSources next = C::kTransposeA ? of_step(done + kTileK) : sources[0];
        shared.pipeline.wait_free(state);
        start_gathering(shared.operands[shared.pipeline.stage(state)], sources, tile, done);
        sources[0] = next;
        shared.gathered[shared.pipeline.stage(state)].arrive_after_copies();
      }
    }
  }

  // The tensor cores see gathered rows only after a proxy fence. In any other warp, that would wait for other accesses.
  DEVICE void publish_gathered(Shared& shared) const {
    for (uint32 state = 0, tile_state = 0;; ++tile_state) {
      const OutputTile tile = take_tile(shared, tile_state);
      if (tile.rows == 0) return;
      for (int done = 0; done < tile.k_length; done += kTileK, ++state) {
        shared.gathered.wait(state);
        fence_async_shared();
        if (elect_one()) shared.pipeline.full.send(state);
      }
    }
  }

  DEVICE void start_gathering(Operands& operands, const RowSources* sources, const OutputTile& tile, int done) const {
    const T* matrix = tokens[tile.batch];
    if constexpr (C::kGatherB) {
      sources[0].start_copies(operands.b, matrix, this->slots, this->width, tile.column);
    } else if constexpr (C::kTransposeA) {
      auto& both = view_as<SwizzledTile<T, kTileK, C::kRows>>(operands.a);
      sources[0].start_copies(both, matrix, this->slots, this->height, tile.row);
    } else {
      UNROLL for (int half = 0; half < kWarpgroups; ++half) {
        sources[half].start_copies(operands.a[half], matrix, this->slots, this->size_k, done);
      }
    }
  }

  DEVICE void consume(Shared& shared, int warpgroup) const {
    auto release = [&](uint32 state) {
      if (lane_index() == 0) shared.pipeline.release(state);
    };
    const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
    Deferred epilogue{*this, shared.staging[warp], 16 * warp};
    for (uint32 state = 0, tile_state = 0;; ++tile_state) {
      const OutputTile tile = take_tile(shared, tile_state);
      const uint32 start = state, end = state + ceil_div(tile.k_length, kTileK);
      const bool has_rows = tile.rows > warpgroup * kWarpgroupRows;
      for (; !has_rows && state != end; ++state) {  // The other warpgroup gets the tensor cores to itself.
        shared.pipeline.wait_full(state);
        __syncwarp();
        release(state);
      }

      Accumulator acc{};
      if constexpr (C::kHasBias) this->load_bias(acc, tile);
      for (; state != end; ++state) {
        shared.pipeline.wait_full(state);
        start_step(acc, shared.operands[shared.pipeline.stage(state)], warpgroup);
        wgmma_wait<1>();
        if (state != start) release(state - 1);
        if constexpr (kDefers) {
          if (epilogue.is_pending()) epilogue.advance();
        }
      }
      if constexpr (kDefers) {
        while (epilogue.is_pending()) epilogue.advance();
      }
      finish_products<0>(acc);
      if (tile.rows == 0) return;
      if (has_rows && state != start) release(state - 1);
      if constexpr (kDefers) {
        epilogue.hold(acc, tile);
      } else {
        DirectEpilogue<C, Base>{*this, tile}.run(acc, 16 * warp);
      }
    }
  }

  static DEVICE void start_step(Accumulator& acc, const Operands& operands, int warpgroup) {
    pin(acc);
    wgmma_fence();
    UNROLL for (int k = 0; k < kTileK; k += 16) {
      const uint64 left =
          C::kTransposeA ? operands.a[warpgroup].descriptor(k, 0) : operands.a[warpgroup].descriptor(0, k);
      const uint64 right = C::kTransposeB ? operands.b.descriptor(0, k) : operands.b.descriptor(k, 0);
      wgmma<T, kColumns, C::kTransposeA, !C::kTransposeB>(acc.fragment[0][0].value.items, left, right, true);
    }
    wgmma_commit();
  }
};

template <typename C>
using HopperExpertsUp = HopperGemm<C, Activate<C>>;
template <typename C>
using HopperExpertsBackward = HopperGemm<C, ActivateBackward<C>>;

}  // namespace oajax
