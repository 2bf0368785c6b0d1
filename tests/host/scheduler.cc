// Runs a block's threads as fibers on one core.
//
// A warp runs for as long as it can before the next one starts, and blocks alternate between rising and
// falling order. Warps thus drift as far apart as the barriers allow, and a missing one gives a wrong result.
#undef _FORTIFY_SOURCE  // It refuses a longjmp to another stack.
#include "scheduler.h"

#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "fibers.h"
#include "guarded.h"
#include "hopper.h"

Index3 threadIdx, blockIdx, gridDim;

namespace host {
namespace {

constexpr int kMaxThreads = 1024, kBarriers = 16, kStackBytes = 1 << 18;

struct Copy {
  void* to;
  const void* from;
  int bytes, read;
};

struct Fiber {
  jmp_buf start, resume;
  bool started;
  std::vector<Copy> copies;
};

struct Warp {
  uint32_t ready, arrived, asleep;  // a bit per lane
  void* records[kLanes];
  void (*combine)(void* const*);
};

struct Barrier {
  int arrived;
  uint32_t waiting[kMaxThreads / kLanes];
};

Fiber fibers[kMaxThreads];

struct Block {
  Entry entry;
  void** arguments;
  char* shared;
  int threads, running;
  Warp warps[kMaxThreads / kLanes];
  Barrier barriers[kBarriers];
} block;

struct Cluster {
  struct Message {
    unsigned rank;
    int offset;
    unsigned long long bytes;
  };
  unsigned size;
  bool rehearsing;
  std::vector<Message> messages;
} cluster;

jmp_buf launcher;
const char* failure;

[[noreturn]] void RunNextFiber() {
  const int warps = block.threads / kLanes, step = blockIdx.x % 2 ? warps - 1 : 1;
  for (int tried = 0, warp = threadIdx.x / kLanes; tried < warps; ++tried, warp = (warp + step) % warps) {
    if (uint32_t& ready = block.warps[warp].ready) {
      const int lane = __builtin_ctz(ready);
      ready &= ready - 1;
      Fiber& next = fibers[threadIdx.x = warp * kLanes + lane];
      _longjmp(next.started ? next.resume : next.start, 1);
    }
  }
  if (block.running) fail("deadlock: threads wait at a barrier that the others never reach");
  _longjmp(launcher, 1);
}

// _setjmp and _longjmp switch stacks without the system call that swapcontext makes.
void Suspend() {
  if (!_setjmp(fibers[threadIdx.x].resume)) RunNextFiber();
}

void FiberMain(int index) {
  if (!_setjmp(fibers[index].start)) _longjmp(launcher, 1);
  fibers[threadIdx.x].started = true;
  block.entry(block.arguments);
  if (!fibers[threadIdx.x].copies.empty()) fail("a thread ended with copies in flight");
  --block.running;
  RunNextFiber();
}

void CreateFiber(int index) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {new char[kStackBytes], 0, kStackBytes};
  makecontext(&context, reinterpret_cast<void (*)()>(FiberMain), 1, index);
  if (!_setjmp(launcher)) setcontext(&context);
}

void RunBlock(Entry entry, void** arguments, int threads, char* shared) {
  block = {entry, arguments, shared, threads, threads};
  for (int thread = 0; thread < threads; ++thread) {
    fibers[thread].started = false;
    fibers[thread].copies.clear();
    block.warps[thread / kLanes].ready = ~0u;
  }
  threadIdx.x = blockIdx.x % 2 ? threads - 1 : 0;
  if (!_setjmp(launcher)) RunNextFiber();
}

class FaultTrap {
 public:
  FaultTrap() {
    struct sigaction action{};
    action.sa_handler = [](int) { fail("access out of bounds, or a store to an operand"); };
    action.sa_flags = SA_NODEFER;  // The handler never returns, so it must not leave the signal blocked.
    sigaction(SIGSEGV, &action, &previous_);
  }
  ~FaultTrap() { sigaction(SIGSEGV, &previous_, nullptr); }

 private:
  struct sigaction previous_;
};

}  // namespace

