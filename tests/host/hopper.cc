#include "hopper.h"

#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "launcher/tensor_layout.h"
#include "proxies.h"

namespace host {
namespace {

// Shared memory that an asynchronous operation may read at any time between its start and its wait.
class Lent {
 public:
  void add(const void* from, int bytes) {
    check_async_read(from, bytes);
    runs_.push_back({static_cast<const char*>(from), bytes});
    contents_.insert(contents_.end(), runs_.back().first, runs_.back().first + bytes);
  }

  void check_unchanged() const {
    const char* before = contents_.data();
    for (const auto& [from, bytes] : runs_) {
      if (std::memcmp(from, before, bytes)) fail("shared memory is overwritten while a product or copy still reads it");
      before += bytes;
    }
  }

 private:
  std::vector<std::pair<const char*, int>> runs_;
  std::vector<char> contents_;
};

struct BulkStore {
  float* to;
  std::vector<float> values;
  bool add;
};

struct ProductGroup {
  std::vector<Gemm> products;
  Lent operands;
};

struct InFlight {
  ProductGroup uncommitted;
  std::deque<ProductGroup> committed;
  std::vector<BulkStore> stores;
  std::vector<Box> outgoing;
  Lent sources;  // of both
};

struct BlockInFlight {
  std::map<unsigned, InFlight> by_thread;
  std::vector<Box> incoming;
} by_resident[kMaxResidents];

InFlight& mine() { return by_resident[resident_index()].by_thread[threadIdx.x]; }
std::vector<Box>& incoming() { return by_resident[resident_index()].incoming; }

// The swizzle spans `bytes`, which is 32, 64 or 128.
char* swizzled(size_t address, int bytes) { return shared_memory() + (address ^ address >> 3 & bytes - 16); }

const oajax::TensorLayout& layout_of(const Box& box) { return *static_cast<const oajax::TensorLayout*>(box.map); }
int element_bytes(const oajax::TensorLayout& layout) { return layout.type == 2 || layout.type == 7 ? 4 : 2; }

int box_bytes(const oajax::TensorLayout& layout) {
  return element_bytes(layout) * layout.box[0] * layout.box[1] * layout.box[2] * layout.box[3];
}

// Calls copy(in shared memory, in the tensor or null outside it, bytes) for each element.
template <typename Copy>
void for_each_element(const Box& box, Copy copy) {
  const oajax::TensorLayout& layout = layout_of(box);
  const int size = element_bytes(layout);
  for (int offset = 0; offset < box_bytes(layout); offset += size) {
    char* global = static_cast<char*>(layout.base);
    bool inside = true;
    for (int axis = 0, rest = offset / size; axis < 4; rest /= layout.box[axis++]) {
      const uint64_t position = box.first[axis] + int(rest % layout.box[axis]);
      inside &= position < layout.sizes[axis];
      global += position * (axis ? layout.byte_strides[axis - 1] : size);
    }
    char* shared = box.shared + offset;
    copy(layout.swizzle ? swizzled(shared - shared_memory(), 16 << layout.swizzle) : shared, inside ? global : nullptr,
         size);
  }
}

void land(const Box& box) {
  for_each_element(
      box, [](char* to, const char* from, int size) { from ? std::memcpy(to, from, size) : std::memset(to, 0, size); });
}

void end_phase_if_complete(SharedBarrier& barrier) {
  if (barrier.pending == 0 && barrier.bytes == 0) {
    barrier.pending = barrier.arrivals;
    barrier.parity ^= 1;
  }
  wake_sleepers();
}

// Element (row, k) of a swizzled operand.
const char* element(uint64_t descriptor, bool transposed, int row, int k) {
  const size_t start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16,
               stride = (descriptor >> 32 & 0x3fff) * 16;
  const int bytes = 256 >> (descriptor >> 62);
  const size_t offset = transposed ? 2 * row / bytes * leading + 2 * row % bytes + k / 8 * stride + k % 8 * bytes
                                   : row / 8 * stride + row % 8 * bytes + k * 2;
  return swizzled(start + offset, bytes);
}

float operand(Format format, uint64_t descriptor, bool transposed, int row, int k) {
  return widen(format, *reinterpret_cast<const uint16_t*>(element(descriptor, transposed, row, k)));
}

void lend_rows(Lent& lent, uint64_t descriptor, bool transposed, int first, int rows) {
  for (int row = first; row < first + rows; row += transposed ? 8 : 1) {
    for (int k = 0; k < 16; k += transposed ? 1 : 8) lent.add(element(descriptor, transposed, row, k), 16);
  }
}

int first_row_of_warp() { return threadIdx.x / kLanes % 4 * 16; }

void multiply(void* const* records) {
  auto* lanes = reinterpret_cast<const Gemm* const*>(records);
  const Gemm& p = *lanes[0];
  double a[16][16], b[16][256];
  for (int k = 0; k < 16; ++k) {
    for (int row = 0; row < 16; ++row) {
      a[row][k] = p.a_registers
                      ? widen(p.format, lanes[row % 8 * 4 + k % 8 / 2]->a_registers[row / 8 + k / 8 * 2] >> k % 2 * 16)
                      : operand(p.format, p.a, p.transpose_a, first_row_of_warp() + row, k);
    }
    for (int column = 0; column < p.columns; ++column) b[k][column] = operand(p.format, p.b, p.transpose_b, column, k);
  }
  for (int row = 0; row < 16; ++row) {
    double sums[256] = {};
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < p.columns; ++column) sums[column] += a[row][k] * b[k][column];
    }
    for (int column = 0; column < p.columns; ++column) {
      float& c = lanes[row % 8 * 4 + column % 8 / 2]->c[column / 8 * 4 + row / 8 * 2 + column % 2];
      c = truncate(sums[column] + (p.accumulate ? c : 0));
    }
  }
}

}  // namespace

