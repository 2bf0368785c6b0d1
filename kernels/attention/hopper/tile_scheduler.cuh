// The work items of Hopper's forward kernels, and the order in which persistent blocks take them.
//
// An item is one split of a row tile. A row tile holds kQueries queries of kPacked heads that share their keys: one
// head where queries are many, and a whole group in decoding, which then reads the cache once.
#pragma once

#include "attention/hopper/sequence_order.cuh"
#include "attention/schedule/walks.cuh"
#include "common/hopper/pipeline.cuh"

namespace oajax {

struct RowTile {
  int batch, first_head, first_query, split;
  DocumentTile document;  // with kHasDocuments
};

template <typename C>
struct TileScheduler {
  static constexpr int kPacked = C::kPacked, kQueries = C::kRows / kPacked;
  static constexpr int kRows = kQueries * kPacked;  // The other rows of a tile hold padding, which goes nowhere.

  static constexpr bool kIsOrdered = C::kMostOrdered > 0;
  using Order = Select<kIsOrdered, SequenceOrder<greater(C::kMostOrdered, 1)>, Nothing>;

  Rasterization raster;  // Its heads are packs of kPacked.
  Splits splits;
  uint32* tickets = nullptr;  // unless the call is short
  const int* documents;       // with kHasDocuments, a DocumentList for each even tile

  // Called by the whole block, before a barrier.
  DEVICE void set_up(const Problem<C>& problem, Order& order) const {
    if constexpr (kIsOrdered) {
      if (threadIdx.x < Order::kThreads) order.template measure<C::kKeys>(problem, splits, sequences(problem));
    }
  }

  // These three are called by a whole warp. A block's first ticket is its index, and only the first lane gets the next.
  // Without a counter each round goes through the blocks backwards, so that a long item is followed by a short one.
  DEVICE uint32 ticket_after(uint32 ticket) const {
    if (tickets) return gridDim.x + (lane_index() == 0 ? atomicAdd(tickets, 1u) : 0);
    return kIsOrdered ? (ticket / gridDim.x + 1) * 2 * gridDim.x - 1 - ticket : ~0u;
  }

  DEVICE uint32 ticket_count(const Problem<C>& problem, const Order& order) const {
    if constexpr (kIsOrdered) return order.total(sequences(problem)) * packs(problem) * raster.tiles;
    return raster.heads * raster.tiles * splits.most;
  }

  DEVICE RowTile locate(const Problem<C>& problem, const Order& order, uint32 ticket) const {
    SequenceSplit place;
    uint32 pack, rank;
    if constexpr (kIsOrdered) {
      pack = take_coordinate(ticket, packs(problem));
      rank = take_coordinate(ticket, raster.tiles);
      place = order.at(ticket, sequences(problem));
    } else {
      const uint32 row_tiles = raster.heads * raster.tiles, split = splits.most == 1 ? 0 : ticket / row_tiles;
      uint32 batch;
      raster.locate(ticket - split * row_tiles, batch, rank);
      pack = take_coordinate(batch, packs(problem));
      place = {int(batch), int(split)};
    }
    const int tile = raster.tiles - 1 - rank;  // Later rows see more keys.
    return {place.sequence, int(pack) * kPacked, tile * kQueries, place.split};
  }

  // Calls visit(tile) on the tiles that an even one stands for.
  template <typename Visit>
  DEVICE void for_each_tile(RowTile tile, Visit visit) const {
    if constexpr (C::kHasDocuments) {
      const int64 index = int64(tile.batch) * raster.tiles + uint32(tile.first_query) / kQueries;
      const auto& list = (&view_as<const DocumentList<kRows, kPacked>>(documents))[index];
      for (const DocumentTile* next = list.tiles; (tile.document = *next).exists(); ++next) {
        tile.first_query = uint32(tile.document.rows.first) / kPacked;
        visit(tile);
      }
    } else {
      visit(tile);
    }
  }

  static DEVICE KeyHead<C> head_of(const Problem<C>& problem, RowTile tile) {
    auto head = KeyHead<C>::for_query_head(problem, tile.batch, tile.first_head, kPacked);
    if constexpr (C::kHasDocuments) head.visibility.template enter<kPacked>(tile.document);
    return head;
  }

  static DEVICE Rows<kPacked> rows_of(RowTile tile, int first = 0) {
    return {tile.first_query * kPacked + first, tile.first_head};
  }

 private:
  static DEVICE uint32 packs(const Problem<C>& problem) { return problem.key_heads * (C::kGroup / kPacked); }
  DEVICE int sequences(const Problem<C>& problem) const { return raster.heads / packs(problem); }
};

}  // namespace oajax
