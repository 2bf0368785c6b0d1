// Every instruction that C++ cannot express, for compute capability 8.0 and later.
// The tests replace this file with one that runs on a CPU.
#pragma once

#include "common/types.cuh"

namespace oajax {

DEVICE void* dynamic_shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

DEVICE uint32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Memory as a wider type, to which it must be aligned.
template <typename Wide>
DEVICE Wide& view_as(const void* pointer) {
  return *static_cast<Wide*>(const_cast<void*>(pointer));
}

// One store of 4, 8 or 16 bytes, or several of 16. The compiler would split a plain one whenever it likes.
template <int kBytes>
DEVICE void store_words(void* to, const Words<kBytes>& words) {
  const uint32* w = words.word;
#define OAJAX_STORE(vector, registers, ...)                                                                         \
  if (__isShared(to)) {                                                                                             \
    asm volatile("st.shared" vector ".b32 [%0], " registers ";" ::"r"(shared_address(to)), __VA_ARGS__ : "memory"); \
  } else {                                                                                                          \
    asm volatile("st.global" vector ".b32 [%0], " registers ";" ::"l"(to), __VA_ARGS__);                            \
  }
  if constexpr (kBytes == 4) *static_cast<uint32*>(to) = w[0];
  if constexpr (kBytes == 8) {
    OAJAX_STORE(".v2", "{%1, %2}", "r"(w[0]), "r"(w[1]))
  }
  UNROLL for (int i = 0; i < kBytes / 16; ++i, w += 4, to = static_cast<char*>(to) + 16) {
    OAJAX_STORE(".v4", "{%1, %2, %3, %4}", "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]))
  }
#undef OAJAX_STORE
}

// For data that is read once. Without `wanted`, it gives zeros and reads nothing. These loads stay in program
// order, so that several are in flight before the first is used. They go through the read-only cache, which is
// undefined for memory that the same kernel writes: such a kernel sets kInPlace.
#define OAJAX_STREAM_WITH(load, operands, flag, ...)                                             \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0; @p " load ".L2::128B" operands "; }" \
               : __VA_ARGS__                                                                     \
               : "l"(global), "r"(int(wanted)))
#define OAJAX_STREAM(...)                             \
  do {                                                \
    if constexpr (kInPlace) {                         \
      OAJAX_STREAM_WITH("ld.global", __VA_ARGS__);    \
    } else {                                          \
      OAJAX_STREAM_WITH("ld.global.nc", __VA_ARGS__); \
    }                                                 \
  } while (false)

template <int kBytes, bool kInPlace = false>
DEVICE Words<kBytes> stream_words(const void* global, bool wanted) {
  Words<kBytes> words{};
  uint32* w = words.word;
  if constexpr (kBytes == 4) OAJAX_STREAM(".b32 %0, [%1]", "%2", "+r"(w[0]));
  if constexpr (kBytes == 8) OAJAX_STREAM(".v2.b32 {%0, %1}, [%2]", "%3", "+r"(w[0]), "+r"(w[1]));
  if constexpr (kBytes == 16)
    OAJAX_STREAM(".v4.b32 {%0, %1, %2, %3}, [%4]", "%5", "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]));
  return words;
}

// The same for one 16-bit value.
template <bool kInPlace>
DEVICE uint16 stream_half_word(const void* global, bool wanted) {
  uint16 bits = 0;
  OAJAX_STREAM(".b16 %0, [%1]", "%2", "+h"(bits));
  return bits;
}
#undef OAJAX_STREAM
#undef OAJAX_STREAM_WITH

// Makes the compiler read memory again after this.
DEVICE void forget_memory() { asm volatile("" ::: "memory"); }

// Within 2 ulp; results below 2^-126 are 0.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Between 1/2 and 2 it errs by less than 2^-22, and elsewhere by 2 ulp.
DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 1 ulp.
DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// From the two low bytes to two float16 values, which is exact.
DEVICE uint32 widen_e4m3_pair(uint32 bytes) {
  uint32 pair;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16(bytes)));
#else
  // In float16's places the bits stand for 2^-8 of the value. Only NaN's carry into one more bit, which completes it.
  const uint32 apart = (bytes & 0xff) << 8 | (bytes & 0xff00) << 16, sizes = apart >> 1 & 0x3f803f80;
  const uint32 bits = (apart & 0x80008000) | sizes | ((sizes + 0x00800080) & 0x40004000);
  asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(bits), "r"(0x5c005c00));
