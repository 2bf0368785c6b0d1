// Where a thread holds its vectors of one array. Creating either kind starts the loads; settle() waits for them, and
// puts `filler` wherever the thread has no value of its line.
#pragma once

#include "softmax/slice.cuh"

namespace oajax {

// As floats in registers. Vectors with nothing visible are not read.
template <typename C>
struct InRegisters {
  using Mine = Slice<C>;
  using Shared = Nothing;
  static_assert(!C::kRagged);

  typename Mine::Vector vectors[C::kSteps];

  DEVICE InRegisters(Shared&, const Mine& slice, const typename C::T* element) {
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      const auto* from = element + slice.offset + step * Mine::kStep * slice.stride;
      vectors[step] = stream_vector<C::kVector>(from, step * Mine::kStep < slice.visible);
    }
  }

  DEVICE void settle(const Mine& slice, float filler) {
    if (filler == 0) return;
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      Mine::for_each_value([&](int i, int) { vectors[step][i] = slice.is_whole(step) ? vectors[step][i] : filler; });
    }
  }

  DEVICE typename Mine::Vector operator[](int step) const { return vectors[step]; }
  DEVICE void set(int step, const typename Mine::Vector& values) { vectors[step] = values; }
};

// In shared memory, in their own dtype, where a processor holds several times as many. A thread reads only what it
// copied, so there is no barrier.
template <typename C>
struct Staged {
  using Mine = Slice<C>;
  using T = typename C::T;
  static_assert(C::kVector * sizeof(T) == 16 && !C::kInner);
  struct alignas(16) Shared {
    T vectors[C::kSteps][Mine::kThreads][C::kVector];
  };

  Shared& shared;

  DEVICE Staged(Shared& shared, const Mine& slice, const T* element) : shared(shared) {
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      const int count = clamp(slice.stored - step * Mine::kStep, 0, C::kVector);
      copy_partly_async(mine(step), element + slice.offset + step * Mine::kStep, count * sizeof(T));
    }
  }

  DEVICE void settle(const Mine& slice, float filler) {
    wait_copies();
    auto fill = [&](int step) {
      auto values = (*this)[step];
      Mine::for_each_value([&](int i, int) { values[i] = slice.is_inside(step, i) ? values[i] : filler; });
      set(step, values);
    };
    if (slice.early) fill(0);
    if (filler == 0) return;
    const int whole = (slice.stored + Mine::kStep - C::kVector) / Mine::kStep;
    _Pragma("unroll 1") for (int step = whole; step < C::kSteps; ++step) fill(step);
  }

  // Each pass reads again, instead of keeping every vector in registers.
  DEVICE typename Mine::Vector operator[](int step) const {
    if (step == 0) forget_memory();
    return load_vector<C::kVector>(mine(step));
  }
  DEVICE void set(int step, const typename Mine::Vector& values) { store_vector(mine(step), values); }

 private:
  DEVICE T* mine(int step) const { return shared.vectors[step][threadIdx.x]; }
};

// The first kStaged of a kernel's arrays are staged.
template <typename C, int kIndex>
using Held = Select<(kIndex < C::kStaged), Staged<C>, InRegisters<C>>;

}  // namespace oajax
