// Attention of any dtype, width and strides, on tiles of 64 by 64 scores that stay in registers.
// It serves where cuDNN does not. The backward pass computes each tile again from the logsumexp,
// once for the queries and once for the keys, and so needs no atomics.
#include "attention.cuh"

constexpr int THREADS = 256;
constexpr int TILE = 64;
// A block writes BANDS times TILE columns, which is a parameter of each kernel. Wider rows take more
// blocks, each of which computes the scores.

// The threads form a square of 16 by 16, and each holds 4 by 4 elements of a tile. Its rows are
// neighbours. So are its columns of a result, while its columns of scores lie 16 apart.
__device__ int own_row(int i) { return threadIdx.x / 16 * 4 + i; }
__device__ int own_score(int j) { return threadIdx.x % 16 + 16 * j; }
__device__ int own_column(int j) { return threadIdx.x % 16 * 4 + j; }

template <class W, class Join>
__device__ W across_row(W x, Join join) {
  EACH(bit, 4) x = join(x, __shfl_xor_sync(FULL_WARP, x, 1 << bit));
  return x;
}

// A matrix from row `first` on. Elements outside it read as 0.
template <class T>
struct Window {
  Matrix<T> matrix;
  i64 first, rows, columns;
};

template <class W>
struct Tiles {
  static constexpr int DEPTH = 128 / sizeof(W);
  static constexpr int PAD = 4;  // Spreads rows over the banks, and keeps them aligned.
  typedef Vector<W, 4> Four;
  alignas(sizeof(Four)) W left[TILE * (TILE + PAD)];
  alignas(sizeof(Four)) W right[TILE * (DEPTH + PAD)];

  template <int ROWS, int COLUMNS, int PITCH, class T>
  __device__ static void stage(W* to, const Window<T>& from, i64 top, i64 side) {
    constexpr int STEP = THREADS / COLUMNS;
    const int row = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS;
    const i64 first = from.first + top + row;
    const int rows = side + column < from.columns ? min(from.rows - first, i64(ROWS)) : 0;
    const T* source = &from.matrix(first, side + column);
    EACH(n, ROWS / STEP) {
      to[(row + n * STEP) * PITCH + column] = n * STEP < rows ? W(*source) : W(0);
      source += STEP * from.matrix.row_step;
    }
  }

  // tile = a @ b.T
  template <class T>
  __device__ void dots(W (&tile)[4][4], const Window<T>& a, const Window<T>& b) {
    EACH(i, 4) EACH(j, 4) tile[i][j] = 0;
    for (i64 side = 0; side < a.columns; side += DEPTH) {
      __syncthreads();
      stage<TILE, DEPTH, DEPTH + PAD>(left, a, 0, side);
      stage<TILE, DEPTH, DEPTH + PAD>(right, b, 0, side);
      __syncthreads();
#pragma unroll 2
      for (int d = 0; d < DEPTH; d += 4) {
        Four x[4], y[4];
        EACH(i, 4) x[i] = *(const Four*)&left[own_row(i) * (DEPTH + PAD) + d];
        EACH(j, 4) y[j] = *(const Four*)&right[own_score(j) * (DEPTH + PAD) + d];
        EACH(n, 4) EACH(i, 4) EACH(j, 4) tile[i][j] += x[i].at[n] * y[j].at[n];
      }
    }
  }

  // sums += tile @ b[:, side:]
  template <class T, int BANDS>
  __device__ void mix(W (&sums)[BANDS][4][4], const W (&tile)[4][4], const Window<T>& b, i64 side) {
    __syncthreads();
    EACH(i, 4) EACH(j, 4) left[own_row(i) * (TILE + PAD) + own_score(j)] = tile[i][j];
    EACH(band, BANDS) {
      if (side + band * TILE >= b.columns) break;
#pragma unroll 1
      for (int top = 0; top < TILE; top += DEPTH) {
        if (band || top) __syncthreads();
        stage<DEPTH, TILE, TILE>(right, b, top, side + band * TILE);
        __syncthreads();
        W part[4][4] = {};  // Adding thousands of terms one by one would lose digits.
#pragma unroll 2
        for (int d = 0; d < DEPTH; d += 4) {
          Four x[4], y[4];
          EACH(i, 4) x[i] = *(const Four*)&left[own_row(i) * (TILE + PAD) + top + d];
          EACH(n, 4) y[n] = *(const Four*)&right[(d + n) * TILE + own_column(0)];
          EACH(n, 4) EACH(i, 4) EACH(j, 4) part[i][j] += x[i].at[n] * y[n].at[j];
        }
        EACH(i, 4) EACH(j, 4) sums[band][i][j] += part[i][j];
      }
    }
  }
};

template <class T, class W, int BANDS>
__device__ void write(const Window<T>& to, i64 side, const W (&sums)[BANDS][4][4]) {
  const i64 top = to.first + own_row(0), left = side + own_column(0);
  const int rows = min(to.rows - top, 4ll), columns = min(to.columns - left, i64(BANDS * TILE));
  T* row = &to.matrix(top, left);
  EACH(i, 4) {
    EACH(band, BANDS) EACH(j, 4) {
      const int column = band * TILE + j;
      if (i < rows && column < columns) row[column * to.matrix.column_step] = T(sums[band][i][j]);
    }
    row += to.matrix.row_step;
  }
}

