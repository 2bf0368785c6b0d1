// The portable backward pass, with five GEMMs for each tile. problem.cuh has the shapes.
//
// A block owns kKeys keys and streams over the rows that see them (backward_scheduler.cuh). Each warp keeps the dk and
// dv of its own keys in registers. Scores are computed transposed, which leaves them there as the left operand of both:
//
//   pᵀ from k qᵀ      dlogitsᵀ = pᵀ (v doutᵀ - delta)      dv += pᵀ dout      dk += dlogitsᵀ q
//
// With kForQueries, the warps then swap dlogits through shared memory, and add dlogits k to the accumulator of dq
// (dq_accumulator.cuh) when it is their block's turn. Wide heads do not have the registers for both dk and dv. They
// take one launch with kForKeys, and one with kForValues. With kInPairs, two warps share their keys (warp_pair.cuh).
#include "attention/portable/dq_accumulator.cuh"
#include "attention/portable/tiles.cuh"
#include "attention/portable/warp_pair.cuh"
#include "attention/schedule/backward_scheduler.cuh"
#include "attention/softmax/drifts.cuh"
#include "attention/softmax/softmax_gradient.cuh"

namespace oajax {

template <typename C>
struct AttentionBackwardKeyValue {
  using Math = typename C::Math;
  using T = Storage<Math>;
  using Tile = Tiles<C>;
  static constexpr int kThreads = Tile::kThreads, kPacked = C::kPacked;
  static constexpr bool kInPairs = C::kInPairs;
  static constexpr int kSharers = kInPairs ? 2 : 1;  // of a warp's keys
  static constexpr int kWarpKeys = C::kKeys / C::kWarps * kSharers, kWarpRows = C::kRows / kSharers;
  // Adding to dq keeps a warp waiting for memory, so half of the warps do their second GEMM in that time.
  static constexpr bool kStaggers = C::kForQueries && C::kStages == 2;
  static_assert(kStaggers || !kInPairs);
  using Scores = WarpTile<kWarpKeys, kWarpRows>;
  using Swapped = Select<kInPairs, typename WarpPair<C>::Swapped, SharedTile<T, C::kKeys, C::kRows>>;
  using Dq = DqAccumulator<C>;
  using Drift = Drifts<C::kWarps, kWarpRows, kSharers>;
  using Walk = RowWalk<C, C::kRows, C::kKeys, kPacked>;

  struct Stage {
    typename Tile::Query query;
    typename Tile::Output dout;
    typename Tile::Bias bias;
    RowTerms terms[C::kRows];
  };

  struct Shared {
    typename Tile::Key key;
    Select<kInPairs, DenseTile<T, C::kKeys, Tile::kValueDim>, typename Tile::Value> value;  // to make room
    Stage stages[C::kStages];
    Select<C::kForQueries, Swapped, Nothing> dlogits;
    Select<C::kForQueries, Drift, Nothing> drifts;
    uint32 ticket;
  };

  Problem<C> problem;
  BackwardScheduler scheduler;
  Batched<const T> dout;
  Batched<const float> row_terms;
  Batched<typename C::DkvPartial> dkey, dvalue;  // in partials (backward_scheduler.cuh)
  float* dq_accumulator;
  int* semaphores;
  uint32* tickets;

