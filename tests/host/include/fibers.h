// What a kernel compiled for the host asks of the executor, which runs each CUDA thread as a fiber.
#pragma once

struct Index3 {
  unsigned x;
};
extern Index3 threadIdx, blockIdx, gridDim;

namespace host {

constexpr int kLanes = 32, kMaxThreads = 1024, kMaxResidents = 16;

// Ends the launch with an error.
[[noreturn]] void fail(const char* reason);

// Of the running block, among those that are resident.
int resident_index();
char* shared_memory();

// Waits until `threads` have arrived at barrier `id`; 0 threads is the whole block.
void barrier(int id, int threads, bool wait);

int rank_in_cluster();
char* shared_memory_of(int rank_in_cluster);
void cluster_sync();

// Polling: a thread sleeps until another has changed something, and then looks again.
void sleep();
void wake_sleepers();
void wake_all_blocks();

// Returns when no other warp of the block can go on.
void let_other_warps_run();
// Hands over to a random block. It comes before each access through which blocks can see each other.
void let_any_block_run();

// Waits for the warp. The last lane to arrive calls `combine` on all the lanes' records.
void meet_warp(void* record, void (*combine)(void* const* records));

// Poisons `to` now and fills it at finish_copies(), so that a read before the wait sees NaN.
void start_copy(void* to, const void* from, int bytes, int read);
// It finishes only those that at least this many commits have followed.
void finish_copies(unsigned fencer, int commits = 0);
void commit_copies();

}  // namespace host
