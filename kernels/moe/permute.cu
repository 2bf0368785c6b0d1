// Between tokens [T, D] and the rows [T K, D] of their routes. Each kernel is the other's adjoint.
//
//   Dispatch   out[row(t, k)] = w[t, k] x[t], or 0 for an invalid route;   dots[t, k] = x[t] · y[row(t, k)]
//   Combine    out[t] = Σ_k w[t, k] y[row(t, k)], over the valid routes in order
//
// kLanes neighbouring lanes own a token in both, so every array is read or written once. The rows are a permutation,
// so no two tokens write to one place. A gather by row would read x K times, too far apart for the cache.
#include "common/batched.cuh"
#include "common/reduce.cuh"

namespace oajax {

template <typename C>
struct Permutation {
  using T = typename C::T;
  static constexpr int kThreads = C::kThreads, kLanes = C::kLanes, kVector = C::kVector, kSlots = C::kSlots;
  static constexpr int kInFlight = lesser(kSlots, 8);
  using Shared = Nothing;

  Batched<const int> rows;
  Batched<const bool> is_valid;
  Batched<const float> weights;
  Batched<T> out;
  int64 batches, tokens, width;

  struct Token {
    int64 batch, index;
    bool exists;
  };
  struct Route {
    int64 offset;
    float weight;
    bool has_row, is_valid;
  };

  DEVICE Token my_token() const {
    const int64 flat = int64(blockIdx.x) * (kThreads / kLanes) + threadIdx.x / kLanes;
    return {flat / tokens, flat % tokens, flat < batches * tokens};
  }

  DEVICE Array<Route, kInFlight> routes_from(const Token& token, int first) const {
    Array<Route, kInFlight> routes{};
    UNROLL for (int i = 0; i < kInFlight; ++i) {
      if (!token.exists || first + i >= kSlots) continue;
      const int64 route = token.index * kSlots + first + i, row = rows[token.batch][route];
      const bool has_row = row >= 0 && row < tokens * kSlots, counts = is_valid[token.batch][route] & has_row;
      const float weight = weights ? weights[token.batch][route] : 1;
      routes[i] = {row * width, counts ? weight : 0, has_row, counts};
    }
    return routes;
  }

  static DEVICE Array<Floats<kVector>, kInFlight> gather(const T* y, const Array<Route, kInFlight>& routes) {
    Array<Floats<kVector>, kInFlight> values;
    UNROLL for (int i = 0; i < kInFlight; ++i)
      values[i] = stream_vector<kVector>(y + routes[i].offset, routes[i].is_valid);
    return values;
  }

  template <typename Visit>
  DEVICE void for_each_column(const Token& token, Visit visit) const {
    _Pragma("unroll 1") for (int64 column = threadIdx.x % kLanes * kVector; column < width * token.exists;
                             column += kLanes * kVector) {
      visit(column);
    }
  }
};

template <typename C>
struct Dispatch : Permutation<C> {
  using Base = Permutation<C>;
  static constexpr int kVector = C::kVector, kInFlight = Base::kInFlight;

  Batched<const typename C::T> x, y;
  Batched<float> dots;

  DEVICE void run(Nothing&) const {
    const auto token = this->my_token();
    for (int first = 0; first < C::kSlots; first += kInFlight) {
      const auto routes = this->routes_from(token, first);
      Floats<kInFlight> sums{};
      this->for_each_column(token, [&](int64 column) {
        const auto mine = stream_vector<kVector>(x[token.batch] + token.index * this->width + column, true);
        if (dots) {
          const auto theirs = Base::gather(y[token.batch] + column, routes);
          UNROLL for (int i = 0; i < kInFlight; ++i) sums[i] += dot(mine, theirs[i]);
        }
        UNROLL for (int i = 0; i < kInFlight; ++i) {
          Floats<kVector> row;
          UNROLL for (int j = 0; j < kVector; ++j) row[j] = routes[i].is_valid ? routes[i].weight * mine[j] : 0;
          if (routes[i].has_row) store_vector(this->out[token.batch] + routes[i].offset + column, row);
        }
      });
      if (!dots) continue;
      UNROLL for (int i = 0; i < kInFlight; ++i) {
        const float sum = reduce_lanes<Sum, C::kLanes>(sums[i]);
        if (token.exists && first + i < C::kSlots && threadIdx.x % C::kLanes == 0) {
          dots[token.batch][token.index * C::kSlots + first + i] = routes[i].is_valid ? sum : 0;
        }
      }
    }
  }
};

template <typename C>
struct Combine : Permutation<C> {
  using Base = Permutation<C>;

  Batched<const typename C::T> y;

  DEVICE void run(Nothing&) const {
    const auto token = this->my_token();
    const auto first_routes = this->routes_from(token, 0);
    this->for_each_column(token, [&](int64 column) {
      Floats<C::kVector> sum{};
      for (int first = 0; first < C::kSlots; first += Base::kInFlight) {
        const auto routes = first ? this->routes_from(token, first) : first_routes;
        const auto values = Base::gather(y[token.batch] + column, routes);
        UNROLL for (int i = 0; i < Base::kInFlight; ++i) add_scaled(sum, routes[i].weight, values[i]);
      }
      store_vector(this->out[token.batch] + token.index * this->width + column, sum);
    });
  }
};

}  // namespace oajax
