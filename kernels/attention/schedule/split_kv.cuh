// How many blocks split the keys of a row when the rows alone cannot fill the GPU. They take the key tiles in turn,
// each writes a float result of its own, and merge_splits.cu joins those.
//
// The count follows the keys that a sequence has filled, and not the capacity of its cache. It does not look at the
// other sequences, so their lengths change none of its bits.
#pragma once

#include "attention/masking/visibility.cuh"

namespace oajax {

struct Splits {
  int most = 1;                   // for which there is scratch
  int wanted = 1;                 // to fill the GPU
  int shortest = 1, longest = 1;  // of a split, in keys

  template <typename C>
  DEVICE int count(const Visibility<C>& visibility) const {
    if (most == 1) return 1;
    const Span seen = visibility.keys_seen_by({0, visibility.queries});
    const int keys = seen.first < seen.end ? seen.end - seen.first : 1;
    return clamp(ceil_div(keys, longest), lesser(ceil_div(keys, shortest), wanted), most);
  }
};

}  // namespace oajax
