// Attention for few queries, as when a model decodes, without tensor cores. A block takes one query
// and a part of the keys, and a team of lanes reads each key in one load.
// Lengths are arguments, so a cache that grows with each token compiles nothing new.
#include "attention.cuh"

constexpr int THREADS = 256;
constexpr int IN_FLIGHT = 4;  // Keys that a team loads before it uses any.

template <class W>
__device__ void finish(const Problem& p, i64 entry, i64 head, i64 query, W peak, W total) {
  if (!p.logsumexp.data) return;
  p.logsumexp.at<W>(entry, head)(query, 0) = peak + log(total);
}

// Calls `step` with each distance at which lanes of one team, or else of different ones, pair up.
template <class Step>
__device__ void exchange(int lanes, bool within_team, Step step) {
  EACH(bit, 5) if ((1 << bit < lanes) == within_team) step(1 << bit);
}

// With several parts, each leaves (peak, total, weighted sums...) in `partials` for `join_parts`.
template <class T, class W = typename Arithmetic<T>::type>
__global__ void __launch_bounds__(THREADS)
    attend_rows(Problem p, i32 lanes, i64 parts, i64 part_keys, W* partials) {
  constexpr int V = 16 / sizeof(T), WARPS = THREADS / 32;
  __shared__ W peaks[WARPS], totals[WARPS], sums[WARPS][32 * V];
  const int teams = THREADS / lanes, team = threadIdx.x / lanes, column = threadIdx.x % lanes * V;

  for (u64 job = blockIdx.x; job < p.batch * p.heads * p.queries * parts; job += gridDim.x) {
    const u64 row = quotient(job, parts), heads = quotient(row, p.queries);
    const i64 query = row - heads * p.queries, entry = quotient(heads, p.heads);
    const i64 head = heads - entry * p.heads, shared = quotient(head, p.group);
    const i64 begin = (job - row * parts) * part_keys;
    const i64 end = min(begin + part_keys, p.causal ? min(query + 1, p.keys) : p.keys);
    const Matrix<T> keys = p.key.at<T>(entry, shared), values = p.value.at<T>(entry, shared);
    const Matrix<T> mask = p.mask.at<T>(entry, head);
    auto load = [&](Matrix<T> matrix, i64 at, bool inside) {
      const T* start = matrix.data + at * matrix.row_step + column;
      return inside ? *(const Vector<T, V>*)start : Vector<T, V>{};
    };

    const Vector<T, V> q = load(p.query.at<T>(entry, head), query, column < p.width);
    W peak = minus_infinity<W>(), total = 0, sum[V] = {};
    for (i64 first = begin; first < end; first += teams * IN_FLIGHT) {
      Vector<T, V> k[IN_FLIGHT], v[IN_FLIGHT];
      W dots[IN_FLIGHT] = {}, scores[IN_FLIGHT], higher = peak;
      EACH(n, IN_FLIGHT) {
        const i64 key = first + n * teams + team;
        k[n] = load(keys, key, key < end && column < p.width);
        v[n] = load(values, key, key < end && column < p.value_width);
        scores[n] = key >= end ? minus_infinity<W>() : p.mask.data ? W(mask(query, key)) : W(0);
      }
      EACH(n, IN_FLIGHT) EACH(i, V) dots[n] += W(q.at[i]) * W(k[n].at[i]);
      exchange(lanes, true, [&](int distance) {
        EACH(n, IN_FLIGHT) dots[n] += __shfl_xor_sync(FULL_WARP, dots[n], distance);
      });
      EACH(n, IN_FLIGHT) higher = fmax(higher, scores[n] += dots[n] * W(p.scale));
      const W shift = shift_for(higher), decay = exp(peak - shift);
      peak = higher;
      total *= decay;
      EACH(i, V) sum[i] *= decay;
      EACH(n, IN_FLIGHT) {
        W weight = exp(scores[n] - shift);
        total += weight;
        weight *= survival_of<W>(p, entry, head, query, first + n * teams + team);
        EACH(i, V) sum[i] += weight * W(v[n].at[i]);
      }
    }

    // The teams agree on a peak, and then add up what they have: by warps, and then across those.
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    W top = peak;
    exchange(lanes, false, [&](int by) { top = fmax(top, __shfl_xor_sync(FULL_WARP, top, by)); });
    __syncthreads();
    if (lane == 0) peaks[warp] = top;
    __syncthreads();
    EACH(w, WARPS) top = fmax(top, peaks[w]);
    const W decay = exp(peak - shift_for(top));
    total *= decay;
    EACH(i, V) sum[i] *= decay;
    exchange(lanes, false, [&](int distance) {
      total += __shfl_xor_sync(FULL_WARP, total, distance);
      EACH(i, V) sum[i] += __shfl_xor_sync(FULL_WARP, sum[i], distance);
    });
    if (lane == 0) totals[warp] = total;
    if (lane < lanes) EACH(i, V) sums[warp][column + i] = sum[i];
    __syncthreads();
    total = 0;
    EACH(w, WARPS) total += totals[w];
    W* partial = partials + job * (2 + p.value_width);
    if (const int c = threadIdx.x; c < p.value_width) {
      W mixed = 0;
      EACH(w, WARPS) mixed += sums[w][c];
      if (parts > 1)
        partial[2 + c] = mixed;
      else
        p.out.at<T>(entry, head)(query, c) = T(total == 0 ? mixed : mixed / total);
    }
    if (threadIdx.x == 0 && parts > 1) partial[0] = top, partial[1] = total;
    if (threadIdx.x == 0 && parts == 1) finish(p, entry, head, query, top, total);
  }
}

