// Ceilings in one pass over the corpus: row norms, products and each group's maximum, all on the
// tensor cores and in registers, so that no product reaches memory. search.py defines the terms.
#include "neighbours_fused.cuh"

// A warp loads two pieces from each of 16 rows. Lane i points at row i % 16, piece i / 16. It gets
// four bytes from each quarter: top left, bottom left, top right, bottom right.
__device__ void load_square(u32 (&to)[4], const Piece* from) {
  SM80_ASM("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
           : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
           : "r"(u32(__cvta_generic_to_shared(from)))
           : "memory");
}

// How the tensor cores take a corpus of T. `multiply` adds the products of 16 rows with 8 queries.
// Lane i holds them for rows i / 4 (the first two sums) and i / 4 + 8, and for queries i % 4 * 2
// (the even sums) and the next. A square of the corpus unpacks into PARTS squares of factors.
template <class T>
struct Cores;

#define CORES(T, SHAPE, TYPE)                                                                    \
  template <>                                                                                    \
  struct Cores<T> {                                                                              \
    typedef T Factor;                                                                            \
    static constexpr int PARTS = 1;                                                              \
    static __device__ u32 unpack(u32 word, int) { return word; }                                 \
    static __device__ int position(int at) { return at; }                                        \
    static __device__ void multiply(float (&sums)[4], const u32 (&a)[4], u32 left, u32 right) {  \
      SM80_ASM("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE ".f32 "                   \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(left), "r"(right));             \
    }                                                                                            \
  };
CORES(f16, "m16n8k16", "f16")
CORES(bf16, "m16n8k16", "bf16")
CORES(float, "m16n8k8", "tf32")

// float16 holds every int8. The first part has the first two of each four bytes.
template <>
struct Cores<i8> : Cores<f16> {
  static constexpr int PARTS = 2;
  static __device__ u32 unpack(u32 word, int part) {
    // With 0x64 above it, a byte is a float16 of 1024 more. The sign's flip adds another 128.
    u32 pair = __byte_perm(word ^ 0x80808080u, 0x64u, part ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480u));
    return pair;
  }
  // Where a query keeps the coordinate that meets this one of the corpus.
  static __device__ int position(int at) {
    return at / 128 * 128 + at / 2 % 2 * 64 + at % 128 / 4 * 2 + at % 2;
  }
};

// A block for each row of `units`, which has whole lines, and zeros beyond the `count` queries.
template <class T>
__global__ void unit_queries(const double* __restrict__ points, const double* __restrict__ norms,
                             i64 count, i64 padded, int width, int length, int metric,
                             float relative, float min_norm, typename Cores<T>::Factor* units,
                             QueryTerms* terms) {
  typedef typename Cores<T>::Factor Factor;
  for (i64 query = blockIdx.x; query < padded; query += gridDim.x) {
    const double norm = query < count ? norms[query] : 1, inverse = 1 / norm;
#pragma unroll 1
    for (int at = threadIdx.x; at < length; at += blockDim.x) {
      const double x = query < count && at < width ? points[query * width + at] * inverse : 0;
      units[query * length + Cores<T>::position(at)] = Factor(float(x));
    }
    // For "l2", 2 |q| |c| is at most |q|^2 + |c|^2, so the slack splits between query and row.
    float lift = metric == L2 ? relative * float(norm * norm + min_norm * min_norm) : 0;
    if (metric == COSINE) lift = relative;
    if (!(norm < MAX_QUERY_NORM)) lift = __uint_as_float(~0u);
    if (threadIdx.x == 0) terms[query] = {metric == L2 ? float(2 * norm) : 1.f, lift};
  }
}

// Makes MaskBits. A warp takes 4 words of each of 8 queries, so that it reads and writes whole sectors.
template <class Word>
__global__ void pack_masks(Mask mask, i64 rows, i64 words, int queries, Word* bits) {
  const i64 threads = i64(gridDim.x) * blockDim.x;
  for (i64 at = i64(blockIdx.x) * blockDim.x + threadIdx.x; at < words * queries; at += threads) {
    const i64 quad = at / 32 % (words / 4), query = at / 32 / (words / 4) * 8 + at % 32 / 4;
    const i64 word = quad * 4 + at % 4, first = 32 * word;
    const u8* flags = mask.flags + query * mask.query_step + first;
    u32 packed = 0;
    if (query < mask.queries && mask.row_step == 1 && first + 32 <= rows && u64(flags) % 4 == 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const u32 four = __vcmpne4(reinterpret_cast<const u32*>(flags)[i], 0) & 0x08040201u;
        packed |= four * 0x01010101u >> 24 << 4 * i;
      }
    } else {
#pragma unroll 8
      for (int i = 0; i < 32; ++i) packed |= u32(first + i < rows && mask.allows(query, first + i)) << i;
    }
    bits[word * queries + query] = packed;
  }
}

// Takes maxima over the 8 lanes that share queries. While a lane has several pairs, it keeps half
// and hands half over. Returns which pair ends up first.
template <int PAIRS, int DISTANCE = 16, int N>
__device__ int fold(float (&highest)[N], int lane) {
  if constexpr (DISTANCE < 4) {
    return 0;
  } else if constexpr (PAIRS == 1) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      highest[i] = higher(highest[i], __shfl_xor_sync(FULL_WARP, highest[i], DISTANCE));
    return fold<1, DISTANCE / 2>(highest, lane);
  } else {
    const bool is_upper = lane & DISTANCE;
#pragma unroll
    for (int i = 0; i < PAIRS; ++i) {
      const float low = highest[i], high = highest[PAIRS + i];
      const float handed = __shfl_xor_sync(FULL_WARP, is_upper ? low : high, DISTANCE);
      highest[i] = higher(is_upper ? high : low, handed);
    }
    return is_upper * (PAIRS / 2) + fold<PAIRS / 2, DISTANCE / 2>(highest, lane);
  }
}

