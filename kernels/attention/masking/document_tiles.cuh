// The tiles of a forward pass that start where documents do. find_documents.cu lists them.
//
// A document is a run of queries with one id, whose keys are a run too. Its tiles of rows and of keys count from the
// starts of those runs. It then takes the very steps that it would take alone, and compares no ids. The rows between
// documents keep the even tiles, cut short where a document starts.
//
// Work is still handed out in even tiles. Each stands for the tiles that start within it.
#pragma once

#include "common/types.cuh"

namespace oajax {

// Rows are as in problem.cuh. A list ends in a tile without rows.
struct DocumentTile {
  Span rows, keys;
  int is_one_document;

  DEVICE bool exists() const { return rows.first < rows.end; }
};

// Of one even tile.
template <int kRows, int kPacked>
struct DocumentList {
  // There is at most one tile for each query that has a row in the even tile.
  DocumentTile tiles[ceil_div(kRows, kPacked) + 2];
};

}  // namespace oajax
