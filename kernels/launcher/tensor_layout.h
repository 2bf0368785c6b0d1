#pragma once

#include <cstdint>

namespace oajax {

// The arguments of cuTensorMapEncodeTiled, innermost axis first.
struct TensorLayout {
  void* base;
  uint64_t sizes[5], byte_strides[4];
  uint32_t box[5], type, swizzle, rank;
};

}  // namespace oajax
