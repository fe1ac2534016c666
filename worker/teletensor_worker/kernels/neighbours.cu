// What a nearest-neighbour search does around its matrix product. search.py defines the terms.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int TEAM = 8;  // Lanes that share a row. With 16-byte loads they read one cache line.
constexpr int TEAMS = THREADS / TEAM;

enum Metric { IP, COSINE, L2 };

// A row's ceiling is (product + slack) * scale * the query's weight - offset.
template <class A>
struct alignas(16) Terms {
  A slack, scale, offset;
  A allowed;
};

// The whole warp must call this.
template <class A>
__device__ A team_sum(A x) {
  for (int distance = TEAM / 2; distance; distance /= 2)
    x += __shfl_xor_sync(FULL_WARP, x, distance);
  return x;
}

template <class A>
__device__ A at_least(A x, A floor) {
  return x < floor ? floor : x;  // Unlike fmax, this keeps a NaN.
}

template <class T, class A, int N>
__global__ void __launch_bounds__(THREADS)
    row_terms(const T* __restrict__ corpus, i64 rows, i64 width, i64 pitch, const u8* mask,
              i64 mask_step, int metric, A relative, A absolute, A min_norm, Terms<A>* terms) {
  const int lane = threadIdx.x % TEAM;
  for (i64 first = i64(blockIdx.x) * TEAMS; first < rows; first += i64(gridDim.x) * TEAMS) {
    const i64 row = first + threadIdx.x / TEAM;
    const bool allowed = row < rows && (!mask || mask[row * mask_step]);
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
    if (row < rows && lane == 0) {
      const A length = sqrt(square), norm = at_least(length, min_norm);
      terms[row] = {relative * norm + (2 * length < absolute ? 2 * length : absolute),
                    metric == COSINE ? 1 / norm : A(1),
                    metric == L2 ? square * (1 - relative) : A(0), A(allowed)};
    }
  }
}

// `products` is (rows, queries). A thread walks down one group, for 16 bytes' worth of queries.
template <class P, class A>
__global__ void __launch_bounds__(THREADS)
    group_ceilings(const P* __restrict__ products, const Terms<A>* __restrict__ terms,
                   const A* __restrict__ weights, i64 rows, i64 queries, i64 group, A* out) {
  constexpr int N = 16 / sizeof(P);
  const A infinity = __uint_as_float(0x7f800000u);
  const auto* vectors = reinterpret_cast<const Vector<P, N>*>(products);
  const i64 across = queries / N, work = (rows + group - 1) / group * across;
  for (i64 at = i64(blockIdx.x) * THREADS + threadIdx.x; at < work; at += i64(gridDim.x) * THREADS) {
    const i64 column = at % across, first = at / across * group;
    const int length = rows - first < group ? rows - first : group;
    A weight[N];
    Vector<A, N> highest;
#pragma unroll
    for (int i = 0; i < N; ++i) weight[i] = weights[column * N + i], highest.at[i] = -infinity;
#pragma unroll 4
    for (int down = 0; down < length; ++down) {
      const Vector<P, N> product = vectors[(first + down) * across + column];
      const Terms<A> row = terms[first + down];
#pragma unroll
      for (int i = 0; i < N; ++i) {
        A ceiling = (A(product.at[i]) + row.slack) * row.scale * weight[i] - row.offset;
        ceiling = fabs(ceiling) < infinity ? ceiling : infinity;  // An overflow proves nothing.
        if (row.allowed != 0) highest.at[i] = fmax(highest.at[i], ceiling);
      }
    }
    reinterpret_cast<Vector<A, N>*>(out)[at] = highest;
  }
}

// `rows` is (points, each), and `pairs` is its size.
template <class T, class Out>
__global__ void __launch_bounds__(THREADS)
    score(const double* __restrict__ points, const T* __restrict__ corpus, i64 width, i64 pitch,
          i64 step, const i64* rows, i64 pairs, i64 each, int metric, double min_norm, Out* out) {
  const int lane = threadIdx.x % TEAM;
  for (i64 first = i64(blockIdx.x) * TEAMS; first < pairs; first += i64(gridDim.x) * TEAMS) {
    const i64 pair = first + threadIdx.x / TEAM, row = pair < pairs ? rows[pair] : -1;
    double sum = 0, qq = 0, cc = 0;
    if (row >= 0) {
      const double* point = points + pair / each * width;
#pragma unroll 4
      for (i64 at = lane; at < width; at += TEAM) {
        const double q = point[at], c = corpus[row * pitch + at * step];
        sum = metric == L2 ? fma(q - c, q - c, sum) : fma(q, c, sum);
        if (metric == COSINE) qq = fma(q, q, qq), cc = fma(c, c, cc);
      }
    }
    sum = team_sum(sum);
    if (metric == COSINE)
      sum /= at_least(sqrt(team_sum(qq)), min_norm) * at_least(sqrt(team_sum(cc)), min_norm);
    if (row >= 0 && lane == 0) out[pair] = Out(sum);
  }
}
