// The recurrence of ../scan.cuh on Hopper, in bfloat16: what the warpgroups of a block share.
//
// A block owns 64 channels of a head, for the whole sequence or one split of it. Its chunks of 64 / R tokens (rows.cuh)
// pass through a pipeline of stages in shared memory. For each chunk:
//
//   1. One thread of the last warpgroup loads the raw inputs with TMA, and two of its warps weigh the tokens
//      (pair_weights.cuh).
//   2. The first warpgroup, the carrier, adds the biases and rotates. It copies the state to the stage, and then adds
//      the chunk to the state, which it keeps in registers (carrier.cuh).
//   3. The two between them compute results from the stage alone, while the carrier moves on (mix.cuh).
//
// ../scan.cuh says which arrays the readers, writers, values and covalues are in each direction.
#pragma once

#include "common/hopper/pipeline.cuh"
#include "mamba3/head.cuh"
#include "mamba3/hopper/pair_weights.cuh"

namespace oajax {

// A block starts with 128 registers for each thread, and its warpgroups then share them out.
constexpr int kScanThreads = 4 * kWarpgroupThreads, kLoaderRegisters = 24, kCarrierRegisters = 152;

template <typename C>
struct ChunkTiles {
  using PerToken = TokenTile<C::kRank>;
  static constexpr int kTurnTiles = ceil_div(C::kAngles, kWarpSize);

  SwizzledTile<bf16, kWarpgroupRows, C::kState, (C::kParts > 1)> readers, writers, state;
  // A kernel has room only for those that it uses.
  SwizzledTile<bf16, kWarpgroupRows, kPartDim, (C::kParts > 1)> per_row[1 + C::kHasCovalues];
  PerToken per_token[kTurnTiles + 1 + C::kHasZ + C::kHasDy];

  DEVICE auto& values() { return per_row[0]; }
  DEVICE auto& covalues() { return per_row[C::kHasCovalues]; }
  DEVICE PerToken& v() { return per_token[kTurnTiles]; }
  DEVICE PerToken& z() { return per_token[kTurnTiles + C::kHasZ]; }
  DEVICE PerToken& dy() { return per_token[kTurnTiles + C::kHasZ + C::kHasDy]; }

  // The first backward scan has no use for v once it is expanded, and puts a lane's pairs of own coscores there.
  // Side 0 is from this block, and side 1 from the head's other one.
  DEVICE float* own_coscores(int side, int half) {
    auto& sides = view_as<float[2][kWarpgroupRows][2][2]>(&v());
    static_assert(sizeof(sides) <= sizeof(PerToken));
    return sides[side][first_row_of_warp() + HeadTile::row_of(half)][lane_index() % 2];
  }

  // Of the 16 angles under fragment n of the warp's rows. A tile has the cosines of 32 angles, and then their sines.
  DEVICE Operand<bf16> cosines(int n) const { return load_my_operand(per_token[n / 2], n % 2); }
  DEVICE Operand<bf16> sines(int n) const { return load_my_operand(per_token[n / 2], 2 + n % 2); }
};

template <typename C>
struct ChunkPipeline {
  // A block may have 227 KB, and the output stage needs some.
  static constexpr int kStages = lesser<int>((223 << 10) / (sizeof(ChunkTiles<C>) + sizeof(ChunkTokens<C>)), 4);
  static_assert(kStages >= 2 && C::kDim == C::kParts * kPartDim && !C::kInterleaved);

  ChunkTiles<C> tiles[kStages];
  ChunkTokens<C> tokens[kStages];
  Pipeline<kStages> loads;
  Signals<kStages> factors, covalues;
};

// Each array is present only if the kernel reads it.
struct ChunkSources {
  TmaArray readers, writers, v, z, dy, dpre, turns, weights;
};

template <typename C>
struct Chunk {
  ChunkTiles<C>& tiles;
  ChunkTokens<C>& tokens;
  int first, size;

  DEVICE bool ends_span(int length) const { return (first + size) % C::kSpan == 0 || first + size == length; }
};

// Completes the sums of a lane's two rows over this block's columns, into scratch [batch, H, L, R, parts].
template <typename C>
DEVICE void store_row_sums(const Mamba3Head<C>& head, const Chunk<C>& chunk, Floats<2> terms, float* to) {
  const float sum = reduce_lanes<Sum, 2, 2>(sum_one_of(terms[0], terms[1], 1));
  const int row = first_row_of_warp() + HeadTile::row_of(lane_index() % 2);
  float* first = to + head.scratch_index(chunk.first) * (C::kRank * C::kParts) + head.part;
  if (lane_index() % 4 < 2 && row < chunk.size * C::kRank) first[row * C::kParts] = sum;
}

// One warpgroup's way through the block's chunks.
template <typename C, bool kBackward>
struct ChunkWalk {
  using Rows = ChunkRows<C::kRank>;