// One block's work: a tile's worth of rows of one head, and some of their columns.
struct Job {
  i64 entry, head, first, side;
};

template <int BANDS, class Work>
__device__ void for_each_job(i64 batch, i64 heads, i64 rows, i64 columns, Work work) {
  const i64 down = (rows + TILE - 1) / TILE, across = max((columns - 1) / (BANDS * TILE), 0ll) + 1;
  for (i64 job = blockIdx.x; job < batch * heads * down * across; job += gridDim.x) {
    const i64 tile = quotient(job, across), head = quotient(tile, down), entry = quotient(head, heads);
    work(Job{entry, head - entry * heads, (tile - head * down) * TILE,
             (job - tile * across) * BANDS * TILE});
  }
}

// Tells the compiler what a kernel never meets, so that it spends no time on that.
template <bool MASKS, bool DROPS>
__device__ void leave_out(Problem& p) {
  if (!MASKS) p.mask.data = nullptr;
  if (!DROPS) p.seeds.data = nullptr;
}

__device__ i64 keys_seen(const Problem& p, i64 first_query) {
  return p.causal ? min(first_query + TILE, p.keys) : p.keys;
}

// How many of the tile of keys that starts at `first` the query sees. It may be below 0.
__device__ int keys_from(i64 first, const Problem& p, i64 query) {
  return query < p.queries ? min((p.causal ? min(query + 1, p.keys) : p.keys) - first, i64(TILE)) : 0;
}

template <class T, int BANDS, bool MASKS, bool DROPS, class W = typename Arithmetic<T>::type>
__global__ void __launch_bounds__(THREADS, sizeof(W) == 4 ? 2 : 1) attend_tiles(Problem p) {
  __shared__ Tiles<W> tiles;
  leave_out<MASKS, DROPS>(p);
  for_each_job<BANDS>(p.batch, p.heads, p.queries, p.value_width, [&](Job job) {
    const i64 entry = job.entry, head = job.head, shared = quotient(head, p.group);
    const Window<T> queries = {p.query.at<T>(entry, head), job.first, p.queries, p.width};
    W sums[BANDS][4][4] = {}, tile[4][4], peak[4], total[4] = {};
    EACH(i, 4) peak[i] = minus_infinity<W>();
    for (i64 first = 0; first < keys_seen(p, job.first); first += TILE) {
      tiles.dots(tile, queries, {p.key.at<T>(entry, shared), first, p.keys, p.width});
      EACH(i, 4) {
        const i64 query = job.first + own_row(i);
        const int seen = keys_from(first, p, query);
        W higher = peak[i];
        EACH(j, 4) {
          tile[i][j] = own_score(j) < seen
                           ? score_of<T>(tile[i][j], p, entry, head, query, first + own_score(j))
                           : minus_infinity<W>();
          higher = fmax(higher, tile[i][j]);
        }
        higher = across_row(higher, [](W a, W b) { return fmax(a, b); });
        const W shift = shift_for(higher), decay = exp(peak[i] - shift);
        peak[i] = higher;
        total[i] *= decay;
        EACH(j, 4) {
          tile[i][j] = exp(tile[i][j] - shift);
          total[i] += tile[i][j];
          tile[i][j] *= survival_of<W>(p, entry, head, query, first + own_score(j));
          EACH(band, BANDS) sums[band][i][j] *= decay;
        }
      }
      const Window<T> values = {p.value.at<T>(entry, shared), first, p.keys, p.value_width};
      tiles.mix(sums, tile, values, job.side);
    }
    // Thread i of those that share rows finishes row i, so that this is compiled once.
    W whole = 1, top = 0;
    EACH(i, 4) {
      const W sum = across_row(total[i], [](W a, W b) { return a + b; });
      if (own_score(0) == i) whole = sum == 0 ? 1 : sum, top = peak[i];
    }
    const i64 query = job.first + own_row(own_score(0));
    if (p.logsumexp.data && job.side == 0 && own_score(0) < 4 && query < p.queries)
      p.logsumexp.at<W>(entry, head)(query, 0) = top + log(whole);
    const W own_share = 1 / whole;
    EACH(i, 4) {
      const W share = __shfl_sync(FULL_WARP, own_share, i, 16);
      EACH(band, BANDS) EACH(j, 4) sums[band][i][j] *= share;
    }
    write<T>({p.out.at<T>(entry, head), job.first, p.queries, p.value_width}, job.side, sums);
  });
}

struct Gradients {
  Operand out, query, key, value;
};

