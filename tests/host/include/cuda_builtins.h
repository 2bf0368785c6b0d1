// The CUDA keywords and intrinsics that the kernels use, for the host compiler.
#pragma once

#include "fibers.h"

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rz(float a, float b, float c) {
  const double exact = double(a) * b + c;
  const float nearest = exact;
  return __builtin_fabs(nearest) > __builtin_fabs(exact) ? __builtin_nextafterf(nearest, 0) : nearest;
}
inline float __fmul_rz(float a, float b) { return __fmaf_rz(a, b, -0.f); }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline long long __float2ll_rn(float x) { return __builtin_llrintf(x); }
inline void atomicMax(int* to, int x) { *to = *to > x ? *to : x; }
inline void atomicMin(int* to, int x) { *to = *to < x ? *to : x; }

template <typename T>
T atomicAdd(T* to, T x) {
  host::let_any_block_run();
  const T before = *to;
  *to += x;
  return before;
}
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }

extern "C" {
float fmaf(float, float, float), fmaxf(float, float), fminf(float, float), fabsf(float);
float logf(float), log2f(float), log1pf(float), expf(float), exp2f(float), expm1f(float), powf(float, float);
float sqrtf(float), cbrtf(float), erff(float), erfcf(float), fmodf(float, float);
float rintf(float), roundf(float), floorf(float), ceilf(float);
float sinf(float), cosf(float), tanf(float), asinf(float), acosf(float), atanf(float), atan2f(float, float);
float sinhf(float), coshf(float), tanhf(float), asinhf(float), acoshf(float), atanhf(float);
}

inline void sincospif(float x, float* sine, float* cosine) {
  *sine = __builtin_sin(x * 3.141592653589793);
  *cosine = __builtin_cos(x * 3.141592653589793);
}
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __sinf(float x) { return __builtin_sinf(x); }
inline float __cosf(float x) { return __builtin_cosf(x); }

inline void __syncthreads() { host::barrier(0, 0, true); }
inline void __syncwarp() {
  host::meet_warp(nullptr, [](void* const*) {});
}

template <typename T>
T __shfl_sync(unsigned, T value, int source) {
  struct Record {
    T sent, received;
    int source;
  } mine{value, value, source % host::kLanes};
  host::meet_warp(&mine, [](void* const* records) {
    auto* lanes = reinterpret_cast<Record* const*>(records);
    for (int lane = 0; lane < host::kLanes; ++lane) lanes[lane]->received = lanes[lanes[lane]->source]->sent;
  });
  return mine.received;
}

template <typename T>
T __shfl_xor_sync(unsigned lanes, T value, int distance) {
  return __shfl_sync(lanes, value, threadIdx.x ^ distance);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  unsigned mine = vote;
  host::meet_warp(&mine, [](void* const* records) {
    auto* lanes = reinterpret_cast<unsigned* const*>(records);
    unsigned votes = 0;
    for (int lane = 0; lane < host::kLanes; ++lane) votes |= *lanes[lane] << lane;
    for (int lane = 0; lane < host::kLanes; ++lane) *lanes[lane] = votes;
  });
  return mine;
}

inline int __reduce_add_sync(unsigned lanes, int x) {
  for (int distance = 1; distance < 32; distance *= 2) x += __shfl_xor_sync(lanes, x, distance);
  return x;
}

inline int __any_sync(unsigned lanes, bool vote) { return __ballot_sync(lanes, vote) != 0; }

namespace host {

// Calls a kernel on arguments given by address, as cuLaunchKernel does.
template <typename... Parameters>
void invoke(void (*kernel)(Parameters...), void** arguments) {
  struct InOrder {  // Braces evaluate from left to right, and a call does not.
    InOrder(void (*kernel)(Parameters...), const Parameters&... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<Parameters*>(*arguments++)...};
}

}  // namespace host
