// kernels/common/ptx.cuh for the host. Fragment layouts follow the PTX ISA.
#pragma once

#include "common/types.cuh"
#include "instructions.h"
#include "proxies.h"

namespace oajax {

inline void* dynamic_shared_memory() { return host::shared_memory(); }

template <typename Wide>
Wide& view_as(const void* pointer) {
  if (reinterpret_cast<uint64>(pointer) % alignof(Wide)) host::fail("misaligned vector access");
  return *static_cast<Wide*>(const_cast<void*>(pointer));
}

template <int kBytes>
void store_words(void* to, const Words<kBytes>& words) {
  view_as<Words<kBytes>>(to) = words;
  host::note_store(to, kBytes, threadIdx.x);
}

template <int kBytes, bool kInPlace = false>
Words<kBytes> stream_words(const void* global, bool wanted) {
  return wanted ? view_as<Words<kBytes>>(global) : Words<kBytes>{};
}

template <bool kInPlace>
uint16 stream_half_word(const void* global, bool wanted) {
  return wanted ? view_as<uint16>(global) : 0;
}

inline uint32 shared_offset(const void* pointer) { return static_cast<const char*>(pointer) - host::shared_memory(); }
// As on the GPU, it also says which block of its cluster this is.
inline uint32 shared_address(const void* pointer) { return host::rank_in_cluster() << 24 | shared_offset(pointer); }

inline float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float fast_log2(float x) { return __builtin_log2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float max_or_nan(float a, float b) { return a != a || b != b ? a + b : fmaxf(a, b); }
inline float min_or_nan(float a, float b) { return a != a || b != b ? a + b : fminf(a, b); }

template <typename T>
constexpr host::Format kFormat = kSame<T, bf16>  ? host::kBfloat16
                                 : kSame<T, f16> ? host::kFloat16
                                                 : host::kTf32;

template <typename T>
uint32 pack_pair(float low, float high) {
  return host::narrow(kFormat<T>, low) | uint32(host::narrow(kFormat<T>, high)) << 16;
}

inline uint32 widen_e4m3_pair(uint32 bytes) {
  auto value = [](uint32 byte) {
    const uint32 half = (byte & 0x80) << 8 | (byte & 0x7f) << 7;
    return (byte & 0x7f) == 0x7f ? __builtin_nanf("") : 256 * host::widen(host::kFloat16, half);
  };
  return pack_pair<f16>(value(bytes), value(bytes >> 8));
}

inline uint32 fma_pairs(uint32 a, uint32 b, uint32 c) {
  auto at = [](uint32 pair, int shift) { return host::widen(host::kBfloat16, pair >> shift); };
  return pack_pair<bf16>(fmaf(at(a, 0), at(b, 0), at(c, 0)), fmaf(at(a, 16), at(b, 16), at(c, 16)));
}

template <typename T>
uint32 max_pairs(uint32 a, uint32 b) {
  auto at = [](uint32 pair, int shift) {
    return host::widen(kSame<T, bf16> ? host::kBfloat16 : host::kFloat16, pair >> shift);
  };
  return pack_pair<T>(fmaxf(at(a, 0), at(b, 0)), fmaxf(at(a, 16), at(b, 16)));
}

inline float widen(f16 x) { return host::widen(host::kFloat16, x.bits); }

template <int kBytes>
void copy_async(void* shared, const void* global, bool valid) {
  host::start_copy(shared, global, kBytes, valid * kBytes);
}

template <int kFetched = 128>
void copy_partly_async(void* shared, const void* global, int bytes) {
  host::start_copy(shared, global, 16, bytes);
}

inline void wait_copies() { host::finish_copies(threadIdx.x); }

inline void commit_copies() { host::commit_copies(); }
template <int kPending>
void wait_copy_groups() {
  host::finish_copies(threadIdx.x, kPending + 1);
}

inline void wait_until_equal(const int* flag, int value, int = 0) {
  while (*flag != value) host::sleep();
}
inline void publish(int* flag, int value) {
  host::let_any_block_run();
  *flag = value;
  host::wake_all_blocks();
}

inline void start_adding(float* global, float term) { *global += term; }

inline void forget_memory() {}
inline void prefetch(const void*) {}
inline void prefetch_to_l2(const void*) {}
inline int opaque_index(int index) { return index; }
template <typename T>
const T* row_of(const T* first, int row, int width) {
  return first + int64(row) * width;
}
inline uint32 choose(bool condition, uint32 then, uint32 otherwise) { return condition ? then : otherwise; }

template <bool kTransposed>
void load_matrices(uint32& m0, uint32& m1, uint32& m2, uint32& m3, const void* row) {
  host::MatrixLoad load{row, kTransposed};
  host::meet_warp(&load, host::load_matrices);
  m0 = load.words[0];
  m1 = load.words[1];
  m2 = load.words[2];
  m3 = load.words[3];
}

inline void load_two_transposed(uint32 (&m)[2], const void* row) {
  uint32 unused;
  load_matrices<true>(m[0], m[1], unused, unused, row);
}

template <typename T>
void mma(float* c, uint32 a0, uint32 a1, uint32 a2, uint32 a3, uint32 b0, uint32 b1) {
  host::Mma product{kFormat<T>, c, {a0, a1, a2, a3}, {b0, b1}};
  host::meet_warp(&product, host::mma);
}

}  // namespace oajax