template <class T, class W = typename Arithmetic<T>::type>
__global__ void join_parts(Problem p, i64 parts, const W* partials) {
  const i64 size = 2 + p.value_width;
  for (i64 row = blockIdx.x; row < p.batch * p.heads * p.queries; row += gridDim.x) {
    const W* own = partials + row * parts * size;
    const i64 heads = row / p.queries, entry = heads / p.heads;
    const i64 head = heads - entry * p.heads, query = row - heads * p.queries;
    W top = minus_infinity<W>();
#pragma unroll 8
    for (i64 part = 0; part < parts; part++) top = fmax(top, own[part * size]);
    for (int c = threadIdx.x; c < p.value_width; c += blockDim.x) {
      W total = 0, mixed = 0;
#pragma unroll 8
      for (i64 part = 0; part < parts; part++) {
        W decay = exp(own[part * size] - shift_for(top));
        total += own[part * size + 1] * decay;
        mixed += own[part * size + 2 + c] * decay;
      }
      p.out.at<T>(entry, head)(query, c) = T(total == 0 ? mixed : mixed / total);
      if (c == 0) finish(p, entry, head, query, top, total);
    }
  }
}

// Copies (batch, heads, rows, columns) to an operand that may be larger, whose rest becomes 0.
// This is how cuDNN is given arrays that it cannot read in place, and lengths that it has seen.
struct Extent {
  u64 heads, rows, columns, total;
};

template <class T>
__global__ void copy_padded(Operand to, Operand from, Extent extent, u64 rows, u64 columns) {
  const u64 step = u64(gridDim.x) * blockDim.x;
  for (u64 at = u64(blockIdx.x) * blockDim.x + threadIdx.x; at < extent.total; at += step) {
    const u64 line = at / extent.columns, matrix = line / extent.rows, entry = matrix / extent.heads;
    const u64 head = matrix - entry * extent.heads, row = line - matrix * extent.rows;
    const u64 column = at - line * extent.columns;
    const bool inside = row < rows && column < columns;
    to.at<T>(entry, head)(row, column) = inside ? from.at<T>(entry, head)(row, column) : T{};
  }
}
