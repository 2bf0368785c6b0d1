// kernels/common/hopper/ptx.cuh for the host. Every asynchronous effect takes place at its wait.
#pragma once

#include "common/ptx.cuh"
#include "hopper.h"

namespace oajax {

struct Barrier : host::SharedBarrier {
  void arrive_after_copies() {
    host::finish_copies(host::kAnyThread);
    arrive();
  }
};

inline void named_barrier_sync(int id, int threads) { host::barrier(id, threads, true); }
inline void named_barrier_arrive(int id, int threads) { host::barrier(id, threads, false); }
inline bool elect_one() {
  __syncwarp();
  return threadIdx.x % kWarpSize == 0;
}
inline void announce_block() {}
inline void await_blocks() {}
inline void store_in_block(int block, void* shared, const Words<8>& words) {
  view_as<Words<8>>(host::shared_memory_of(block) + shared_offset(shared)) = words;
}
inline void send_to_block(int block, float* shared, float value, Barrier& landed) {
  host::let_any_block_run();
  view_as<float>(host::shared_memory_of(block) + shared_offset(shared)) = value;
  view_as<Barrier>(host::shared_memory_of(block) + shared_offset(&landed)).count_bytes(sizeof value);
}
using host::cluster_sync;

using host::fence_async_shared;
inline void fence_async_global() {}

template <int kRegisters>
void give_up_registers() {}
template <int kRegisters>
void claim_registers() {}

inline void load_box(void* shared, const TensorMap* map, int c0, int c1, int c2, int c3, Barrier& barrier) {
  host::start_box({static_cast<char*>(shared), map, {c0, c1, c2, c3}, &barrier});
}

inline void prefetch_box(const TensorMap*, int, int, int, int) {}

inline void store_box(const TensorMap* map, int c0, int c1, int c2, int c3, const void* shared) {
  host::store_box({&view_as<char>(shared), map, {c0, c1, c2, c3}});
}

using host::store_bulk, host::wait_bulk_read, host::wait_bulk_written;

inline void store_or_add_pairs(bf16* global, const uint32 (&pairs)[4], bool add) {
  uint32* words = view_as<Words<16>>(global).word;
  for (int i = 0; i < 4; ++i) words[i] = add ? fma_pairs(words[i], 0x3f803f80, pairs[i]) : pairs[i];
}

inline void start_adding_pair(float* global, float first, float second, bool wanted) {
  if (!wanted) return;
  global[0] += first;
  global[1] += second;
}

inline void store_matrices(void* row, const uint32 (&m)[4]) {
  host::MatrixStore store{row, m};
  host::meet_warp(&store, host::store_matrices);
}

inline void wgmma_fence() { host::begin_products(); }
inline void wgmma_commit() { host::commit_products(); }
template <int kPending>
void wgmma_wait() {
  host::finish_products(kPending);
}
inline void pin(float&) {}
inline void pin(uint32&) {}

template <typename T, int kColumns, bool kTransposeA, bool kTransposeB>
void wgmma(float* c, uint64 a, uint64 b, bool accumulate) {
  host::start_product({kFormat<T>, kColumns, c, nullptr, a, b, kTransposeA, kTransposeB, accumulate});
}

template <typename T, int kColumns, bool kTransposeB>
void wgmma(float* c, const uint32 (&a)[4], uint64 b, bool accumulate) {
  host::start_product({kFormat<T>, kColumns, c, a, 0, b, false, kTransposeB, accumulate});
}

}  // namespace oajax
