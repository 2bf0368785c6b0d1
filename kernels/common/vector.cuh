// Moves runs of values between memory and float registers, in the widest accesses that fit.
#pragma once

#include "common/ptx.cuh"

namespace oajax {

template <int kSize>
using Floats = Array<float, kSize>;

template <int kSize>
DEVICE float dot(const Floats<kSize>& a, const Floats<kSize>& b) {
  float sum = 0;
  UNROLL for (int i = 0; i < kSize; ++i) sum += a[i] * b[i];
  return sum;
}

// y += factor x
template <int kSize>
DEVICE void add_scaled(Floats<kSize>& y, float factor, const Floats<kSize>& x) {
  UNROLL for (int i = 0; i < kSize; ++i) y[i] += factor * x[i];
}

// Subtracts first: scaling x and the shift separately would lose huge logits.
DEVICE float shifted_exp(float x, float shift) { return fast_exp2((x - shift) * kLog2e); }

DEVICE float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-x * kLog2e)); }

DEVICE float widen(float x) { return x; }
DEVICE float widen(bool x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float(uint32(x.bits) << 16); }

template <typename T>
DEVICE T narrow(float x) {
  if constexpr (kSame<T, float>) {
    return x;
  } else {
    return {uint16(pack_pair<T>(x, 0))};
  }
}

// Value `index` of those packed in `word`.
template <typename T>
DEVICE float unpack(uint32 word, int index) {
  if constexpr (kSame<T, float>) {
    return __uint_as_float(word);
  } else if constexpr (kSame<T, bool>) {
    return (word & 0xffu << 8 * index) != 0;
  } else if constexpr (kSame<T, bf16>) {
    return __uint_as_float(index ? word & 0xffff0000 : word << 16);
  } else {
    return widen(T{uint16(word >> 16 * index)});
  }
}

DEVICE uint32 add_pairs(uint32 a, uint32 b) { return fma_pairs(a, 0x3f803f80, b); }
DEVICE uint32 multiply_pairs(uint32 a, uint32 b) { return fma_pairs(a, b, 0x80008000); }

// `from` must be aligned to the run, or to 16 bytes.
template <int kSize, typename T>
DEVICE Floats<kSize> load_vector(const T* from) {
  constexpr int kPerWord = 4 / sizeof(T);
  Floats<kSize> values;
  if constexpr (kSize < kPerWord) {
    UNROLL for (int i = 0; i < kSize; ++i) values[i] = widen(from[i]);
  } else {
    const auto words = view_as<const Words<kSize * sizeof(T)>>(from);
    UNROLL for (int i = 0; i < kSize; ++i) values[i] = unpack<T>(words.word[i / kPerWord], i % kPerWord);
  }
  return values;
}

// load_vector through stream_words.
template <int kSize, bool kInPlace = false, typename T>
DEVICE Floats<kSize> stream_vector(const T* from, bool wanted) {
  constexpr int kPerWord = 4 / sizeof(T), kPerLoad = lesser(kSize, 4 * kPerWord);
  Floats<kSize> values{};
  if constexpr (kSize == 1 && sizeof(T) == 2) {
    values[0] = widen(T{stream_half_word<kInPlace>(from, wanted)});
  } else if constexpr (kSize < kPerWord) {
    if (wanted) values = load_vector<kSize>(from);
  } else {
    UNROLL for (int first = 0; first < kSize; first += kPerLoad) {
      const auto words = stream_words<kPerLoad * sizeof(T), kInPlace>(from + first, wanted);
      UNROLL for (int i = 0; i < kPerLoad; ++i) values[first + i] = unpack<T>(words.word[i / kPerWord], i % kPerWord);
    }
  }
  return values;
}

template <int kSize, typename T>
DEVICE void store_vector(T* to, const Floats<kSize>& values) {
  if constexpr (kSize == 1) {
    *to = narrow<T>(values[0]);
  } else {
    Words<kSize * sizeof(T)> words;
    UNROLL for (int i = 0; i < int(kSize * sizeof(T) / 4); ++i) {
      if constexpr (kSame<T, float>) {
        words.word[i] = __float_as_uint(values[i]);
      } else {
        words.word[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
      }
    }
    store_words(to, words);
  }
}

// A block's copy of `size` values from shared memory. Both ends start on 16 bytes.
template <int kThreads, typename T>
DEVICE void store_run(T* to, const T* from, int size) {
  constexpr int kVector = 16 / sizeof(T);
  for (int i = threadIdx.x * kVector; i + kVector <= size; i += kThreads * kVector)
    store_words(to + i, view_as<const Words<16>>(from + i));
  if (const int last = size - 1 - threadIdx.x; threadIdx.x < size % kVector) to[last] = from[last];
}

// Columns [first, first + kSize) of a row of kWidth, with zeros past its end. kSize divides `first`.
template <int kSize, int kWidth, typename T>
DEVICE Floats<kSize> load_columns(const T* row, int first) {
  Floats<kSize> values{};
  if constexpr (kWidth % kSize == 0) {
    if (first < kWidth) values = load_vector<kSize>(row + first);
  } else {
    UNROLL for (int i = 0; i < kSize; ++i) {
      if (first + i < kWidth) values[i] = widen(row[first + i]);
    }
  }
  return values;
}

template <int kWidth, int kSize, typename T>
DEVICE void store_columns(T* row, int first, const Floats<kSize>& values) {
  if constexpr (kWidth % kSize == 0) {
    if (first < kWidth) store_vector(row + first, values);
  } else {
    UNROLL for (int i = 0; i < kSize; ++i) {
      if (first + i < kWidth) row[first + i] = narrow<T>(values[i]);
    }
  }
}

}  // namespace oajax
