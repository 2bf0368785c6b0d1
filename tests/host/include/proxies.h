// Checks the hand-over of shared memory between ordinary accesses and the async proxy: TMA and wgmma.
//
// Each 16 bytes remember who stored to them last, and who read them last with ldmatrix. That thread must pass a
// proxy fence before the async proxy takes over. Accesses written as plain C++ are not seen.
#pragma once

namespace host {

// In place of the thread that must fence a store: any may, because a barrier announces it.
constexpr unsigned kAnyThread = 1024;

// These ignore addresses outside shared memory.
void note_store(const void* to, int bytes, unsigned thread);
void note_matrix_load(const void* row, unsigned thread);

void fence_async_shared();
void check_async_read(const void* from, int bytes);
void check_async_write(const void* to, int bytes);

void forget_accesses(int resident);

}  // namespace host