void SharedBarrier::initialize(int count) {
  bytes = 0;
  arrivals = pending = count;
  parity = 0;
}

void SharedBarrier::arrive_expecting(int count) {
  if (pending == 0) fail("too many arrivals at a barrier");
  bytes += count;
  --pending;
  end_phase_if_complete(*this);
}

void SharedBarrier::count_bytes(int count) {
  bytes -= count;
  end_phase_if_complete(*this);
  wake_all_blocks();
}

void SharedBarrier::wait(unsigned phase) {
  while (parity == phase) {
    const size_t landed = std::erase_if(incoming(), [&](const Box& box) {
      if (box.barrier == this) {
        land(box);
        bytes -= box_bytes(layout_of(box));
      }
      return box.barrier == this;
    });
    landed ? end_phase_if_complete(*this) : sleep();
  }
}

void start_box(const Box& box) {
  const oajax::TensorLayout& layout = layout_of(box);
  if ((box.shared - shared_memory()) % (layout.swizzle ? 1024 : 128)) fail("misaligned box");
  check_async_write(box.shared, box_bytes(layout));
  std::memset(box.shared, 0xff, box_bytes(layout));
  incoming().push_back(box);
  wake_sleepers();
}

void store_box(const Box& box) {
  mine().sources.add(box.shared, box_bytes(layout_of(box)));
  mine().outgoing.push_back(box);
}

void store_bulk(float* global, const void* shared, int bytes, bool add) {
  const float* from = static_cast<const float*>(shared);
  mine().sources.add(from, bytes);
  mine().stores.push_back({global, {from, from + bytes / 4}, add});
}

void wait_bulk_read() {
  let_other_warps_run();
  std::exchange(mine().sources, {}).check_unchanged();
  for (const Box& box : std::exchange(mine().outgoing, {})) {
    for_each_element(box, [](const char* from, char* to, int size) {
      if (to) std::memcpy(to, from, size);
    });
  }
}

void wait_bulk_written() {
  wait_bulk_read();
  let_any_block_run();
  for (const BulkStore& store : std::exchange(mine().stores, {})) {
    for (size_t i = 0; i < store.values.size(); ++i) store.to[i] = store.values[i] + (store.add ? store.to[i] : 0);
  }
}

void store_matrices(void* const* records) {
  auto* lanes = reinterpret_cast<MatrixStore* const*>(records);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (reinterpret_cast<uintptr_t>(lanes[lane]->row) % 16) fail("misaligned stmatrix row");
    note_store(lanes[lane]->row, 16, threadIdx.x / kLanes * kLanes + lane);
    for (int matrix = 0; matrix < 4; ++matrix) {
      static_cast<unsigned*>(lanes[8 * matrix + lane / 4]->row)[lane % 4] = lanes[lane]->words[matrix];
    }
  }
}

// The instruction is the whole warp's, so it starts when all lanes have come to it.
void begin_products() {
  meet_warp(nullptr, [](void* const*) {});
}

void start_product(const Gemm& product) {
  ProductGroup& group = mine().uncommitted;
  group.products.push_back(product);
  if (threadIdx.x % kLanes) return;
  if (!product.a_registers) lend_rows(group.operands, product.a, product.transpose_a, first_row_of_warp(), 16);
  lend_rows(group.operands, product.b, product.transpose_b, 0, product.columns);
}

void commit_products() { mine().committed.push_back(std::exchange(mine().uncommitted, {})); }

void finish_products(int pending) {
  auto& groups = mine().committed;
  if (int(groups.size()) > pending) let_other_warps_run();
  for (; int(groups.size()) > pending; groups.pop_front()) {
    groups.front().operands.check_unchanged();
    for (Gemm& product : groups.front().products) meet_warp(&product, multiply);
  }
}

bool drop_asynchronous_work(int resident) {
  const BlockInFlight left = std::exchange(by_resident[resident], {});
  bool any = !left.incoming.empty();
  for (const auto& [_, work] : left.by_thread) {
    any |= work.uncommitted.products.size() + work.committed.size() + work.stores.size() + work.outgoing.size() > 0;
  }
  return any;
}

}  // namespace host
