// Reads a plan's words as the launcher does, and prints what it would ask of the driver.
#include <iostream>

#include "launcher/plan.h"

struct PrintingDevice {
  unsigned largest_cluster;

  int Sms() { return 132; }
  bool Fits(const oajax::Kernel&, unsigned cluster) { return cluster <= largest_cluster; }
  void Zero(const oajax::Buffer&) { std::cout << "zero\n"; }

  void Encode(const oajax::TensorLayout& layout, oajax::Argument&) {
    std::cout << "tensor map of type " << layout.type << ", swizzle " << layout.swizzle << ", size/stride/box";
    for (unsigned axis = 0; axis < layout.rank; ++axis) {
      std::cout << ' ' << layout.sizes[axis] << '/' << (axis ? layout.byte_strides[axis - 1] : 0) << '/'
                << layout.box[axis];
    }
    std::cout << '\n';
  }

  void Launch(const oajax::Kernel& kernel, unsigned blocks, unsigned cluster, void**) {
    std::cout << kernel.name << ": " << blocks << " blocks of " << kernel.threads << ", cluster " << cluster << '\n';
  }
};

// Buffers with equal `places` lie on top of each other.
extern "C" void print_plan(const int64_t* plan, int words, const int64_t* table, int cells, const char* images,
                           int bytes, const int64_t* places, int count, int operands, unsigned largest_cluster) {
  const oajax::Kernels kernels{oajax::Words(table, cells), std::string_view(images, bytes)};
  std::vector<oajax::Argument> memory(count);
  std::vector<oajax::Buffer> buffers;
  for (int i = 0; i < count; ++i) buffers.push_back({&memory[places[i]], sizeof(oajax::Argument), {}});
  PrintingDevice device{largest_cluster};
  try {
    const oajax::Words steps = oajax::CheckedSteps(oajax::Words(plan, words), kernels, buffers, operands);
    oajax::PlanRunner(device, buffers).Run(steps, kernels);
  } catch (const std::exception& error) {
    std::cout << error.what() << '\n';
  }
  std::cout.flush();
}
