// The recurrence of scan.cuh on Hopper, for bfloat16, R = 4 and P = 64: what the warpgroups of a block share.
//
// A block owns a head, or one split of its length. Its chunks of 16 tokens pass through a ring of three stages in
// shared memory. For each chunk:
//
//   1. TMA loads the raw inputs.
//   2. One warpgroup, the carrier, adds the biases and rotates. It copies the state to the stage, and then adds
//      the chunk to the state, which it keeps in registers (carrier.cuh).
//   3. Two more warpgroups compute results from the stage alone, while the carrier moves on (mix.cuh).
//
// One recurrence serves both directions, so its operands are named by their roles. The state is Σ w values ⊗ writers,
// and a result is the state times the readers. The gradient of the readers is the state times the covalues.
//
//              readers  writers  values  covalues
//   forward    Q        K        V       dpre
//   backward   K        Q        dpre    V
//
// Row 4 t + r of a tile is rank r of token t. The two rows of which a lane holds a part thus have the same rank, and
// the lane keeps that rank's weights in registers.
#pragma once

#include "common/pipeline.cuh"
#include "mamba3/head.cuh"

namespace oajax {

constexpr int kChunkRank = 4, kChunkTokens = kGroupRows / kChunkRank, kChunkDim = 64, kChunkStages = 3;
using HeadTile = WarpTile<16, kChunkDim>;

DEVICE int my_rank() { return lane_index() / 4 % kChunkRank; }
DEVICE int my_token(int half) { return (first_row_of_warp() + HeadTile::row_of(half)) / kChunkRank; }

// A lane's columns of a row, and which of them lies under value i of patch n.
template <int kColumns>
struct PerColumn : Floats<kColumns / 4> {
  DEVICE float& at(int n, int i) { return this->items[4 * n + i / 4 * 2 + i % 2]; }
  DEVICE float at(int n, int i) const { return this->items[4 * n + i / 4 * 2 + i % 2]; }
  static DEVICE int column(int index) { return index / 2 * 8 + lane_index() % 4 * 2 + index % 2; }

  static DEVICE PerColumn load(const float* row) {
    PerColumn values;
    UNROLL for (int i = 0; i < kColumns / 4; ++i) values[i] = row[column(i)];
    return values;
  }

  // Sums over the warp's tokens, and with kOverRanks over its ranks.
  template <bool kOverRanks = false>
  DEVICE void store_sum(float* row) const {
    UNROLL for (int i = 0; i < kColumns / 4; ++i) {
      const float sum = reduce_lanes<Sum, kOverRanks ? 8 : 2, kOverRanks ? 4 : 16>(this->items[i]);
      if (lane_index() < (kOverRanks ? 4 : 16)) row[column(i)] = sum;
    }
  }
};

// Stores sums over each token's ranks, in rows that lie `stride` apart.
template <typename T>
struct RankSums {
  T* mine;
  bool exists;

  DEVICE RankSums(T* first_row, int stride, int tokens) {
    const int token = my_token(my_rank() % 2);
    mine = first_row + (token * stride + my_rank() / 2 * 8 + lane_index() % 4 * 2);
    exists = token < tokens;
  }

  // Every exchange halves what a lane holds of patch n, down to two columns of one token.
  DEVICE void store(int n, const Patch& patch) const {
    auto exchange = [](float first, float second, int bit) {
      const bool keeps_second = lane_index() & bit;
      return (keeps_second ? second : first) + __shfl_xor_sync(kAllLanes, keeps_second ? first : second, bit);
    };
    Floats<2> sums;
    UNROLL for (int i = 0; i < 2; ++i) {
      const float* x = &patch.value[i];
      sums[i] = exchange(exchange(x[0], x[2], 4), exchange(x[4], x[6], 4), 8);
    }
    if (exists) store_vector(mine + 16 * n, sums);
  }
};

// A row for each token, which loads as a row for each of its ranks.
struct TokenTile : SwizzledTile<bf16, kChunkTokens, kChunkDim> {
  DEVICE const bf16* at(int row, int column, int down, int right) const {
    return SwizzledTile::at(0, column, uint32(row + down) / kChunkRank, right);
  }
};

// Two adjacent angles: phases as loaded, and then pairs of bfloat16.
struct alignas(8) TurnPair {
  uint32 cos, sin;
};

template <typename C>
struct ChunkTiles {
  SwizzledTile<bf16, kGroupRows, C::kState> readers, writers, state;
  SwizzledTile<bf16, kGroupRows, kChunkDim> values, covalues;
  TokenTile v, z, dy;
  TurnPair turns[kChunkTokens][C::kAngles / 2];
  // Of a reader's token and a writer's; 0 unless the writer comes first. A lane needs every second writer.
  float pair_weights[kChunkTokens][2][kChunkTokens / 2];

  // Those under pair i of patch n.
  DEVICE TurnPair my_turns(int n, int i) const { return turns[my_token(i % 2)][8 * n + i / 2 * 4 + lane_index() % 4]; }
};

struct alignas(128) ChunkTokens {
  TokenWeights weights[1 + kChunkTokens];  // from the token before the chunk on
  float read[kChunkTokens];
  uint32 write[2][kChunkTokens / 2];  // in both halves of a pair, and ordered like the pair weights

