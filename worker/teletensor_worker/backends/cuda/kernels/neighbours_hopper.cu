// fused_ceilings for many queries on Hopper, whose tensor cores reach their full rate only when a
// warpgroup multiplies straight from shared memory.
//
// A block has three warpgroups. The last fills a ring of stages, and works out the rows' norms from
// what it has copied. The other two each take 64 queries against the task's 256 rows. They meet
// only at the ring's barriers, so one can take its maxima while the other multiplies.
#include "neighbours_fused.cuh"

constexpr int WARPGROUP = 128;
constexpr int ROWS = 256, QUERIES = 128, STAGES = 4;
constexpr int STAGE = (ROWS + QUERIES) * LINE, SWEEP = WARPGROUP / LINE;
constexpr int AHEAD = 2;  // Stages that are on their way while the norms of one are found.
constexpr int SUMS = ROWS / 2;

// On other cards the kernel compiles, but is never launched.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define SM90_ASM(...) asm volatile(__VA_ARGS__)
#else
#define SM90_ASM(...) __trap()
#endif

__device__ u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Its phases alternate between 0 and 1. One ends when `count` arrivals have come.
struct Barrier {
  u64 state;
  __device__ void expect(u32 count) {
    SM90_ASM("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }
  __device__ void arrive() {
    SM90_ASM("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void await(u32 phase) {
    for (u32 has_ended = 0; !has_ended;)
      SM90_ASM("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(has_ended)
               : "r"(shared_address(this)), "r"(phase)
               : "memory");
  }
};

// Describes rows of one line each, shuffled as `place` does, with 1,024 bytes for every 8 of them.
__device__ u64 describe(const Piece* rows) {
  return 1ull << 62 | u64(1024 / 16) << 32 | 1u << 16 | (shared_address(rows) & 0x3ffff) / 16;
}

#define SUM_NAMES \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, " \
  "%15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, " \
  "%30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, " \
  "%45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, " \
  "%60, %61, %62, %63, %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, " \
  "%75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, " \
  "%90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, %104, " \
  "%105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119, " \
  "%120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(n) "+f"(sums[n]), "+f"(sums[n + 1]), "+f"(sums[n + 2]), "+f"(sums[n + 3])
#define SUMS_16(n) SUMS_4(n), SUMS_4(n + 4), SUMS_4(n + 8), SUMS_4(n + 12)
#define SUMS_64(n) SUMS_16(n), SUMS_16(n + 16), SUMS_16(n + 32), SUMS_16(n + 48)

// The products of 64 queries with 256 rows, over one line, two pieces a step. Lane i of warp w gets
// those of queries 16 w + i / 4 and 8 more, with rows i % 4 * 2 and the next of every 8. It is one
// statement, since each with so many operands is slow to compile.
#define STEP(KIND, ADDS, OPTIONS)                                                          \
  "wgmma.mma_async.sync.aligned." KIND " {" SUM_NAMES "}, a, b, " ADDS ", " OPTIONS "; " \
  "add.u64 a, a, 2; add.u64 b, b, 2;"
#define MULTIPLY(T, KIND, OPTIONS)                                                            \
  __device__ void multiply(T, float (&sums)[SUMS], u64 queries, u64 rows, bool adds) {        \
    SM90_ASM("{ .reg .pred p; .reg .u64 a, b; setp.ne.u32 p, %130, 0;"                        \
             "mov.u64 a, %128; mov.u64 b, %129; wgmma.fence.sync.aligned;"                    \
             STEP(KIND, "p", OPTIONS) STEP(KIND, "1", OPTIONS)                                \
             STEP(KIND, "1", OPTIONS) STEP(KIND, "1", OPTIONS)                                \
             "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }"            \
             : SUMS_64(0), SUMS_64(64)                                                        \
             : "l"(queries), "l"(rows), "r"(u32(adds))                                        \
             : "memory");                                                                     \
  }
MULTIPLY(f16, "m64n256k16.f32.f16.f16", "1, 1, 0, 0")
MULTIPLY(bf16, "m64n256k16.f32.bf16.bf16", "1, 1, 0, 0")
MULTIPLY(float, "m64n256k8.f32.tf32.tf32", "1, 1")

// The arguments are those of fused_ceilings.
template <class T, int METRIC, bool HAS_BITS, int GRAIN, int GROUP>
__global__ void __launch_bounds__(3 * WARPGROUP, 1)
    hopper_ceilings(const u8* corpus, i64 rows, int row_bytes, i64 pitch, Mask mask, MaskBits bits,
                    float relative, float min_norm, const Piece* units,
                    const QueryTerms* __restrict__ query_terms, int queries, float* out) {
  extern __shared__ Piece unaligned[];
  // The copier can be a task ahead for each stage.
  __shared__ alignas(16) RowTerms terms[STAGES + 1][ROWS];
  __shared__ Barrier filled[STAGES], emptied[STAGES];
  Piece* ring = unaligned + -shared_address(unaligned) % 1024 / sizeof(Piece);
  if (threadIdx.x < STAGES) filled[threadIdx.x].expect(WARPGROUP), emptied[threadIdx.x].expect(8);
  __syncthreads();

  const int lane = threadIdx.x % 32, lines = (row_bytes + 16 * LINE - 1) / (16 * LINE);
  const int warpgroup = __shfl_sync(FULL_WARP, threadIdx.x / WARPGROUP, 0);
  const u32 shares = (queries + QUERIES - 1) / QUERIES, tasks = (rows + ROWS - 1) / ROWS * shares;
  u32 turn = 0, slot = 0;  // How many stages have passed, and which `terms` are this task's.

  if (warpgroup == 2) {
    SM90_ASM("setmaxnreg.dec.sync.aligned.u32 104;");
    const int copy_row = threadIdx.x % WARPGROUP / LINE, copy_piece = threadIdx.x % LINE;
    Piece* own = ring + place(copy_row, copy_piece);
    u32 next_task = blockIdx.x, next_turn = 0;
    int next_line = 0, rows_left = 0;
    const u8* next_rows = corpus;
    const Piece* next_units = units;
    const auto fetch = [&] {
      if (next_task < tasks) {
        if (next_line == 0) {
          const i64 row = i64(next_task / shares) * ROWS + copy_row;
          rows_left = rows - row < ROWS ? rows - row : ROWS;
          next_rows = corpus + row * pitch + 16 * copy_piece;
          next_units = units + i64(next_task % shares * QUERIES + copy_row) * lines * LINE + copy_piece;
        }
        emptied[next_turn % STAGES].await(~next_turn / STAGES & 1);
        Piece* to = own + next_turn++ % STAGES * STAGE;
        const int left = row_bytes - 16 * (next_line * LINE + copy_piece);
        start_column<GRAIN, ROWS, SWEEP>(to, next_rows, pitch, rows_left, left);
#pragma unroll
        for (int down = 0; down < QUERIES; down += SWEEP)
          start_copy(to + (ROWS + down) * LINE, next_units + down * lines * LINE);
        next_rows += 16 * LINE, next_units += LINE;
        if (++next_line == lines) next_line = 0, next_task += gridDim.x;
      }
      close_batch();
    };

    for (u32 task = blockIdx.x; task < tasks; task += gridDim.x, slot = (slot + 1) % (STAGES + 1)) {
      // The 8 lanes that copy 16 rows find the norms of two of them each.
      const int first = 2 * copy_piece * SWEEP + copy_row;
      const i64 row = i64(task / shares) * ROWS + first;
      const bool allowed[2] = {row < rows && mask.may_allow(row),
                               row + SWEEP < rows && mask.may_allow(row + SWEEP)};
      float squares[2] = {};
      // The first task starts with turns that only fetch, so that `fetch` is compiled once.
#pragma unroll 1
      for (int line = task == blockIdx.x ? -AHEAD : 0; line < lines; ++line, fetch()) {
        if (line < 0) continue;
        await_batches<AHEAD - 1>();
        SM90_ASM("fence.proxy.async.shared::cta;" ::: "memory");
        if (line < lines - 1) filled[turn % STAGES].arrive();
        __syncwarp();
#pragma unroll 2
        for (int at = 0; at < LINE; ++at) {  // Each lane in another order, and so in other banks.
          const Piece* pieces = ring + turn % STAGES * STAGE + first * LINE + (at ^ copy_piece);
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const Piece piece = pieces[i * SWEEP * LINE];
            const auto& x = reinterpret_cast<const Vector<T, 16 / sizeof(T)>&>(piece);
#pragma unroll
            for (const float value : x.at) squares[i] = fmaf(value, value, squares[i]);
          }
        }
        if (line == lines - 1) {
#pragma unroll
          for (int i = 0; i < 2; ++i)
            terms[slot][first + i * SWEEP] = row_terms(squares[i], allowed[i], METRIC, relative, min_norm);
          filled[turn % STAGES].arrive();
        }
        ++turn;
      }
    }
    return;
  }

  SM90_ASM("setmaxnreg.inc.sync.aligned.u32 200;");  // What the copier has given up.
  const float lowest = -__uint_as_float(INFINITY_BITS);
  float sums[SUMS] = {};
  for (u32 task = blockIdx.x; task < tasks; task += gridDim.x, slot = (slot + 1) % (STAGES + 1)) {
    const int query = task % shares * QUERIES + threadIdx.x / 32 * 16 + lane / 4;
    const QueryTerms own[2] = {query_terms[query], query_terms[query + 8]};
    const float lift = query_terms[query + lane % 2 * 8].lift;
#pragma unroll 1
    for (int line = 0; line < lines; ++line, ++turn) {
      const Piece* stage = ring + turn % STAGES * STAGE;
      const u64 left = describe(stage + (ROWS + 64 * warpgroup) * LINE), right = describe(stage);
      filled[turn % STAGES].await(turn / STAGES & 1);
      multiply(T(), sums, left, right, line);
      if (lane == 0) emptied[turn % STAGES].arrive();  // The wait was for the whole warp.
    }

    const i64 top = i64(task / shares) * ROWS;
    const auto* pairs = reinterpret_cast<const Vector<RowTerms, 2>*>(terms[slot]) + lane % 4;
    const auto take = [&](auto ceiling) {
#pragma unroll
      for (int start = 0; start < ROWS; start += GROUP) {
        float highest[2] = {lowest, lowest};
#pragma unroll
        for (int row = start; row < start + GROUP; row += 8) {
          const Vector<RowTerms, 2> pair = pairs[row / 2];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            highest[i / 2] = higher(highest[i / 2], ceiling(sums[row / 2 + i], pair.at[i % 2], row, i));
        }
        // Even lanes end up with the first query, and odd ones with the second.
        const float handed = __shfl_xor_sync(FULL_WARP, lane & 1 ? highest[0] : highest[1], 1);
        float best = higher(lane & 1 ? highest[1] : highest[0], handed);
        best = higher(best, __shfl_xor_sync(FULL_WARP, best, 2));
        if (const int which = query + lane % 2 * 8; !(lane & 2) && which < queries && top + start < rows)
          out[(top + start) / GROUP * queries + which] = best + lift;
      }
    };
    if constexpr (HAS_BITS) {
      take([&](float product, RowTerms terms, int row, int i) {
        const float factor = METRIC == COSINE ? terms.scale : own[i / 2].weight;
        const int which = query + i / 2 * 8 < queries ? query + i / 2 * 8 : 0;
        const u32 word = bits[(top / 32 + row / 32) * queries + which] >> lane % 4 * 2;
        return word >> (row % 32 + i % 2) & 1 ? fmaf(product, factor, terms.term) : lowest;
      });
    } else if constexpr (METRIC == COSINE) {
      take([&](float product, RowTerms terms, int, int) { return fmaf(product, terms.scale, terms.term); });
    } else {
      take([&](float product, RowTerms terms, int, int i) {
        return fmaf(product, own[i / 2].weight, terms.term);
      });
    }
  }
}
