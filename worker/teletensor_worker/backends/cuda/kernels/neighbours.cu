// What a nearest-neighbour search does in and around its matrix product. search.py defines the terms.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr int TEAM = 8;  // Lanes that share a row. With 16-byte loads they read one cache line.
constexpr int TEAMS = THREADS / TEAM;
constexpr u32 INFINITY_BITS = 0x7f800000u;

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
    if (row < rows && lane == 0)
      terms[row] = terms_of(square, allowed, metric, relative, absolute, min_norm);
  }
}

// `products` is (rows, queries). A thread walks down one group, for 16 bytes' worth of queries.
template <class P, class A>
__global__ void __launch_bounds__(THREADS)
    group_ceilings(const P* __restrict__ products, const Terms<A>* __restrict__ terms,
                   const A* __restrict__ weights, i64 rows, i64 queries, i64 group, A* out) {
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
#pragma unroll 4
    for (int down = 0; down < length; ++down) {
      const Vector<P, N> product = vectors[(first + down) * across + column];
      const Terms<A> row = terms[first + down];
#pragma unroll
      for (int i = 0; i < N; ++i) raise_to(highest.at[i], A(product.at[i]), row, weight[i]);
    }
    reinterpret_cast<Vector<A, N>*>(out)[at] = highest;
  }
}

constexpr int GROUP = 128;  // Rows in a group, for fused_ceilings.
constexpr int LINE = 8;     // Pieces of a row that one stage holds.
typedef Vector<f16, 8> Piece;

// These instructions came with sm_80. On older cards fused_ceilings compiles, but is never launched.
#if __CUDA_ARCH__ >= 800
#define SM80_ASM(...) asm volatile(__VA_ARGS__)
#else
#define SM80_ASM(...) __trap()
#endif

// Starts a copy to shared memory. A piece that is not `present` is not read, and arrives as zeros.
__device__ void start_copy(Piece* to, const Piece* from, bool present) {
  SM80_ASM("cp.async.cg.shared.global [%0], [%1], 16, %2;"
           :
           : "r"(u32(__cvta_generic_to_shared(to))), "l"(from), "r"(present ? 16 : 0)
           : "memory");
}