// A warp takes one group of 16 * DOWN rows against 8 * ACROSS queries, and a block's warps stand
// GROUPS down by SIDE across. A task is a block's rows against one share of the queries. Tasks with
// the same rows are neighbours, and so share them through the L2 cache. Both matrices stream through
// a ring of STAGES stages, a line of each row at a time, and the copies run ahead into the next task.
// `pitch` is the corpus's row stride in bytes. `out` is (groups, queries).
template <class T, int METRIC, bool HAS_BITS, int GRAIN, int GROUPS, int SIDE, int DOWN, int ACROSS,
          int STAGES, int RESIDENT>
__global__ void __launch_bounds__(32 * GROUPS * SIDE, RESIDENT)
    fused_ceilings(const u8* corpus, i64 rows, int row_bytes, i64 pitch, Mask mask, MaskBits bits,
                   float relative, float min_norm, const Piece* units,
                   const QueryTerms* __restrict__ query_terms, int queries, float* out) {
  constexpr int PARTS = Cores<T>::PARTS, GROUP = 16 * DOWN, OWN = DOWN / SIDE;
  constexpr int ROWS = GROUPS * GROUP, QUERIES = SIDE * 8 * ACROSS;
  constexpr int STAGE = (ROWS + PARTS * QUERIES) * LINE, SWEEP = 32 * GROUPS * SIDE / LINE;
  static_assert(ACROSS % 2 == 0 && ACROSS <= 8 && DOWN % SIDE == 0 && STAGES >= 2);
  extern __shared__ Piece ring[];
  __shared__ RowTerms terms[ROWS];

  const float lowest = -__uint_as_float(INFINITY_BITS);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_row = warp / SIDE * GROUP, warp_query = warp % SIDE * 8 * ACROSS;
  // Warps side by side take the squares in different orders, and each finds its first OWN's norms.
  const auto top_of = [&](int square) { return warp_row + (square + warp % SIDE * OWN) % DOWN * 16; };
  const int lines = (row_bytes + 16 * LINE - 1) / (16 * LINE);
  const u32 shares = (queries + QUERIES - 1) / QUERIES, tasks = (rows + ROWS - 1) / ROWS * shares;

  const int copy_row = threadIdx.x / LINE, copy_piece = threadIdx.x % LINE;
  u32 next_task = blockIdx.x;
  int next_line = 0, filling = 0, reading = 0, rows_left = 0;
  const u8* next_rows = corpus;
  const Piece* next_units = units;
  const auto fetch = [&] {
    if (next_task < tasks) {
      if (next_line == 0) {
        const i64 row = i64(next_task / shares) * ROWS + copy_row;
        rows_left = rows - row < ROWS ? rows - row : ROWS;
        next_rows = corpus + row * pitch + 16 * copy_piece;
        next_units = units + i64(next_task % shares * QUERIES + copy_row) * lines * PARTS * LINE;
      }
      Piece* to = ring + filling * STAGE + place(copy_row, copy_piece);
      const int left = row_bytes - 16 * (next_line * LINE + copy_piece);
      start_column<GRAIN, ROWS, SWEEP>(to, next_rows, pitch, rows_left, left);
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
#pragma unroll
        for (int down = 0; down < QUERIES; down += SWEEP)
          if (QUERIES >= SWEEP || copy_row < QUERIES)
            start_copy(to + (ROWS + part * QUERIES + down) * LINE,
                       next_units + (down * lines * PARTS + part) * LINE + copy_piece);
      next_rows += 16 * LINE, next_units += PARTS * LINE;
      filling = filling + 1 == STAGES ? 0 : filling + 1;
      if (++next_line == lines) next_line = 0, next_task += gridDim.x;
    }
    close_batch();  // Even an empty one, since await_batches counts them.
  };
#pragma unroll 1
  for (int i = 1; i < STAGES; ++i) fetch();

  for (u32 task = blockIdx.x; task < tasks; task += gridDim.x) {
    const i64 top = i64(task / shares) * ROWS;
    const int first_query = task % shares * QUERIES + warp_query;
    // A square times its own transpose has its rows' squared norms on the diagonal.
    float sums[DOWN][ACROSS][4] = {}, squares[OWN][2][4] = {};
    bool allowed[OWN][2];
#pragma unroll
    for (int i = 0; i < 2 * OWN; ++i) {
      const i64 row = top + top_of(i / 2) + i % 2 * 8 + lane / 4;
      allowed[i / 2][i % 2] = row < rows && mask.may_allow(row);
    }

    for (int line = 0; line < lines; ++line) {
      await_batches<STAGES - 2>();
      __syncthreads();  // This stage has arrived, and the last one is free to be filled again.
      const Piece* stage = ring + reading * STAGE;
      reading = reading + 1 == STAGES ? 0 : reading + 1;
#pragma unroll
      for (int step = 0; step < LINE / 2; ++step) {
        const Piece* corner = stage + place(lane % 16, 2 * step + lane / 16);
        u32 packed[DOWN][4], a[DOWN][4], b[4];
#pragma unroll
        for (int i = 0; i < DOWN; ++i) load_square(packed[i], corner + top_of(i) * LINE);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
#pragma unroll
          for (int i = 0; i < 4 * DOWN; ++i)
            a[i / 4][i % 4] = Cores<T>::unpack(packed[i / 4][i % 4], part);
#pragma unroll
          for (int j = 0; j < ACROSS; j += 2) {
            load_square(b, corner + (ROWS + part * QUERIES + warp_query + 8 * j) * LINE);
#pragma unroll
            for (int i = 0; i < DOWN; ++i) {
              Cores<T>::multiply(sums[i][j], a[i], b[0], b[2]);
              Cores<T>::multiply(sums[i][j + 1], a[i], b[1], b[3]);
            }
          }
#pragma unroll
          for (int i = 0; i < OWN; ++i) {
            Cores<T>::multiply(squares[i][0], a[i], a[i][0], a[i][2]);
            Cores<T>::multiply(squares[i][1], a[i], a[i][1], a[i][3]);
          }
        }
        if (step == 0) fetch();  // Once the tensor cores have work.
      }
    }

    if (lane % 4 == lane / 8) {
#pragma unroll
      for (int i = 0; i < 2 * OWN; ++i) {
        const float(&own)[4] = squares[i / 2][i % 2];
        const float square = lane & 4 ? own[i % 2 * 2 + 1] : own[i % 2 * 2];
        terms[top_of(i / 2) + i % 2 * 8 + lane / 4] =
            row_terms(square, allowed[i / 2][i % 2], METRIC, relative, min_norm);
      }
    }
    SIDE == 1 ? __syncwarp() : __syncthreads();

    float highest[2 * ACROSS], weights[2 * ACROSS];
    const auto query_of = [&](int j) { return first_query + j / 2 * 8 + lane % 4 * 2 + j % 2; };
#pragma unroll
    for (int j = 0; j < 2 * ACROSS; ++j)
      highest[j] = lowest, weights[j] = query_terms[query_of(j)].weight;
    const auto take = [&](auto ceiling) {
#pragma unroll
      for (int i = 0; i < 2 * DOWN; ++i) {
        const int row = top_of(i / 2) + i % 2 * 8 + lane / 4;
        const RowTerms own = terms[row];
#pragma unroll
        for (int j = 0; j < 2 * ACROSS; ++j)
          highest[j] = higher(highest[j], ceiling(sums[i / 2][j / 2][i % 2 * 2 + j % 2], own, row, j));
      }
    };
    if constexpr (HAS_BITS) {
      take([&](float product, RowTerms own, int row, int j) {
        const float ceiling = fmaf(product, METRIC == COSINE ? own.scale : weights[j], own.term);
        const int query = query_of(j) < queries ? query_of(j) : 0;
        return bits[(top + row) / 32 * queries + query] >> row % 32 & 1 ? ceiling : lowest;
      });
    } else if constexpr (METRIC == COSINE) {
      take([&](float product, RowTerms own, int, int) { return fmaf(product, own.scale, own.term); });
    } else {
      take([&](float product, RowTerms own, int, int j) { return fmaf(product, weights[j], own.term); });
    }

    const int query = first_query + 8 * fold<ACROSS>(highest, lane) + lane % 4 * 2;
    if (top + warp_row < rows && query < queries) {
      const Vector<float, 2> pair = {
          {highest[0] + query_terms[query].lift, highest[1] + query_terms[query + 1].lift}};
      *reinterpret_cast<Vector<float, 2>*>(out + (top + warp_row) / GROUP * queries + query) = pair;
    }
  }
}
