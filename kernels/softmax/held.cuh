// Where a thread holds its vectors of one array. Creating any kind starts the loads; settle() waits for them, and
// puts `filler` wherever the thread has no value of its line. write() stores the vectors result(step) in an array
// alike.
#pragma once

#include "softmax/slice.cuh"

namespace oajax {

template <typename C>
struct WritesDirectly {
  template <typename Result>
  static DEVICE void write(const Slice<C>& slice, const Batched<typename C::T>& array, Result result) {
    UNROLL for (int step = 0; step < C::kSteps; ++step) slice.store(array[slice.batch], step, result(step));
  }
};

// As floats in registers. Vectors with nothing visible are not read, and those that an end of the line cuts are
// read value by value. With kInPlace, the kernel may overwrite the array.
template <typename C>
struct InRegisters : WritesDirectly<C> {
  using Mine = Slice<C>;
  using Shared = Nothing;

  const typename C::T* first;
  typename Mine::Vector vectors[C::kSteps];

  DEVICE InRegisters(Shared&, const Mine& slice, const Batched<const typename C::T>& array)
      : first(array[slice.batch] + slice.offset) {
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      const bool wanted = C::kRagged ? slice.is_whole(step) : step * Mine::kStep < slice.visible;
      vectors[step] = stream_vector<C::kVector, C::kInPlace>(first + step * Mine::kStep * slice.stride, wanted);
    }
  }

  DEVICE void settle(const Mine& slice, float filler) {
    if (C::kRagged) load_cut_vectors(slice);
    if (filler == 0) return;
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      Mine::for_each_value([&](int i, int) {
        vectors[step][i] = slice.is_inside(step, C::kRagged ? i : 0) ? vectors[step][i] : filler;
      });
    }
  }

  DEVICE typename Mine::Vector operator[](int step) const { return vectors[step]; }
  DEVICE void set(int step, const typename Mine::Vector& values) { vectors[step] = values; }

 private:
  DEVICE void load_cut_vectors(const Mine& slice) {
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      if (slice.is_whole(step) || step * Mine::kStep >= slice.stored) continue;
      Mine::for_each_value([&](int i, int) {
        if (slice.is_inside(step, i)) vectors[step][i] = widen(first[Mine::distance(step, i)]);
      });
    }
  }
};

// In shared memory, in their own dtype, where an SM holds several times as many. A thread reads only what it
// copied, so there is no barrier.
template <typename C>
struct Staged : WritesDirectly<C> {
  using Mine = Slice<C>;
  using T = typename C::T;
  static_assert(C::kVector * sizeof(T) == 16);
  static constexpr int kPositions = C::kVector / Mine::kLines;  // in a vector
  struct alignas(16) Shared {
    T vectors[C::kSteps][Mine::kThreads][C::kVector];
  };

  Shared& shared;

