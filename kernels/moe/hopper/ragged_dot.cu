// The products of ../grouped.cuh on Hopper.
//
// Blocks are persistent, and take tiles by ticket, or in turn if they are few and equal. One thread loads their
// operands, running ahead into the next tile while the consumer warpgroups, which own 64 rows each, store the last.
#include "common/pipeline.cuh"
#include "moe/grouped.cuh"

namespace oajax {

template <typename C>
struct HopperRaggedDot : GroupedProduct<C> {
  using T = typename C::Math;
  static constexpr int kGroups = C::kRows / kGroupRows;
  using Block = WarpSpecialized<40, kGroups>;
  static constexpr int kThreads = Block::kThreads, kDepth = C::kDepth, kColumns = C::kColumns;
  static_assert(kDepth == kGroupRows || !C::kTransposeA);
  using Sums = WarpTile<16, kColumns>;

  // Each tile lies as its operand does in memory. A warpgroup's part of a is square where it is transposed.
  struct Operands {
    SwizzledTile<T, kGroupRows, kDepth> a[kGroups];
    Select<C::kTransposeB, SwizzledTile<T, kColumns, kDepth>, SwizzledTile<T, kDepth, kColumns>> b;
  };
  struct Shared {
    Operands operands[C::kStages];
    WarpStaging<T> staging[Block::kWarps];
    OutputTile tiles[2];
    Ring<C::kStages> steps;
    Ring<2> orders;
  };

  BoxedArray a, b;
  uint32* tickets = nullptr;
  uint32 tiles;

  DEVICE void run(Shared& shared) const {
    Block::set_up_barriers([&] {
      shared.steps.initialize(1, Block::kWarps);
      shared.orders.initialize(1, Block::kConsumers);
    });
    auto producer = [&](int warp) {
      if (warp == 0 && elect_one()) produce(shared);
    };
    Block::take_roles(producer, [&](int group) { consume(shared, group); });
  }

  DEVICE void produce(Shared& shared) const {
    uint32 use = 0, order = 0;
    auto announce = [&](const OutputTile& tile) {
      shared.orders.wait_free(order);
      shared.tiles[shared.orders.stage(order)] = tile;
      shared.orders.full.send(order++);
    };
    for (uint32 ticket = blockIdx.x; ticket < tiles;) {
      const OutputTile tile = this->locate(ticket);
      ticket = gridDim.x + (tickets ? atomicAdd(tickets, 1u) : ticket);
      if (tile.rows == 0) continue;
      announce(tile);
      for (int done = 0; done < tile.length; done += kDepth, ++use) {
        shared.steps.wait_free(use);
        load(shared.operands[shared.steps.stage(use)], tile, done, shared.steps.full[shared.steps.stage(use)]);
      }
    }
    announce({});
  }

  // In the gradient of the matrices, a group's last step must not read the next group's rows: 0 times a NaN there
  // would be NaN. TMA fills in zeros only outside an axis, so those tensor maps have an extra axis, a window of 64 rows
  // that starts at any row. A step of n rows starts 64 - n rows before its window, and gets zeros for those.
  DEVICE void load(Operands& operands, const OutputTile& tile, int done, Barrier& full) const {
    const int halves = ceil_div(tile.rows, kGroupRows), in_window = lesser(tile.length - done - kDepth, 0);
    full.arrive_expecting(halves * C::kBoxRows * kDepth * sizeof(T) + sizeof(operands.b));
    for (int half = 0; half < halves; ++half) {
      const int row = tile.row + half * kGroupRows;
      if constexpr (C::kTransposeA) {
        start_tile(operands.a[half], a, tile.batch, tile.first + done, in_window, full, row);
      } else {
        start_tile(operands.a[half], a, tile.batch, 0, row, full, done);
      }
    }
    if constexpr (C::kTransposeA) {
      start_tile(operands.b, b, tile.batch, tile.first + done, in_window, full, tile.column);
    } else if constexpr (C::kTransposeB) {
      start_tile(operands.b, b, tile.batch, tile.group, tile.column, full, done);
    } else {
      start_tile(operands.b, b, tile.batch, tile.group, done, full, tile.column);
    }
  }

  DEVICE void consume(Shared& shared, int group) const {
    auto release = [&](uint32 use) {
      if (lane_index() == 0) shared.steps.release(use);
    };
    for (uint32 use = 0, order = 0;; ++order) {
      shared.orders.wait_full(order);
      const OutputTile tile = shared.tiles[shared.orders.stage(order)];
      shared.orders.release(order);
      const int rows = __shfl_sync(kAllLanes, tile.rows, 0);  // tells the compiler that these are uniform
      const uint32 start = use, end = use + __shfl_sync(kAllLanes, ceil_div(tile.length, kDepth), 0);
      if (rows == 0) return;
      if (rows <= group * kGroupRows) {  // The other warpgroup gets the tensor cores to itself.
        for (; use != end; ++use) {
          shared.steps.wait_full(use);
          __syncwarp();
          release(use);
        }
        continue;
      }

      Sums sums{};
      for (; use != end; ++use) {
        shared.steps.wait_full(use);
        start_step(sums, shared.operands[shared.steps.stage(use)], group);
        wgmma_wait<1>();
        if (use != start) release(use - 1);
      }
      finish_products<0>(sums);
      if (use != start) release(use - 1);

      const int down = 16 * warp_index();
      if constexpr (kSame<typename C::Out, T>) {
        const RowsInMemory<T, kColumns> memory{this->corner(tile, down), this->width};
        write_rows(shared.staging[warp_index()], sums, memory, rows - down, this->width - tile.column);
      } else {
        this->store(sums, tile, down);
      }
    }
  }

  static DEVICE void start_step(Sums& sums, const Operands& operands, int group) {
    pin(sums);
    wgmma_fence();
    UNROLL for (int k = 0; k < kDepth; k += 16) {
      const uint64 left = C::kTransposeA ? operands.a[group].descriptor(k, 0) : operands.a[group].descriptor(0, k);
      const uint64 right = C::kTransposeB ? operands.b.descriptor(0, k) : operands.b.descriptor(k, 0);
      wgmma<T, kColumns, C::kTransposeA, !C::kTransposeB>(sums.patch[0][0].value.items, left, right, true);
    }
    wgmma_commit();
  }
};

}  // namespace oajax
