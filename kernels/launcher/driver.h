// The part of the CUDA driver that the launcher calls. It is opened at run time, so that building and
// importing oajax need neither a toolkit nor a GPU.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace oajax::driver {

using Handle = void*;  // a context, stream, library, kernel or function

constexpr int kMultiprocessorCount = 16;   // CUdevice_attribute
constexpr int kMaxDynamicSharedBytes = 8;  // CUfunction_attribute
constexpr int kAllowLargeClusters = 14, kPortableCluster = 8;
constexpr int kClusterDimension = 4;     // CUlaunchAttributeID
constexpr int kPromoteL2To128Bytes = 2;  // CUtensorMapL2promotion

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

inline void* Find(const char* name) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error("cannot open the CUDA driver, libcuda.so.1");
  void* function = dlsym(library, name);
  if (!function) throw std::runtime_error(std::string("the CUDA driver is too old: it lacks ") + name);
  return function;
}

template <typename... Arguments>
void Call(const char* name, void* function, Arguments... arguments) {
  const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  if (status == 0) return;
  const char* reason = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(Find("cuGetErrorString"))(status, &reason);
  throw std::runtime_error(std::string(name) + " failed with status " + std::to_string(status) + ": " +
                           (reason ? reason : "unknown"));
}

}  // namespace oajax::driver

// Looks the function up once per call site, and throws if it fails.
#define OAJAX_DRIVER(name, ...)                        \
  do {                                                 \
    static void* address = oajax::driver::Find(#name); \
    oajax::driver::Call(#name, address, __VA_ARGS__);  \
  } while (false)
