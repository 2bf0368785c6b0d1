// The instructions of compute capability 9.0: barriers in shared memory, bulk copies and warpgroup products.
// The tests replace this file with one that runs on a CPU.
#pragma once

#include "common/ptx.cuh"

namespace oajax {

// A phase ends when all arrivals are in, and all expected bytes have landed.
struct Barrier {
  uint64 state;

  DEVICE void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Arrives when this thread's earlier copy_async() have landed, without waiting for them.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Returns once the phase of this parity has ended. A new barrier counts as having ended one of parity 1.
  DEVICE void wait(uint32 parity) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
                     shared_address(this)),
                 "r"(parity)
                 : "memory");
  }
};

DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// True in one lane of a whole warp. The compiler then knows that the branch has one thread, and needs no loop around
// each bulk copy.
DEVICE bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A block may write to another's shared memory only once that has started, which these two establish.
DEVICE void announce_block() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEVICE void await_blocks() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Writes 8 bytes to the same place in another block of the cluster, which sees them after cluster_sync().
DEVICE void store_in_block(int block, void* shared, const Words<8>& words) {
  asm volatile("{ .reg .b32 to; mapa.shared::cluster.u32 to, %0, %1; st.shared::cluster.v2.b32 [to], {%2, %3}; }" ::"r"(
                   shared_address(shared)),
               "r"(block), "r"(words.word[0]), "r"(words.word[1])
               : "memory");
}
// The same for a float, which the other block sees once its bytes have counted at that block's `landed`.
DEVICE void send_to_block(int block, float* shared, float value, Barrier& landed) {
  asm volatile(
      "{ .reg .b32 to, at; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 at, %1, %2; "
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %3, [at]; }" ::"r"(shared_address(shared)),
      "r"(shared_address(&landed)), "r"(block), "f"(value)
      : "memory");
}
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Orders ordinary accesses with those of bulk copies and warpgroup products.
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

template <int kRegisters>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Starts loading one box of a rank-4 tensor, innermost coordinate first. What lies outside the tensor is 0.
DEVICE void load_box(void* shared, const TensorMap* map, int c0, int c1, int c2, int c3, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, "
      "%5}], [%6];" ::"r"(shared_address(shared)),
      "l"(map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(shared_address(&barrier))
      : "memory");
}

// Brings such a box into L2.
DEVICE void prefetch_box(const TensorMap* map, int c0, int c1, int c2, int c3) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map), "r"(c0), "r"(c1),
               "r"(c2), "r"(c3));
}

// Starts the opposite copy of load_box, which leaves out what lies outside the tensor.
DEVICE void store_box(const TensorMap* map, int c0, int c1, int c2, int c3, const void* shared) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(map),
               "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(shared_address(shared))
               : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Starts copying floats to global memory, or adding them to it.
DEVICE void store_bulk(float* global, const void* shared, int bytes, bool add) {
  if (add) {
    asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(global),
                 "r"(shared_address(shared)), "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
                 "r"(shared_address(shared)), "r"(bytes)
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
DEVICE void wait_bulk_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
DEVICE void wait_bulk_written() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Adding does not wait for global memory either. Only one thread of a launch may add to a place.
DEVICE void store_or_add_pairs(bf16* global, const uint32 (&pairs)[4], bool add) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4}; "
      "@!p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(global),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(int(add)));
}

// start_adding for two neighbouring floats.
DEVICE void start_adding_pair(float* global, float first, float second, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p red.global.add.v2.f32 [%0], {%1, %2}; }" ::"l"(global),
               "f"(first), "f"(second), "r"(int(wanted)));
}

// The inverse of load_matrices<false>.
DEVICE void store_matrices(void* row, const uint32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), "r"(m[0]),
               "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a register's uses across a fence or a wait.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(uint32& x) { asm volatile("" : "+r"(x)::"memory"); }

// clang-format off
#define OAJAX_8(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), \
                   "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), "+f"(c[i + 7])
#define OAJAX_SUMS_32 OAJAX_8(0), OAJAX_8(8)
#define OAJAX_SUMS_64 OAJAX_SUMS_32, OAJAX_8(16), OAJAX_8(24)
#define OAJAX_SUMS_72 OAJAX_SUMS_64, "+f"(c[32]), "+f"(c[33]), "+f"(c[34]), "+f"(c[35])
#define OAJAX_SUMS_128 OAJAX_SUMS_64, OAJAX_8(32), OAJAX_8(40), OAJAX_8(48), OAJAX_8(56)
#define OAJAX_SUMS_256 OAJAX_SUMS_128, OAJAX_8(64), OAJAX_8(72), OAJAX_8(80), OAJAX_8(88), \
                                       OAJAX_8(96), OAJAX_8(104), OAJAX_8(112), OAJAX_8(120)
#define OAJAX_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define OAJAX_NAMES_64 OAJAX_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define OAJAX_NAMES_72 OAJAX_NAMES_64 ",%32,%33,%34,%35"
#define OAJAX_NAMES_128 OAJAX_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                                       ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define OAJAX_NAMES_256 OAJAX_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
                                        ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
                                        ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
                                        ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define OAJAX_TYPED(n, type, flag, operands, ...)                                                  \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n  \
               "k16.f32." type "." type " {" OAJAX_NAMES_##n "}, " operands "; }"                  \
               : OAJAX_SUMS_##n : "r"(int(accumulate)), "l"(b), "n"(int(kTransposeB)), __VA_ARGS__)
#define OAJAX_WGMMA(n, ...)                                                       \
  if constexpr (kColumns == n && kSame<T, bf16>) OAJAX_TYPED(n, "bf16", __VA_ARGS__); \
  if constexpr (kColumns == n && kSame<T, f16>) OAJAX_TYPED(n, "f16", __VA_ARGS__)

// Starts c[64 x kColumns] (+)= a[64 x 16] b[kColumns x 16]ᵀ across a warpgroup, from two descriptors.
template <typename T, int kColumns, bool kTransposeA, bool kTransposeB>
DEVICE void wgmma(float* c, uint64 a, uint64 b, bool accumulate) {
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 72 || kColumns == 128 || kColumns == 256);
  OAJAX_WGMMA(32, "%16", "%19, %17, p, 1, 1, %20, %18", "l"(a), "n"(int(kTransposeA)));
  OAJAX_WGMMA(64, "%32", "%35, %33, p, 1, 1, %36, %34", "l"(a), "n"(int(kTransposeA)));
  OAJAX_WGMMA(72, "%36", "%39, %37, p, 1, 1, %40, %38", "l"(a), "n"(int(kTransposeA)));
  OAJAX_WGMMA(128, "%64", "%67, %65, p, 1, 1, %68, %66", "l"(a), "n"(int(kTransposeA)));
  OAJAX_WGMMA(256, "%128", "%131, %129, p, 1, 1, %132, %130", "l"(a), "n"(int(kTransposeA)));
}

// The same with `a` in registers, which must not change before the wait.
template <typename T, int kColumns, bool kTransposeB>
DEVICE void wgmma(float* c, const uint32 (&a)[4], uint64 b, bool accumulate) {
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 128);
  OAJAX_WGMMA(32, "%16", "{%19, %20, %21, %22}, %17, p, 1, 1, %18", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  OAJAX_WGMMA(64, "%32", "{%35, %36, %37, %38}, %33, p, 1, 1, %34", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  OAJAX_WGMMA(128, "%64", "{%67, %68, %69, %70}, %65, p, 1, 1, %66", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
}
// clang-format on

}  // namespace oajax
