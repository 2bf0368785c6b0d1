// The one XLA FFI handler. Kernels and their plan arrive as attributes of the custom call, so a compiled
// program is self-contained and no Python runs at launch.
#include <map>
#include <mutex>
#include <utility>

#include "driver.h"
#include "plan.h"

namespace oajax {
namespace {

namespace ffi = xla::ffi;
using driver::Handle;

// Answers from the driver, shared by the threads of all GPUs. The lock is never held while the driver is asked: that
// may wait for a collective on one GPU, which in turn waits for another GPU's thread to launch its part.
template <typename Question, typename Answer>
class Answers {
 public:
  // Threads that race may each call `ask`. They all get the answer that was stored first.
  template <typename Ask>
  Answer Get(const Question& question, Ask ask) {
    {
      std::lock_guard lock(mutex_);
      if (const auto known = known_.find(question); known != known_.end()) return known->second;
    }
    const Answer answer = ask();
    std::lock_guard lock(mutex_);
    return known_.emplace(question, answer).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<Question, Answer> known_;
};

class Gpu {
 public:
  explicit Gpu(Handle stream) : stream_(stream) {
    OAJAX_DRIVER(cuStreamGetCtx, stream, &context_);
    OAJAX_DRIVER(cuCtxSetCurrent, context_);
  }

  // Loads the kernel into this context on first use.
  Handle Function(const Kernel& kernel) {
    static Answers<std::pair<Handle, int64_t>, Handle> functions;
    return functions.Get({context_, kernel.digest}, [&] { return Load(kernel); });
  }

  int Sms() {
    int device, count;
    OAJAX_DRIVER(cuCtxGetDevice, &device);
    OAJAX_DRIVER(cuDeviceGetAttribute, &count, driver::kMultiprocessorCount, device);
    return count;
  }

  void Zero(const Buffer& buffer) { OAJAX_DRIVER(cuMemsetD8Async, buffer.data, 0, buffer.bytes, stream_); }

  void Encode(const TensorLayout& layout, Argument& map) {
    const uint32_t every_element[5] = {1, 1, 1, 1, 1};
    OAJAX_DRIVER(cuTensorMapEncodeTiled, &map, layout.type, layout.rank, layout.base, layout.sizes, layout.byte_strides,
                 layout.box, every_element, /*interleave=*/0, layout.swizzle, driver::kPromoteL2To128Bytes,
                 /*fill with zeros*/ 0);
  }

  // Clusters of more than 8 blocks are not portable: a slice of a GPU, for one, may have no room for them.
  bool Fits(const Kernel& kernel, unsigned cluster) {
    static Answers<std::pair<Handle, unsigned>, bool> answers;
    const Handle function = Function(kernel);
    return answers.Get({function, cluster}, [&] {
      driver::LaunchAttribute attribute;
      const driver::LaunchConfig config = Configure(kernel, cluster, cluster, attribute);
      int largest;
      OAJAX_DRIVER(cuOccupancyMaxPotentialClusterSize, &largest, function, &config);
      return int(cluster) <= largest;
    });
  }

  void Launch(const Kernel& kernel, unsigned blocks, unsigned cluster, void** arguments) {
    driver::LaunchAttribute attribute;
    const driver::LaunchConfig config = Configure(kernel, blocks, cluster, attribute);
    OAJAX_DRIVER(cuLaunchKernelEx, &config, Function(kernel), arguments, nullptr);
  }

 private:
  // The result points to `attribute`.
  driver::LaunchConfig Configure(const Kernel& kernel, unsigned blocks, unsigned cluster,
                                 driver::LaunchAttribute& attribute) {
    if (cluster > driver::kPortableCluster)
      OAJAX_DRIVER(cuFuncSetAttribute, Function(kernel), driver::kAllowLargeClusters, 1);
    attribute = {driver::kClusterDimension, {cluster, 1, 1}};
    const unsigned threads = kernel.threads, shared_bytes = kernel.shared_bytes;
    return {{blocks, 1, 1}, {threads, 1, 1}, shared_bytes, stream_, &attribute, cluster > 1};
  }

  static Handle Load(const Kernel& kernel) {
    const std::string aligned_image(kernel.image);
    Handle library, entry, function;
    OAJAX_DRIVER(cuLibraryLoadData, &library, aligned_image.data(), nullptr, nullptr, 0u, nullptr, nullptr, 0u);
    OAJAX_DRIVER(cuLibraryGetKernel, &entry, library, kernel.symbol);
    OAJAX_DRIVER(cuKernelGetFunction, &function, entry);  // The driver would otherwise load at first launch.
    OAJAX_DRIVER(cuFuncSetAttribute, function, driver::kMaxDynamicSharedBytes, kernel.shared_bytes);
    return function;
  }

  Handle stream_, context_;
};

// Loading a module while NCCL kernels run can deadlock several GPUs, so it happens before the program starts.
ffi::Error Initialize(Handle stream, ffi::RemainingArgs, ffi::RemainingRets, Words, Words table,
                      std::string_view images) {
  return ReportErrors([&] {
    Gpu gpu(stream);
    const Kernels kernels{table, images};
    for (size_t i = 0; i < kernels.size(); ++i) {
      try {
        gpu.Function(kernels[i]);
      } catch (const std::exception& error) {
        throw std::runtime_error(std::string("loading kernel ") + kernels[i].name + ": " + error.what());
      }
    }
  });
}

ffi::Error Execute(Handle stream, ffi::RemainingArgs operands, ffi::RemainingRets results, Words plan, Words table,
                   std::string_view images) {
  return ReportErrors([&] {
    Gpu gpu(stream);
    const Kernels kernels{table, images};
    const std::vector<Buffer> buffers = CollectBuffers(operands, results);
    PlanRunner(gpu, buffers).Run(CheckedSteps(plan, kernels, buffers, operands.size()), kernels);
  });
}

template <ffi::ExecutionStage kStage>
auto Signature() {
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<Handle>>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<Words>("steps")
      .template Attr<Words>("kernels")
      .template Attr<std::string_view>("images");
}

}  // namespace
}  // namespace oajax

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(oajax_initialize, oajax::Initialize,
                              oajax::Signature<xla::ffi::ExecutionStage::kInitialize>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(oajax_execute, oajax::Execute, oajax::Signature<xla::ffi::ExecutionStage::kExecute>(),
                              {xla::ffi::Traits::kCmdBufferCompatible});

extern "C" void oajax_reads_format_2() {}

#pragma GCC visibility pop
