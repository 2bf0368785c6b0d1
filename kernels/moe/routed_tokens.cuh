// How the kernels that follow given routes divide their work: kLanes neighbouring lanes own a token, and stride
// over its slots.
#pragma once

#include "common/batched.cuh"
#include "common/reduce.cuh"

namespace oajax {

template <typename C>
struct RoutedTokens {
  static constexpr int kThreads = C::kThreads, kLanes = C::kLanes, kTokens = kThreads / kLanes;
  using Shared = Nothing;

  Batched<const int> indices;  // [tokens, K]
  int64 tokens;
  int experts, slots;

  DEVICE int64 my_token() const { return int64(blockIdx.x) * kTokens + threadIdx.x / kLanes; }
  DEVICE bool exists(int slot) const { return my_token() < tokens && slot < slots; }

  // -1 if the slot does not exist, or its index is invalid.
  DEVICE int expert_of(int slot) const {
    const int expert = exists(slot) ? indices[my_token()][slot] : -1;
    return expert >= 0 && expert < experts ? expert : -1;
  }

  // Calls visit(slot), equally often on every lane. Usually that is once.
  template <typename Visit>
  DEVICE void for_each_slot(Visit visit) const {
    for (int first = 0; first < (C::kOneSlotPerLane ? 1 : slots); first += kLanes) visit(first + threadIdx.x % kLanes);
  }
};

}  // namespace oajax
