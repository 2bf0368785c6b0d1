// Orders the splits of a batch's sequences by their filled lengths, the longest first, and leaves out those that have
// no keys. No block then starts a long sequence when the others are about to finish.
//
// Every block finds the same order by itself, because a launch that sorts would take 5% of a decoding call.
#pragma once

#include "attention/schedule/split_kv.cuh"

namespace oajax {

struct SequenceSplit {
  int sequence, split;
};

// Lives in shared memory.
template <int kCapacity>
struct SequenceOrder {
  static constexpr int kThreads = 256;
  static constexpr int kClasses = 256;  // eight for each power of two

  struct alignas(2) Entry {
    unsigned char size_class, splits;
  } entries[kCapacity];

  // Called by the first kThreads of a block, before a barrier.
  template <int kKeys, typename C>
  DEVICE void measure(const Masking<C>& masking, const Splits& splits, int sequences) {
    for (int sequence = threadIdx.x; sequence < sequences; sequence += kThreads) {
      const Visibility<C> visibility(masking, sequence, {});
      const Span tiles = tiles_over<kKeys>(visibility.keys_seen_by({0, visibility.queries}));
      const int count = splits.count(visibility);
      const float steps = 1 + ceil_div(tiles.end - tiles.first, count);
      entries[sequence].size_class = (__float_as_uint(steps) - __float_as_uint(1)) >> 20;
      entries[sequence].splits = count;
    }
  }

  // These two are called by a whole warp. Each lane looks at a run of the sequences.
  DEVICE int total(int sequences) const { return sum_lanes(mine_within({0, kClasses}, sequences)); }

  DEVICE SequenceSplit at(int place, int sequences) const {
    int size_class = 0, longer = 0;
    _Pragma("unroll 1") for (int bit = kClasses / 2; bit > 0; bit /= 2) {
      const int from_there = sum_lanes(mine_within({size_class + bit, kClasses}, sequences));
      size_class += from_there > place ? bit : 0;
      longer = from_there > place ? longer : from_there;
    }
    const int mine = mine_within({size_class, size_class + 1}, sequences), up_to = longer + sum_up_to_my_lane(mine);
    SequenceSplit found{my_run(sequences).first, place - (up_to - mine)};
    const bool is_mine = found.split >= 0 && found.split < mine;
    for (; is_mine; ++found.sequence) {
      const Entry entry = entries[found.sequence];
      if (entry.size_class == size_class && found.split < entry.splits) break;
      found.split -= entry.size_class == size_class ? entry.splits : 0;
    }
    return {sum_lanes(is_mine ? found.sequence : 0), sum_lanes(is_mine ? found.split : 0)};
  }

 private:
  static DEVICE int sum_lanes(int value) { return __reduce_add_sync(kAllLanes, value); }

  static DEVICE Span my_run(int sequences) {
    const int length = ceil_div(sequences, kWarpSize);
    return {lane_index() * length, lesser((lane_index() + 1) * length, sequences)};
  }

  // The splits of this lane's sequences that are in these classes.
  DEVICE int mine_within(Span classes, int sequences) const {
    const Span run = my_run(sequences);
    int sum = 0;
    _Pragma("unroll 2") for (int sequence = run.first; sequence < run.end; ++sequence) {
      const Entry entry = entries[sequence];
      sum += entry.size_class >= classes.first && entry.size_class < classes.end ? entry.splits : 0;
    }
    return sum;
  }
};

}  // namespace oajax
