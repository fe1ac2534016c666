// From ceilings to the k best rows, with no word from the host. search.py defines the terms.
//
// A query's groups are dealt out to slices in turn. The best row in each of the k highest slices'
// highest groups gives a bar that k rows are known to reach. Every group whose ceiling reaches the
// bar is then scored. For most data those are about k, and at worst the whole grid scores them all.
#include "neighbours.cuh"

constexpr int THREADS = 256;
constexpr int AT_ONCE = 4;                       // Rows that a team scores together.
constexpr int ROUND = THREADS / TEAM * AT_ONCE;  // And a block.
constexpr int CAPACITY = 2048;                   // Of a block's list: twice the largest k.

// A score as an integer, higher for a better one.
typedef u64 Key;
constexpr Key BLANK = 0, WORST_NAN = 1, BEST_NAN = ~0ull, TOP_BIT = 1ull << 63;

struct alignas(16) Found {
  Key key;
  i64 row;
  __device__ bool beats(const Found& other) const {
    return (key > other.key) | ((key == other.key) & (row < other.row));
  }
};

// All but `found` start as zeros.
struct Notes {
  u64* peaks;    // (queries, slices): the highest known ceiling as an integer, then its group.
  u64* unknown;  // (queries, slices): whether some ceiling is NaN.
  Key* bars;     // Inverted.
  u64* counts;   // Of each query's `found`.
  Found* found;  // (queries, room)
  i64 room;
};

struct Problem {
  const double *points, *squares, *norms;
  const void* corpus;
  i64 queries, rows, width, pitch, step, is_in_vectors, metric, is_double, k;
  double min_norm, margin;
};

struct Ceilings {
  const void* values;  // (groups, pitch)
  i64 pitch, group, groups, slices;
};

template <class T>
struct CeilingOf {
  typedef float Type;
};
template <>
struct CeilingOf<double> {
  typedef double Type;
};

// Scores are ranked once they are rounded, and rounding keeps a bound a bound.
__device__ Key key_of(const Problem& p, double score) {
  if (score != score) return p.metric == L2 ? WORST_NAN : BEST_NAN;
  if (!p.is_double) score = float(score);
  const u64 bits = score == 0 ? 0 : __double_as_longlong(p.metric == L2 ? -score : score);
  return bits & TOP_BIT ? ~bits : bits | TOP_BIT;
}

__device__ double score_of(const Problem& p, Key key) {
  if (key == WORST_NAN || key == BEST_NAN) return __longlong_as_double(0x7ff8000000000000ll);
  const double merit = key == BLANK ? -__uint_as_float(INFINITY_BITS)
                                    : __longlong_as_double(key & TOP_BIT ? key ^ TOP_BIT : ~key);
  return p.metric == L2 ? 0 - merit : merit;
}

// Whether a row under the ceiling might beat or tie the bar.
__device__ bool could_reach(const Problem& p, i64 query, double ceiling, Key bar) {
  const double infinity = __uint_as_float(INFINITY_BITS);
  if (!(fabs(ceiling) < infinity)) return ceiling != -infinity;
  double hope = p.metric == IP ? ceiling * p.norms[query] : ceiling;
  if (p.metric == L2) hope = p.squares[query] * (1 - p.margin) - ceiling;
  return !(fabs(hope) < infinity) || key_of(p, hope) >= bar;
}

// A team's lanes 2 r and 2 r + 1 get the total of its sums for row r. The whole warp must call this.
__device__ double own_total(const double (&sums)[AT_ONCE]) {
  static_assert(TEAM == 8 && AT_ONCE == 4);
  const auto keep_one = [](double low, double high, int distance) {
    const bool is_upper = threadIdx.x & distance;
    return (is_upper ? high : low) + __shfl_xor_sync(FULL_WARP, is_upper ? low : high, distance);
  };
  const double half = keep_one(keep_one(sums[0], sums[2], 4), keep_one(sums[1], sums[3], 4), 2);
  return half + __shfl_xor_sync(FULL_WARP, half, 1);
}