  ChunkPipeline<C>& pipeline;
  const ChunkSources& sources;
  const Mamba3Head<C>& head;
  int start = head.start_of(head.split), steps = ceil_div(head.start_of(head.split + 1) - start, Rows::kTokens);

  // Called by the whole block. Each chunk is released by `users` warpgroups, and by `storers` threads.
  DEVICE void begin(int users, int storers = 0) const {
    if (threadIdx.x == 0) {
      pipeline.loads.initialize(1, users * kWarpgroupThreads + storers);
      pipeline.factors.initialize(kWarpgroupThreads + kWarpgroupRows);
      pipeline.covalues.initialize(kWarpgroupThreads);
      fence_async_shared();
    }
    __syncthreads();
  }

  DEVICE Chunk<C> operator[](int step) const {
    const int first = start + (kBackward ? steps - 1 - step : step) * Rows::kTokens, stage = pipeline.loads.stage(step);
    return {pipeline.tiles[stage], pipeline.tokens[stage], first, lesser(Rows::kTokens, head.length - first)};
  }

  // Without the fence, the next copy could overtake a load from the stage that is still in flight.
  DEVICE void release(int step) const {
    fence_async_shared();
    pipeline.loads.release(step);
  }

  // Called by the last warpgroup, whose second warp it leaves idle.
  DEVICE void supply() const {
    if (first_row_of_warp() == 0 && elect_one()) {
      _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
        pipeline.loads.wait_free(step);
        load(step);
      }
    }
    _Pragma("unroll 1") for (int step = 0; step < steps && first_row_of_warp() >= 32; ++step) {
      const Chunk<C> chunk = (*this)[step];
      pipeline.loads.wait_full(step);
      chunk.tokens.template weigh<kBackward>(threadIdx.x % kWarpgroupRows, chunk.size);
      pipeline.factors.send(step);
    }
  }

  DEVICE int first_channel() const { return head.part * kPartDim; }

  DEVICE RankSums<C::kRank, bf16> rank_sums(const Batched<bf16>& like_v, const Chunk<C>& chunk) const {
    return {like_v[head.batch] + head.token_offset(chunk.first) + first_channel(), head.in.heads * C::kDim, chunk.size};
  }

  // A lane's part of a weight [H, R, P].
  DEVICE PerColumn<kPartDim> my_weights(const Batched<const float>& weight) const {
    return PerColumn<kPartDim>::load(weight[head.batch] + head.rank_index(Rows::rank()) * C::kDim + first_channel());
  }

  // A warpgroup writes the block's term of a weight's gradient, to [splits, H, kRanks, P].
  template <int kRanks>
  DEVICE void store_head_gradient(const Batched<float>& gradient, const PerColumn<kPartDim>& sums) const {
    float* of_head = term_of(gradient, head.split, kRanks * C::kDim);
    sums.template store_total<kRanks>(of_head + Rows::rank() % kRanks * C::kDim + first_channel());
  }

  // The same for a weight with no axis P, whose terms are [splits, parts, H, size].
  DEVICE float* my_term(const Batched<float>& gradient, int size) const {
    return term_of(gradient, head.split * C::kParts + head.part, size);
  }

 private:
  DEVICE float* term_of(const Batched<float>& gradient, int block, int size) const {
    return gradient[head.batch] + (block * head.in.heads + head.index) * size;
  }

  DEVICE void load(int step) const {
    const auto [tiles, tokens, first, size] = (*this)[step];
    Barrier& landed = pipeline.loads.full[pipeline.loads.stage(step)];
    int bytes = sizeof(tokens.loaded);
    auto load_if_present = [&](auto& tile, const TmaArray& array, int index, int row, int column) {
      if (array) {
        start_tile(tile, array, head.batch, index, row, landed, column);
        bytes += sizeof(tile);
      }
    };
    load_if_present(tiles.readers, sources.readers, head.group, first * C::kRank, 0);
    load_if_present(tiles.writers, sources.writers, head.group, first * C::kRank, 0);
    load_if_present(tiles.v(), sources.v, head.index, first, first_channel());
    load_if_present(tiles.z(), sources.z, head.index, first, first_channel());
    load_if_present(tiles.dy(), sources.dy, head.index, first, first_channel());
    load_if_present(tiles.values(), sources.dpre, head.index, first * C::kRank, first_channel());
    UNROLL for (int i = 0; i < ChunkTiles<C>::kTurnTiles; ++i) {
      load_if_present(tiles.per_token[i], sources.turns, head.index, first, i * kAtomColumns);
    }
    load_box(tokens.loaded, sources.weights.map, 0, head.index, first - 1, head.batch, landed);
    landed.arrive_expecting(bytes);
  }
};

}  // namespace oajax
