// Kernels that test the host executor's checks of Hopper's asynchronous units. Most are wrong on purpose.
#include "common/hopper/pipeline.cuh"

namespace oajax {

enum Hazard { kNone, kUnfencedStore, kUnfencedLoad, kWriteUnderProduct, kWriteUnderCopy };

// Hands shared memory to a product, a copy out and a copy in, and takes it back each time. Every y becomes 64.
template <typename C>
struct HandOver {
  static constexpr int kThreads = kWarpgroupThreads;
  struct Shared {
    SwizzledTile<bf16, 64, 64> ones;
    alignas(128) float row[64];
    Barrier landed;
  };

  const TensorMap* x;
  float* y;

  DEVICE void run(Shared& shared) const {
    auto fill = [&](float value) {
      for (int i = threadIdx.x; i < 64 * 64 / 2; i += kThreads) {
        store_words(shared.ones.atoms[0][0] + 2 * i, Words<4>{pack_pair<bf16>(value, value)});
      }
    };
    fill(1);
    if (C::kHazard != kUnfencedStore) fence_async_shared();
    __syncthreads();
    WarpTile<16, 64> product;
    start_dot_rows(product, shared.ones, 0, shared.ones);
    if (C::kHazard == kWriteUnderProduct) {
      __syncthreads();
      fill(2);
    }
    finish_products<0>(product);

    if (threadIdx.x < 64) shared.row[threadIdx.x] = product.fragment[0][0].value[0];
    fence_async_shared();
    __syncthreads();
    if (threadIdx.x == 0) {
      store_bulk(y + 64 * blockIdx.x, shared.row, sizeof shared.row, false);
      wait_bulk_written();
    }
    if (C::kHazard == kWriteUnderCopy && threadIdx.x == 64) shared.row[0] = 0;

    load_my_operand(shared.ones, 0);
    if (C::kHazard != kUnfencedLoad) fence_async_shared();
    __syncthreads();
    if (threadIdx.x == 0) {
      shared.landed.initialize(1);
      shared.landed.arrive_expecting(sizeof shared.row);
      load_box(shared.ones.atoms[0], x, 0, 0, 0, 0, shared.landed);
      shared.landed.wait(0);
    }
  }
};

// Adds every row of x to the first of y, in whatever order the blocks come.
template <typename C>
struct UnorderedSum {
  static constexpr int kThreads = 64;
  using Shared = Floats<64>;

  const float* x;
  float* y;

  DEVICE void run(Shared& row) const {
    row[threadIdx.x] = x[64 * blockIdx.x + threadIdx.x];
    fence_async_shared();
    __syncthreads();
    if (threadIdx.x > 0) return;
    store_bulk(y, &row, sizeof row, true);
    wait_bulk_written();
  }
};

}  // namespace oajax