// A lane's share of its team's sums for AT_ONCE rows, of which those below 0 are left out.
// The order of the sum depends on neither the row's place nor its alignment.
template <class T, int METRIC>
__device__ void score_rows(const Problem& p, i64 query, const i64 (&rows)[AT_ONCE],
                           double (&sums)[AT_ONCE], double (&squares)[AT_ONCE]) {
  constexpr int N = 16 / sizeof(T);
  const T* corpus = static_cast<const T*>(p.corpus);
  const double* point = p.points + query * p.width;
  bool is_wanted = false;
#pragma unroll
  for (int r = 0; r < AT_ONCE; ++r) sums[r] = squares[r] = 0, is_wanted |= rows[r] >= 0;
  const auto add = [&](int r, double q, double c) {
    sums[r] = METRIC == L2 ? fma(q - c, q - c, sums[r]) : fma(q, c, sums[r]);
    if (METRIC == COSINE) squares[r] = fma(c, c, squares[r]);
  };
#pragma unroll 1
  for (i64 at = threadIdx.x % TEAM * N; is_wanted && at < p.width; at += TEAM * N) {
    if (p.is_in_vectors) {
      Vector<T, N> x[AT_ONCE] = {};
#pragma unroll
      for (int r = 0; r < AT_ONCE; ++r)
        if (rows[r] >= 0) x[r] = *reinterpret_cast<const Vector<T, N>*>(corpus + rows[r] * p.pitch + at);
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        const auto q = *reinterpret_cast<const Vector<double, 2>*>(point + at + i);
#pragma unroll
        for (int r = 0; r < AT_ONCE; ++r) add(r, q.at[0], x[r].at[i]), add(r, q.at[1], x[r].at[i + 1]);
      }
    } else {
#pragma unroll 1
      for (i64 i = at; i < at + N && i < p.width; ++i)
#pragma unroll
        for (int r = 0; r < AT_ONCE; ++r)
          if (rows[r] >= 0) add(r, point[i], corpus[rows[r] * p.pitch + i * p.step]);
    }
  }
}

// The block scores one round. `row_of` gives the row for each of its places, or -1, and one thread
// calls `take` for each row.
template <class T, int METRIC, class RowOf, class Take>
__device__ void score_round(const Problem& p, i64 query, RowOf row_of, Take take) {
  const int place = threadIdx.x / 2;
  const i64 row = row_of(place);
  i64 rows[AT_ONCE];
  double sums[AT_ONCE], squares[AT_ONCE];
#pragma unroll
  for (int r = 0; r < AT_ONCE; ++r) rows[r] = __shfl_sync(FULL_WARP, row, 2 * r, TEAM);
  score_rows<T, METRIC>(p, query, rows, sums, squares);
  double score = own_total(sums);
  const double square = METRIC == COSINE ? own_total(squares) : 0;
  if (row < 0 || threadIdx.x % 2) return;
  if (METRIC == COSINE) score /= p.norms[query] * at_least(sqrt(square), p.min_norm);
  take(place, row, score);
}

// The best that a block has seen. It lives in shared memory, and the whole block calls all but `add`.
struct Leaders {
  Found list[CAPACITY];
  Found bar;  // What a newcomer must beat.
  int count;

  __device__ void reset(Key key) {
    __syncthreads();
    if (threadIdx.x == 0) count = 0, bar = {key, 0x7fffffffffffffffll};
    __syncthreads();
  }

  __device__ void add(Found found) {
    if (found.beats(bar)) list[atomicAdd(&count, 1)] = found;
  }

  // After this, each thread may add one more.
  __device__ void make_room(int k) {
    __syncthreads();
    if (__syncthreads_or(count > CAPACITY - THREADS)) keep(k);
  }

  // Sorts the list, by a bitonic network, and cuts it to k.
  __device__ __noinline__ void keep(int k) {
    __syncthreads();
    const int filled = count;
    int length = 1;
#pragma unroll 1
    while (length < filled) length *= 2;
#pragma unroll 1
    for (int at = filled + threadIdx.x; at < length; at += THREADS) list[at] = {BLANK, -1};
    __syncthreads();
#pragma unroll 1
    for (int run = 2; run <= length; run *= 2)
      for (int distance = run / 2; distance; distance /= 2) {
#pragma unroll 1
        for (int pair = threadIdx.x; pair < length / 2; pair += THREADS) {
          const int low = 2 * pair - (pair & (distance - 1));
          const Found a = list[low], b = list[low + distance];
          if (b.beats(a) == !(low & run)) list[low] = b, list[low + distance] = a;
        }
        __syncthreads();
      }
    if (threadIdx.x == 0 && filled >= k) count = k, bar = list[k - 1];
    __syncthreads();
  }
};

