// Scalar types and small helpers. Kernels include no standard or CUDA header, so NVRTC alone compiles them.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
// For a lambda that holds much of a kernel. Inlined late, it would keep the kernel's members from being folded.
#define INLINED __attribute__((always_inline))

namespace oajax {

using uint16 = unsigned short;
using uint32 = unsigned;
using int64 = long long;
using uint64 = unsigned long long;

struct bf16 {
  uint16 bits;
};
struct f16 {
  uint16 bits;
};

struct e4m3 {
  unsigned char bits;
};

// A CUtensorMap, which the launcher fills.
struct alignas(128) TensorMap {
  uint64 opaque[16];
};

// The `Shared` of a kernel that needs no shared memory.
struct Nothing {};

template <typename A, typename B>
constexpr bool kSame = false;
template <typename A>
constexpr bool kSame<A, A> = true;

template <bool kCondition, typename Then, typename Else>
struct Choice {
  using Type = Then;
};
template <typename Then, typename Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool kCondition, typename Then, typename Else>
using Select = typename Choice<kCondition, Then, Else>::Type;

template <typename T, int kSize>
struct Array {
  T items[kSize];
  DEVICE T& operator[](int index) { return items[index]; }
  DEVICE const T& operator[](int index) const { return items[index]; }
};

struct Span {
  int first, end;
};

template <int kBytes>
struct alignas(kBytes < 16 ? kBytes : 16) Words {
  uint32 word[kBytes / 4];
};

constexpr int kWarpSize = 32;
constexpr uint32 kAllLanes = 0xffffffff;
constexpr float kInfinity = __builtin_bit_cast(float, 0x7f800000);
constexpr float kLog2e = 1.4426950408889634f;

template <typename T>
DEVICE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
DEVICE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}
template <typename T>
DEVICE constexpr T clamp(T x, T low, T high) {
  return lesser(greater(x, low), high);
}
template <typename T>
DEVICE constexpr T ceil_div(T x, int divisor) {
  return (x + divisor - 1) / divisor;
}
DEVICE constexpr int round_up(int x, int multiple) { return ceil_div(x, multiple) * multiple; }
DEVICE constexpr int next_power_of_two(int x) { return x <= 1 ? 1 : 2 * next_power_of_two((x + 1) / 2); }

// The largest power of two that divides x, up to `limit`.
DEVICE constexpr int alignment_of(int x, int limit) { return lesser(x & -x, limit); }

}  // namespace oajax
