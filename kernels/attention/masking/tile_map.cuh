// What a mask leaves visible, in two forms that find_tiles.cu writes.
//
// `blocks` has a word for each 128 queries by 128 keys, which are 4 x 4 cells. Bit 4 r + c says that cell (r, c) has a
// visible pair, and the bit 16 places higher that it has a hidden one.
//
// A dense mask is also packed to a bit for each pair, once with queries as rows and once with keys. The 128 columns of
// a block take four words, one for each lane of a quad, so a thread finds all its columns of a row in one word.
#pragma once

#include "attention/masking/pair_arrays.cuh"

namespace oajax {

constexpr int kMapBlock = 128, kMapCell = 32;

struct Coverage {
  bool has_visible, has_hidden;
};

// The packed bits of a lane's columns, from `column` on.
DEVICE uint32 bits_from(const PairView<uint32>& words, int head, int row, uint32 column) {
  return *words.at(head, row, column / kMapBlock * 4 + column % 8 / 2) >> (column % kMapBlock / 8 * 2 + column % 2);
}

// The same in a tile that starts at any column. A lane's even and odd columns may then lie in different words, and in
// two blocks. The bits past `last_column` are undefined.
DEVICE uint32 unaligned_bits_from(const PairView<uint32>& words, int head, int row, int column, int last_column) {
  uint32 bits = 0;
  UNROLL for (int parity = 0; parity < 2; ++parity) {
    const uint32 first = lesser(column + parity, last_column), block = first / kMapBlock;
    auto word_in = [&](uint32 block) -> uint64 { return *words.at(head, row, block * 4 + first % 8 / 2); };
    const uint64 both = word_in(block) | word_in(lesser<uint32>(block + 1, last_column / kMapBlock)) << 32;
    bits |= (uint32(both >> (first % kMapBlock / 8 * 2 + first % 2)) & 0x55555555) << parity;
  }
  return bits;
}

struct TileMap {
  PairArray<uint32> blocks, by_query, by_key;

  DEVICE explicit operator bool() const { return bool(blocks.array); }

  // Of the cells that these spans touch.
  DEVICE Coverage over(int64 batch, Span heads, Span queries, Span keys) const {
    if (!blocks.array) return {true, false};
    uint32 cells = 0;
    _Pragma("unroll 1") for (int head = heads.first; head < (blocks.head_stride ? heads.end : heads.first + 1);
                             ++head) {
      _Pragma("unroll 1") for (int down = queries.first / kMapBlock; down * kMapBlock < queries.end; ++down) {
        _Pragma("unroll 1") for (int across = keys.first / kMapBlock; across * kMapBlock < keys.end; ++across) {
          const uint32 touched = touched_cells<4>(queries, down) & touched_cells<1>(keys, across) * 0x1111;
          cells |= *blocks[batch].at(head, down, across) & touched * 0x10001;
        }
      }
    }
    return {(cells & 0xffff) != 0, cells > 0xffff};
  }

 private:
  // kBits for each of a block's four rows or columns of cells that `span` touches.
  template <int kBits>
  static DEVICE uint32 touched_cells(Span span, int block) {
    const uint32 first = greater(span.first - block * kMapBlock, 0),
                 end = lesser(span.end - block * kMapBlock, kMapBlock);
    return (1u << kBits * ceil_div(end, kMapCell)) - (1u << kBits * (first / kMapCell));
  }
};

}  // namespace oajax