// A warp for each query.
template <class T>
__global__ void __launch_bounds__(THREADS)
    measure_queries(const T* __restrict__ queries, i64 count, i64 width, i64 pitch, i64 step,
                    double min_norm, double* points, double* squares, double* norms) {
  const i64 warps = i64(gridDim.x) * THREADS / 32;
  for (i64 query = (i64(blockIdx.x) * THREADS + threadIdx.x) / 32; query < count; query += warps) {
    double square = 0;
#pragma unroll 4
    for (i64 at = threadIdx.x % 32; at < width; at += 32) {
      const double x = points[query * width + at] = queries[query * pitch + at * step];
      square = fma(x, x, square);
    }
    for (int distance = 16; distance; distance /= 2)
      square += __shfl_xor_sync(FULL_WARP, square, distance);
    if (threadIdx.x % 32 == 0) squares[query] = square, norms[query] = at_least(sqrt(square), min_norm);
  }
}

// A template, like every kernel, so that it is not compiled with each of the others.
template <class Word>
__global__ void clear(Word* words, i64 count) {
  const i64 threads = i64(gridDim.x) * blockDim.x;
  for (i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x; at < count; at += threads) words[at] = 0;
}

// `splits` threads share one slice of one query.
template <class A>
__global__ void __launch_bounds__(THREADS) find_peaks(Ceilings c, i64 queries, i64 splits, Notes notes) {
  const A* __restrict__ values = static_cast<const A*>(c.values);
  const i64 stride = splits * c.slices, threads = i64(gridDim.x) * THREADS;
  for (i64 at = i64(blockIdx.x) * THREADS + threadIdx.x; at < stride * queries; at += threads) {
    const i64 query = at % queries, first = at / queries, note = query * c.slices + first % c.slices;
    A highest = -__uint_as_float(INFINITY_BITS);
    i64 best = -1;
    bool is_unknown = false;
#pragma unroll 8
    for (i64 group = first; group < c.groups; group += stride) {
      const A value = values[group * c.pitch + query];
      // An infinite ceiling says nothing of the group's best row, so it makes a poor bar.
      if (!(value < __uint_as_float(INFINITY_BITS))) is_unknown = true;
      else if (value > highest) highest = value, best = group;
    }
    if (is_unknown) notes.unknown[note] = 1;
    const u32 bits = __float_as_uint(__double2float_ru(highest));
    if (best >= 0) atomicMax(notes.peaks + note, u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | best);
  }
}

