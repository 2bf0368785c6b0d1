// The buffers of one call, and the check that a kernel will not overwrite what it has yet to read.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace oajax {

using Words = xla::ffi::Span<const int64_t>;

struct Buffer {
  void* data;
  size_t bytes;
  Words dimensions;

  uintptr_t begin() const { return reinterpret_cast<uintptr_t>(data); }
  uintptr_t end() const { return begin() + bytes; }
  bool Overlaps(const Buffer& other) const { return std::max(begin(), other.begin()) < std::min(end(), other.end()); }
  bool Coincides(const Buffer& other) const { return data == other.data && bytes == other.bytes; }
};

// Operands first, then results and scratch.
inline std::vector<Buffer> CollectBuffers(xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results) {
  std::vector<Buffer> buffers;
  buffers.reserve(operands.size() + results.size());
  auto add = [&](xla::ffi::AnyBuffer buffer) {
    buffers.push_back({buffer.untyped_data(), buffer.size_bytes(), buffer.dimensions()});
  };
  for (size_t i = 0; i < operands.size(); ++i) add(*operands.get<xla::ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) add(**results.get<xla::ffi::AnyBuffer>(i));
  return buffers;
}

// A result may share memory with another buffer only if they coincide and is_declared(other, result).
template <typename IsDeclared>
void RefuseOverlap(const std::vector<Buffer>& buffers, size_t operands, IsDeclared is_declared) {
  for (size_t result = operands; result < buffers.size(); ++result) {
    for (size_t other = 0; other < result; ++other) {
      if (!buffers[result].Overlaps(buffers[other])) continue;
      if (buffers[result].Coincides(buffers[other]) && is_declared(other, result)) continue;
      const std::string name =
          other < operands ? "operand " + std::to_string(other) : "result " + std::to_string(other - operands);
      throw std::runtime_error("XLA put result " + std::to_string(result - operands) + " on top of " + name +
                               ", which would give wrong values. Pass the result through "
                               "jax.lax.optimization_barrier, or export the program again");
    }
  }
}

}  // namespace oajax
