// What a kernel compiled for the host asks of the executor, which runs each CUDA thread as a fiber.
#pragma once

struct Index3 {
  unsigned x;
};
extern Index3 threadIdx, blockIdx, gridDim;

namespace host {

constexpr int kLanes = 32;

// Ends the launch with an error.
[[noreturn]] void fail(const char* reason);

char* shared_memory();

// Waits until `threads` have arrived at barrier `id`; 0 threads is the whole block.
void barrier(int id, int threads, bool wait);

// Blocks still run one after another. So a cluster's blocks first run up to their one cluster_sync(), to learn what
// they send each other, and then again in full.
void store_in_block(int rank, int offset, unsigned long long bytes);
void cluster_sync();

// Polling: a thread sleeps until another has changed something, and then looks again.
void sleep();
void wake_sleepers();

// Waits for the warp. The last lane to arrive calls `combine` on all the lanes' records.
void meet_warp(void* record, void (*combine)(void* const* records));

// Poisons `to` now and fills it at finish_copies(), so that a read before the wait sees NaN.
void start_copy(void* to, const void* from, int bytes, int read);
void finish_copies();

}  // namespace host
