// The adjoint of route_weights.cu and route.cu: a gradient [tokens, E] from the chosen scores s and dw [tokens, K].
//
//   ds[j] = scale (dw[j] - Σ_i dw[i] s[i] / Z) / Z, or 0 unless Z > 0; without `normalize`, scale dw[j]
//   gradient[e] = Σ_{j: e_j = e} ds[j] slope(s[j])
//
// Renormalising cancels a softmax's denominator, so the other experts get 0. Without it they get -s[e] Σ_j ds[j] s[j].
//
// A block's rows are contiguous. They are put together in shared memory, a window at a time, and written once.
#include "moe/routed_tokens.cuh"
#include "moe/scores.cuh"

namespace oajax {

template <typename C>
struct RouteGradient : RoutedTokens<C> {
  using Base = RoutedTokens<C>;
  using T = typename C::T;
  using Score = typename C::Score;
  static constexpr int kWindow = 64 * Base::kThreads / sizeof(T), kVector = 16 / sizeof(T);
  static_assert(Base::kTokens % kVector == 0);  // so that a block's rows start on 16 bytes
  struct alignas(16) Shared {
    T window[kWindow];
  };

  Batched<const typename C::Weight> chosen, dweights;
  Batched<const T> logits;  // with their normalizers, only where the other experts get a gradient
  Batched<const float> normalizers;
  T* gradient;
  float scale = 1;
  bool normalize = true;

  struct Slot {
    int expert;
    float score, dweight;
  };

  // The three loads do not wait for one another.
  DEVICE Slot load(int slot) const {
    const bool exists = this->exists(slot);
    const float score = exists ? widen(chosen[this->my_token()][slot]) : 0;
    const float dweight = exists ? widen(dweights[this->my_token()][slot]) : 0;
    const int expert = this->expert_of(slot);
    return expert < 0 ? Slot{-1, 0, 0} : Slot{expert, score, dweight * scale};
  }

  DEVICE void run(Shared& shared) const {
    const Slot first = load(threadIdx.x % C::kLanes);
    auto at = [&](int slot) { return C::kOneSlotPerLane ? first : load(slot); };
    float total = 0, along = 0;
    this->for_each_slot([&](int slot) {
      total += at(slot).score;
      along += at(slot).score * at(slot).dweight;
    });
    total = reduce_lanes<Sum, C::kLanes>(total);
    along = reduce_lanes<Sum, C::kLanes>(along);
    const float mean = normalize ? along / total : logits ? along : 0;

    const int64 first_token = int64(blockIdx.x) * Base::kTokens;
    const int64 size = lesser<int64>(this->tokens - first_token, Base::kTokens) * this->experts;
    for (int64 start = 0; start < size; start += kWindow) {
      const int64 my_row = (this->my_token() - first_token) * this->experts - start;  // within the window
      const int length = lesser<int64>(size - start, kWindow);
      logits ? fill(shared, my_row, -along) : clear(shared, length);
      __syncthreads();
      this->for_each_slot([&](int slot) {
        const Slot mine = at(slot);
        float sum = mine.dweight - mean;
        bool writes = mine.expert >= 0 && (!normalize || total > 0) && uint64(my_row + mine.expert) < kWindow;
        if constexpr (kSame<Score, GivenScore>) sum = sum_repeats(slot, mine.expert, mean, writes, at);
        sum *= Score::slope(mine.score);
        if (writes) shared.window[my_row + mine.expert] = narrow<T>(normalize ? sum / total : sum);
      });
      __syncthreads();
      store_run<Base::kThreads>(gradient + first_token * this->experts + start, shared.window, length);
      __syncthreads();
    }
  }

  // Given routes may repeat an expert. Its first slot then adds up all of its slots, in order.
  template <typename At>
  DEVICE float sum_repeats(int slot, int expert, float mean, bool& is_first, At at) const {
    const int member = threadIdx.x % C::kLanes;
    float sum = 0;
    this->for_each_slot([&](int other_slot) {
      const Slot other = at(other_slot);
      UNROLL for (int i = 0; i < C::kLanes; ++i) {
        const bool same = __shfl_sync(kAllLanes, other.expert, lane_index() - member + i) == expert;
        const float term = __shfl_sync(kAllLanes, other.dweight - mean, lane_index() - member + i);
        if (same) {
          sum += term;
          is_first &= other_slot - member + i >= slot;
        }
      }
    });
    return sum;
  }

  static DEVICE void clear(Shared& shared, int length) {
    for (int i = threadIdx.x * kVector; i < length; i += Base::kThreads * kVector)
      view_as<Words<16>>(shared.window + i) = {};
  }

  DEVICE void fill(Shared& shared, int64 my_row, float factor) const {
    const int64 token = this->my_token(), end = lesser<int64>(this->experts, kWindow - my_row);
    if (token >= this->tokens) return;
    const Normalizer normalizer = view_as<const Normalizer>(normalizers[token]);
    for (int64 e = greater<int64>(-my_row, 0) + threadIdx.x % C::kLanes * C::kVector; e < end;
         e += C::kLanes * C::kVector) {
      auto values = load_vector<C::kVector>(logits[token] + e);
      UNROLL for (int i = 0; i < C::kVector; ++i) values[i] = factor * SoftmaxScore::of(values[i], normalizer);
      store_vector(shared.window + my_row + e, values);
    }
  }
};

}  // namespace oajax
