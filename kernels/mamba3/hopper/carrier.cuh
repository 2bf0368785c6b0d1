// The warpgroup that turns a chunk's inputs into factors, and carries the state [64 channels, N] in its registers:
//
//   state ← decay over the chunk · state + Σ_j write_j values_j ⊗ writers_j
//
// Each warp prepares its own 16 rows in place. If it can, it does so for the next chunk while the tensor cores add this
// one.
#pragma once

#include "mamba3/hopper/rotation.cuh"

namespace oajax {

template <typename C, bool kBackward, bool kTurnsReaders = true>
struct Carrier {
  static constexpr int kFragments = C::kState / 16;
  static constexpr bool kOverlaps = !kTurnsReaders;  // Otherwise it has no registers to spare.
  using State = WarpTile<16, C::kState>;

  const ChunkWalk<C, kBackward>& walk;
  const Mamba3Head<C>& head = walk.head;
  WeightPairs<C::kState> reader_bias = my_bias(head, kBackward ? head.in.k_bias : head.in.q_bias);
  WeightPairs<C::kState> writer_bias = my_bias(head, kBackward ? head.in.q_bias : head.in.k_bias);
  WeightPairs<kPartDim> mimo_v = walk.my_weights(head.in.mimo_v);
  State state{};

  DEVICE void enter() {
    head.template for_each_entering<kBackward>([&](const float* ssm, float decay) {
      state.for_each([&](float& x, int slot, int column) { x += decay * ssm[offset(slot, column)]; });
    });
  }

  DEVICE void store_state(float* ssm) {
    state.for_each([&](float x, int slot, int column) { ssm[offset(slot, column)] = x; });
  }

  // Calls after(chunk) whenever the state includes one more.
  template <typename After>
  DEVICE void run(After after) {
    if (walk.steps == 0) return;
    prepare(0);
    for (int step = 0; step < walk.steps; ++step) {
      const Chunk<C> chunk = walk[step];
      if (walk.sources.readers) {
        UNROLL for (int n = 0; n < kFragments; ++n) {
          store_my_operand(chunk.tiles.state, n, Operand<bf16>(state.fragment[0][n]));
        }
      }
      fence_async_shared();
      walk.pipeline.factors.send(step);
      walk.pipeline.factors.wait(step);
      state.scale(chunk.tokens.decay);
      auto weighted = weighted_values(chunk);
      start_add_product(state, weighted, chunk.tiles.writers);
      if (kOverlaps && step + 1 < walk.steps) prepare(step + 1);
      finish_products<0>(state, weighted);
      walk.release(step);
      after(chunk);
      if (!kOverlaps && step + 1 < walk.steps) prepare(step + 1);
    }
  }

 private:
  DEVICE int offset(int slot, int column) const {
    return (walk.first_channel() + first_row_of_warp() + State::row_of(slot)) * C::kState + column;
  }

  DEVICE void prepare(int step) const {
    const Chunk<C> chunk = walk[step];
    walk.pipeline.loads.wait_full(step);
    if (head.in.lengths && chunk.size < ChunkRows<C::kRank>::kTokens) clear_padding(chunk);
    if (walk.sources.v) expand(chunk.tiles.v(), kBackward ? chunk.tiles.covalues() : chunk.tiles.values());
    UNROLL for (int n = 0; n < kFragments / 2; ++n) rotate(chunk.tiles, n);
  }

  // Tokens whose inputs are all 0 need no mask. TMA gives such tokens only past the end of the arrays.
  static DEVICE void clear_padding(const Chunk<C>& chunk) {
    const Span rows{greater(first_row_of_warp(), chunk.size * C::kRank), first_row_of_warp() + 16};
    clear_rows(chunk.tiles.readers, rows);
    clear_rows(chunk.tiles.writers, rows);
    for (auto& tile : chunk.tiles.per_token) clear_rows(tile, {rows.first / C::kRank, rows.end / C::kRank});
    __syncwarp();
  }

  // V = v mimo_v
  template <typename Tile>
  DEVICE void expand(const TokenTile<C::kRank>& v, Tile& expanded) const {
    PackedTile<bf16, kPartDim> rows;
    UNROLL for (int n = 0; n < kPartDim / 16; ++n) rows.fragment[n] = load_my_operand(v, n);
    UNROLL for (int n = 0; n < kPartDim / 16; ++n) {
      UNROLL for (int i = 0; i < 4; ++i) {
        rows.fragment[n].pair[i] = multiply_pairs(rows.fragment[n].pair[i], mimo_v.pair[n][i / 2]);
      }
    }
    rows.store(expanded, first_row_of_warp());
  }

  DEVICE void rotate(ChunkTiles<C>& tiles, int n) const {
    const FragmentRotation<C> rotation(tiles, n);
    const auto writers = rotation.load(tiles.writers, n);
    const auto readers = kTurnsReaders ? rotation.load(tiles.readers, n) : writers;
    rotation.store(tiles.writers, n, rotation.bias_and_turn(writers, n, writer_bias));
    if (kTurnsReaders) rotation.store(tiles.readers, n, rotation.bias_and_turn(readers, n, reader_bias));
  }

  // (write · values)ᵀ, for this warp's channels.
  static DEVICE auto weighted_values(const Chunk<C>& chunk) {
    const uint32* write = &view_as<uint32>(chunk.tokens.write) + lane_index() % 4;
    PackedTile<bf16, kWarpgroupRows> weighted;
    UNROLL for (int n = 0; n < kWarpgroupRows / 16; ++n) {
      weighted.fragment[n] = load_operand<bf16, Side::kLeft, true>(chunk.tiles.values(), first_row_of_warp(), 16 * n);
      uint32* pairs = weighted.fragment[n].pair;
      UNROLL for (int i = 0; i < 4; ++i) pairs[i] = multiply_pairs(pairs[i], write[8 * n + i / 2 * 4]);
    }
    return weighted;
  }
};

}  // namespace oajax
