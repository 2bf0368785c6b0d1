// Runs the threads of a few resident blocks as fibers on one core.
//
// A warp runs for as long as it can before the next one starts, and blocks alternate between rising and
// falling order. Warps thus drift as far apart as the barriers allow, and a missing one gives a wrong result.
// Blocks take over from each other in a seeded order, so a sum whose order nothing enforces changes its bits.
#undef _FORTIFY_SOURCE  // It refuses a longjmp to another stack.
#include "scheduler.h"

#include <setjmp.h>
#include <signal.h>
#include <ucontext.h>

#include <cstdint>
#include <deque>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "fibers.h"
#include "guarded.h"
#include "hopper.h"
#include "proxies.h"

Index3 threadIdx, blockIdx, gridDim;

namespace host {
namespace {

constexpr int kBarriers = 16, kStackBytes = 1 << 18;

struct Copy {
  void* to;
  const void* from;
  int bytes, read, commits = 0;
};

struct Fiber {
  jmp_buf start, resume;
  bool started;
  std::vector<Copy> copies;
};

struct Warp {
  uint32_t ready, arrived, asleep, deferred, in_cluster_sync;  // a bit per lane
  void* records[kLanes];
  void (*combine)(void* const*);
};

struct Barrier {
  int arrived;
  uint32_t waiting[kMaxThreads / kLanes];
};

struct Block {
  unsigned index, thread;  // the thread that ran last
  char* shared;
  int running;
  Warp warps[kMaxThreads / kLanes];
  Barrier barriers[kBarriers];
};

struct Grid {
  Entry entry;
  void** arguments;
  int threads, residents;
  unsigned cluster_size, in_cluster_sync;
} grid;

Block blocks[kMaxResidents];
Fiber fibers[kMaxResidents][kMaxThreads];
int created[kMaxResidents];
Block* block;
std::mt19937 order;
jmp_buf launcher;
const char* failure;

Fiber& this_fiber() { return fibers[resident_index()][threadIdx.x]; }
Warp& this_warp() { return block->warps[threadIdx.x / kLanes]; }
uint32_t this_lane() { return 1u << threadIdx.x % kLanes; }

// Returns only if no thread of the current block can run.
void TryNextFiber() {
  const int warps = grid.threads / kLanes, step = blockIdx.x % 2 ? warps - 1 : 1;
  for (int tried = 0, index = threadIdx.x / kLanes; tried < 2 * warps; ++tried, index = (index + step) % warps) {
    Warp& warp = block->warps[index];
    // A second round, which starts after the warp that ran last, takes those that let the others go first.
    if (tried > warps) warp.ready = std::exchange(warp.deferred, 0);
    if (!warp.ready) continue;
    threadIdx.x = index * kLanes + __builtin_ctz(warp.ready);
    warp.ready &= warp.ready - 1;
    _longjmp(this_fiber().started ? this_fiber().resume : this_fiber().start, 1);
  }
  if (Warp& last = this_warp(); last.deferred) {
    last.ready = std::exchange(last.deferred, 0);
    TryNextFiber();
  }
}

void Enter(Block& other) {
  block = &other;
  blockIdx.x = other.index;
  threadIdx.x = other.thread;
}

[[noreturn]] void RunAnyBlock() {
  const int first = order() % grid.residents;
  for (int tried = 0; tried < grid.residents; ++tried) {
    Block& other = blocks[(first + tried) % grid.residents];
    if (!other.running) continue;
    Enter(other);
    TryNextFiber();
  }
  fail("deadlock: threads wait at a barrier that the others never reach");
}

[[noreturn]] void RunNextFiber() {
  TryNextFiber();
  block->thread = threadIdx.x;
  RunAnyBlock();
}

// _setjmp and _longjmp switch stacks without the system call that swapcontext makes.
void Suspend() {
  if (!_setjmp(this_fiber().resume)) RunNextFiber();
}

void FiberMain(int resident, int thread) {
  if (!_setjmp(fibers[resident][thread].start)) _longjmp(launcher, 1);
  this_fiber().started = true;
  grid.entry(grid.arguments);
  if (!this_fiber().copies.empty()) fail("a thread ended with copies in flight");
  if (--block->running) RunNextFiber();
  if (drop_asynchronous_work(resident_index())) fail("a block ended with asynchronous work in flight");
  _longjmp(launcher, 1);
}

void CreateFiber(int resident) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {new char[kStackBytes], 0, kStackBytes};
  makecontext(&context, reinterpret_cast<void (*)()>(FiberMain), 2, resident, created[resident]++);
  if (!_setjmp(launcher)) setcontext(&context);
}

void StartBlock(int resident, unsigned index, GuardedMemory& shared) {
  while (created[resident] < grid.threads) CreateFiber(resident);
  shared.Poison();
  drop_asynchronous_work(resident);
  forget_accesses(resident);
  blocks[resident] = {index, index % 2 ? grid.threads - 1u : 0, shared.data(), grid.threads};
  for (int thread = 0; thread < grid.threads; ++thread) {
    fibers[resident][thread].started = false;
    fibers[resident][thread].copies.clear();
    blocks[resident].warps[thread / kLanes].ready = ~0u;
  }
}

void RunUntilABlockEnds() {
  if (!_setjmp(launcher)) RunAnyBlock();
  if (!failure) return;
  throw std::runtime_error(std::string(failure) + " (block " + std::to_string(blockIdx.x) + ", thread " +
                           std::to_string(threadIdx.x) + ")");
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

void Seed(unsigned seed) { order.seed(seed); }

void RunGrid(Entry entry, void** arguments, unsigned count, unsigned cluster_size, int threads, int shared_bytes) {
  if (count % cluster_size || cluster_size > kMaxResidents) {
    throw std::runtime_error("a grid must be whole clusters of up to 16");
  }
  if (threads % kLanes || threads > kMaxThreads) throw std::runtime_error("a block must be 1 to 32 whole warps");
  grid = {entry, arguments, threads, int(cluster_size > 1 ? cluster_size : std::min(count, kSms)), cluster_size};
  std::deque<GuardedMemory> shared;
  for (int resident = 0; resident < grid.residents; ++resident) {
    shared.emplace_back(shared_bytes, 1024);
    blocks[resident].running = 0;
  }
  FaultTrap trap;
  failure = nullptr;
  gridDim.x = count;
  for (unsigned started = 0, ended = 0; ended < count; ++ended) {
    const bool has_room = cluster_size == 1 || started == ended;
    for (int resident = 0; has_room && resident < grid.residents && started < count; ++resident) {
      if (!blocks[resident].running) StartBlock(resident, started++, shared[resident]);
    }
    RunUntilABlockEnds();
  }
  for (const GuardedMemory& memory : shared) memory.CheckSlack();
}

void fail(const char* reason) {
  failure = reason;
  _longjmp(launcher, 1);
}

int resident_index() { return block - blocks; }
char* shared_memory() { return block->shared; }

void barrier(int id, int threads, bool wait) {
  Barrier& barrier = block->barriers[id];
  if (wait) barrier.waiting[threadIdx.x / kLanes] |= this_lane();
  if (++barrier.arrived == (threads ? threads : grid.threads)) {
    for (int warp = 0; warp < grid.threads / kLanes; ++warp) block->warps[warp].ready |= barrier.waiting[warp];
    barrier = {};
  }
  if (wait) Suspend();
}

int rank_in_cluster() { return blockIdx.x % grid.cluster_size; }

char* shared_memory_of(int rank) {
  if (unsigned(rank) >= grid.cluster_size) fail("a store to a block outside the cluster");
  if (!blocks[rank].running) fail("a store to a block that has ended");
  return blocks[rank].shared;
}

void cluster_sync() {
  this_warp().in_cluster_sync |= this_lane();
  if (++grid.in_cluster_sync == grid.cluster_size * grid.threads) {
    grid.in_cluster_sync = 0;
    for (unsigned rank = 0; rank < grid.cluster_size; ++rank) {
      for (Warp& warp : blocks[rank].warps) warp.ready |= std::exchange(warp.in_cluster_sync, 0);
    }
  }
  Suspend();
}

void sleep() {
  this_warp().asleep |= this_lane();
  Suspend();
}

void wake_sleepers() {
  for (Warp& warp : block->warps) warp.ready |= std::exchange(warp.asleep, 0);
}

void wake_all_blocks() {
  for (int resident = 0; resident < grid.residents; ++resident) {
    for (Warp& warp : blocks[resident].warps) warp.ready |= std::exchange(warp.asleep, 0);
  }
}

void let_other_warps_run() {
  this_warp().deferred |= this_lane();
  Suspend();
}

void let_any_block_run() {
  this_warp().ready |= this_lane();
  block->thread = threadIdx.x;
  if (!_setjmp(this_fiber().resume)) RunAnyBlock();
}

void meet_warp(void* record, void (*combine)(void* const*)) {
  Warp& warp = this_warp();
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
  this_fiber().copies.push_back({to, from, bytes, read});
}

void commit_copies() {
  for (Copy& copy : this_fiber().copies) ++copy.commits;
}

void finish_copies(unsigned fencer, int commits) {
  std::erase_if(this_fiber().copies, [&](const Copy& copy) {
    if (copy.commits < commits) return false;
    std::memset(copy.to, 0, copy.bytes);
    if (copy.read) std::memcpy(copy.to, copy.from, copy.read);
    note_store(copy.to, copy.bytes, fencer);
    return true;
  });
}

}  // namespace host