void RunGrid(Entry entry, void** arguments, unsigned blocks, unsigned cluster_size, int threads, int shared_bytes) {
  if (blocks % cluster_size || cluster_size > 16) throw std::runtime_error("a grid must be whole clusters of up to 16");
  if (threads % kLanes || threads > kMaxThreads) throw std::runtime_error("a block must be 1 to 32 whole warps");
  for (static int created = 0; created < threads; ++created) CreateFiber(created);
  GuardedMemory shared(shared_bytes, 1024);
  FaultTrap trap;
  failure = nullptr;
  gridDim.x = blocks;
  auto run = [&](unsigned index) {
    blockIdx.x = index;
    shared.Poison();
    RunBlock(entry, arguments, threads, shared.data());
    if (drop_asynchronous_work() && !failure) failure = "a block ended with asynchronous work in flight";
    if (failure) {
      throw std::runtime_error(std::string(failure) + " (block " + std::to_string(blockIdx.x) + ", thread " +
                               std::to_string(threadIdx.x) + ")");
    }
  };
  for (unsigned first = 0; first < blocks; first += cluster_size) {
    cluster = {cluster_size, true};
    for (unsigned rank = 0; cluster_size > 1 && rank < cluster_size; ++rank) run(first + rank);
    cluster.rehearsing = false;
    for (unsigned rank = 0; rank < cluster_size; ++rank) run(first + rank);
  }
  shared.CheckSlack();
}

void fail(const char* reason) {
  failure = reason;
  _longjmp(launcher, 1);
}

char* shared_memory() { return block.shared; }

void barrier(int id, int threads, bool wait) {
  Barrier& barrier = block.barriers[id];
  if (wait) barrier.waiting[threadIdx.x / kLanes] |= 1u << threadIdx.x % kLanes;
  if (++barrier.arrived == (threads ? threads : block.threads)) {
    for (int warp = 0; warp < block.threads / kLanes; ++warp) block.warps[warp].ready |= barrier.waiting[warp];
    barrier = {};
  }
  if (wait) Suspend();
}

void store_in_block(int rank, int offset, unsigned long long bytes) {
  if (unsigned(rank) >= cluster.size) fail("a store to a block outside the cluster");
  if (cluster.rehearsing) cluster.messages.push_back({unsigned(rank), offset, bytes});
}

void cluster_sync() {
  barrier(0, 0, true);
  if (cluster.rehearsing) _longjmp(launcher, 1);
  for (const Cluster::Message& message : cluster.messages) {
    if (message.rank == blockIdx.x % cluster.size) std::memcpy(block.shared + message.offset, &message.bytes, 8);
  }
}

void sleep() {
  block.warps[threadIdx.x / kLanes].asleep |= 1u << threadIdx.x % kLanes;
  Suspend();
}

void wake_sleepers() {
  for (Warp& warp : block.warps) warp.ready |= std::exchange(warp.asleep, 0);
}

void meet_warp(void* record, void (*combine)(void* const*)) {
  Warp& warp = block.warps[threadIdx.x / kLanes];
  const int lane = threadIdx.x % kLanes;
  if (warp.arrived && warp.combine != combine) fail("the lanes of a warp run different collectives");
  warp.records[lane] = record;
  warp.combine = combine;
  if (~(warp.arrived |= 1u << lane)) return Suspend();
  combine(warp.records);
  warp.arrived = 0;
  warp.ready |= ~(1u << lane);
}

void start_copy(void* to, const void* from, int bytes, int read) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(read ? from : nullptr)) % bytes) {
    fail("misaligned asynchronous copy");
  }
  std::memset(to, 0xff, bytes);
  fibers[threadIdx.x].copies.push_back({to, from, bytes, read});
}

void finish_copies() {
  for (const Copy& copy : fibers[threadIdx.x].copies) {
    std::memset(copy.to, 0, copy.bytes);
    if (copy.read) std::memcpy(copy.to, copy.from, copy.read);
  }
  fibers[threadIdx.x].copies.clear();
}

}  // namespace host
