// The GEMMs of ../scheduler.cuh on Hopper.
//
// Blocks are persistent, and take tiles by ticket, or in turn if they are few and equal. One thread loads their
// operands, running ahead into the next tile. Two more warps load a gathered operand. Each consumer warpgroup owns 64
// rows, and writes one tile's results between the steps of the next.
#include "gemm/activation.cuh"
#include "gemm/direct_epilogue.cuh"
#include "gemm/hopper/deferred_epilogue.cuh"
#include "gemm/hopper/gather.cuh"
#include "gemm/logits.cuh"

namespace oajax {

template <typename C, typename Epilogue = Store<C>,
          typename LoadA = Select<C::kGatherA, GatheredOperand<C, StageOfA<C>>, TmaA<C>>,
          typename LoadB = Select<C::kGatherB, GatheredOperand<C, StageOfB<C>>, TmaB<C>>>
struct HopperGemm {
  using T = typename C::Math;
  using Block = WarpSpecialized<40, C::kRows / kWarpgroupRows>;
  using Accumulator = WarpTile<16, C::kColumns>;
  using Deferred = DeferredEpilogue<C, Epilogue>;
  static constexpr int kThreads = Block::kThreads;
  static constexpr bool kGathers = LoadA::kGathers || LoadB::kGathers;
  static constexpr bool kDefers = kSame<typename C::Out, T> && C::kWholeVectors && C::kColumns >= kAtomColumns;

  struct Stage {
    typename LoadA::Stage a;
    typename LoadB::Stage b;
  };

  struct Shared {
    Stage stages[C::kStages];
    typename Deferred::Staging staging[Block::kWarps];
    OutputTile tiles[2];
    Pipeline<C::kStages> pipeline;
    Signals<C::kStages> gathered;
    Pipeline<2> tile_pipeline;
  };

  TileScheduler<C> scheduler;
  LoadA a;
  LoadB b;
  Epilogue epilogue;
  TmaArray out;                    // the epilogue's result, if it has only one
  const int* only_size = nullptr;  // of its one group, where an empty one leaves nothing to write
  uint32* tickets = nullptr;
  uint32 tiles;

  DEVICE void run(Shared& shared) const {
    if (only_size && *only_size == 0) return;
    Block::set_up_barriers([&] {
      shared.pipeline.initialize(1 + kGathers, Block::kWarps);
      if (kGathers) shared.gathered.initialize(kGatherThreads);
      shared.tile_pipeline.initialize(1, Block::kConsumers + kGathers * (kGatherThreads + kWarpSize));
    });
    auto producer = [&](int warp) INLINED {
      if (warp == 0) produce(shared);
      if constexpr (kGathers) {
        if (warp == 1) publish_gathered(shared);
        if constexpr (LoadA::kGathers) {
          if (warp >= 2) gather(shared, a, &Stage::a);
        } else {
          if (warp >= 2) gather(shared, b, &Stage::b);
        }
      }
    };
    Block::take_roles(producer, [&](int warpgroup) INLINED { consume(shared, warpgroup); });
  }

  static DEVICE int steps_of(const OutputTile& tile) { return ceil_div(tile.k_length, C::kTileK); }

  DEVICE void produce(Shared& shared) const {
    uint32 state = 0, tile_state = 0;
    auto announce = [&](const OutputTile& tile) {
      shared.tile_pipeline.wait_free(tile_state);
      shared.tiles[shared.tile_pipeline.stage(tile_state)] = tile;
      shared.tile_pipeline.full.send(tile_state);
    };
    for (uint32 ticket = blockIdx.x; ticket < tiles; ticket = __shfl_sync(kAllLanes, ticket, 0)) {
      const OutputTile tile = scheduler.locate(ticket);
      ticket = gridDim.x + (tickets && lane_index() == 0 ? atomicAdd(tickets, 1u) : ticket);
      if (!tile.exists()) continue;
      if (elect_one()) {
        announce(tile);
        for (uint32 done = 0, next = state; done < tile.k_length; done += C::kTileK, ++next) {
          Stage& stage = shared.stages[shared.pipeline.stage(next)];
          Barrier& full = shared.pipeline.full[shared.pipeline.stage(next)];
          shared.pipeline.wait_free(next);
          full.arrive_expecting(a.bytes(tile) + b.bytes(tile));
          a.start(stage.a, tile, done, full);
          b.start(stage.b, tile, done, full);
        }
      }
      state += steps_of(tile);
      ++tile_state;
    }
    if (elect_one()) announce({});
  }

