// Copies a matrix of 16-bit values into one whose rows are whole vectors, as TMA needs. The added columns are 0.
//
// A thread owns one vector of the copy.
#include "common/vector.cuh"

namespace oajax {

template <typename C>
struct WidenRows {
  static constexpr int kThreads = C::kThreads, kVector = 8, kRun = C::kRun;
  using Shared = Nothing;

  const typename C::T* narrow_rows;
  typename C::T* wide_rows;
  int64 rows;
  int width;

  DEVICE void run(Shared&) const {
    const uint32 vectors = ceil_div(width, kVector);
    const uint64 index = uint64(blockIdx.x) * kThreads + threadIdx.x, row = index / vectors;
    if (row >= rows) return;
    const int first = (index - row * vectors) * kVector;
    Floats<kVector> values{};
    UNROLL for (int offset = 0; offset < kVector; offset += kRun) {
      if (first + offset >= width) break;
      const auto run = load_vector<kRun>(narrow_rows + row * width + first + offset);
      UNROLL for (int i = 0; i < kRun; ++i) values[offset + i] = run[i];
    }
    store_vector(wide_rows + index * kVector, values);
  }
};

}  // namespace oajax
