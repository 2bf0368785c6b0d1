// w[j] = p[e_j] / Z, where Z sums p[e_j] over the slots whose expert is in [0, E). Unless Z > 0, w is 0.
// p is [tokens, E]; e and w are [tokens, K].
//
// It saves the chosen p[e_j], so that route_gradient.cu neither keeps p nor gathers from it.
#include "moe/routed_tokens.cuh"

namespace oajax {

template <typename C>
struct RouteWeights : RoutedTokens<C> {
  using T = typename C::T;
  Batched<const T> probabilities;
  T *weights, *chosen = nullptr;

  DEVICE void run(Nothing&) const {
    const int64 token = this->my_token();
    auto probability = [&](int slot) {
      const int expert = this->expert_of(slot);
      return expert < 0 ? 0 : widen(probabilities[token][expert]);
    };
    float total = 0, last;
    this->for_each_slot([&](int slot) { total += last = probability(slot); });
    total = reduce_lanes<Sum, C::kLanes>(total);
    this->for_each_slot([&](int slot) {
      if (!this->exists(slot)) return;
      const float p = C::kOneSlotPerLane ? last : probability(slot);
      weights[token * this->slots + slot] = narrow<T>(total > 0 ? p / total : 0);
      if (chosen) chosen[token * this->slots + slot] = narrow<T>(p);
    });
  }
};

}  // namespace oajax