__device__ void close_batch() { SM80_ASM("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's batches of copies but the latest PENDING.
template <int PENDING>
__device__ void await_batches() {
  SM80_ASM("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A warp loads 16 x 16 values. Lane i points at row i % 16, piece i / 16. It gets two neighbouring
// values from each quarter: top left, bottom left, top right, bottom right.
__device__ void load_square(u32 (&to)[4], const Piece* from) {
  SM80_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
           : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
           : "r"(u32(__cvta_generic_to_shared(from)))
           : "memory");
}

// A warp adds the products of 16 rows with 8 queries. Lane i holds them for rows i / 4 (the first
// two sums) and i / 4 + 8, and for queries i % 4 * 2 (the even sums) and the next.
__device__ void multiply(float (&sums)[4], const u32 (&rows)[4], u32 left, u32 right) {
  SM80_ASM("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
           "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
           : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
           : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(left), "r"(right));
}

// Where a stage keeps a piece. The shuffle puts one column of 8 rows in 8 different sets of banks.
__device__ int place(int row, int piece) { return row * LINE + (piece ^ (row & 7)); }

// Starts to copy a line from each of ROWS rows, with zeros beyond the matrix's `rows` and `pieces`.
template <int ROWS>
__device__ void start_lines(Piece* to, const Piece* matrix, i64 rows, int pieces, i64 pitch,
                            i64 top, int left) {
  const int row = threadIdx.x / LINE, piece = threadIdx.x % LINE;
  const Piece* from = matrix + (top + row) * pitch + left + piece;
#pragma unroll
  for (int down = 0; down < ROWS; down += THREADS / LINE) {
    const bool present = top + row + down < rows && left + piece < pieces;
    start_copy(to + place(row, piece) + down * LINE, present ? from + down * pitch : matrix, present);
  }
}

// row_terms, the product and group_ceilings in one pass, so that no product reaches memory.
//
// A task is one group against QUERIES queries. Tasks of one group are neighbours, and so share it
// through the L2 cache. Both matrices stream through a ring of STAGES stages, a line of each row at
// a time, and the copies run ahead into the block's next task. The 8 warps stand 2 down by 4 across.
// `pieces` and `pitch` are the corpus's width and row stride, in pieces.
template <int QUERIES, int STAGES, int RESIDENT>
__global__ void __launch_bounds__(THREADS, RESIDENT)
    fused_ceilings(const Piece* corpus, i64 rows, int pieces, i64 pitch, const u8* mask,
                   i64 mask_step, int metric, float relative, float absolute, float min_norm,
                   const Piece* units, const float* __restrict__ weights, i64 queries, float* out) {
  constexpr int STAGE = (GROUP + QUERIES) * LINE, DOWN = GROUP / 2 / 16, ACROSS = QUERIES / 4 / 8;
  static_assert(THREADS == 2 * GROUP && QUERIES <= THREADS && ACROSS % 2 == 0 && STAGES >= 2);
  extern __shared__ Piece ring[];
  __shared__ Terms<float> terms[GROUP];
  __shared__ float peaks[2][QUERIES];

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, own_row = threadIdx.x / 2;
  const int warp_row = warp / 4 * DOWN * 16, warp_query = warp % 4 * ACROSS * 8;
  const i64 shares = (queries + QUERIES - 1) / QUERIES, tasks = (rows + GROUP - 1) / GROUP * shares;

  i64 next_task = blockIdx.x, next_group = next_task / shares;
  int next_left = 0, filling = 0, reading = 0;
  const auto fetch = [&] {
    if (next_task < tasks) {
      Piece* stage = ring + filling * STAGE;
      start_lines<GROUP>(stage, corpus, rows, pieces, pitch, next_group * GROUP, next_left);
      start_lines<QUERIES>(stage + GROUP * LINE, units, queries, pieces, pieces,
                           (next_task - next_group * shares) * QUERIES, next_left);
      filling = (filling + 1) % STAGES;
      next_left += LINE;
      if (next_left >= pieces) next_left = 0, next_task += gridDim.x, next_group = next_task / shares;
    }
    close_batch();  // Even an empty one, since await_batches counts them.
  };
  for (int i = 1; i < STAGES; ++i) fetch();

  for (i64 task = blockIdx.x; task < tasks; task += gridDim.x) {
    const i64 group = task / shares, first_query = (task - group * shares) * QUERIES;
    const i64 row = group * GROUP + own_row;
    const bool allowed = row < rows && (!mask || mask[row * mask_step]);
    float sums[DOWN][ACROSS][4] = {}, square = 0;

    for (int left = 0; left < pieces; left += LINE) {
      await_batches<STAGES - 2>();
      __syncthreads();  // This stage has arrived, and the last one is free to be filled again.
      fetch();
      const Piece* stage = ring + reading * STAGE;
      reading = (reading + 1) % STAGES;
#pragma unroll
      for (int step = 0; step < LINE / 2; ++step) {
        const Piece* corner = stage + place(lane % 16, 2 * step + lane / 16);
        u32 a[DOWN][4], b[4];
#pragma unroll
        for (int i = 0; i < DOWN; ++i) load_square(a[i], corner + (warp_row + 16 * i) * LINE);
#pragma unroll
        for (int j = 0; j < ACROSS; j += 2) {
          load_square(b, corner + (GROUP + warp_query + 8 * j) * LINE);
#pragma unroll
          for (int i = 0; i < DOWN; ++i) {
            multiply(sums[i][j], a[i], b[0], b[2]);
            multiply(sums[i][j + 1], a[i], b[1], b[3]);
          }
        }
        // Two threads share each row's norm.
        const Piece x = stage[place(own_row, lane % 2 * (LINE / 2) + step)];
#pragma unroll
        for (int i = 0; i < 8; ++i) square += float(x.at[i]) * float(x.at[i]);
      }
    }

    square += __shfl_xor_sync(FULL_WARP, square, 1);
    if (lane % 2 == 0)
      terms[own_row] = terms_of(square, allowed, metric, relative, absolute, min_norm);
    __syncthreads();

    // The maximum is taken over a lane's 8 rows, then over 8 lanes, then over 2 warps.
    Terms<float> own[2 * DOWN];
#pragma unroll
    for (int i = 0; i < 2 * DOWN; ++i) own[i] = terms[warp_row + 8 * i + lane / 4];
#pragma unroll
    for (int j = 0; j < 2 * ACROSS; ++j) {
      const int query = warp_query + j / 2 * 8 + lane % 4 * 2 + j % 2;
      const float weight = first_query + query < queries ? weights[first_query + query] : 0;
      float highest = -__uint_as_float(INFINITY_BITS);
#pragma unroll
      for (int i = 0; i < 2 * DOWN; ++i)
        raise_to(highest, sums[i / 2][j / 2][i % 2 * 2 + j % 2], own[i], weight);
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        highest = fmax(highest, __shfl_xor_sync(FULL_WARP, highest, distance));
      if (lane < 4) peaks[warp / 4][query] = highest;
    }
    __syncthreads();
    if (const int query = threadIdx.x; query < QUERIES && first_query + query < queries)
      out[group * queries + first_query + query] = fmax(peaks[0][query], peaks[1][query]);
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
