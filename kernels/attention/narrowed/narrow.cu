// The float16 copies of sizes.cuh, and the sizes of their tokens and heads. problem.cuh has the shapes.
//
// A warp takes 32 tokens of one head of one array, and a lane eight columns of some of them. Tokens that are not in use
// are left out, as padding may hold anything. The tangent's directions pass through here too, times their loss scale.
#include "attention/problem.cuh"

namespace oajax {

template <typename C>
struct AttentionNarrow {
  using T = Storage<NarrowMath<typename C::Math>>;
  using Shared = Nothing;
  static constexpr int kWarps = 4, kThreads = kWarps * kWarpSize, kWarpTokens = 32, kAtOnce = 8;
  enum Role { kQuery, kKey, kValue, kCotangent };

  struct Tokens {
    Batched<const float> source;
    Batched<T> copy;
    Batched<float> sizes;  // [heads, tokens]. Those of the cotangent are its units.
  };

  Problem<C> problem;
  Tokens query, key, value, dout;
  Batched<const float> dlse;
  Batched<int> measured;  // [K] of HeadSizes
  uint32 blocks;          // of a sequence

  DEVICE void run(Shared&) const {
    uint32 batch = blockIdx.x;
    int warp = take_coordinate(batch, blocks) * kWarps + warp_index();
    take_part<kValue>(value, batch, warp);
    take_part<kKey>(key, batch, warp);
    take_part<kQuery>(query, batch, warp);
    take_part<kCotangent>(dout, batch, warp);
  }

  // Narrows the tokens of `warp` if they are this array's, and then counts `warp` from the next array on.
  template <Role kRole>
  DEVICE void take_part(const Tokens& array, uint32 batch, int& warp) const {
    if (!array.source) return;
    constexpr bool kOfRows = kRole == kQuery || kRole == kCotangent;
    const int heads = problem.key_heads * (kOfRows ? C::kGroup : 1), tokens = kOfRows ? problem.queries : problem.keys;
    const int warps = ceil_div(tokens, kWarpTokens) * heads;
    if (warp >= 0 && warp < warps) {
      const KeyHead<C> head(problem, batch, warp % heads / (kOfRows ? C::kGroup : 1));
      const Span used = kOfRows ? Span{0, head.visibility.queries} : head.visibility.keys_in_use();
      narrow<kRole>(array, head, {heads, tokens, warp % heads, used}, warp / heads * kWarpTokens);
    }
    warp -= warps;
  }

  struct OneHead {
    int heads, tokens, head;
    Span used;
  };

  template <Role kRole>
  DEVICE void narrow(const Tokens& array, const KeyHead<C>& head, OneHead place, int first) const {
    constexpr bool kIsFactor = kRole == kQuery || kRole == kKey;
    constexpr int kWidth = kIsFactor ? C::kHeadDim : C::kValueDim;
    constexpr int kLanes = greater(next_power_of_two(kWidth / 8), kAtOnce), kStep = kWarpSize / kLanes;
    const int column = lane_index() % kLanes * 8;
    auto is_used = [&](int token) { return token >= place.used.first && token < place.used.end; };
    auto offset_of = [&](int token) { return (int64(token) * place.heads + place.head) * kWidth + column; };

    HeadSizes found{};
    SizeRange range{};
    _Pragma("unroll 1") for (int round = 0; round < kWarpTokens; round += kAtOnce * kStep) {
      auto token_of = [&](int i) { return first + round + i * kStep + lane_index() / kLanes; };
      Floats<8> values[kAtOnce], channels{};
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const float* from = array.source[head.batch] + offset_of(token_of(i));
        values[i] = stream_vector<8>(from, is_used(token_of(i)) && column < kWidth);
      }
      int live = 0;
      UNROLL for (int i = 0; i < kAtOnce; ++i) {
        const int token = token_of(i);
        UNROLL for (float& x : values[i].items) x *= head.loss_scale();
        float size = size_of(values[i]);
        if (kRole == kCotangent && dlse && is_used(token)) {
          size = max_or_nan(size, fabsf(dlse[head.batch][head.row_index(token, place.head)]));
        }
        size = __uint_as_float(reduce_lanes<Greatest, kLanes>(int(__float_as_uint(size) & 0x7fffffff)));
        size = kRole == kCotangent ? power_of_two_within(fitted(size, 0x1p100f, 0x1p-96f)) * (2 / kLargestSize)
                                   : fitted(size, kIsFactor ? head.largest_factor() : kLargestSize);
        range.include(size);
        live += size > 0;
        if (kRole == kCotangent && size > 0) found.live_queries = token + 1;
        UNROLL for (int c = 0; c < 8; ++c) {
          channels[c] = fmaxf(channels[c], fabsf(values[i][c]));
          values[i][c] = size == kInfinity ? 0 : values[i][c] * (kRole == kCotangent ? inverse_of(size) : 1);
        }
        if (is_used(token) && column < kWidth) store(array.copy[head.batch] + offset_of(token), values[i]);
        if (is_used(token) && column == 0) array.sizes[head.batch][int64(place.head) * place.tokens + token] = size;
      }
      // A few values in a row are that small by chance too seldom to cost time.
      UNROLL for (float size : channels.items) {
        found.has_faint_channel |= kIsFactor && live >= kAtOnce / 2 && size > 0 && size < kSmallestSize / 2;
      }
    }
    (kRole == kQuery ? found.query : kRole == kKey ? found.key : kRole == kValue ? found.value : found.unit) = range;
    report(found, (&view_as<HeadSizes>(measured[head.batch]))[head.index]);
  }

  static DEVICE void store(f16* to, const Floats<8>& values) { store_vector(to, values); }

  static DEVICE void store(uint32* to, const Floats<8>& values) {
    const Operand<split_f16> pieces(Fragment{values});
    store_words(to, __builtin_bit_cast(Words<32>, pieces));
  }

  // Lane w takes word w. Most warps find nothing new, and so send no atomic.
  static DEVICE void report(const HeadSizes& found, HeadSizes& all) {
    constexpr int kWords = sizeof(HeadSizes) / sizeof(int);
    const auto words = __builtin_bit_cast(Array<int, kWords>, found);
    int mine = 0;
    UNROLL for (int word = 0; word < kWords; ++word) {
      const int greatest = reduce_lanes<Greatest>(words[word]);
      mine = lane_index() == word ? greatest : mine;
    }
    int* to = &view_as<int>(&all) + lane_index();
    if (mine > 0 && mine > *to) atomicMax(to, mine);
  }
};

}  // namespace oajax