// Turns q.k into the weight that was used, and grad.v into the gradient of q.k. `pull` is the
// query's grad.out, which is what the softmax takes from the gradient of each of its weights.
template <class T, class W>
__device__ void differentiate(W& dot, W& to_dot, W pull, W logsumexp, const Problem& p, i64 entry,
                              i64 head, i64 query, i64 key) {
  const bool is_hidden = query >= p.queries || key >= p.keys || (p.causal && key > query);
  const W score = is_hidden ? minus_infinity<W>() : score_of<T>(dot, p, entry, head, query, key);
  const W weight = exp(score - logsumexp);
  const W survival = survival_of<W>(p, entry, head, query, key);
  dot = weight * survival;
  to_dot = weight * (to_dot * survival - pull) * W(p.scale);
}

// Also leaves each query's pull in `pulls`, for `differentiate_keys`.
template <class T, int BANDS, bool MASKS, bool DROPS, class W = typename Arithmetic<T>::type>
__global__ void __launch_bounds__(THREADS, sizeof(W) * BANDS == 4 ? 2 : 1)
    differentiate_queries(Problem p, Gradients g, W* pulls) {
  __shared__ Tiles<W> tiles;
  leave_out<MASKS, DROPS>(p);
  for_each_job<BANDS>(p.batch, p.heads, p.queries, p.width, [&](Job job) {
    const i64 entry = job.entry, head = job.head, shared = quotient(head, p.group);
    const Window<T> queries = {p.query.at<T>(entry, head), job.first, p.queries, p.width};
    const Window<T> grads = {g.out.at<T>(entry, head), job.first, p.queries, p.value_width};
    W sums[BANDS][4][4] = {}, tile[4][4], to_tile[4][4], pull[4] = {}, logsumexp[4];
    EACH(i, 4) {
      const i64 query = min(job.first + own_row(i), p.queries - 1);
#pragma unroll 1
      for (i64 c = own_score(0); c < p.value_width; c += 16)
        pull[i] += W(grads.matrix(query, c)) * W(p.out.at<T>(entry, head)(query, c));
      pull[i] = across_row(pull[i], [](W a, W b) { return a + b; });
      logsumexp[i] = shift_for(p.logsumexp.at<W>(entry, head)(query, 0));
      const i64 row = (entry * p.heads + head) * p.queries + query;
      if (job.side + own_score(0) == 0) pulls[row] = pull[i];
    }
    for (i64 first = 0; first < keys_seen(p, job.first); first += TILE) {
      const Window<T> keys = {p.key.at<T>(entry, shared), first, p.keys, p.width};
      tiles.dots(tile, queries, keys);
      tiles.dots(to_tile, grads, {p.value.at<T>(entry, shared), first, p.keys, p.value_width});
      EACH(i, 4) EACH(j, 4) {
        differentiate<T>(tile[i][j], to_tile[i][j], pull[i], logsumexp[i], p, entry, head,
                         job.first + own_row(i), first + own_score(j));
      }
      tiles.mix(sums, to_tile, keys, job.side);
    }
    write<T>({g.query.at<T>(entry, head), job.first, p.queries, p.width}, job.side, sums);
  });
}

// Here a tile's rows are keys, and its columns queries.
template <class T, int BANDS, bool MASKS, bool DROPS, class W = typename Arithmetic<T>::type>
__global__ void __launch_bounds__(THREADS, sizeof(W) * BANDS == 4 ? 2 : 1)
    differentiate_keys(Problem p, Gradients g, const W* pulls) {
  __shared__ Tiles<W> tiles;
  leave_out<MASKS, DROPS>(p);
  const i64 columns = max(p.width, p.value_width);
  for_each_job<BANDS>(p.batch, p.heads / p.group, p.keys, columns, [&](Job job) {
    const i64 entry = job.entry, shared = job.head;
    const Window<T> keys = {p.key.at<T>(entry, shared), job.first, p.keys, p.width};
    const Window<T> values = {p.value.at<T>(entry, shared), job.first, p.keys, p.value_width};
    W to_keys[BANDS][4][4] = {}, to_values[BANDS][4][4] = {}, tile[4][4], to_tile[4][4];
    for (i64 head = shared * p.group; head < (shared + 1) * p.group; head++) {
      for (i64 first = p.causal ? job.first : 0; first < p.queries; first += TILE) {
        const Window<T> queries = {p.query.at<T>(entry, head), first, p.queries, p.width};
        const Window<T> grads = {g.out.at<T>(entry, head), first, p.queries, p.value_width};
        tiles.dots(tile, keys, queries);
        tiles.dots(to_tile, values, grads);
        EACH(j, 4) {
          const i64 query = first + own_score(j), inside = min(query, p.queries - 1);
          const W pull = pulls[(entry * p.heads + head) * p.queries + inside];
          const W logsumexp = shift_for(p.logsumexp.at<W>(entry, head)(inside, 0));
          EACH(i, 4) {
            differentiate<T>(tile[i][j], to_tile[i][j], pull, logsumexp, p, entry, head, query,
                             job.first + own_row(i));
          }
        }
        tiles.mix(to_keys, to_tile, queries, job.side);
        tiles.mix(to_values, tile, grads, job.side);
      }
    }
    write<T>({g.key.at<T>(entry, shared), job.first, p.keys, p.width}, job.side, to_keys);
    write<T>({g.value.at<T>(entry, shared), job.first, p.keys, p.value_width}, job.side, to_values);
  });
}
