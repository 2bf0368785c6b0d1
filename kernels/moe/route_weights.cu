// w[j] = p[e_j] / Z, where Z sums p[e_j] over the slots whose expert is in [0, E).
// dp[e] = Σ_{j: e_j = e} (dw[j] - Σ_i dw[i] w[i]) / Z.
// Unless Z > 0, both are 0. p is [tokens, E]; e and w are [tokens, K].
//
// kLanes neighbouring lanes own a token, and stride over its slots. The forward pass saves the chosen p[e_j],
// so that the backward pass neither keeps p nor gathers from it.
#include "common/batched.cuh"
#include "common/reduce.cuh"

namespace oajax {

template <typename C>
struct RoutedTokens {
  static constexpr int kThreads = C::kThreads, kLanes = C::kLanes, kTokens = kThreads / kLanes;
  using Shared = Nothing;

  Batched<const int> indices;
  int64 tokens;
  int experts, slots;

  DEVICE int64 my_token() const { return int64(blockIdx.x) * kTokens + threadIdx.x / kLanes; }

  // -1 if the slot does not exist, or its index is invalid.
  DEVICE int expert_of(int slot) const {
    const int expert = my_token() < tokens && slot < slots ? indices[my_token()][slot] : -1;
    return expert >= 0 && expert < experts ? expert : -1;
  }

  // Calls visit(slot, expert_of(slot)), equally often on every lane. Usually that is once.
  template <typename Visit>
  DEVICE void for_each_slot(Visit visit) const {
    for (int first = 0; first < (C::kOneSlotPerLane ? 1 : slots); first += kLanes) {
      const int slot = first + threadIdx.x % kLanes;
      visit(slot, expert_of(slot));
    }
  }
};

template <typename C>
struct RouteWeightsForward : RoutedTokens<C> {
  using T = typename C::T;
  Batched<const T> probabilities;
  T *weights, *chosen = nullptr;

  DEVICE void run(Nothing&) const {
    const int64 token = this->my_token();
    auto probability = [&](int expert) { return expert < 0 ? 0 : widen(probabilities[token][expert]); };
    float total = 0;
    this->for_each_slot([&](int, int expert) { total += probability(expert); });
    total = reduce_lanes<Sum, C::kLanes>(total);
    this->for_each_slot([&](int slot, int expert) {
      if (token >= this->tokens || slot >= this->slots) return;
      const float p = probability(expert);
      weights[token * this->slots + slot] = narrow<T>(total > 0 ? p / total : 0);
      if (chosen) chosen[token * this->slots + slot] = narrow<T>(p);
    });
  }
};

template <typename C>
struct RouteWeightsBackward : RoutedTokens<C> {
  using Base = RoutedTokens<C>;
  using T = typename C::T;
  Batched<const T> chosen, dweights;
  T* dprobabilities;

  DEVICE void run(Nothing&) const {
    const int64 token = this->my_token();
    auto read = [&](const Batched<const T>& array, int slot, int expert) {
      return expert < 0 ? 0 : widen(array[token][slot]);
    };
    clear_block_rows();
    float total = 0, mean = 0;
    this->for_each_slot([&](int slot, int expert) {
      total += read(chosen, slot, expert);
      mean += read(chosen, slot, expert) * read(dweights, slot, expert);
    });
    total = reduce_lanes<Sum, C::kLanes>(total);
    mean = reduce_lanes<Sum, C::kLanes>(mean) / total;
    __syncthreads();

    // An expert's first slot adds up all of its slots, in order.
    this->for_each_slot([&](int slot, int expert) {
      float sum = 0;
      bool writes = expert >= 0 && total > 0;
      this->for_each_slot([&](int other_slot, int other_expert) {
        const float term = read(dweights, other_slot, other_expert) - mean;
        const int member = threadIdx.x % C::kLanes;
        UNROLL for (int i = 0; i < C::kLanes; ++i) {
          const bool same = __shfl_sync(kAllLanes, other_expert, lane_index() - member + i) == expert;
          const float theirs = __shfl_sync(kAllLanes, term, lane_index() - member + i);
          if (same) sum += theirs, writes &= other_slot - member + i >= slot;
        }
      });
      if (writes) dprobabilities[token * this->experts + expert] = narrow<T>(sum / total);
    });
  }

  // The rows are contiguous, and a multiple of 8 of them starts on 16 bytes.
  DEVICE void clear_block_rows() const {
    constexpr int kVector = 16 / sizeof(T);
    static_assert(Base::kTokens % 8 == 0);
    const int64 first = int64(blockIdx.x) * Base::kTokens;
    const int64 size = lesser<int64>(this->tokens - first, Base::kTokens) * this->experts;
    T* rows = dprobabilities + first * this->experts;
    for (int64 i = threadIdx.x; i < size / kVector; i += Base::kThreads)
      store_vector(rows + i * kVector, Floats<kVector>{});
    if (threadIdx.x < size % kVector) rows[size - 1 - threadIdx.x] = T{};
  }
};

}  // namespace oajax
