// Divides lines along the softmax axis among threads, so that each value is held in a register.
//
// A batch element is [lines, length] when the axis is last, and [length, lines] when it is an inner one.
// kAlong threads share a line, each holding kSteps vectors; kAcross such groups make a block. Vectors always
// run along memory: on an inner axis, a thread therefore takes part in kVector neighbouring lines.
// A line that is too long for one block is cut into `parts`.
#pragma once

#include "common/batched.cuh"
#include "common/reduce.cuh"

namespace oajax {

// A cut line takes three launches: kMeasure reduces each part, MergeParts joins them, and kFinish writes.
enum Phase { kWhole, kMeasure, kFinish };

struct LineShape {
  uint64 batches, lines = 1;
  int64 length;
  uint32 parts = 1;
  bool causal = false;  // line i ends after position i
};

// A sum of exponentials, as exp(peak) x total. A plain sum has peak 0.
struct alignas(8) Summary {
  float peak, total;
};

DEVICE float shift_of(float peak) { return peak == -kInfinity ? 0 : peak; }

// Subtracts first: scaling x and the shift separately would lose huge logits.
DEVICE float shifted_exp(float x, float shift) { return fast_exp2((x - shift) * kLog2e); }

template <typename C>
struct Slice {
  static constexpr int kVector = C::kVector, kSteps = C::kSteps, kThreads = C::kAlong * C::kAcross;
  static constexpr int kLines = C::kInner ? kVector : 1;
  static constexpr int kStep = C::kAlong * kVector / kLines;  // positions between a thread's vectors
  using Values = Array<Floats<kVector>, kSteps>;
  using PerLine = Floats<kLines>;
  using Reduction = ThreadReduction<kThreads, C::kAlong, C::kInner ? C::kAcross : 1, kLines>;

  int64 batch, line, flat_line, position, offset, stride;
  int part;
  int stored, visible;  // positions from `position` on that exist, and that matter
  bool leads;           // whether this thread reports for its lines

  DEVICE explicit Slice(const LineShape& shape) {
    const uint32 along = C::kInner ? threadIdx.x / C::kAcross : threadIdx.x % C::kAlong;
    const uint32 across = C::kInner ? threadIdx.x % C::kAcross : threadIdx.x / C::kAlong;
    uint32 block = blockIdx.x;
    part = take_coordinate(block, shape.parts);
    uint64 index = flat_line = (uint64(block) * C::kAcross + across) * kLines;
    const bool exists = index < shape.batches * shape.lines;
    line = take_coordinate(index, shape.lines);
    batch = index;
    position = int64(part) * kStep * kSteps + along * (kVector / kLines);
    stride = C::kInner ? shape.lines : 1;
    offset = position * stride + (C::kInner ? line : line * shape.length);
    stored = exists ? lesser<int64>(shape.length - position, kStep * kSteps) : 0;
    visible = shape.causal ? clamp<int64>(line + 1 - position, 0, greater(stored, 0)) : stored;
    leads = exists && along == 0;
  }

  // Vectors with nothing visible are not read, and hold 0.
  template <typename T>
  DEVICE Values load(const T* first) const {
    Values values;
    UNROLL for (int step = 0; step < kSteps; ++step) {
      values[step] = stream_vector<kVector>(first + step * kStep * stride, step * kStep < visible);
    }
    return values;
  }

  template <typename T>
  DEVICE void store(T* first, const Values& values) const {
    UNROLL for (int step = 0; step < kSteps; ++step) {
      if (step * kStep < stored) store_vector(first + step * kStep * stride, values[step]);
    }
  }

  // Calls visit(step, index in the vector, which of this thread's lines).
  template <typename Visit>
  static DEVICE void for_each(Visit visit) {
    UNROLL for (int step = 0; step < kSteps; ++step) {
      UNROLL for (int i = 0; i < kVector; ++i) visit(step, i, i % kLines);
    }
  }
};

}  // namespace oajax
