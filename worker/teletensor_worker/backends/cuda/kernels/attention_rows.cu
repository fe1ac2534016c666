// Attention for few queries, as when a model decodes. Time goes into reading keys and values, so a
// block takes one query and a part of the keys, and a team of lanes reads each key in one load.
// Lengths are arguments, so a cache that grows with each token compiles nothing new.
#include "attention.cuh"

constexpr int THREADS = 128;
constexpr int IN_FLIGHT = 4;  // Keys that a team loads before it uses any.

template <class W>
__device__ void finish(const Problem& p, i64 row, W peak, W total) {
  if (!p.logsumexp.data) return;
  i64 head = row / p.queries;
  p.logsumexp.at<W>(head / p.heads, head % p.heads)(row % p.queries, 0) =
      total == 0 ? W(0) : peak + log(total);
}

// With several parts, each leaves (peak, total, weighted sums...) in `partials` for `join_parts`.
template <class T, class W = typename Arithmetic<T>::type>
__global__ void __launch_bounds__(THREADS)
    attend_rows(Problem p, i32 lanes, i64 parts, W* partials) {
  constexpr int V = 16 / sizeof(T);
  __shared__ W peaks[THREADS], totals[THREADS], sums[THREADS * V];
  const int teams = THREADS / lanes, team = threadIdx.x / lanes, column = threadIdx.x % lanes * V;
  const i64 part_keys = (p.keys + parts - 1) / parts;

  for (i64 job = blockIdx.x; job < p.batch * p.heads * p.queries * parts; job += gridDim.x) {
    const i64 row = job / parts, query = row % p.queries;
    const i64 entry = row / p.queries / p.heads, head = row / p.queries % p.heads;
    const i64 begin = job % parts * part_keys;
    const i64 end = min(begin + part_keys, p.causal ? min(query + 1, p.keys) : p.keys);
    const Matrix<T> keys = p.key.at<T>(entry, head / p.group);
    const Matrix<T> values = p.value.at<T>(entry, head / p.group);
    auto load = [&](Matrix<T> matrix, i64 at, bool inside) {
      return inside ? *(const Vector<T, V>*)&matrix(at, column) : Vector<T, V>{};
    };

    const Vector<T, V> q = load(p.query.at<T>(entry, head), query, column < p.width);
    W peak = minus_infinity<W>(), total = 0, sum[V] = {};
    for (i64 first = begin; first < end; first += teams * IN_FLIGHT) {
      Vector<T, V> k[IN_FLIGHT], v[IN_FLIGHT];
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; n++) {
        i64 key = first + n * teams + team;
        k[n] = load(keys, key, key < end && column < p.width);
        v[n] = load(values, key, key < end && column < p.value_width);
      }
      W scores[IN_FLIGHT], higher = peak;
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; n++) {
        W dot = 0;
#pragma unroll
        for (int i = 0; i < V; i++) dot += W(q.at[i]) * W(k[n].at[i]);
        for (int step = 1; step < lanes; step *= 2) dot += __shfl_xor_sync(FULL_WARP, dot, step);
        i64 key = first + n * teams + team;
        scores[n] = score_of<T>(dot, p, entry, head, query, key < end ? key : p.keys);
        higher = fmax(higher, scores[n]);
      }
      const W shift = shift_for(higher), decay = exp(peak - shift);
      peak = higher;
      total *= decay;
#pragma unroll
      for (int i = 0; i < V; i++) sum[i] *= decay;
#pragma unroll
      for (int n = 0; n < IN_FLIGHT; n++) {
        W weight = exp(scores[n] - shift);
        total += weight;
        weight *= survival_of<W>(p, entry, head, query, first + n * teams + team);
#pragma unroll
        for (int i = 0; i < V; i++) sum[i] += weight * W(v[n].at[i]);
      }
    }

    // The teams agree on a peak, and then add up what they have.
    __syncthreads();
    if (column == 0) peaks[team] = peak;
    __syncthreads();
    W top = peak;
    for (int t = 0; t < teams; t++) top = fmax(top, peaks[t]);
    const W decay = exp(peak - shift_for(top));
    if (column == 0) totals[team] = total * decay;
#pragma unroll
    for (int i = 0; i < V; i++) sums[threadIdx.x * V + i] = sum[i] * decay;
    __syncthreads();
    total = 0;
    for (int t = 0; t < teams; t++) total += totals[t];
    W* partial = partials + job * (2 + p.value_width);
    for (int c = threadIdx.x; c < p.value_width; c += THREADS) {
      W mixed = 0;
      for (int t = 0; t < teams; t++) mixed += sums[t * lanes * V + c];
      if (parts > 1)
        partial[2 + c] = mixed;
      else
        p.out.at<T>(entry, head)(query, c) = T(total == 0 ? mixed : mixed / total);
    }
    if (threadIdx.x == 0 && parts > 1) partial[0] = top, partial[1] = total;
    if (threadIdx.x == 0 && parts == 1) finish(p, row, top, total);
  }
}

template <class T, class W = typename Arithmetic<T>::type>
__global__ void join_parts(Problem p, i64 parts, const W* partials) {
  const i64 size = 2 + p.value_width;
  for (i64 row = blockIdx.x; row < p.batch * p.heads * p.queries; row += gridDim.x) {
    const W* own = partials + row * parts * size;
    const i64 head = row / p.queries;
    W top = minus_infinity<W>();
    for (i64 part = 0; part < parts; part++) top = fmax(top, own[part * size]);
    for (int c = threadIdx.x; c < p.value_width; c += blockDim.x) {
      W total = 0, mixed = 0;
      for (i64 part = 0; part < parts; part++) {
        W decay = exp(own[part * size] - shift_for(top));
        total += own[part * size + 1] * decay;
        mixed += own[part * size + 2 + c] * decay;
      }
      p.out.at<T>(head / p.heads, head % p.heads)(row % p.queries, c) =
          T(total == 0 ? mixed : mixed / total);
      if (c == 0) finish(p, row, top, total);
    }
  }
}
