// How a producer warp feeds consumer warpgroups on Hopper.
#pragma once

#include "common/batched.cuh"
#include "common/hopper/warpgroup.cuh"

namespace oajax {

// Tells that one of kStages buffers is ready. The buffers are used in turn. A pipeline's state is the number of uses so
// far, which gives both the stage and the phase of its barrier.
template <int kStages>
struct Signals {
  Barrier barriers[kStages];

  DEVICE void initialize(int senders) {
    for (Barrier& barrier : barriers) barrier.initialize(senders);
  }
  DEVICE Barrier& operator[](int stage) { return barriers[stage]; }
  DEVICE void send(uint32 state) { barriers[state % kStages].arrive(); }
  DEVICE void wait(uint32 state) { barriers[state % kStages].wait(state / kStages % 2); }
};

// Buffers that one side fills and the other frees.
template <int kStages>
struct Pipeline {
  Signals<kStages> full, free;

  static DEVICE int stage(uint32 state) { return state % kStages; }

  DEVICE void initialize(int fillers, int readers) {
    full.initialize(fillers);
    free.initialize(readers);
  }
  DEVICE void wait_full(uint32 state) { full.wait(state); }
  DEVICE void wait_free(uint32 state) { free[stage(state)].wait(state / kStages % 2 ^ 1); }
  DEVICE void release(uint32 state) { free.send(state); }
};

// A block of consumer warpgroups and one that produces for them. With two consumers, the threads start with 168
// registers each, and the producers give the consumers all but kProducerRegisters of theirs. One has enough as it is.
template <int kProducerRegisters, int kWarpgroups = 2>
struct WarpSpecialized {
  static constexpr int kWarps = 4 * kWarpgroups;  // of consumers
  static constexpr int kConsumers = kWarps * kWarpSize;
  static constexpr int kThreads = kConsumers + kWarpgroupThreads;

  // One thread calls initialize(). The barriers are then ready for all threads, and for TMA.
  template <typename Initialize>
  static DEVICE void set_up_barriers(Initialize initialize) {
    if (threadIdx.x == 0) {
      initialize();
      fence_async_shared();
    }
    __syncthreads();
  }

  // Calls produce(warp) in the four producer warps, and consume(warpgroup) in the others. Both count from 0.
  template <typename Produce, typename Consume>
  static DEVICE void take_roles(Produce produce, Consume consume) {
    if (const int warpgroup = warpgroup_index(); warpgroup == kWarpgroups) {
      if constexpr (kWarpgroups > 1) give_up_registers<kProducerRegisters>();
      produce(warp_index() - kWarps);
    } else {
      if constexpr (kWarpgroups > 1) claim_registers<(3 * 168 - kProducerRegisters) / 2>();
      consume(warpgroup);
    }
  }
};

// Makes two warpgroups start their GEMMs in turn, so that one computes exponentials while the tensor cores
// work for the other. Left alone, they fall into step and wait together.
template <int kWarpgroups = 2>
struct PingPong {
  int warpgroup;

  DEVICE explicit PingPong(int warpgroup) : warpgroup(warpgroup) {
    if (warpgroup == 1) pass();
  }
  DEVICE void take() const {
    if (kWarpgroups > 1) named_barrier_sync(1 + warpgroup, 2 * kWarpgroupThreads);
  }
  DEVICE void pass() const {
    if (kWarpgroups > 1) named_barrier_arrive(2 - warpgroup, 2 * kWarpgroupThreads);
  }
  DEVICE void end() const {
    if (warpgroup == 0) take();
  }
};

// An array [batch, rows, heads, columns] for TMA, which copies a block of it, called a box, at a time.
struct TmaArray {
  const TensorMap* map;
  IndexMap batch;
  bool present = false;  // known at compile time

  DEVICE explicit operator bool() const { return present; }
};

// Which rows of a TmaArray to load. Those outside `valid` may hold anything, even NaN, and become 0.
struct RowBox {
  int batch, head, first;
  Span valid = {0, 1 << 30};
};

// Starts loading one box into a tile, from its `row` on. What lies outside the array is 0. One thread calls this.
template <typename Tile>
DEVICE void start_rows(Tile& tile, int row, const TmaArray& array, RowBox box, Barrier& landed, int column = 0) {
  UNROLL for (int atom = 0; atom < Tile::kAtoms; ++atom) {
    load_box(tile.atoms[atom][row], array.map, column + atom * kAtomColumns, box.head, box.first,
             array.batch(box.batch), landed);
  }
}

// Brings one box of kColumns into L2. One thread calls this.
template <int kColumns>
DEVICE void prefetch_rows(const TmaArray& array, RowBox box) {
  UNROLL for (int column = 0; column < kColumns; column += kAtomColumns) {
    prefetch_box(array.map, column, box.head, box.first, array.batch(box.batch));
  }
}

template <typename Tile>
DEVICE void start_tile(Tile& tile, const TmaArray& array, int batch, int head, int first, Barrier& landed,
                       int column = 0) {
  start_rows(tile, 0, array, {batch, head, first}, landed, column);
}

// Makes the rows of a tile outside `valid` 0, and then one arrival at `full`. A whole warp calls this.
template <typename Tile>
DEVICE void clear_and_publish(Tile& tile, Span valid, Barrier& full) {
  clear_rows(tile, {0, lesser(valid.first, Tile::kRows)});
  clear_rows(tile, {greater(valid.end, 0), Tile::kRows});
  fence_async_shared();
  __syncwarp();
  if (lane_index() == 0) full.arrive();
}

// Used by a whole warp.
struct TileLoader {
  Barrier& landed;  // its own, with one arrival
  bool has_padding;
  uint32 parity = 0;

  // Makes one arrival at `full`.
  template <typename Tile>
  DEVICE void load(Tile& tile, const TmaArray& array, RowBox box, Barrier& full) {
    // The hardware gives zeros only past the array's end, so a tile with padding is cleared before it is published.
    const bool must_clear = has_padding && (box.valid.first > box.first || box.valid.end < box.first + Tile::kRows);
    __syncwarp();
    if (lane_index() == 0) {
      Barrier& barrier = must_clear ? landed : full;
      barrier.arrive_expecting(sizeof(Tile));
      start_rows(tile, 0, array, box, barrier);
    }
    if (!must_clear) return;
    landed.wait(parity);
    parity ^= 1;
    clear_and_publish(tile, {box.valid.first - box.first, box.valid.end - box.first}, full);
  }
};

// The next unit of work, for a whole warp. Units are handed out in order, and only to blocks that are running.
DEVICE uint32 take_ticket(uint32* counter) {
  return __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(counter, 1u) : 0, 0);
}

}  // namespace oajax
