// A mask over the lines of slice.cuh, which may be shared along any axis.
#pragma once

#include "softmax/slice.cuh"

namespace oajax {

template <typename C>
struct LineMask {
  using Mine = Slice<C>;

  Batched<const typename C::Mask> array;
  int64 line_stride = 0, position_stride = 0;
  bool has_vectors = false;

  DEVICE explicit operator bool() const { return bool(array); }

  // What lies under one of this thread's vectors.
  DEVICE typename Mine::Vector load(const Mine& slice, int step) const {
    const auto* first =
        array[slice.batch] + slice.line * line_stride + (slice.position + step * Mine::kStep) * position_stride;
    const bool wanted = step * Mine::kStep < slice.visible;
    if (has_vectors && !C::kRagged) return stream_vector<C::kVector>(first, wanted);
    typename Mine::Vector values{};
    Mine::for_each_value([&](int i, int) {
      if (C::kRagged ? slice.is_inside(step, i) : wanted) values[i] = widen(first[has_vectors ? i : 0]);
    });
    return values;
  }
};

}  // namespace oajax
