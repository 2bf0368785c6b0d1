// Runs a generated function on rows of 32-bit words. A thread owns a row.
#include "common/scalar.cuh"

namespace oajax {

template <typename C>
struct Evaluate {
  static constexpr int kThreads = 32;
  using Shared = Nothing;

  typename C::Function function;
  const int* arguments;
  int* results;

  DEVICE void run(Shared&) const {
    const int row = blockIdx.x * kThreads + threadIdx.x;
    function(arguments + row * C::kArguments, results + row * C::kResults);
  }
};

}  // namespace oajax
