// One more byte for each value of a 16-bit `out`, from which the backward pass restores seven more of its bits.
//
// It needs them for delta = Σ dout out. An error in delta is the same for all of a row's keys, so it does not average
// out, and where one key dominates or the values share a large part, it is as large as the gradient.
//
// The byte holds the float's bits from the last that `out` keeps downwards. The two differ by half of that bit at
// most, so their difference modulo 256 says what the rounding did. oajax/_ops/attention/remainders.py is the same in
// jnp.
#pragma once

#include "common/warp_tile.cuh"

namespace oajax {

template <typename T, int kWidth>
struct Remainders {
  static constexpr int kFragments = ceil_div(kWidth, 16), kWords = 4 * kFragments;  // of a row
  // A word holds a lane's four values of a fragment's row, and the words of kRun fragments are adjacent.
  static constexpr int kRun = alignment_of(kFragments, 4);
  static constexpr int kShift = kSame<T, bf16> ? 9 : 6;

  static DEVICE int word_of(int column) {
    const uint32 fragment = uint32(column) / 16;
    return (fragment / kRun * 4 + uint32(column) % 8 / 2) * kRun + fragment % kRun;
  }
  static DEVICE int byte_of(int column) { return uint32(column) % 16 / 8 * 2 + uint32(column) % 2; }

  // In bytes 0 and 2.
  static DEVICE uint32 encode(float first, float second) {
    const uint32 halves = __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x5410 + kShift / 8 * 0x1111);
    return halves >> kShift % 8;
  }

  static DEVICE float restore(float rounded, uint32 word, int byte) {
    constexpr int kToTop = 24 - kShift;  // There the difference wraps by itself.
    const uint32 bits = __float_as_uint(rounded);
    const int difference = int(__byte_perm(word, 0, byte << 12 | 0x444) - (bits << kToTop)) >> kToTop;
    // float16 rounds to 0 from further away.
    return kSame<T, f16> && rounded == 0 ? 0 : __uint_as_float(bits + difference);
  }

  // This lane's values of one row of a tile.
  template <typename Tile>
  static DEVICE void store(uint32* row, const Tile& tile, int slot) {
    UNROLL for (int first = 0; first < kFragments; first += kRun) {
      Words<4 * kRun> words;
      UNROLL for (int n = 0; n < kRun; ++n) {
        auto value = [&](int i) { return tile.fragment[slot / 2][first + n].value[Fragment::index(slot % 2, i)]; };
        words.word[n] = __byte_perm(encode(value(0), value(1)), encode(value(2), value(3)), 0x6420);
      }
      store_words(row + word_of(16 * first + Fragment::column(0)), words);
    }
  }
};

}  // namespace oajax
