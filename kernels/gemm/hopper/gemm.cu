// The GEMMs of ../scheduler.cuh on Hopper.
//
// Blocks are persistent (tile_queue.cuh). One thread loads their operands, running ahead into the next tile. Two more
// warps load a gathered operand. Each consumer warpgroup owns 64 rows, and writes one tile's results between the steps
// of the next.
//
// The two blocks of a cluster share b, unless one's tile lies past the group. Either may then write to a stage of the
// other, so they always free their stages together, and a block with less to do waits out its partner's steps.
#include "gemm/activation.cuh"
#include "gemm/direct_epilogue.cuh"
#include "gemm/hopper/deferred_epilogue.cuh"
#include "gemm/hopper/gather.cuh"
#include "gemm/hopper/tile_queue.cuh"
#include "gemm/logits.cuh"

namespace oajax {

template <typename C, typename Epilogue = Store<C>,
          typename LoadA = Select<C::kGatherA, GatheredOperand<C, StageOfA<C>>, TmaA<C>>,
          typename LoadB = Select<C::kGatherB, GatheredOperand<C, StageOfB<C>>, TmaB<C>>>
struct HopperGemm {
  using T = typename C::Math;
  using Block = WarpSpecialized<40, C::kRows / kWarpgroupRows, C::kCluster>;
  using Accumulator = WarpTile<16, C::kColumns>;
  using Deferred = DeferredEpilogue<C, Epilogue>;
  using Queue = TileQueue<C::kCluster>;
  static constexpr int kThreads = Block::kThreads;
  static constexpr bool kGathers = LoadA::kGathers || LoadB::kGathers;
  static_assert(C::kCluster == 1 || !kGathers);
  static constexpr bool kDefers = kSame<typename C::Out, T> && C::kWholeVectors;

  struct Stage {
    typename LoadA::Stage a;
    typename LoadB::Stage b;
  };

  struct Work {
    OutputTile tile;
    int steps;  // of the whole cluster; negative after the last tile

    DEVICE int own_steps() const { return tile.exists() ? ceil_div(tile.k_length, C::kTileK) : 0; }
  };

  struct Shared {
    Stage stages[C::kStages];
    typename Deferred::Staging staging[Block::kWarps];
    Work work[2];
    Pipeline<C::kStages> pipeline;
    Signals<C::kStages> gathered;
    Pipeline<2> work_pipeline;
    typename Queue::Shared queue;
  };

  TileScheduler<C> scheduler;
  LoadA a;
  LoadB b;
  Epilogue epilogue;
  TmaArray out;                    // the epilogue's result, if it has only one
  const int* only_size = nullptr;  // of its one group, where an empty one leaves nothing to write
  uint32* tickets = nullptr;
  uint32 cluster_tiles;

  DEVICE void run(Shared& shared) const {
    if (only_size && *only_size == 0) return;
    Block::set_up_barriers([&] {
      shared.pipeline.initialize(1 + kGathers, Block::kWarps * C::kCluster);
      if (kGathers) shared.gathered.initialize(kGatherThreads);
      shared.work_pipeline.initialize(1, Block::kConsumers + kGathers * (kGatherThreads + kWarpSize));
      if (C::kCluster > 1) shared.queue.pipeline.initialize(1, 1);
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

  DEVICE void produce(Shared& shared) const {
    uint32 state = 0, work_state = 0;
    auto announce = [&](const Work& work) {
      shared.work_pipeline.wait_free(work_state);
      shared.work[shared.work_pipeline.stage(work_state)] = work;
      shared.work_pipeline.full.send(work_state);
    };
    const int rank = blockIdx.x % C::kCluster;
    for (Queue queue{shared.queue, tickets}; queue.index < cluster_tiles; queue.advance()) {
      const Work own{scheduler.locate(queue.index, rank)};
      const Work partner = C::kCluster > 1 ? Work{scheduler.locate(queue.index, 1 - rank)} : Work{};
      queue.draw();
      const int own_steps = own.own_steps(), steps = greater(own_steps, partner.own_steps());
      if (!own.tile.exists() && steps == 0) continue;
      const bool shares_b = partner.tile.exists() && partner.tile.group == own.tile.group;
      if (elect_one()) {
        announce({own.tile, steps});
        for (int step = 0; step < steps; ++step) {
          const int index = shared.pipeline.stage(state + step);
          const LoadStep load{own.tile, step * C::kTileK, shares_b, shared.pipeline.full[index]};
          shared.pipeline.wait_free(state + step);
          const bool loads = C::kCluster == 1 || own_steps > 0;
          load.full.arrive_expecting(loads ? a.bytes(own.tile) + b.bytes(own.tile) : 0);
          if (loads) b.start(shared.stages[index].b, load);
          if (loads) a.start(shared.stages[index].a, load);
        }
      }
      state += steps;
      ++work_state;
    }
    if (elect_one()) announce({{}, -1});
  }

  static DEVICE Work take_work(Shared& shared, uint32 work_state) {
    shared.work_pipeline.wait_full(work_state);
    const auto [tile, steps] = shared.work[shared.work_pipeline.stage(work_state)];
    shared.work_pipeline.release(work_state);
    // Values that the compiler knows to be uniform stay out of the threads' own registers.
    auto uniform = [](int x) { return __shfl_sync(kAllLanes, x, 0); };
    return {{uniform(tile.batch), uniform(tile.group), uniform(tile.row), uniform(tile.column), uniform(tile.rows),
             uniform(tile.k_first), uniform(tile.k_length), C::kSplitsK ? uniform(tile.split) : 0},
            uniform(steps)};
  }

  template <typename Operand>
  static DEVICE void gather(Shared& shared, const Operand& operand, typename Operand::Stage Stage::* part) {
    uint32 state = 0;
    auto step = [&](auto start) {
      shared.pipeline.wait_free(state);
      start(shared.stages[shared.pipeline.stage(state)].*part);
      shared.gathered[shared.pipeline.stage(state++)].arrive_after_copies();
    };
    for (uint32 work_state = 0;; ++work_state) {
      const Work work = take_work(shared, work_state);
      if (work.steps < 0) return wait_copies();
      if (work.steps > 0) operand.for_each_step(work.tile, step);
    }
  }

  // The tensor cores see gathered rows only after a proxy fence. In any other warp, that would wait for other accesses.
  static DEVICE void publish_gathered(Shared& shared) {
    for (uint32 state = 0, work_state = 0;; ++work_state) {
      const int steps = take_work(shared, work_state).steps;
      if (steps < 0) return;
      for (const uint32 end = state + steps; state != end; ++state) {
        shared.gathered.wait(state);
        fence_async_shared();
        if (elect_one()) shared.pipeline.full.send(state);
      }
    }
  }

  DEVICE void consume(Shared& shared, int warpgroup) const {
    auto release = [&](uint32 state) {
      Barrier& free = shared.pipeline.free[shared.pipeline.stage(state)];
      if (lane_index() < C::kCluster) C::kCluster > 1 ? free.arrive_in_block(lane_index()) : free.arrive();
    };
    const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
    Deferred deferred{epilogue, out, shared.staging[warp], 16 * warp};
    for (uint32 state = 0, work_state = 0;; ++work_state) {
      const auto [tile, steps] = take_work(shared, work_state);
      const uint32 start = state, end = state + greater(steps, 0);
      const bool multiplies = tile.rows > warpgroup * kWarpgroupRows && tile.k_length > 0;
      for (; !multiplies && state != end; ++state) {  // The other warpgroup gets the tensor cores to itself.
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
      if (steps < 0) return wait_bulk_read();
      if (multiplies) release(state - 1);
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
