#pragma once

namespace host {

using Entry = void (*)(void** arguments);

// Few, so that a persistent block gets several tiles even on a small problem. Each runs one block at a time.
constexpr unsigned kSms = 3;

// Of the order in which blocks run. Each launch continues the sequence, so no two have the same order.
void Seed(unsigned seed);

// Throws if the kernel faults or deadlocks. Not reentrant.
void RunGrid(Entry entry, void** arguments, unsigned blocks, unsigned cluster_size, int threads, int shared_bytes);

}  // namespace host
