// The TileMap (tile_map.cuh) of a dense mask or of a mask_fn, over [N, T, S]. Any of these sizes may be 1.
//
// A block owns 128 x 128 pairs, and a thread one query. Past the last query or key, that one is repeated. The threads
// are in the order of the packed bits, so that a warp's vote on a key is one of that key's words.
// For a single query, the first warp is enough: it has rows in every cell.
#include "attention/masking/tile_map.cuh"
#include "common/reduce.cuh"

namespace oajax {

template <typename C>
struct AttentionFindTiles {
  static constexpr int kWarps = C::kWarps, kThreads = kWarps * kWarpSize, kCells = kMapBlock / kMapCell;
  struct Shared {
    uint32 cells[kWarps];
  };
  struct Either {
    static DEVICE uint32 combine(uint32 a, uint32 b) { return a | b; }
  };

  PairArray<bool> mask;
  typename C::MaskFn mask_fn;
  uint32* blocks;
  uint32 *by_query = nullptr, *by_key = nullptr;
  uint32 heads;
  int queries, keys;

  DEVICE void run(Shared& shared) const {
    const uint32 blocks_down = ceil_div(queries, kMapBlock), blocks_across = ceil_div(keys, kMapBlock);
    uint32 flat_head = blockIdx.x;
    const int across = take_coordinate(flat_head, blocks_across);
    const int down = take_coordinate(flat_head, blocks_down);
    const int row = lane_index() / 2 * 8 + 2 * warp_index() + lane_index() % 2, query = down * kMapBlock + row;
    const uint32 batch = flat_head / heads;
    Pair pair{int(flat_head % heads), lesser(query, queries - 1), 0, queries - 1, keys - 1};

    uint32 cells = 0, words[4] = {};
    _Pragma("unroll 1") for (int cell = 0; cell < kCells; ++cell) {
      pair.key = across * kMapBlock + cell * kMapCell;
      // A cell past the last key equals the last column, so only one bit of it is new.
      const uint32 visible = pair.key < keys ? load_cell(batch, pair) : visibility(batch)(pair) ? ~0u : 0;
      cells |= ((visible != 0) | (visible != ~0u) << 16) << (row / kMapCell * kCells + cell);
      if constexpr (C::MaskFn::kExists) continue;

      UNROLL for (int lane = 0; lane < 4; ++lane) {
        const uint32 spread = visible >> 2 * lane & 0x03030303;
        words[lane] |= spread * 0x01041040 >> 24 << 8 * cell;  // The product gathers two bits of each byte.
      }
      if (!by_key || pair.key >= keys) continue;
      uint32 of_my_key = 0;
      UNROLL for (int column = 0; column < kMapCell; ++column) {
        const uint32 vote = __ballot_sync(kAllLanes, visible >> column & 1);
        of_my_key = column == lane_index() ? vote : of_my_key;
      }
      store_word(by_key, flat_head, pair.key + lane_index(), keys, 4 * down + warp_index(), queries, of_my_key);
    }
    UNROLL for (int lane = 0; lane < 4 && !C::MaskFn::kExists; ++lane) {
      store_word(by_query, flat_head, query, queries, 4 * across + lane, keys, words[lane]);
    }

    shared.cells[warp_index()] = reduce_lanes<Either>(cells);
    __syncthreads();
    UNROLL for (uint32 of_warp : shared.cells) cells |= of_warp;
    if (threadIdx.x == 0) blocks[blockIdx.x] = cells;
  }

  DEVICE auto visibility(int64 batch) const {
    return [function = mask_fn[batch], dense = mask[batch]](Pair pair) {
      pair.key = pair.clamped_key();
      pair.distance = pair.key - pair.query;
      return C::MaskFn::kExists ? function(pair) : dense[pair];
    };
  }

  // A bit for each of the keys from this pair's on.
  DEVICE uint32 load_cell(int64 batch, Pair pair) const {
    uint32 visible = 0;
    if (C::kHasVectors && !C::MaskFn::kExists && pair.key + kMapCell <= keys) {
      const auto* bytes = mask[batch].at(pair.head, pair.query, pair.key);
      const auto words = view_as<const Words<kMapCell>>(bytes);
      UNROLL for (int i = 0; i < kMapCell / 4; ++i) visible |= (words.word[i] & 0x01010101) * 0x01020408 >> 24 << 4 * i;
      return visible;
    }
    const auto is_visible = visibility(batch);
    UNROLL for (int column = 0; column < kMapCell; ++column, ++pair.key) visible |= uint32(is_visible(pair)) << column;
    return visible;
  }

  // A single column stands for all, and takes one word.
  static DEVICE void store_word(uint32* bits, int64 flat_head, int row, int rows, int index, int columns, uint32 word) {
    const int words = columns == 1 ? 1 : 4 * ceil_div(columns, kMapBlock);
    if (row < rows && index < words) bits[(flat_head * rows + row) * words + index] = word;
  }
};

}  // namespace oajax