  DEVICE const TokenWeights& mine(int half) const { return weights[1 + my_token(half)]; }
};

template <typename C>
struct ChunkRing {
  static_assert(C::kRank == kChunkRank && C::kDim == kChunkDim && C::kAngles % 16 == 0 && !C::kInterleaved);

  ChunkTiles<C> tiles[kChunkStages];
  ChunkTokens tokens[kChunkStages];
  Ring<kChunkStages> loads;
  Signals<kChunkStages> factors, covalues;
};

// Each array is present only if the kernel reads it.
struct ChunkSources {
  BoxedArray readers, writers, v, z, dy, dpre, phases, weights;
};

template <typename C>
struct Chunk {
  ChunkTiles<C>& tiles;
  ChunkTokens& tokens;
  int first, size;

  DEVICE bool ends_span(int length) const { return (first + size) % C::kSpan == 0 || first + size == length; }
};

// Completes a sum over each token's ranks and columns, into scratch [batch, H, L].
template <typename C>
DEVICE void store_token_sums(const Mamba3Head<C>& head, const Chunk<C>& chunk, Floats<2> parts, float* to) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const float total = reduce_lanes<Sum, 4 * kChunkRank>(parts[half]);
    if (lane_index() % 16 == 0 && my_token(half) < chunk.size) {
      to[head.scratch_index(chunk.first + my_token(half))] = total;
    }
  }
}

// One warpgroup's way through the block's chunks.
template <typename C, bool kBackward>
struct ChunkWalk {
  ChunkRing<C>& ring;
  const ChunkSources& sources;
  const Mamba3Head<C>& head;
  int start = head.start_of(head.split), steps = ceil_div(head.start_of(head.split + 1) - start, kChunkTokens);

  // Called by the whole block. Each chunk is released by `users` warpgroups.
  DEVICE void begin(int users) const {
    if (threadIdx.x < kWarpSize && elect_one()) {
      ring.loads.initialize(1, users * kGroupThreads);
      ring.factors.initialize(kGroupThreads);
      ring.covalues.initialize(kGroupThreads);
      fence_async_shared();
      _Pragma("unroll 1") for (int step = 0; step < lesser(steps, kChunkStages); ++step) load(step);
    }
    __syncthreads();
  }

  DEVICE Chunk<C> operator[](int step) const {
    const int first = start + (kBackward ? steps - 1 - step : step) * kChunkTokens, stage = ring.loads.stage(step);
    return {ring.tiles[stage], ring.tokens[stage], first, lesser(kChunkTokens, head.in.length - first)};
  }

  // Without the fence, the next copy could overtake a load from the stage that is still in flight.
  DEVICE void release(int step) const {
    fence_async_shared();
    ring.loads.release(step);
  }

  // Called by one warp: refills a chunk's stage once all have released it.
  DEVICE void reload(int step) const {
    if (step + kChunkStages >= steps) return;
    ring.loads.wait_free(step + kChunkStages);
    if (elect_one()) load(step + kChunkStages);
  }

  // For the warpgroup that is done last: a producer warp of its own would cost the others their registers.
  DEVICE void release_and_reload(int step) const {
    release(step);
    if (first_row_of_warp() == 0) reload(step);
    __syncwarp();
  }

  DEVICE RankSums<bf16> rank_sums(const Batched<bf16>& like_v, const Chunk<C>& chunk) const {
    return {like_v[head.batch] + head.token_offset(chunk.first), head.in.heads * kChunkDim, chunk.size};
  }

  DEVICE PerColumn<kChunkDim> my_weights(const Batched<const float>& weight) const {
    return PerColumn<kChunkDim>::load(weight[head.batch] + head.rank_index(my_rank()) * kChunkDim);
  }

  // Every warp writes its own part of a weight's gradient: [splits, warps, H, kPerHead].
  template <int kPerHead>
  DEVICE float* my_part(const Batched<float>& gradient) const {
    return gradient[head.batch] + ((head.split * 4 + warp_index() % 4) * head.in.heads + head.index) * kPerHead;
  }

 private:
  // Past the end of the sequence all is 0, so those tokens have no values and need no mask.
  DEVICE void load(int step) const {
    const auto [tiles, tokens, first, size] = (*this)[step];
    Barrier& landed = ring.loads.full[ring.loads.stage(step)];
    int bytes = sizeof(tiles.turns) + sizeof(tokens.weights);
    auto load_if_present = [&](auto& tile, const BoxedArray& array, int index, int row) {
      if (array) {
        start_tile(tile, array, head.batch, index, row, landed);
        bytes += sizeof(tile);
      }
    };
    load_if_present(tiles.readers, sources.readers, head.group, first * kChunkRank);
    load_if_present(tiles.writers, sources.writers, head.group, first * kChunkRank);
    load_if_present(tiles.v, sources.v, head.index, first);
    load_if_present(tiles.z, sources.z, head.index, first);
    load_if_present(tiles.dy, sources.dy, head.index, first);
    load_if_present(tiles.values, sources.dpre, head.index, first * kChunkRank);
    load_box(tiles.turns, sources.phases.map, 0, head.index, first, head.batch, landed);
    load_box(tokens.weights, sources.weights.map, 0, head.index, first - 1, head.batch, landed);
    landed.arrive_expecting(bytes);
  }
};

}  // namespace oajax
