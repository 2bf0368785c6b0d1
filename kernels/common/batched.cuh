// Finds a batch element in an operand that may be shared along some batch axes.
#pragma once

#include "common/types.cuh"

namespace oajax {

// Maps a flat index to the sum of index x stride over runs of adjacent axes. The entry point sets only the
// members that a call needs, and the compiler folds the defaults away: most maps are one multiplication.
struct IndexMap {
  struct Run {
    uint64 divisor = 1, extent = 0;
    int64 stride = 0;

    DEVICE int64 operator()(uint64 index) const {
      return (extent ? index / divisor % extent : index / divisor) * stride;
    }
  } runs[4];

  // Not a loop: until that was unrolled, the compiler would keep the whole kernel's members in memory.
  DEVICE int64 operator()(uint64 index) const {
    return runs[0](index) + runs[1](index) + runs[2](index) + runs[3](index);
  }
};

template <typename T>
struct Batched {
  T* data = nullptr;
  IndexMap offset;
  bool present = false;  // known at compile time

  DEVICE explicit operator bool() const { return present; }
  DEVICE T* operator[](int64 batch) const { return data + offset(batch); }
};

// Peels coordinates off a flat index, fastest first.
template <typename Index>
DEVICE Index take_coordinate(Index& index, Index extent) {
  const Index quotient = index / extent, coordinate = index - quotient * extent;
  index = quotient;
  return coordinate;
}

}  // namespace oajax
