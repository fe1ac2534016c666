// Ceilings around a matrix product from cuBLAS, for any corpus. search.py defines the terms.
#include "neighbours.cuh"

constexpr int THREADS = 256;
constexpr int TEAMS = THREADS / TEAM;

// A row's ceiling is (product + slack) * scale * the query's weight - offset.
template <class A>
struct alignas(16) Terms {
  A slack, scale, offset;
  A allowed;
};

template <class A>
__device__ Terms<A> terms_of(A square, bool allowed, int metric, A relative, A absolute,
                             A min_norm) {
  const A length = sqrt(square), norm = at_least(length, min_norm);
  return {relative * norm + (2 * length < absolute ? 2 * length : absolute),
          metric == COSINE ? 1 / norm : A(1), metric == L2 ? square * (1 - relative) : A(0),
          A(allowed)};
}

// Raises `highest` to the ceiling of one more row.
template <class A>
__device__ void raise_to(A& highest, A product, const Terms<A>& row, A weight) {
  const A infinity = __uint_as_float(INFINITY_BITS);
  A ceiling = (product + row.slack) * row.scale * weight - row.offset;
  ceiling = fabs(ceiling) < infinity ? ceiling : infinity;  // An overflow proves nothing.
  if (row.allowed != 0) highest = fmax(highest, ceiling);
}

template <class T, class A, int N>
__global__ void __launch_bounds__(THREADS)
    row_terms(const T* __restrict__ corpus, i64 rows, i64 width, i64 pitch, Mask mask, int metric,
              A relative, A absolute, A min_norm, Terms<A>* terms) {
  const int lane = threadIdx.x % TEAM;
  for (i64 first = i64(blockIdx.x) * TEAMS; first < rows; first += i64(gridDim.x) * TEAMS) {
    const i64 row = first + threadIdx.x / TEAM;
    const bool allowed = row < rows && mask.may_allow(row);
    A square = 0;
    if (allowed) {
      const auto* vectors = reinterpret_cast<const Vector<T, N>*>(corpus + row * pitch);
#pragma unroll 2
      for (i64 at = lane; at < width / N; at += TEAM) {
        const Vector<T, N> x = vectors[at];
#pragma unroll
        for (int i = 0; i < N; ++i) square += A(x.at[i]) * A(x.at[i]);
      }
    }
    square = team_sum(square);
    if (row < rows && lane == 0)
      terms[row] = terms_of(square, allowed, metric, relative, absolute, min_norm);
  }
}

// `products` is (rows, queries). A thread walks down one group, for 16 bytes' worth of queries.
template <class P, class A, bool MASK_VARIES>
__global__ void __launch_bounds__(THREADS)
    group_ceilings(const P* __restrict__ products, const Terms<A>* __restrict__ terms,
                   const A* __restrict__ weights, i64 rows, i64 queries, i64 group, Mask mask,
                   A* out) {
  constexpr int N = 16 / sizeof(P);
  const A infinity = __uint_as_float(INFINITY_BITS);
  const auto* vectors = reinterpret_cast<const Vector<P, N>*>(products);
  const i64 across = queries / N, work = (rows + group - 1) / group * across;
  for (i64 at = i64(blockIdx.x) * THREADS + threadIdx.x; at < work; at += i64(gridDim.x) * THREADS) {
    const i64 column = at % across, first = at / across * group;
    const int length = rows - first < group ? rows - first : group;
    A weight[N];
    Vector<A, N> highest;
#pragma unroll
    for (int i = 0; i < N; ++i) weight[i] = weights[column * N + i], highest.at[i] = -infinity;
#pragma unroll(MASK_VARIES ? 2 : 4)
    for (int down = 0; down < length; ++down) {
      const Vector<P, N> product = vectors[(first + down) * across + column];
      const Terms<A> row = terms[first + down];
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (!MASK_VARIES || mask.allows(column * N + i, first + down))
          raise_to(highest.at[i], A(product.at[i]), row, weight[i]);
    }
    reinterpret_cast<Vector<A, N>*>(out)[at] = highest;
  }
}