__device__ float ceiling_of(u64 peak) {
  const u32 bits = peak >> 32;
  return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

__device__ i64 row_in(const Problem& p, const Ceilings& c, const Mask& mask, i64 query, i64 group,
                      int place) {
  const i64 row = group * c.group + place;
  return row < p.rows && mask.allows(query, row) ? row : -1;
}

// `parts` blocks share a query's k groups.
template <class T, int METRIC>
__global__ void __launch_bounds__(THREADS, 3)
    set_bars(Problem p, Ceilings c, Mask mask, int parts, Notes notes) {
  __shared__ Leaders highest;
  __shared__ Key best[CAPACITY / 2];
  const int k = p.k, group = c.group;
  for (u32 task = blockIdx.x; task < u32(p.queries) * parts; task += gridDim.x) {
    const i64 query = task / parts;
    const int part = task % parts, own = (k - part + parts - 1) / parts;
    highest.reset(BLANK);
#pragma unroll 1
    for (int slice = threadIdx.x; slice < c.slices; slice += THREADS)
      if (const u64 peak = notes.peaks[query * c.slices + slice]) highest.add({peak, u32(peak)});
#pragma unroll 1
    for (int at = threadIdx.x; at < own; at += THREADS) best[at] = BLANK;
    highest.keep(k);
#pragma unroll 1
    for (int first = 0; highest.count == k && first < own * group; first += ROUND)
      score_round<T, METRIC>(
          p, query,
          [&](int place) {
            const int at = first + place, which = at / group;
            if (which >= own) return i64(-1);
            return row_in(p, c, mask, query, highest.list[part + which * parts].row, at % group);
          },
          [&](int place, i64, double score) {
            atomicMax(best + (first + place) / group, key_of(p, score));
          });
    __syncthreads();
#pragma unroll 1
    for (int at = threadIdx.x; at < own; at += THREADS) atomicMax(notes.bars + query, ~best[at]);
  }
}

// `parts` blocks share a query's slices. Each adds its k best to what is `found`.
template <class T, int METRIC>
__global__ void __launch_bounds__(THREADS, 3)
    score_hopefuls(Problem p, Ceilings c, Mask mask, int parts, Notes notes) {
  __shared__ Leaders leaders;
  __shared__ u16 slices[CAPACITY];
  __shared__ u32 groups[2 * THREADS];
  __shared__ int slice_count, group_count;
  __shared__ u64 start;
  const auto* values = static_cast<const typename CeilingOf<T>::Type*>(c.values);
  const int k = p.k, group = c.group;
  const u32 depth = (c.groups + c.slices - 1) / c.slices;
  for (u32 task = blockIdx.x; task < u32(p.queries) * parts; task += gridDim.x) {
    const i64 query = task / parts;
    __syncthreads();
    if (threadIdx.x == 0) slice_count = group_count = 0;
    leaders.reset(~notes.bars[query]);
#pragma unroll 1
    for (int slice = task % parts + threadIdx.x * parts; slice < c.slices; slice += THREADS * parts) {
      const i64 note = query * c.slices + slice;
      const u64 peak = notes.peaks[note];
      if (notes.unknown[note] || (peak && could_reach(p, query, ceiling_of(peak), leaders.bar.key)))
        slices[atomicAdd(&slice_count, 1)] = slice;
    }
    __syncthreads();

    const u32 total = slice_count * depth;
    for (u32 next = 0; next < total; next += THREADS) {
      if (const u32 at = next + threadIdx.x; at < total) {
        const i64 own = slices[at / depth] + at % depth * c.slices;
        if (own < c.groups && could_reach(p, query, values[own * c.pitch + query], leaders.bar.key))
          groups[atomicAdd(&group_count, 1)] = own;
      }
      __syncthreads();
      const int listed = group_count;
      if (!__syncthreads_or(listed >= THREADS || next + THREADS >= total)) continue;
      if (threadIdx.x == 0) group_count = 0;
      for (int first = 0; first < listed * group; first += ROUND) {
        score_round<T, METRIC>(
            p, query,
            [&](int place) {
              const int at = first + place;
              if (at >= listed * group) return i64(-1);
              return row_in(p, c, mask, query, groups[at / group], at % group);
            },
            [&](int, i64 row, double score) { leaders.add({key_of(p, score), row}); });
        leaders.make_room(k);
      }
    }

    if (__syncthreads_or(leaders.count > k)) leaders.keep(k);
    if (threadIdx.x == 0 && leaders.count) start = atomicAdd(notes.counts + query, u64(leaders.count));
    __syncthreads();
#pragma unroll 1
    for (int at = threadIdx.x; at < leaders.count; at += THREADS)
      notes.found[query * notes.room + start + at] = leaders.list[at];
  }
}

// A block for each query. `start` is the index of the first row. Unless that is 0, the outputs hold
// the best of the rows before it.
template <class Out>
__global__ void __launch_bounds__(THREADS)
    keep_best(Problem p, Notes notes, i64 start, Out* scores, i64* indices) {
  __shared__ Leaders leaders;
  const int k = p.k;
  for (i64 query = blockIdx.x; query < p.queries; query += gridDim.x) {
    leaders.reset(BLANK);
#pragma unroll 1
    for (int at = threadIdx.x; start && at < k; at += THREADS)
      if (const i64 row = indices[query * k + at]; row >= 0)
        leaders.add({key_of(p, scores[query * k + at]), row});
    const i64 count = notes.counts[query];
    for (i64 next = 0; next < count; next += THREADS) {
      leaders.make_room(k);
      if (next + threadIdx.x < count) {
        const Found found = notes.found[query * notes.room + next + threadIdx.x];
        leaders.add({found.key, found.row + start});
      }
    }
    leaders.keep(k);
#pragma unroll 1
    for (int at = threadIdx.x; at < k; at += THREADS) {
      const Found found = at < leaders.count ? leaders.list[at] : Found{BLANK, -1};
      scores[query * k + at] = score_of(p, found.key), indices[query * k + at] = found.row;
    }
  }
}

// For a k too large for a block's list. `rows` and `out` are (queries, each).
template <class T, int METRIC>
__global__ void __launch_bounds__(THREADS) score_listed(Problem p, const i64* rows, i64 each, void* out) {
  const i64 rounds = (each + ROUND - 1) / ROUND;
  for (i64 task = blockIdx.x; task < p.queries * rounds; task += gridDim.x) {
    const i64 query = task / rounds, first = task % rounds * ROUND, at = query * each + first;
    score_round<T, METRIC>(
        p, query, [&](int place) { return first + place < each ? rows[at + place] : -1; },
        [&](int place, i64, double score) {
          if (p.is_double) static_cast<double*>(out)[at + place] = score;
          else static_cast<float*>(out)[at + place] = score;
        });
  }
}