#endif
  return pair;
}

// Unlike fmaxf and fminf, these give NaN if either value is.
DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Rounds two floats to nearest; `low` goes to the lower address.
template <typename T>
DEVICE uint32 pack_pair(float low, float high) {
  uint32 pair;
  if constexpr (kSame<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// a b + c on pairs of bfloat16, rounded once.
DEVICE uint32 fma_pairs(uint32 a, uint32 b, uint32 c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// As fmaxf, on pairs of 16-bit values.
template <typename T>
DEVICE uint32 max_pairs(uint32 a, uint32 b) {
  if constexpr (kSame<T, bf16>) asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (kSame<T, f16>) asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Starts a copy of 16 bytes to shared memory. It reads only the first `bytes`, and the rest become 0.
// A miss brings kFetched bytes into L2.
template <int kFetched = 128>
DEVICE void copy_partly_async(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::%3B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(bytes), "n"(kFetched)
               : "memory");
}

// Starts a copy of 4, 8 or 16 bytes to shared memory. Unless `valid`, it writes zeros and reads nothing.
template <int kBytes>
DEVICE void copy_async(void* shared, const void* global, bool valid) {
  const uint32 to = shared_address(shared), read = valid ? kBytes : 0;
  if constexpr (kBytes == 16) {
    copy_partly_async(shared, global, read);
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(global), "r"(read), "n"(kBytes)
                 : "memory");
  }
}

// Waits for this thread's copies. Other threads see them after a barrier.
DEVICE void wait_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Closes a group of this thread's copies, and waits for all but the last kPending groups.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
DEVICE void wait_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Flags between blocks. What came before publish() is visible after the wait for its value.
DEVICE void wait_until_equal(const int* flag, int value, int nanoseconds_between_looks = 0) {
  for (int seen;;) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
    if (seen == value) return;
    if (nanoseconds_between_looks) asm volatile("nanosleep.u32 %0;" ::"r"(nanoseconds_between_looks));
  }
}
DEVICE void publish(int* flag, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// Adds to global memory without waiting for it. Subnormal values count as 0.
DEVICE void start_adding(float* global, float term) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(global), "f"(term) : "memory");
}

DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }

DEVICE void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// The same value, of which the compiler knows only that it is not negative.
DEVICE int opaque_index(int index) {
  asm("" : "+r"(index));
  __builtin_assume(index >= 0 && index < 1 << 30);
  return index;
}

// first + row x width, in one instruction. The compiler would otherwise keep each row's 64-bit offset across a loop.
template <typename T>
DEVICE const T* row_of(const T* first, int row, int width) {
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low; madc.hi.u32 high, %1, %2, high; "
      "mov.b64 %0, {low, high}; }"
      : "+l"(first)
      : "r"(row), "r"(uint32(width * sizeof(T))));
  return first;
}

// The compiler would turn a plain choice between array elements into an index, and move the array to memory.
DEVICE uint32 choose(bool condition, uint32 then, uint32 otherwise) {
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.b32 %0, %1, %0, p; }"
      : "+r"(otherwise)
      : "r"(then), "r"(int(condition)));
  return otherwise;
}

// Loads four 8 x 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed>
DEVICE void load_matrices(uint32& m0, uint32& m1, uint32& m2, uint32& m3, const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m0), "=r"(m1), "=r"(m2), "=r"(m3)
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m0), "=r"(m1), "=r"(m2), "=r"(m3)
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// The same for two transposed matrices, whose rows the first 16 lanes give.
DEVICE void load_two_transposed(uint32 (&m)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(m[0]), "=r"(m[1])
               : "r"(shared_address(row))
               : "memory");
}

#define OAJAX_MMA(shape_and_types)                                                                           \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                       \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

// c[16 x 8] += a[16 x k] b[k x 8] across a warp. k is 16, or 8 for float, which is cut to TF32.
template <typename T>
DEVICE void mma(float* c, uint32 a0, uint32 a1, uint32 a2, uint32 a3, uint32 b0, uint32 b1) {
  if constexpr (kSame<T, bf16>) {
    OAJAX_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else if constexpr (kSame<T, f16>) {
    OAJAX_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else {
    OAJAX_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  }
}

#undef OAJAX_MMA

}  // namespace oajax
