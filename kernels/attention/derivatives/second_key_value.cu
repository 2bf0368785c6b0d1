// dK' and dV' of second.cuh, with eight GEMMs for each tile. problem.cuh has the shapes.
//
// A block owns kKeys keys and streams over the rows that see them (backward_scheduler.cuh). The scores are computed
// transposed, which leaves them in registers as the left operands of the last three GEMMs.
#include "attention/derivatives/second.cuh"
#include "attention/schedule/backward_scheduler.cuh"

namespace oajax {

template <typename C>
struct AttentionSecondKeyValue {
  using Tile = DerivativeTiles<C>;
  using Step = SecondStep<C>;
  static constexpr int kThreads = Tile::kThreads;
  using Walk = RowWalk<C, C::kRows, C::kKeys, C::kGroup>;

  struct Stage {
    typename Tile::Queries queries;
    typename Tile::template Factor<C::kRows, C::kValueDim> douts;
    typename Tile::Bias bias;
    SecondTerms terms[C::kRows];
  };

  union Shared {
    struct {
      typename Tile::Keys keys;
      typename Tile::Values values;
      Stage stages[C::kStages];
    } in;
    struct {
      typename Tile::template Staging<C::kKeys, C::kHeadDim> dkey;
      typename Tile::template Staging<C::kKeys, C::kValueDim> dvalue;
    } out;
  };

  Problem<C> problem;
  Directions<C> directions;
  BackwardScheduler scheduler;
  Batched<const Storage<typename C::Math>> dout;
  Batched<const float> second_terms;
  Batched<typename C::DkvPartial> dkey, dvalue;  // in partials (backward_scheduler.cuh)

  DEVICE void run(Shared& shared) const {
    const KeyTile keys = scheduler.locate(blockIdx.x);
    const KeyHead<C> head(problem, keys.flat_head);
    const int first_key = keys.index * C::kKeys, first = 16 * warp_index();
    auto& in = shared.in;

    Walk walk(head, keys.index, keys.chain);
    Tile::load_keys(in.keys, head, directions, first_key);
    Tile::load_values(in.values, head, directions, first_key);
    load(in.stages[0], head, walk);

    typename Tile::template Accumulator<C::kHeadDim> dk_acc{};
    typename Tile::template Accumulator<C::kValueDim> dv_acc{};
    for (uint32 state = 0; !walk.done(); ++state) {
      const Stage& stage = in.stages[state % C::kStages];
      const auto pairs = Tile::template pairs<typename Step::Scores, true>(head, walk.rows(), first_key, first);
      auto terms_at = [&](Place place) { return stage.terms[place.column()]; };
      Step step;
      Tile::await();
      Tile::start_logits(step.weights, head, stage.queries, in.keys);
      Tile::start_logit_tangents(step.weight_tangents, stage.queries, in.keys);
      step.start_dp(stage.douts, in.values);
      walk.advance();
      if constexpr (C::kStages == 2) load(in.stages[(state + 1) % 2], head, walk);
      constexpr int kLater = Tile::kLogitTerms + Step::kVariesLogits + C::kVariesValue;
      step.template find_weights<kLater>(pairs, Tile::template bias_of<true>(stage.bias, first), terms_at);
      step.differentiate(pairs, terms_at);

      typename Step::Packed of_queries, of_tangents, of_douts;
      of_queries.pack(step.dlogit_tangents);
      if constexpr (C::kVariesQuery) of_tangents.pack(step.dlogits);
      if constexpr (Step::kVariesLogits) of_douts.pack(step.weight_tangents);
      if constexpr (Step::kVariesLogits) Tile::start_add(dv_acc, of_douts, stage.douts);
      Tile::start_add(dk_acc, of_queries, stage.queries[kPrimal]);
      if constexpr (C::kVariesQuery) Tile::start_add(dk_acc, of_tangents, stage.queries[kTangent]);
      Tile::template finish<0>(dk_acc, of_queries);
      if constexpr (C::kVariesQuery) Tile::template finish<0>(of_tangents);
      if constexpr (Step::kVariesLogits) Tile::template finish<0>(dv_acc, of_douts);
      if constexpr (C::kStages == 1) {
        __syncthreads();
        load(in.stages[0], head, walk);
      }
    }

    dk_acc.scale(head.gradient_scale());
    dv_acc.scale(problem.dropout_scale);
    write<C::kHeadDim>(shared.out.dkey, dk_acc, dkey, head, keys);
    write<C::kValueDim>(shared.out.dvalue, dv_acc, dvalue, head, keys);
  }

  template <int kWidth, typename Staging, typename Accumulator>
  DEVICE void write(Staging& staging, const Accumulator& acc, const Batched<typename C::DkvPartial>& partials,
                    const KeyHead<C>& head, const KeyTile& keys) const {
    const int first_key = keys.index * C::kKeys, row_tile = keys.chain.row_tiles.first;
    const auto memory =
        scheduler.partial_keys<kWidth>(partials[head.batch], problem.key_heads, head.index, row_tile, first_key);
    Tile::template write<kWidth>(staging, acc, head.keys() - first_key, memory);
  }

  // Rows past the length get terms of zero: with a q and dout of zeros, they add nothing.
  DEVICE void load(Stage& stage, const KeyHead<C>& head, const Walk& walk) const {
    if (walk.done()) return;
    const auto rows = walk.rows();
    Tile::load(stage.queries, head, directions, rows);
    Tile::load_output(stage.douts, head, rows, dout);
    Tile::load_bias(stage.bias, head, rows, walk.key_tile * C::kKeys);
    const float* terms = second_terms[head.batch] + sizeof(SecondTerms) / sizeof(float) * head.row_index(rows.first);
    constexpr int kParts = sizeof(SecondTerms) / 16;
    for (int part = threadIdx.x; part < C::kRows * kParts; part += kThreads) {
      const bool is_live = part / kParts < rows.count_before(head.visibility.queries);
      copy_async<16>(&view_as<float>(stage.terms) + 4 * part, terms + 4 * part, is_live);
    }
  }
};

}  // namespace oajax
