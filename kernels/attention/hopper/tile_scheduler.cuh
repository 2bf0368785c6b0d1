// The work items of Hopper's forward kernels, and the order in which persistent blocks take them.
//
// An item is one split of a row tile. A row tile holds kQueries queries of kPacked heads that share their keys: one
// head where queries are many, and a whole group in decoding, which then reads the cache once.
#pragma once

#include "attention/schedule/split_kv.cuh"
#include "attention/schedule/walks.cuh"
#include "common/hopper/pipeline.cuh"

namespace oajax {

struct RowTile {
  int batch, first_head, first_query, split;
};

template <typename C>
struct TileScheduler {
  static constexpr int kPacked = C::kPacked, kQueries = C::kRows / kPacked;
  static constexpr int kRows = kQueries * kPacked;  // The other rows of a tile hold padding, which goes nowhere.

  Rasterization raster;  // Its heads are packs of kPacked.
  Splits splits;
  uint32* tickets = nullptr;  // unless each item has a block
  uint32* sorted = nullptr;   // from sort_tiles.cu: the number of items that have work, and then those items

  DEVICE uint32 row_tiles() const { return raster.heads * raster.tiles; }

  // A block's first ticket is its index.
  DEVICE uint32 ticket_count() const { return sorted ? sorted[0] : row_tiles() * splits.most; }
  DEVICE uint32 item_of(uint32 ticket) const { return sorted ? sorted[1 + ticket] : ticket; }
  DEVICE uint32 next_ticket() const { return tickets ? gridDim.x + take_ticket(tickets) : ~0u; }

  DEVICE RowTile locate(const Problem<C>& problem, uint32 item) const {
    const uint32 split = splits.most == 1 ? 0 : item / row_tiles(), packs = problem.key_heads * (C::kGroup / kPacked);
    uint32 batch, rank;
    raster.locate(item - split * row_tiles(), batch, rank);
    const int pack = take_coordinate(batch, packs), tile = raster.tiles - 1 - rank;  // Later rows see more keys.
    return {int(batch), pack * kPacked, tile * kQueries, int(split)};
  }

  static DEVICE KeyHead<C> head_of(const Problem<C>& problem, RowTile tile) {
    return KeyHead<C>::for_query_head(problem, tile.batch, tile.first_head, kPacked);
  }

  static DEVICE Rows<kPacked> rows_of(RowTile tile, int first = 0) {
    return {tile.first_query * kPacked + first, tile.first_head};
  }
};

}  // namespace oajax
