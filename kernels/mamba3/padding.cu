// The tokens past a sequence's length, in arrays [batch, L, width].
#include "common/sum.cu"
#include "mamba3/tokens.cuh"

namespace oajax {

// Sets them to 0. A block owns a stretch of one sequence.
template <typename C>
struct Mamba3ClearPadding {
  static constexpr int kThreads = 256, kVector = C::kVector;
  using Shared = Nothing;

  Batched<typename C::T> array;
  Lengths lengths;
  int64 width;
  uint32 stretches;

  DEVICE void run(Shared&) const {
    const int64 batch = blockIdx.x / stretches, start = int64(blockIdx.x % stretches) * C::kStretch;
    const int64 first = greater(start, lengths.of(batch) * width),
                end = lesser(start + C::kStretch, lengths.capacity * width);
    for (int64 index = first + threadIdx.x * kVector; index < end; index += kThreads * kVector) {
      store_vector(array[batch] + index, Floats<kVector>{});
    }
  }
};

// The portable tier's sum of dq or dk over each group's heads, which skips them.
template <typename C>
struct Mamba3SumHeads : SumParts<C> {
  Lengths lengths;
  int64 width;

  DEVICE void run(Nothing& shared) const {
    const int64 token = this->my_index() / width;
    if (lengths && this->is_needed() && token % lengths.capacity >= lengths.of(token / lengths.capacity)) return;
    if (this->is_needed() && lengths.skips(token / lengths.capacity)) return;
    SumParts<C>::run(shared);
  }
};

}  // namespace oajax
