// Evaluates a launch plan against the buffers of one call. oajax/_runtime/encoding.py writes the format:
//
//   plan       = kAliases count (operand result)... step...
//   step       = kZero buffer | launch | kIfItFits launch_words otherwise_words launch step...
//   launch     = kLaunch kernel cluster blocks:expression count argument...
//   argument   = kPointer buffer | kScalar expression
//              | kTensorMap buffer type swizzle rank size:expression... stride:expression... box...
//   expression = kConstant value | kDimension buffer axis | kSms | operator expression expression
//
// Stored exports may hold format 1, which has neither kAliases nor kIfItFits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "buffers.h"
#include "tensor_layout.h"

namespace oajax {

struct Kernel {
  int64_t digest;
  const char* name;
  const char* symbol;
  std::string_view image;
  int threads, shared_bytes;
};

// Each row of `table` is a Kernel, with its strings given as offsets into `images`.
struct Kernels {
  static constexpr size_t kColumns = 7;
  Words table;
  std::string_view images;

  size_t size() const { return table.size() / kColumns; }
  Kernel operator[](size_t index) const {
    const int64_t* row = table.begin() + index * kColumns;
    return {row[0], &images[row[1]], &images[row[2]], images.substr(row[3], row[4]), int(row[5]), int(row[6])};
  }
};

// Holds any kernel argument. A tensor map is the largest.
struct alignas(128) Argument {
  char bytes[128];
};

enum PlanStep { kZero, kLaunch, kAliases, kIfItFits };

// Returns the plan's steps, if the buffers overlap only as it declares.
inline Words CheckedSteps(Words plan, Kernels kernels, const std::vector<Buffer>& buffers, size_t operands) {
  const bool declares = plan[0] == kAliases;
  const size_t first_step = declares ? 2 + 2 * plan[1] : 0;
  try {
    RefuseOverlap(buffers, operands, [&](int64_t operand, int64_t result) {
      // Format 1 had one call that works in place, and did not say so.
      if (!declares) return std::string_view(kernels[0].name) == "oajax_mamba3_step";
      for (size_t pair = 2; pair < first_step; pair += 2) {
        if (plan[pair] == operand && plan[pair + 1] == result) return true;
      }
      return false;
    });
  } catch (const std::exception& error) {
    throw std::runtime_error(std::string("kernel ") + kernels[0].name + ": " + error.what());
  }
  return Words(plan.begin() + first_step, plan.size() - first_step);
}

// A Device has Sms(), Zero(buffer), Encode(layout, argument), Fits(kernel, cluster) and
// Launch(kernel, blocks, cluster, arguments).
template <typename Device>
class PlanRunner {
 public:
  PlanRunner(Device& device, const std::vector<Buffer>& buffers) : device_(device), buffers_(buffers) {}

  void Run(Words steps, Kernels kernels) {
    for (word_ = steps.begin(); word_ != steps.end();) {
      const int64_t step = Next();
      if (step == kZero) device_.Zero(NextBuffer());
      if (step == kLaunch) Launch(kernels[Next()]);
      if (step == kIfItFits) LaunchIfItFits(kernels);
    }
  }

 private:
  enum Kind { kPointer, kScalar, kTensorMap };
  enum Node { kConstant, kDimension, kSms, kAdd, kMultiply, kDivide, kMinimum };

  int64_t Next() { return *word_++; }
  const Buffer& NextBuffer() { return buffers_.at(Next()); }

  void Launch(const Kernel& kernel) {
    try {
      const int cluster = Next();
      const int64_t blocks = Evaluate();
      std::vector<Argument> arguments(Next());
      std::vector<void*> addresses;
      addresses.reserve(arguments.size());
      for (Argument& argument : arguments) {
        Fill(argument);
        addresses.push_back(&argument);
      }
      if (blocks > INT32_MAX) throw std::runtime_error(std::to_string(blocks) + " blocks exceed a grid");
      if (blocks > 0) device_.Launch(kernel, blocks, cluster, addresses.data());
    } catch (const std::exception& error) {
      throw std::runtime_error(std::string("kernel ") + kernel.name + ": " + error.what());
    }
  }

  // Leaves the steps that replace the launch to Run, or skips them.
  void LaunchIfItFits(Kernels kernels) {
    const int64_t launch_words = Next(), otherwise_words = Next();
    const int64_t* otherwise = word_ + launch_words;
    Next();  // kLaunch
    const Kernel kernel = kernels[Next()];
    const bool fits = device_.Fits(kernel, /*cluster=*/*word_);
    if (fits) Launch(kernel);
    word_ = fits ? otherwise + otherwise_words : otherwise;
  }

  void Fill(Argument& argument) {
    const int64_t kind = Next();
    if (kind == kTensorMap) return device_.Encode(NextLayout(), argument);
    const int64_t bits = kind == kPointer ? reinterpret_cast<int64_t>(NextBuffer().data) : Evaluate();
    if (kind == kPointer && bits % 16) throw std::runtime_error("a buffer is not aligned to 16 bytes");
    std::memcpy(&argument, &bits, sizeof bits);
  }

  TensorLayout NextLayout() {
    TensorLayout layout{NextBuffer().data};
    layout.type = Next();
    layout.swizzle = Next();
    layout.rank = Next();
    for (uint32_t axis = 0; axis < layout.rank; ++axis) layout.sizes[axis] = Evaluate();
    for (uint32_t axis = 1; axis < layout.rank; ++axis) layout.byte_strides[axis - 1] = Evaluate();
    for (uint32_t axis = 0; axis < layout.rank; ++axis) layout.box[axis] = Next();
    return layout;
  }

  int64_t Evaluate() {
    const int64_t node = Next();
    if (node == kConstant) return Next();
    if (node == kSms) return device_.Sms();
    if (node == kDimension) {
      const Buffer& buffer = NextBuffer();
      return buffer.dimensions[Next()];
    }
    const int64_t left = Evaluate(), right = Evaluate();
    if (node == kAdd) return left + right;
    if (node == kMultiply) return left * right;
    if (node == kMinimum) return std::min(left, right);
    if (right == 0) throw std::runtime_error("the plan divides by zero");
    return left / right;
  }

  Device& device_;
  const std::vector<Buffer>& buffers_;
  const int64_t* word_ = nullptr;
};

// XLA turns the error into a Python exception; a C++ exception would end the process.
template <typename Action>
xla::ffi::Error ReportErrors(Action action) {
  try {
    action();
    return xla::ffi::Error::Success();
  } catch (const std::exception& error) {
    return xla::ffi::Error::Internal(std::string("oajax: ") + error.what());
  }
}

}  // namespace oajax