  static DEVICE OutputTile take_tile(Shared& shared, uint32 tile_state) {
    shared.tile_pipeline.wait_full(tile_state);
    const OutputTile mine = shared.tiles[shared.tile_pipeline.stage(tile_state)];
    shared.tile_pipeline.release(tile_state);
    // Values that the compiler knows to be uniform stay out of the threads' own registers.
    auto uniform = [](int x) { return __shfl_sync(kAllLanes, x, 0); };
    return {uniform(mine.batch), uniform(mine.group),   uniform(mine.row),      uniform(mine.column),
            uniform(mine.rows),  uniform(mine.k_first), uniform(mine.k_length), C::kSplitsK ? uniform(mine.split) : 0};
  }

  template <typename Operand>
  static DEVICE void gather(Shared& shared, const Operand& operand, typename Operand::Stage Stage::* part) {
    uint32 state = 0;
    auto step = [&](auto start) {
      shared.pipeline.wait_free(state);
      start(shared.stages[shared.pipeline.stage(state)].*part);
      shared.gathered[shared.pipeline.stage(state++)].arrive_after_copies();
    };
    for (uint32 tile_state = 0;; ++tile_state) {
      const OutputTile tile = take_tile(shared, tile_state);
      if (!tile.exists()) return wait_copies();
      if (tile.k_length > 0) operand.for_each_step(tile, step);
    }
  }

  // The tensor cores see gathered rows only after a proxy fence. In any other warp, that would wait for other accesses.
  static DEVICE void publish_gathered(Shared& shared) {
    for (uint32 state = 0, tile_state = 0;; ++tile_state) {
      const OutputTile tile = take_tile(shared, tile_state);
      if (!tile.exists()) return;
      for (const uint32 end = state + steps_of(tile); state != end; ++state) {
        shared.gathered.wait(state);
        fence_async_shared();
        if (elect_one()) shared.pipeline.full.send(state);
      }
    }
  }

  DEVICE void consume(Shared& shared, int warpgroup) const {
    auto release = [&](uint32 state) {
      if (lane_index() == 0) shared.pipeline.release(state);
    };
    const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
    Deferred deferred{epilogue, out, shared.staging[warp], 16 * warp};
    for (uint32 state = 0, tile_state = 0;; ++tile_state) {
      const OutputTile tile = take_tile(shared, tile_state);
      const uint32 start = state, end = state + steps_of(tile);
      const bool has_rows = tile.rows > warpgroup * kWarpgroupRows;
      for (; !has_rows && state != end; ++state) {  // The other warpgroup gets the tensor cores to itself.
        shared.pipeline.wait_full(state);
        __syncwarp();
        release(state);
      }

      Accumulator acc{};
      if constexpr (C::kHasBias) epilogue.load_bias(acc, tile);
      for (; state != end; ++state) {
        shared.pipeline.wait_full(state);
        start_step(acc, shared.stages[shared.pipeline.stage(state)], warpgroup);
        wgmma_wait<1>();
        if (state != start) release(state - 1);
        if constexpr (kDefers) {
          if (deferred.is_pending()) deferred.advance();
        }
      }
      if constexpr (kDefers) {
        while (deferred.is_pending()) deferred.advance();
      }
      finish_products<0>(acc);
      if (!tile.exists()) return wait_bulk_read();
      if (has_rows && state != start) release(state - 1);
      if constexpr (kDefers) {
        deferred.hold(acc, tile);
      } else {
        DirectEpilogue<C, Epilogue>{epilogue, tile}.run(acc, 16 * warp);
      }
    }
  }

  static DEVICE void start_step(Accumulator& acc, const Stage& stage, int warpgroup) {
    pin(acc);
    wgmma_fence();
    UNROLL for (int k = 0; k < C::kTileK; k += 16) {
      const uint64 left = C::kTransposeA ? stage.a[warpgroup].descriptor(k, 0) : stage.a[warpgroup].descriptor(0, k);
      const uint64 right = C::kTransposeB ? stage.b.descriptor(0, k) : stage.b.descriptor(k, 0);
      wgmma<T, C::kColumns, C::kTransposeA, !C::kTransposeB>(acc.fragment[0][0].value.items, left, right, true);
    }
    wgmma_commit();
  }
};

template <typename C>
using HopperExpertsUp = HopperGemm<C, Activate<C>>;
template <typename C>
using HopperExpertsBackward = HopperGemm<C, ActivateBackward<C>>;
template <typename C>
using HopperLogits = HopperGemm<C, MeasureLogits<C>>;
template <typename C>
using HopperAccumulate = HopperGemm<C, Accumulate<C>>;

}  // namespace oajax
