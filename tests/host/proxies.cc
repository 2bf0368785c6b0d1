#include "proxies.h"

#include <cstddef>
#include <cstdint>

#include "fibers.h"

namespace host {
namespace {

static_assert(kAnyThread >= kMaxThreads);
constexpr size_t kChunkBytes = 16, kChunks = (228 << 10) / kChunkBytes;

struct Access {
  unsigned thread;
  uint64_t time;
};

struct Accesses {
  Access stores[kChunks], loads[kChunks];
  uint64_t fences[kAnyThread + 1], start;

  bool is_unfenced(Access access) const { return access.time > start && access.time > fences[access.thread]; }
} by_resident[kMaxResidents];

uint64_t now = 0;

template <typename Visit>
void for_each_chunk(const void* first, int bytes, Visit visit) {
  const size_t offset = static_cast<const char*>(first) - shared_memory();
  if (offset >= kChunks * kChunkBytes) return;
  Accesses& accesses = by_resident[resident_index()];
  for (size_t chunk = offset / kChunkBytes; chunk * kChunkBytes < offset + bytes && chunk < kChunks; ++chunk) {
    visit(accesses, chunk);
  }
}

}  // namespace

void note_store(const void* to, int bytes, unsigned thread) {
  for_each_chunk(to, bytes, [&](Accesses& accesses, size_t chunk) { accesses.stores[chunk] = {thread, ++now}; });
}

void note_matrix_load(const void* row, unsigned thread) {
  for_each_chunk(row, 16, [&](Accesses& accesses, size_t chunk) { accesses.loads[chunk] = {thread, ++now}; });
}

void fence_async_shared() {
  uint64_t* fences = by_resident[resident_index()].fences;
  fences[threadIdx.x] = fences[kAnyThread] = ++now;
}

void check_async_read(const void* from, int bytes) {
  for_each_chunk(from, bytes, [](const Accesses& accesses, size_t chunk) {
    if (accesses.is_unfenced(accesses.stores[chunk])) fail("no proxy fence between a store and an asynchronous access");
  });
}

void check_async_write(const void* to, int bytes) {
  check_async_read(to, bytes);
  for_each_chunk(to, bytes, [](const Accesses& accesses, size_t chunk) {
    if (accesses.is_unfenced(accesses.loads[chunk])) fail("no proxy fence between ldmatrix and an asynchronous write");
  });
}

void forget_accesses(int resident) { by_resident[resident].start = ++now; }

}  // namespace host
