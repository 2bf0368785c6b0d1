// out[o, i] = Σ_c parts[o, c, i], added in order of c, so that the bits do not depend on timing.
//
// A thread owns one vector of the output.
#include "common/vector.cuh"

namespace oajax {

template <typename C>
struct SumParts {
  static constexpr int kThreads = 256, kVector = C::kVector;
  using Shared = Nothing;

  const typename C::Part* parts;
  typename C::Out* out;
  int64 outer, count, inner;

  static DEVICE int64 my_index() { return (int64(blockIdx.x) * kThreads + threadIdx.x) * kVector; }
  DEVICE bool is_needed() const { return my_index() < outer * inner; }

  DEVICE void run(Shared&) const {
    if (!is_needed()) return;
    const int64 index = my_index();
    const auto* first = parts + index / inner * count * inner + index % inner;
    Floats<kVector> total{};
    _Pragma("unroll 8") for (int64 part = 0; part < count; ++part) {
      const auto values = load_vector<kVector>(first + part * inner);
      UNROLL for (int i = 0; i < kVector; ++i) total[i] += values[i];
    }
    store_vector(out + index, total);
  }
};

}  // namespace oajax
