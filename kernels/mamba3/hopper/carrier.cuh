// The warpgroup that turns a chunk's inputs into factors, and carries the state [P, N] in its registers.
//
// Each warp prepares the rows of four tokens in place, in pairs of bfloat16.
#pragma once

#include "mamba3/hopper/rotation.cuh"

namespace oajax {

template <typename C, bool kBackward, bool kTurnsReaders = true>
struct Carrier {
  static constexpr int kPatches = C::kState / 16;
  using State = WarpTile<16, C::kState>;

  const ChunkWalk<C, kBackward>& walk;
  const Mamba3Head<C>& head = walk.head;
  WeightPairs<C::kState> reader_bias{head, kBackward ? head.in.k_bias : head.in.q_bias};
  WeightPairs<C::kState> writer_bias{head, kBackward ? head.in.q_bias : head.in.k_bias};
  WeightPairs<kChunkDim> mimo_v{head, head.in.mimo_v};
  State state{};

  DEVICE void enter() {
    head.template for_each_entering<kBackward>([&](const float* ssm, float decay) {
      state.for_each([&](float& x, int slot, int column) { x += decay * ssm[offset(slot, column)]; });
    });
  }

  DEVICE void store_state(float* ssm) {
    state.for_each([&](float x, int slot, int column) { ssm[offset(slot, column)] = x; });
  }

  // Leaves the release of the chunk to the caller.
  DEVICE void advance(int step) {
    const Chunk<C> chunk = walk[step];
    walk.ring.loads.wait_full(step);
    const Tokens tokens = load_tokens(chunk);
    const float decay = tokens.last.decay_since(tokens.before);
    find_turns(chunk.tiles);
    if (walk.sources.readers) {
      UNROLL for (int n = 0; n < kPatches; ++n)
          store_my_operand(chunk.tiles.state, n, Operand<bf16>(state.patch[0][n]));
    }
    state.for_each([&](float& x, int, int) { x *= decay; });
    weigh_tokens(chunk, tokens);
    if (walk.sources.v) expand(chunk.tiles.v, kBackward ? chunk.tiles.covalues : chunk.tiles.values);
    __syncwarp();
    UNROLL for (int n = 0; n < kPatches / 2; ++n) rotate(chunk.tiles, n);
    fence_async_shared();
    walk.ring.factors.send(step);
    walk.ring.factors.wait(step);
    add_to_state(chunk);
  }

 private:
  static DEVICE int offset(int slot, int column) {
    return (first_row_of_warp() + State::row_of(slot)) * C::kState + column;
  }

  static DEVICE void find_turns(ChunkTiles<C>& tiles) {
    constexpr int kRounds = 2 * C::kAngles / kWarpSize;
    TurnPair* mine = tiles.turns[first_row_of_warp() / kChunkRank] + lane_index();
    TurnPair phases[kRounds];
    UNROLL for (int i = 0; i < kRounds; ++i) phases[i] = mine[i * kWarpSize];
    UNROLL for (int i = 0; i < kRounds; ++i) {
      const float low = int(phases[i].cos) * (1 / kPhasePerRadian), high = int(phases[i].sin) * (1 / kPhasePerRadian);
      mine[i * kWarpSize] = {pack_pair<bf16>(__cosf(low), __cosf(high)), pack_pair<bf16>(__sinf(low), __sinf(high))};
    }
  }

  // A thread weighs one reader's token against two writers'.
  struct Tokens {
    DecaySum before, last;
    TokenWeights reader, writers[2];
  };
  static DEVICE int reader_index() { return threadIdx.x % kGroupThreads / 8; }
  static DEVICE int writer_index(int parity) { return threadIdx.x % 8 * 2 + parity; }

  static DEVICE Tokens load_tokens(const Chunk<C>& chunk) {
    auto of = [&](int token) { return chunk.tokens.weights[lesser(1 + token, chunk.size)]; };
    return {of(-1).decay, of(kChunkTokens).decay, of(reader_index()), {of(writer_index(0)), of(writer_index(1))}};
  }

  static DEVICE void weigh_tokens(const Chunk<C>& chunk, const Tokens& tokens) {
    const int reader = reader_index();
    const DecaySum mine = tokens.reader.decay;
    UNROLL for (int parity = 0; parity < 2; ++parity) {
      const int writer = writer_index(parity);
      const TokenWeights& other = tokens.writers[parity];
      const float weight = kBackward ? other.decay.decay_since(mine) : mine.decay_since(other.decay) * other.onward;
      const bool comes_first = kBackward ? reader < writer : writer < reader;
      chunk.tiles.pair_weights[reader][parity][writer / 2] = comes_first ? weight : 0;
    }
    const float since = mine.decay_since(tokens.before), until = tokens.last.decay_since(mine);
    const float write = kBackward ? since : until * tokens.reader.onward;
    if (writer_index(0) == 0) {
      chunk.tokens.read[reader] = kBackward ? until : since;
      chunk.tokens.write[reader % 2][reader / 2] = pack_pair<bf16>(write, write);
    }
  }

  template <typename Tile>
  DEVICE void expand(const TokenTile& v, Tile& expanded) const {
    PackedTile<bf16, kChunkDim> rows;
    UNROLL for (int n = 0; n < kChunkDim / 16; ++n) rows.patch[n] = load_my_operand(v, n);
    UNROLL for (int n = 0; n < kChunkDim / 16; ++n) {
      UNROLL for (int i = 0; i < 4; ++i) {
        rows.patch[n].pair[i] = multiply_pairs(rows.patch[n].pair[i], mimo_v.pair[n][i / 2]);
      }
    }
    rows.store(expanded, first_row_of_warp());
  }

  DEVICE void rotate(ChunkTiles<C>& tiles, int n) const {
    const PatchRotation<C> rotation(tiles, n);
    const auto writers = rotation.load(tiles.writers, n),
               readers = kTurnsReaders ? rotation.load(tiles.readers, n) : writers;
    rotation.store(tiles.writers, n, rotation.bias_and_turn(writers, n, writer_bias));
    if (kTurnsReaders) rotation.store(tiles.readers, n, rotation.bias_and_turn(readers, n, reader_bias));
  }

  DEVICE void add_to_state(const Chunk<C>& chunk) {
    const auto write = view_as<Words<kChunkTokens * 2>>(chunk.tokens.write[lane_index() % 4 / 2]);
    PackedTile<bf16, kGroupRows> weighted;
    UNROLL for (int n = 0; n < kGroupRows / 16; ++n) {
      weighted.patch[n] = load_operand<bf16, Side::kLeft, true>(chunk.tiles.values, first_row_of_warp(), 16 * n);
      uint32* pairs = weighted.patch[n].pair;
      UNROLL for (int i = 0; i < 4; ++i) pairs[i] = multiply_pairs(pairs[i], write.word[2 * n + i / 2]);
    }
    start_add_product(state, weighted, chunk.tiles.writers);
    finish_products<0>(state, weighted);
  }
};

}  // namespace oajax
