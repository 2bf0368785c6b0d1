// Divides lines along the softmax axis among threads, so that each value is read once and held on chip.
//
// A batch element is [lines, length] when the axis is last, and [length, lines] when it is an inner one.
// kAlong threads share a line, each with kSteps vectors; kAcross such sets make a block. Vectors always run along
// memory: on an inner axis, a thread therefore takes part in kVector neighbouring lines. A line that is too long
// for one block is divided into `splits`.
//
// With kRagged, lines start and end anywhere within a vector, and a line's first vector starts before it. With
// kPacked, lines are short and pass through shared memory (held.cuh), which lets them be read as on an inner axis.
// With a kWidth, an inner axis has only that many lines. `lines` is then kAcross, so a block has one run of memory.
#pragma once

#include "common/batched.cuh"
#include "common/reduce.cuh"

namespace oajax {

// A line's splits meet within one launch if they form a cluster. Otherwise kMeasure reduces each split,
// merge.cu joins them, and kFinish reads them again and writes.
enum Phase { kWhole, kMeasure, kFinish };

struct LineShape {
  uint64 batches, lines = 1;
  int64 length;
  uint32 splits = 1;
  bool causal = false;  // line i ends after position i
};

template <typename C>
struct Slice {
  static constexpr int kVector = C::kVector, kSteps = C::kSteps, kThreads = C::kAlong * C::kAcross;
  static constexpr int kLines = C::kInner ? kVector : 1;
  static constexpr int kStep = C::kAlong * kVector / kLines;  // positions between a thread's vectors
  using Vector = Floats<kVector>;
  using PerLine = Floats<kLines>;

  LineShape shape;
  int64 batch, line, flat_line, position, offset, stride;
  int split;
  int early;            // positions from `position` on that lie before the line
  int stored, visible;  // positions from `position` on that exist, and that matter
  bool is_first;        // among the threads that share its lines in this block
  bool exists, leads;   // whether this thread has lines, and whether it reports for them

  // What was measured last is still in the cache.
  DEVICE explicit Slice(const LineShape& shape)
      : Slice(shape, C::kPhase == kFinish ? gridDim.x - 1 - blockIdx.x : blockIdx.x) {}

  DEVICE Slice(const LineShape& shape, uint32 block) : shape(shape) {
    const uint32 along = C::kInner ? threadIdx.x / C::kAcross : threadIdx.x % C::kAlong;
    const uint32 across = C::kInner ? threadIdx.x % C::kAcross : threadIdx.x / C::kAlong;
    split = take_coordinate(block, C::kCluster > 1 ? uint32(C::kCluster) : shape.splits);
    uint64 index = flat_line = (uint64(block) * C::kAcross + across) * kLines;
    is_first = along == 0;
    exists = index < shape.batches * shape.lines && (!C::kWidth || across < C::kWidth);
    leads = exists && is_first;
    line = take_coordinate(index, shape.lines);
    batch = index;
    position = int64(split) * kStep * kSteps + along * (kVector / kLines);
    if (C::kRagged) position -= uint32(flat_line) * uint32(shape.length) % kVector;
    stride = C::kWidth ? C::kWidth : C::kInner ? shape.lines : 1;
    offset = position * stride + (C::kInner ? line : line * shape.length);
    early = C::kRagged && position < 0 ? -position : 0;
    stored = exists ? clamp<int64>(shape.length - position, 0, kStep * kSteps) : 0;
    visible = shape.causal ? clamp<int64>(line + 1 - position, 0, stored) : stored;
  }

  // Of value i of a vector, from `position` on.
  static DEVICE int distance(int step, int i) { return step * kStep + (C::kInner ? 0 : i); }
  DEVICE bool is_inside(int step, int i) const { return distance(step, i) >= early && distance(step, i) < stored; }
  DEVICE bool is_whole(int step) const { return is_inside(step, 0) && (!C::kRagged || is_inside(step, kVector - 1)); }

  template <typename T>
  DEVICE void store(T* element, int step, const Vector& values) const {
    T* to = element + offset + step * kStep * stride;
    if (is_whole(step)) {
      store_vector(to, values);
    } else if (C::kRagged && step * kStep < stored) {
      UNROLL for (int i = 0; i < kVector; ++i) {
        if (is_inside(step, i)) to[i] = narrow<T>(values[i]);
      }
    }
  }

  // Calls visit(index in a vector, which of this thread's lines).
  template <typename Visit>
  static DEVICE void for_each_value(Visit visit) {
    UNROLL for (int i = 0; i < kVector; ++i) visit(i, i % kLines);
  }
};

}  // namespace oajax
