// Keeps a NaN or an infinity within its document. oajax/_ops/mamba3/repair.py says how these kernels work together.
#include "mamba3/tokens.cuh"

namespace oajax {

// Marks a sequence as faulty if a row [width] of its first or its last token is not finite. A block owns a sequence.
template <typename C>
struct Mamba3FindFaults {
  static constexpr int kThreads = 1024;
  using Shared = Nothing;

  Batched<const typename C::T> at_first, at_last;
  Lengths lengths;
  int64 first_width, last_width;

  DEVICE void run(Shared&) const {
    const int64 batch = blockIdx.x, length = lengths.of(batch);
    if (length == 0) return;
    if (at_first) search(at_first[batch], first_width);
    search(at_last[batch] + (length - 1) * last_width, last_width);
  }

  DEVICE void search(const typename C::T* row, int64 width) const {
    for (int64 i = threadIdx.x; i < width; i += kThreads) {
      if (!is_finite(widen(row[i]))) *lengths.is_faulty[blockIdx.x] = 1;
    }
  }
};

// The bits of a token's mark: whether the state is wrong from that token on, or only its own result is.
constexpr int kWritesFault = 1, kReadsFault = 2;

// One head of a faulty sequence, for the two kernels below. A block owns it, and a warp takes a token at a time.
template <typename C>
struct FaultyHead {
  static constexpr int kThreads = 512, kWarps = kThreads / kWarpSize, kSsm = C::kDim * C::kState;
  using Shared = Nothing;

  int* all_marks;  // [H, L]
  Lengths lengths;
  int heads, groups;

  DEVICE int64 batch() const { return blockIdx.x / heads; }
  DEVICE int head() const { return blockIdx.x % heads; }
  DEVICE int* marks() const { return all_marks + int64(blockIdx.x) * lengths.capacity; }

  // Where the head's row starts in an array [L, H, width], and its group's in an array [L, R, G, N].
  DEVICE int64 row(int token, int width) const { return (int64(token) * heads + head()) * width; }
  DEVICE int64 group_row(int token, int rank) const {
    return ((int64(token) * C::kRank + rank) * groups + head() / (heads / groups)) * C::kState;
  }
};

// Copies the inputs with a stand-in for each value that is not finite, and marks those tokens.
template <typename C>
struct Mamba3Screen : FaultyHead<C> {
  template <typename Element>
  struct Copy {
    Batched<const Element> from;
    Batched<Element> to;
    float stand_in;
  };

  Copy<typename C::T> q, k, v, z, y;
  Copy<float> log_decay, dt, trap_logit, angle_rate, initial_ssm, final_ssm;
  int angle_heads;

  DEVICE void run(Nothing&) const {
    if (this->lengths.skips(this->batch())) return;
    // An empty sequence still passes its states on.
    const int end = greater(this->lengths.of(this->batch()), 1), head = this->head();
    for (int token = warp_index(); token < end; token += this->kWarps) {
      const int64 scalar = this->row(token, 1), channels = this->row(token, C::kDim);
      bool writes = copy(v, channels, C::kDim);
      writes |= copy(log_decay, scalar, 1);
      writes |= copy(dt, scalar, 1);
      writes |= copy(trap_logit, scalar, 1);
      writes |= copy(angle_rate, (int64(token) * angle_heads + head % angle_heads) * C::kAngles, C::kAngles);
      bool reads = copy(z, channels, C::kDim);
      reads |= copy(y, channels, C::kDim);
      for (int rank = 0; rank < C::kRank; ++rank) {
        writes |= copy(k, this->group_row(token, rank), C::kState);
        reads |= copy(q, this->group_row(token, rank), C::kState);
      }
      if (token == 0) writes |= copy(initial_ssm, int64(head) * this->kSsm, this->kSsm);
      if (token == end - 1) reads |= copy(final_ssm, int64(head) * this->kSsm, this->kSsm);
      if (lane_index() == 0) this->marks()[token] = writes * kWritesFault + reads * kReadsFault;
    }
  }