  DEVICE void run(Shared& shared) const {
    const KeyTile keys = scheduler.locate(take_ticket(shared));
    const auto head = KeyHead<C>::template for_pack<kPacked>(problem, keys.flat_head);
    const int first_key = keys.index * C::kKeys, first = (kInPairs ? WarpPair<C>::index() : warp_index()) * kWarpKeys;
    const int first_row = kInPairs && WarpPair<C>::keeps_dk() ? kWarpRows : 0;
    if (first_key >= head.keys()) return;
    const uint32 first_dq_tile = keys.flat_split * ceil_div(head.queries() * kPacked, C::kRows);

    Walk walk(head, keys.index, keys.chain);
    Tile::load_key(shared.key, head, first_key);
    if constexpr (C::kForKeys) Tile::load_value(shared.value, head, first_key);
    load(shared.stages[0], head, walk);

    WarpTile<kWarpKeys, Tile::kDim> dk_acc{};
    WarpTile<kWarpKeys, Tile::kValueDim> dv_acc{};
    WarpPair<C> pair;
    int added = -1;  // the row tile of the step before
    auto await_and_publish = [&] {
      await_tiles();
      if (C::kForQueries && added >= 0 && threadIdx.x == 0) publish(semaphores + first_dq_tile + added, keys.index + 1);
    };
    for (uint32 state = 0; !walk.done(); ++state) {
      const Stage& stage = shared.stages[state % C::kStages];
      const auto rows = walk.rows();
      const int tile = walk.tile, predecessor = C::kForQueries ? walk.predecessor() : -1;
      walk.advance();
      await_and_publish();

      const auto pairs = Tile::template pairs<Scores, true>(head, rows, first_key, first, first_row);
      const RowTerms* terms = stage.terms + first_row;
      const auto softmax = softmax_gradient<Scores>(head, [&](Place place) { return terms[place.column()]; });
      const auto& queries = stage.query.template rows_from<kWarpRows>(first_row);
      const auto& douts = stage.dout.template rows_from<kWarpRows>(first_row);
      Scores weights = logit_dots<kWarpKeys, true>(head, shared.key, first, queries), dlogits{};
      // Straight after the barrier, all warps would compute addresses at once, and leave the tensor cores idle.
      if constexpr (C::kStages == 2) load(shared.stages[(state + 1) % 2], head, walk);
      auto compute_dp = [&] {
        if constexpr (C::kForKeys) dlogits = dot_rows<Math, kWarpKeys, true>(shared.value, first, douts);
      };
      typename Drift::OfLane drift{};
      auto add_drift = [&](Place place, float term) { drift[Drift::index_of(place)] += term; };
      const auto bias = Tile::template bias_of<true>(stage.bias, first, first_row);
      softmax.differentiate(pairs, weights, dlogits, bias, [](Scores&) {}, compute_dp, add_drift);
      if constexpr (C::kForQueries) {
        dlogits.store(shared.dlogits, first, first_row);
        if (problem.has_slopes()) shared.drifts.store(drift);
      }
      softmax.to_common_unit(weights, dlogits);
      if constexpr (kInPairs) pair.send(shared.dlogits, weights);
      // The other warps have a GEMM to do while one waits for memory.
      if (predecessor >= 0 && threadIdx.x == kThreads - 1)
        wait_until_equal(semaphores + first_dq_tile + tile, predecessor + 1);
      auto second_gemm = [&] {
        if constexpr (kInPairs) pair.add_other_rows(stage, shared.dlogits);
        if constexpr (!kInPairs) add_product<Math>(dk_acc, dlogits, queries);
      };
      if constexpr (kInPairs) pair.add_own_rows(stage, weights, dlogits);
      if constexpr (C::kForValues && !kInPairs) add_product<Math>(dv_acc, weights, douts);
      if constexpr (C::kForKeys && !kStaggers) second_gemm();

      if constexpr (C::kForQueries || C::kStages == 1) __syncthreads();
      if constexpr (C::kStages == 1) load(shared.stages[0], head, walk);
      if constexpr (C::kForQueries) {
        const bool takes_dq_last = warp_index() < C::kWarps / 2;
        Dq& dq_acc = (&view_as<Dq>(dq_accumulator))[first_dq_tile + tile];
        if (kStaggers && takes_dq_last) second_gemm();
        dq_acc.add(shared.dlogits, shared.key, problem.has_slopes() ? &shared.drifts : nullptr, predecessor < 0);
        if (kStaggers && !takes_dq_last) second_gemm();
      }
      added = tile;
    }
    await_and_publish();
    if constexpr (kInPairs) dk_acc = dv_acc = pair.acc;  // A warp writes only the one that it has.
    const bool has_dk = !kInPairs || WarpPair<C>::keeps_dk(), has_dv = !kInPairs || !has_dk;

    const int packs = problem.key_heads * (C::kGroup / kPacked), pack = head.visibility.heads.first / kPacked;
    const int stored_keys = head.keys() - first_key, row_tile = keys.chain.row_tiles.first;
    if constexpr (C::kForKeys) {
      dk_acc.scale(head.dk_scale());
      const auto memory = scheduler.partial_keys<C::kHeadDim>(dkey[head.batch], packs, pack, row_tile, first_key);
      Tile::template write<C::kHeadDim>(shared.key, dk_acc, stored_keys, memory, first, has_dk);
    }
    if constexpr (C::kForValues) {
      dv_acc.scale(head.dv_scale());
      const auto memory = scheduler.partial_keys<C::kValueDim>(dvalue[head.batch], packs, pack, row_tile, first_key);
      Tile::template write<C::kValueDim>(shared.value, dv_acc, stored_keys, memory, first, has_dv);
    }
  }

  // Nothing promises that blocks start in the order of their indices, so those that wait for others count themselves.
  DEVICE uint32 take_ticket(Shared& shared) const {
    if constexpr (!C::kForQueries) return blockIdx.x;
    if (threadIdx.x == 0) shared.ticket = atomicAdd(tickets, 1u);
    __syncthreads();
    return __shfl_sync(kAllLanes, shared.ticket, 0);  // What follows from it can then stay in uniform registers.
  }

  // Rows past the length get terms of zero: with a q and dout of zeros, they add nothing.
  DEVICE void load(Stage& stage, const KeyHead<C>& head, const Walk& walk) const {
    if (walk.done()) return;
    const auto rows = walk.rows();
    Tile::load_query(stage.query, head, rows);
    Tile::load_output(stage.dout, head, rows, dout);
    Tile::load_bias(stage.bias, head, rows, walk.key_tile * C::kKeys);
    UNROLL for (int round = 0; round < C::kRows; round += kThreads) {
      if (const int row = round + threadIdx.x; row < C::kRows) {
        const float* terms = row_terms[head.batch] + 4 * head.row_index(rows.query(row), rows.head(row));
        copy_async<sizeof(RowTerms)>(stage.terms + row, terms, row < rows.count_before(head.visibility.queries));
      }
    }
  }
};

}  // namespace oajax
