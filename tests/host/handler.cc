// The launcher's counterpart for XLA's CPU back end. It evaluates the same plans; a kernel's image is the
// path of a shared library.
#include <dlfcn.h>

#include <deque>
#include <mutex>

#include "guarded.h"
#include "launcher/plan.h"
#include "scheduler.h"

namespace {

namespace ffi = xla::ffi;

std::mutex mutex;
std::string call_log;
unsigned largest_cluster = 16;

struct HostDevice {
  const std::deque<host::GuardedMemory>& memory;

  int Sms() { return host::kSms; }

  bool Fits(const oajax::Kernel&, unsigned cluster) { return cluster <= largest_cluster; }

  void Zero(const oajax::Buffer& buffer) { std::memset(buffer.data, 0, buffer.bytes); }

  void Encode(const oajax::TensorLayout& layout, oajax::Argument& map) {
    static_assert(sizeof layout <= sizeof map);
    std::memcpy(&map, &layout, sizeof layout);
  }

  void Launch(const oajax::Kernel& kernel, unsigned blocks, unsigned cluster, void** arguments) {
    if (!Fits(kernel, cluster)) throw std::runtime_error("the device has no room for this cluster");
    void* library = dlopen(std::string(kernel.image).c_str(), RTLD_NOW);
    if (!library) throw std::runtime_error(dlerror());
    const auto entry = reinterpret_cast<host::Entry>(dlsym(library, kernel.symbol));
    host::RunGrid(entry, arguments, blocks, cluster, kernel.threads, kernel.shared_bytes);
    for (const auto& buffer : memory) buffer.CheckSlack();
  }
};

// One line per call: its first kernel, and the dimensions of its buffers.
void Log(const oajax::Kernel& first, const std::vector<oajax::Buffer>& buffers) {
  call_log += first.name;
  for (const oajax::Buffer& buffer : buffers) {
    call_log += ' ';
    for (int64_t size : buffer.dimensions) call_log += std::to_string(size) + ',';
  }
  call_log += '\n';
}

ffi::Error Execute(ffi::RemainingArgs operands, ffi::RemainingRets results, oajax::Words plan, oajax::Words table,
                   std::string_view images) {
  return oajax::ReportErrors([&] {
    std::lock_guard lock(mutex);
    const oajax::Kernels kernels{table, images};
    const std::vector<oajax::Buffer> buffers = oajax::CollectBuffers(operands, results);
    const oajax::Words steps = oajax::CheckedSteps(plan, kernels, buffers, operands.size());
    Log(kernels[0], buffers);
    std::vector<oajax::Buffer> copies = buffers;
    std::deque<host::GuardedMemory> memory;
    for (size_t i = 0; i < buffers.size(); ++i) copies[i].data = memory.emplace_back(buffers[i].bytes).data();
    for (size_t i = 0; i < operands.size(); ++i) {
      // A result that lies on its operand does so here too.
      for (size_t result = operands.size(); result < buffers.size(); ++result) {
        if (buffers[result].Overlaps(buffers[i])) copies[i].data = copies[result].data;
      }
      std::memcpy(copies[i].data, buffers[i].data, buffers[i].bytes);
      memory[i].ForbidWrites();
    }
    HostDevice device{memory};
    oajax::PlanRunner(device, copies).Run(steps, kernels);
    for (size_t i = operands.size(); i < buffers.size(); ++i) {
      std::memcpy(buffers[i].data, copies[i].data, buffers[i].bytes);
    }
  });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(oajax_host_execute, Execute,
                              ffi::Ffi::Bind()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<oajax::Words>("steps")
                                  .Attr<oajax::Words>("kernels")
                                  .Attr<std::string_view>("images"));

extern "C" const char* oajax_host_take_log() {
  static std::string taken;
  std::lock_guard lock(mutex);
  taken.clear();
  taken.swap(call_log);
  return taken.c_str();
}

extern "C" void oajax_host_seed(unsigned seed) { host::Seed(seed); }
extern "C" void oajax_host_limit_clusters(unsigned blocks) { largest_cluster = blocks; }