  // Returns whether the warp met a fault. Heads that share a row all store the same values.
  template <typename Element>
  DEVICE bool copy(const Copy<Element>& array, int64 first, int size) const {
    if (!array.from) return false;
    bool found = false;
    for (int64 i = first + lane_index(); i < first + size; i += kWarpSize) {
      const float x = widen(array.from[this->batch()][i]);
      found |= !is_finite(x);
      array.to[this->batch()][i] = narrow<Element>(is_finite(x) ? x : array.stand_in);
    }
    return __any_sync(kAllLanes, found);
  }
};

// Puts NaN in the results that depend on a marked token: the outputs, or the gradients of the other arrays.
template <typename C>
struct Mamba3Spoil : FaultyHead<C> {
  Batched<const int> document_starts;
  Batched<typename C::T> q, k, v, z, y;
  Batched<float> log_decay, dt, trap_logit, angle_rate, initial_ssm, final_ssm;
  Batched<float> q_bias, k_bias, mimo_v, mimo_o, mimo_z, skip, norm;

  DEVICE void run(Nothing&) const {
    if (this->lengths.skips(this->batch())) return;
    const int length = this->lengths.of(this->batch());
    if (threadIdx.x == 0) spread_marks(length);
    __syncthreads();
    bool is_any_marked = false;
    for (int token = warp_index(); token < length; token += this->kWarps) {
      const int mark = this->marks()[token];
      if (mark & kIsWrong) spoil_reader(token);
      if (mark & kIsRead) spoil_writer(token);
      if (mark & kIsRead && token == 0) spoil_head(initial_ssm, this->kSsm);
      if (mark & kHasWrongState && token == length - 1) spoil_head(final_ssm, this->kSsm);
      is_any_marked |= mark != 0;
    }
    if (is_any_marked) spoil_weights();
  }

 private:
  // The bits that spread_marks adds. kIsRead says that a wrong result of the same document depends on the token.
  static constexpr int kHasWrongState = 4, kIsWrong = 8, kIsRead = 16;

  DEVICE void spread_marks(int length) const {
    const int* starts = document_starts[this->batch()];
    int* marks = this->marks();
    int last_write = -1, next_wrong_start = -1;
    for (int token = 0; token < length; ++token) {
      if (marks[token] & kWritesFault) last_write = token;
      if (last_write >= starts[token]) marks[token] |= kHasWrongState;
      if (marks[token]) marks[token] |= kIsWrong;
    }
    for (int token = length - 1; token >= 0; --token) {
      if (marks[token]) next_wrong_start = starts[token];
      if (next_wrong_start == starts[token]) marks[token] |= kIsRead;
    }
  }

  DEVICE void spoil_reader(int token) const {
    spoil(y, this->row(token, C::kDim), C::kDim);
    spoil(z, this->row(token, C::kDim), C::kDim);
    for (int rank = 0; rank < C::kRank; ++rank) spoil(q, this->group_row(token, rank), C::kState);
  }

  DEVICE void spoil_writer(int token) const {
    spoil(v, this->row(token, C::kDim), C::kDim);
    spoil(log_decay, this->row(token, 1), 1);
    spoil(dt, this->row(token, 1), 1);
    spoil(trap_logit, this->row(token, 1), 1);
    spoil(angle_rate, this->row(token, C::kAngles), C::kAngles);
    for (int rank = 0; rank < C::kRank; ++rank) spoil(k, this->group_row(token, rank), C::kState);
  }

  DEVICE void spoil_weights() const {
    spoil_head(q_bias, C::kRank * C::kState);
    spoil_head(k_bias, C::kRank * C::kState);
    spoil_head(mimo_v, C::kRank * C::kDim);
    spoil_head(mimo_o, C::kRank * C::kDim);
    spoil_head(mimo_z, C::kRank * C::kDim);
    spoil_head(skip, 1);
    spoil_head(norm, C::kDim);
  }

  DEVICE void spoil_head(const Batched<float>& array, int size) const { spoil(array, this->row(0, size), size); }

  template <typename Element>
  DEVICE void spoil(const Batched<Element>& array, int64 first, int size) const {
    for (int i = lane_index(); array && i < size; i += kWarpSize) {
      array[this->batch()][first + i] = narrow<Element>(__uint_as_float(0x7fc00000));
    }
  }
};

}  // namespace oajax
