#pragma once

namespace host {

using Entry = void (*)(void** arguments);

// Runs the blocks one after another, and throws if the kernel faults or deadlocks. Not reentrant.
void RunGrid(Entry entry, void** arguments, unsigned blocks, unsigned cluster_size, int threads, int shared_bytes);

}  // namespace host
