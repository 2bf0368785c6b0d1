// A router in one pass: the scores of logits [tokens, E], the K best of score + bias, and their weights [tokens, K].
//
// kLanes neighbouring lanes own a token and hold its row in registers. Each round removes the best expert, and
// lane j keeps that of round j. route_gradient.cu is the adjoint.
#include "common/batched.cuh"
#include "moe/scores.cuh"

namespace oajax {

template <typename C>
struct Route {
  using Score = typename C::Score;
  static constexpr int kThreads = C::kThreads, kLanes = C::kLanes, kTokens = kThreads / kLanes;
  static constexpr int kExperts = C::kExperts, kVector = C::kVector,
                       kMine = round_up(ceil_div(kExperts, kLanes), kVector);
  static constexpr int kGroups = C::kGroups, kGroupSize = kExperts / kGroups;
  using Ranks = Array<Rank, kMine>;

  struct Grouping {
    Rank of_expert[kExperts], of_group[kGroups];
    bool is_chosen[kGroups];
  };
  using Shared = Select<(kGroups > 1), Array<Grouping, kTokens>, Nothing>;

  Batched<const typename C::T> logits;
  Batched<const float> bias;
  float *weights, *chosen = nullptr, *normalizers = nullptr;
  int* indices;
  int64 tokens;
  int slots, top_groups;
  float scale;
  bool normalize;

  static DEVICE int member() { return threadIdx.x % kLanes; }
  static DEVICE int expert_at(int i) { return member() * kVector + offset_of(i); }
  static DEVICE constexpr int offset_of(int i) { return i / kVector * (kLanes * kVector) + i % kVector; }
  static DEVICE bool exists(int i) { return kMine * kLanes == kExperts || expert_at(i) < kExperts; }

  DEVICE void run(Shared& shared) const {
    const int64 index = int64(blockIdx.x) * kTokens + threadIdx.x / kLanes, token = lesser(index, tokens - 1);
    Floats<kMine> scores = load_row(logits[token]);
    const Floats<kMine> biases = bias ? load_row(bias[token]) : Floats<kMine>{};
    const Normalizer normalizer = to_scores(scores);
    Ranks ranks;
    UNROLL for (int i = 0; i < kMine; ++i) ranks[i] = exists(i) ? rank_of(scores[i] + biases[i]) : kExcluded;
    if constexpr (kGroups > 1) exclude_groups(ranks, shared[threadIdx.x / kLanes]);

    int expert = 0;
    for (int slot = 0; slot < slots; ++slot) {
      const int best = remove_best(ranks);
      if (slot == member()) expert = best;
    }

    const float score = member() < slots ? Score::of(widen(logits[token][expert]), normalizer) : 0;
    const float total = reduce_lanes<Sum, kLanes>(score);
    if (index >= tokens || member() >= slots) return;
    const int64 route = token * slots + member();
    indices[route] = expert;
    weights[route] = (!normalize ? score : total > 0 ? score / total : 0) * scale;
    if (chosen) chosen[route] = score;
    if (normalizers && member() == 0) view_as<Normalizer>(normalizers + 2 * token) = normalizer;
  }

  template <typename T>
  static DEVICE Floats<kMine> load_row(const T* row) {
    Floats<kMine> mine;
    UNROLL for (int first = 0; first < kMine; first += kVector) {
      const auto part = stream_vector<kVector>(row + expert_at(first), exists(first));
      UNROLL for (int i = 0; i < kVector; ++i) mine[first + i] = part[i];
    }
    return mine;
  }

  static DEVICE Normalizer to_scores(Floats<kMine>& row) {
    Normalizer normalizer{-kInfinity, 0};
    if constexpr (kSame<Score, SoftmaxScore>) {
      float sum = 0;
      UNROLL for (int i = 0; i < kMine; ++i) {
        normalizer.largest = fmaxf(normalizer.largest, exists(i) ? row[i] : -kInfinity);
      }
      normalizer.largest = reduce_lanes<Max, kLanes>(normalizer.largest);
      UNROLL for (int i = 0; i < kMine; ++i) sum += exists(i) ? shifted_exp(row[i], normalizer.largest) : 0;
      normalizer.inverse_sum = 1 / reduce_lanes<Sum, kLanes>(sum);
    }
    UNROLL for (int i = 0; i < kMine; ++i) row[i] = Score::of(row[i], normalizer);
    return normalizer;
  }

  // Of equal ranks, the lowest expert.
  static DEVICE int remove_best(Ranks& ranks) {
    Rank best = kExcluded;
    UNROLL for (int i = 0; i < kMine; ++i) best = greater(best, ranks[i]);
    best = reduce_lanes<Highest, kLanes>(best);
    int offset = kExperts;
    UNROLL for (int i = kMine - 1; i >= 0; --i) offset = ranks[i] == best ? offset_of(i) : offset;
    const int expert = reduce_lanes<Lowest, kLanes>(expert_at(0) + offset);
    UNROLL for (int i = 0; i < kMine; ++i) ranks[i] = expert - expert_at(0) == offset_of(i) ? kExcluded : ranks[i];
    return expert;
  }

  // A group ranks by its best expert or the sum of two, and is chosen if fewer than top_groups come before it.
  DEVICE void exclude_groups(Ranks& ranks, Grouping& token) const {
    UNROLL for (int i = 0; i < kMine; ++i) {
      if (exists(i)) token.of_expert[expert_at(i)] = ranks[i];
    }
    __syncwarp();
    for (int group = member(); group < kGroups; group += kLanes) {
      Rank best = kExcluded, second = kExcluded;
      // Lanes start at different experts, and so in different banks.
      _Pragma("unroll 8") for (uint32 i = lane_index(); i < lane_index() + kGroupSize; ++i) {
        const Rank rank = token.of_expert[group * kGroupSize + i % kGroupSize];
        second = greater(second, lesser(best, rank));
        best = greater(best, rank);
      }
      token.of_group[group] = C::kSumsTwoBest && kGroupSize > 1 ? rank_of(value_of(best) + value_of(second)) : best;
    }
    __syncwarp();
    for (int group = member(); group < kGroups; group += kLanes) {
      int before = 0;
      _Pragma("unroll 8") for (int other = 0; other < kGroups; ++other) {
        before += token.of_group[other] + (other < group) > token.of_group[group];
      }
      token.is_chosen[group] = before < top_groups;
    }
    __syncwarp();
    UNROLL for (int i = 0; i < kMine; ++i) {
      if (exists(i) && !token.is_chosen[expert_at(i) / kGroupSize]) ranks[i] = kExcluded;
    }
  }
};

}  // namespace oajax
