// What the kernels that find ceilings in one pass share. search.py defines the terms.
#pragma once
#include "neighbours.cuh"

constexpr int LINE = 8;  // Pieces of a row that one stage holds.
typedef Vector<u32, 4> Piece;

// Past these, a product or a merit might overflow, so nothing is known.
constexpr float MAX_SQUARE = 1e37f;
constexpr double MAX_QUERY_NORM = 1e18;

// These instructions came with sm_80. On older cards the kernels compile, but are never launched.
#if __CUDA_ARCH__ >= 800
#define SM80_ASM(...) asm volatile(__VA_ARGS__)
#else
#define SM80_ASM(...) __trap()
#endif

// Starts to copy a piece to shared memory, of which all but the first `bytes` arrive as zeros and are
// not read. GRAIN is what `from` is a multiple of.
template <int GRAIN = 16>
__device__ void start_copy(Piece* to, const void* from, int bytes = 16) {
  const u32 place = __cvta_generic_to_shared(to);
  if constexpr (GRAIN == 16) {
    SM80_ASM("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;"
             :
             : "r"(place), "l"(from), "r"(bytes)
             : "memory");
  } else {
#pragma unroll
    for (int at = 0; at < 16; at += GRAIN)
      SM80_ASM("cp.async.ca.shared.global.L2::256B [%0], [%1], %2, %3;"
               :
               : "r"(place + at), "l"(static_cast<const u8*>(from) + (at < bytes ? at : 0)),
                 "n"(GRAIN), "r"(min(max(bytes - at, 0), GRAIN))
               : "memory");
  }
}

// Starts to copy one piece from every SWEEP-th of ROWS rows. Only `rows` of them exist, and each has
// `bytes` from that piece on.
template <int GRAIN, int ROWS, int SWEEP>
__device__ void start_column(Piece* to, const u8* from, i64 pitch, int rows, int bytes) {
  rows = bytes > 0 ? rows : 0, bytes = min(bytes, 16);
#pragma unroll
  for (int down = 0; down < ROWS; down += SWEEP, from += SWEEP * pitch)
    start_copy<GRAIN>(to + down * LINE, from, down < rows ? bytes : 0);
}

__device__ void close_batch() { SM80_ASM("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's batches of copies but the latest PENDING.
template <int PENDING>
__device__ void await_batches() {
  SM80_ASM("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Unlike fmax, this keeps a NaN, which stands for a merit that is not known.
__device__ float higher(float a, float b) {
  SM80_ASM("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// A row's ceiling is product * the query's weight + the row's term + the query's lift. For
// "cosine" the row's scale takes the weight's place.
struct alignas(8) QueryTerms {
  float weight, lift;
};
struct alignas(8) RowTerms {
  float scale, term;
};

__device__ RowTerms row_terms(float square, bool allowed, int metric, float relative,
                              float min_norm) {
  if (!allowed) return {0, -__uint_as_float(INFINITY_BITS)};
  if (!(square < MAX_SQUARE)) return {0, __uint_as_float(~0u)};
  if (metric == L2) return {0, square * (2 * relative - 1)};
  const float norm = fmaxf(sqrtf(square), min_norm);
  return metric == IP ? RowTerms{0, relative * norm} : RowTerms{1 / norm, 0};
}

// Where a stage keeps a piece. The shuffle puts one column of 8 rows in 8 different sets of banks.
__device__ int place(int row, int piece) { return row * LINE + (piece ^ (row & 7)); }

// A mask for each query, as (rows / 32, queries) words of one bit for each row. Null if there is none.
typedef const u32* __restrict__ MaskBits;
