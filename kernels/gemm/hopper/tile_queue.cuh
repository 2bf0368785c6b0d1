// Hands a persistent cluster its tiles: by ticket, or without a counter in turn. The producer warps use it.
#pragma once

#include "common/hopper/pipeline.cuh"

namespace oajax {

template <int kCluster>
struct TileQueue {
  static_assert(kCluster <= 2);

  // The first block draws the tickets, and sends them to the second.
  struct Shared {
    Pipeline<2> pipeline;
    float tickets[2];
  };

  Shared& shared;
  uint32* counter;
  uint32 index = blockIdx.x / kCluster;
  uint32 drawn = 0, state = 0;

  // Long before `advance`, so that nothing waits for the counter.
  DEVICE void draw() {
    const bool draws = counter && lane_index() == 0 && blockIdx.x % kCluster == 0;
    drawn = gridDim.x / kCluster + (draws ? atomicAdd(counter, 1u) : index);
  }

  DEVICE void advance() {
    if (kCluster > 1 && lane_index() == 0) pass_on();
    index = __shfl_sync(kAllLanes, drawn, 0);
    ++state;
  }

 private:
  DEVICE void pass_on() {
    Pipeline<2>& pipeline = shared.pipeline;
    const int stage = pipeline.stage(state);
    if (blockIdx.x % kCluster == 0) {
      pipeline.wait_free(state);
      send_to_block(1, &shared.tickets[stage], __uint_as_float(drawn), pipeline.full[stage]);
    } else {
      pipeline.full[stage].arrive_expecting(sizeof(float));
      pipeline.wait_full(state);
      drawn = __float_as_uint(shared.tickets[stage]);
      pipeline.free[stage].arrive_in_block(0);
    }
  }
};

}  // namespace oajax
