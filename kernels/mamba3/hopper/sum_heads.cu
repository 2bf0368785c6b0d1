// dq or dk [L, R, G, N]: the sum of the shares of each group's heads, in order.
//
// reader_gradient.cuh leaves them as [shares, chunks, fragments, threads, 8], the order of its registers, in which
// every access is a whole line. A block owns one fragment of one chunk.
#include "mamba3/hopper/rows.cuh"
#include "mamba3/tokens.cuh"

namespace oajax {

template <typename C>
struct Mamba3HopperSumHeads {
  static constexpr int kThreads = kWarpgroupThreads, kFragments = C::kState / 16,
                       kTokens = ChunkRows<C::kRank>::kTokens;
  using Shared = Nothing;

  const bf16* shares;
  Batched<bf16> out;
  Lengths lengths;
  int groups, members;

  DEVICE void run(Shared&) const {
    const uint32 chunks = ceil_div(lengths.capacity, kTokens);
    uint32 batch = blockIdx.x;
    const int n = take_coordinate<uint32>(batch, kFragments), chunk = take_coordinate(batch, chunks);
    const int64 head_stride = int64(chunks) * (kWarpgroupRows * C::kState);
    const bf16* first = shares + int64(batch) * members * head_stride;
    first += ((int64(chunk) * kFragments + n) * kThreads + threadIdx.x) * 8;
    const int group = take_coordinate<uint32>(batch, groups), length = lengths.of(batch);
    if (chunk * kTokens >= length || lengths.skips(batch)) return;

    Floats<8> sums{};
    _Pragma("unroll 8") for (int head = 0; head < members; ++head) {
      add_scaled(sums, 1, load_vector<8>(first + head * head_stride));
    }
    UNROLL for (int i = 0; i < 8; i += 2) {
      const int64 row = int64(chunk) * kWarpgroupRows + first_row_of_warp() + Fragment::row(i);
      bf16* to = out[batch] + (row * groups + group) * C::kState + 16 * n + Fragment::column(i);
      if (row / C::kRank < length) store_vector<2>(to, {sums[i], sums[i + 1]});
    }
  }
};

}  // namespace oajax
