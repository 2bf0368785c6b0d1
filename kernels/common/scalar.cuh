// JAX's scalar primitives, for generated code (oajax/_ops/scalar). They give XLA's result where C++ has none: integers
// wrap, a division by 0 or a long shift is defined, and max and min keep a NaN.
#pragma once

#include "common/vector.cuh"

namespace oajax::scalar {

template <typename T>
constexpr bool kIsFloat = kSame<T, float>;
template <typename T>
constexpr bool kIsSigned = T(-1) < T(0);
template <typename T>
constexpr int kBits = 8 * sizeof(T);

// An unsigned type in which T's arithmetic wraps.
template <typename T>
using Wrapping = Select<sizeof(T) == 8, uint64, uint32>;

template <typename T>
DEVICE Wrapping<T> bits_of(T x) {
  return Wrapping<T>(x) & Wrapping<T>(-1) >> (kBits<Wrapping<T>> - kBits<T>);
}

// Float sums and products are rounded by themselves, so that no kernel fuses two while another does not.
template <typename T>
DEVICE T add(T a, T b) {
  if constexpr (kIsFloat<T>) return __fadd_rn(a, b);
  return Wrapping<T>(a) + Wrapping<T>(b);
}

template <typename T>
DEVICE T sub(T a, T b) {
  if constexpr (kIsFloat<T>) return __fadd_rn(a, -b);
  return Wrapping<T>(a) - Wrapping<T>(b);
}

template <typename T>
DEVICE T mul(T a, T b) {
  if constexpr (kIsFloat<T>) return __fmul_rn(a, b);
  return Wrapping<T>(a) * Wrapping<T>(b);
}

template <typename T>
DEVICE T neg(T x) {
  if constexpr (kIsFloat<T>) return -x;
  return sub(T(0), x);
}

template <typename T>
DEVICE T div(T a, T b) {
  if constexpr (kIsFloat<T>) return a / b;
  return b == 0 ? T(-1) : kIsSigned<T> && b == T(-1) ? neg(a) : T(a / b);
}

// Within 2 ulp, for results that are rounded to 16 bits.
template <typename T>
DEVICE T rough_div(T a, T b) {
  if constexpr (kIsFloat<T>) return mul(a, fast_reciprocal(b));
  return div(a, b);
}

DEVICE float rem(float a, float b) { return fmodf(a, b); }

template <typename T>
DEVICE T rem(T a, T b) {
  return b == 0 ? a : kIsSigned<T> && b == T(-1) ? T(0) : T(a % b);
}

template <typename T>
DEVICE T abs(T x) {
  if constexpr (kIsFloat<T>) return fabsf(x);
  return x < 0 ? neg(x) : x;
}

template <typename T>
DEVICE T sign(T x) {
  return x > 0 ? T(1) : x < 0 ? T(-1) : x;
}

template <typename T>
DEVICE T max(T a, T b) {
  if constexpr (kIsFloat<T>) return max_or_nan(a, b);
  return greater(a, b);
}

template <typename T>
DEVICE T min(T a, T b) {
  if constexpr (kIsFloat<T>) return min_or_nan(a, b);
  return lesser(a, b);
}

template <typename T>
DEVICE T square(T x) {
  return mul(x, x);
}

template <int kPower, typename T>
DEVICE T integer_pow(T x) {
  if constexpr (kPower < 0) {
    return div(T(1), integer_pow<-kPower>(x));
  } else if constexpr (kPower <= 1) {
    return kPower ? x : T(1);
  } else {
    const T even = integer_pow<kPower / 2>(mul(x, x));
    return kPower % 2 ? mul(x, even) : even;
  }
}

// The lowest power's coefficient comes first.
template <typename T, typename... Higher>
DEVICE T polynomial(T x, T coefficient, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return coefficient;
  } else {
    return add(coefficient, mul(x, polynomial(x, higher...)));
  }
}

DEVICE float logistic(float x) { return 1 / (1 + expf(-x)); }
DEVICE bool is_finite(float x) { return fabsf(x) < kInfinity; }

// As in jax.lax.RoundingMethod: ties go away from 0, or to the even neighbour.
template <int kToEven>
DEVICE float round(float x) {
  return kToEven ? rintf(x) : roundf(x);
}

DEVICE bool invert(bool x) { return !x; }

template <typename T>
DEVICE T invert(T x) {
  return ~x;
}

template <typename T>
DEVICE T shift_left(T x, T by) {
  return bits_of(by) < kBits<T> ? T(bits_of(x) << by) : T(0);
}

template <typename T>
DEVICE T shift_right_logical(T x, T by) {
  return bits_of(by) < kBits<T> ? T(bits_of(x) >> by) : T(0);
}

template <typename T>
DEVICE T shift_right_arithmetic(T x, T by) {
  const bool has_top_bit = bits_of(x) >> (kBits<T> - 1);
  return has_top_bit ? invert(shift_right_logical(invert(x), by)) : shift_right_logical(x, by);
}

template <typename T>
DEVICE T population_count(T x) {
  return __popc(uint32(bits_of(x))) + __popc(uint32(uint64(bits_of(x)) >> 32));
}

template <typename Which, typename T, typename... Others>
DEVICE T select_n(Which which, T first, Others... others) {
  if constexpr (sizeof...(others) == 0) {
    return first;
  } else {
    return which > 0 ? select_n(which - 1, others...) : first;
  }
}

// A float that an integer cannot hold saturates, and NaN becomes 0.
template <typename To, typename From>
DEVICE To convert(From x) {
  if constexpr (kIsFloat<From> && !kIsFloat<To> && !kSame<To, bool>) {
    constexpr To kHighest = To(uint64(-1) >> (64 - kBits<To> + kIsSigned<To>)), kLowest = To(~kHighest);
    return x != x ? To(0) : x >= float(kHighest) ? kHighest : x <= float(kLowest) ? kLowest : To(x);
  } else {
    return To(x);
  }
}

}  // namespace oajax::scalar