  DEVICE Staged(Shared& shared, const Mine& slice, const Batched<const T>& array) : shared(shared) {
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      const int count = clamp(slice.stored - step * Mine::kStep, 0, kPositions) * Mine::kLines;
      const T* from = array[slice.batch] + slice.offset + step * Mine::kStep * slice.stride;
      copy_partly_async(mine(step), from, count * sizeof(T));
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
    const int whole = (slice.stored + Mine::kStep - kPositions) / Mine::kStep;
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

// Lines that are shorter than a few vectors, and no whole number of them. A block copies all its lines as one run of
// memory, and each thread picks its values from there. Results go back the same way.
template <typename C>
struct Packed {
  using Mine = Slice<C>;
  using T = typename C::T;
  static constexpr int kRun = 16 / sizeof(T), kBlockLines = C::kAcross * C::kVector;
  static_assert(C::kInner && C::kPhase == kWhole && kBlockLines % kRun == 0);
  struct alignas(16) Shared {
    T values[kBlockLines * C::kAlong * C::kSteps];
  };

  Shared& shared;
  int64 first;
  int length, size;
  typename Mine::Vector vectors[C::kSteps];

  DEVICE Packed(Shared& shared, const Mine& slice, const Batched<const T>& array)
      : shared(shared), length(slice.shape.length) {
    first = int64(blockIdx.x) * kBlockLines * length;
    size = lesser<int64>(slice.shape.batches * slice.shape.lines * length - first, kBlockLines * length);
    for (int i = threadIdx.x * kRun; i < size; i += Mine::kThreads * kRun) {
      copy_partly_async(shared.values + i, array.data + first + i, lesser(size - i, kRun) * sizeof(T));
    }
  }

  DEVICE void settle(const Mine&, float filler) {
    wait_copies();
    __syncthreads();
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      Mine::for_each_value([&](int i, int) { vectors[step][i] = exists(step) ? widen(mine(step, i)) : filler; });
    }
  }

  DEVICE typename Mine::Vector operator[](int step) const { return vectors[step]; }
  DEVICE void set(int step, const typename Mine::Vector& values) { vectors[step] = values; }

  template <typename Result>
  DEVICE void write(const Mine&, const Batched<T>& array, Result result) const {
    UNROLL for (int step = 0; step < C::kSteps; ++step) {
      const auto values = result(step);
      if (exists(step)) Mine::for_each_value([&](int i, int) { mine(step, i) = narrow<T>(values[i]); });
    }
    __syncthreads();
    store_run<Mine::kThreads>(array.data + first, shared.values, size);
  }

  static DEVICE uint64 flat_line(int i) { return uint64(blockIdx.x) * kBlockLines + line_in_block(i); }

 private:
  static DEVICE int line_in_block(int i) { return i * C::kAcross + threadIdx.x % C::kAcross; }
  static DEVICE int position(int step) { return C::kAlong * step + threadIdx.x / C::kAcross; }
  DEVICE bool exists(int step) const { return step < C::kSteps - 1 || position(step) < length; }
  DEVICE T& mine(int step, int i) const { return shared.values[line_in_block(i) * length + position(step)]; }
};

// A few lines side by side on an inner axis, whose positions are no whole number of sectors apart. A block copies its
// share of all of them as one run of memory, and each thread picks its values from there whenever it needs them.
template <typename C>
struct Interleaved {
  using Mine = Slice<C>;
  using T = typename C::T;
  static constexpr int kRun = 16 / sizeof(T), kPositions = C::kAlong * C::kSteps;
  static_assert(C::kInner && C::kVector == 1);
  struct alignas(16) Shared {
    T values[round_up(kPositions * C::kWidth + kRun, kRun)];
  };

  Shared& shared;
  int64 first;  // within the batch element
  Span run;     // in shared memory, where it is aligned as in the array
  int stored;
  float filler;

  DEVICE Interleaved(Shared& shared, const Mine& slice, const Batched<const T>& array)
      : shared(shared), stored(slice.stored) {
    const int64 position = int64(slice.split) * kPositions;
    const int early = (array.offset(slice.batch) + position * C::kWidth) % kRun;
    first = position * C::kWidth - early;
    run = {early, early + int(lesser<int64>(slice.shape.length - position, kPositions)) * C::kWidth};
    for (int i = threadIdx.x * kRun; i < run.end; i += Mine::kThreads * kRun) {
      copy_partly_async(shared.values + i, array[slice.batch] + first + i, lesser(run.end - i, kRun) * sizeof(T));
    }
  }

  DEVICE void settle(const Mine&, float filler) {
    this->filler = filler;
    wait_copies();
    __syncthreads();
  }

  DEVICE typename Mine::Vector operator[](int step) const {
    if (step == 0) forget_memory();
    return {exists(step) ? widen(mine(step)) : filler};
  }
  DEVICE void set(int step, const typename Mine::Vector& values) const {
    if (exists(step)) mine(step) = narrow<T>(values[0]);
  }

  template <typename Result>
  DEVICE void write(const Mine& slice, const Batched<T>& array, Result result) const {
    UNROLL for (int step = 0; step < C::kSteps; ++step) set(step, result(step));
    __syncthreads();
    T* to = array[slice.batch] + first;
    const int aligned = lesser(round_up(run.first, kRun), run.end);
    if (const int i = run.first + threadIdx.x; i < aligned) to[i] = shared.values[i];
    store_run<Mine::kThreads>(to + aligned, shared.values + aligned, run.end - aligned);
  }

 private:
  DEVICE bool exists(int step) const { return step * Mine::kStep < stored; }
  DEVICE T& mine(int step) const {
    return shared
        .values[run.first + (step * C::kAlong + threadIdx.x / C::kAcross) * C::kWidth + threadIdx.x % C::kAcross];
  }
};

// The first kStaged of a kernel's arrays are staged.
template <typename C, int kIndex>
using InVectors = Select<(kIndex < C::kStaged), Staged<C>, InRegisters<C>>;

template <typename C, int kIndex>
using Held = Select<C::kPacked, Packed<C>, Select<(C::kWidth > 0), Interleaved<C>, InVectors<C, kIndex>>>;

}  // namespace oajax
