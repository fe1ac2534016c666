// Attention for few queries in half precision, on tensor cores. A block takes 16 of the queries
// that share a head of keys, so grouped heads read their cache once, and its warps take turns of 16
// keys. Keys and values go from global memory straight into the products' registers, 16 bytes at a
// time: a sum does not mind the order of its terms, and the results' columns are sorted at the end.
#include "attention.cuh"

constexpr int WARPS = 8;
constexpr int ROWS = 16, KEYS = 16, BAND = 64;

typedef Vector<u32, 4> Eight;  // Pairs of halves.

template <class T> constexpr bool IS_BFLOAT = false;
template <> constexpr bool IS_BFLOAT<bf16> = true;

// c (16 by 8) += a (16 by 16) @ b (16 by 8). Lane 4 g + t holds, of a and c, rows g and g + 8 and
// columns 2 t and 2 t + 1, and of b those rows of column g. a and b have more, 8 further on.
template <class T>
__device__ void multiply(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(type)                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, "    \
      "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                     \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                    \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ >= 800  // Older cards never launch this.
  if constexpr (IS_BFLOAT<T>) MMA("bf16"); else MMA("f16");
#endif
}

template <class T>
__device__ u32 pair(float low, float high) {
  return T(low).bits | u32(T(high).bits) << 16;
}

template <class T>
__device__ Eight load(const Matrix<T>& matrix, i64 row, int column, bool inside) {
  return inside ? *(const Eight*)(matrix.data + row * matrix.row_step + column) : Eight{};
}

// Both widths are at most BANDS * BAND. `parts` and `partials` are as in attention_rows.cu.
template <class T, int BANDS>
__global__ void __launch_bounds__(WARPS * 32, BANDS == 1 ? 2 : 1)
    attend_on_cores(Problem p, i64 parts, i64 part_keys, float* partials) {
  __shared__ float peaks[WARPS][ROWS], totals[WARPS][ROWS], sums[WARPS][ROWS][BAND + 1];
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const u32 queries = p.queries, rows = p.group * queries, tiles = (rows + ROWS - 1) / ROWS;
  const u32 key_heads = u32(p.heads) / u32(p.group);

  for (u32 job = blockIdx.x; job < p.batch * key_heads * tiles * parts; job += gridDim.x) {
    const u32 tile = job / u32(parts), part = job % u32(parts), top = tile % tiles * ROWS;
    const u32 entry = tile / tiles / key_heads, shared = tile / tiles % key_heads;
    const Matrix<T> keys = p.key.at<T>(entry, shared), values = p.value.at<T>(entry, shared);
    const i64 begin = part * part_keys;
    const i64 end = min(min(begin + part_keys, p.keys), p.causal ? top % queries + ROWS : p.keys);

    // Of the lane's two rows. One past the last repeats it, and is not written.
    Eight q[2][2 * BANDS];
    const T* mask[2];
    i64 seen[2];
    float peak[2], total[2] = {}, sum[BANDS][8][4] = {};
    EACH(h, 2) {
      const u32 row = min(top + g + 8 * h, rows - 1), query = row % queries;
      const u32 head = shared * p.group + row / queries;
      const Matrix<T> own = p.query.at<T>(entry, head);
      EACH(c, 2 * BANDS) q[h][c] = load(own, query, 32 * c + 8 * t, 32 * c + 8 * t < p.width);
      mask[h] = &p.mask.at<T>(entry, head)(query, 0);
      seen[h] = p.causal ? min(end, query + 1ll) : end;
      peak[h] = minus_infinity<float>();
    }

    for (i64 first = begin + warp * KEYS; first < end; first += WARPS * KEYS) {
      // The lane's four keys, among the scores' columns and among the values' rows.
      auto own_key = [&](int n) { return first + n / 2 * 8 + 2 * t + n % 2; };
      Eight k[2][2 * BANDS], v[4][BANDS];
      float weights[2][4], dots[2][4] = {};
      EACH(n, 2) EACH(c, 2 * BANDS) {
        const i64 key = first + 8 * n + g;
        k[n][c] = load(keys, key, 32 * c + 8 * t, key < end && 32 * c + 8 * t < p.width);
      }
      EACH(n, 4) EACH(band, BANDS) {
        const int column = BAND * band + 8 * g;
        v[n][band] = load(values, own_key(n), column, own_key(n) < end && column < p.value_width);
      }
      EACH(h, 2) EACH(n, 4) {
        const bool masked = p.mask.data && own_key(n) < seen[h];
        weights[h][n] = masked ? float(mask[h][own_key(n) * p.mask.column_step]) : 0.0f;
      }
      EACH(n, 2) EACH(c, 2 * BANDS) EACH(i, 2) {
        multiply<T>(dots[n], q[0][c].at[2 * i], q[1][c].at[2 * i], q[0][c].at[2 * i + 1],
                    q[1][c].at[2 * i + 1], k[n][c].at[2 * i], k[n][c].at[2 * i + 1]);
      }
      EACH(h, 2) {
        float higher = peak[h];
        EACH(n, 4) {
          const float score = weights[h][n] + dots[n / 2][2 * h + n % 2] * float(p.scale);
          weights[h][n] = own_key(n) < seen[h] ? score : minus_infinity<float>();
          higher = fmax(higher, weights[h][n]);
        }
        EACH(bit, 2) higher = fmax(higher, __shfl_xor_sync(FULL_WARP, higher, 1 << bit));
        const float shift = shift_for(higher), decay = __expf(peak[h] - shift);
        peak[h] = higher;
        total[h] *= decay;
        EACH(n, 4) total[h] += weights[h][n] = __expf(weights[h][n] - shift);
        EACH(band, BANDS) EACH(j, 8) EACH(i, 2) sum[band][j][2 * h + i] *= decay;
      }
      u32 a[4];
      EACH(n, 4) a[n] = pair<T>(weights[n % 2][n / 2 * 2], weights[n % 2][n / 2 * 2 + 1]);
      // Product j takes element j of each load, so its column n is column 8 n + j of the band.
      EACH(band, BANDS) EACH(j, 8) {
        const u32 halves = j % 2 ? 0x7632 : 0x5410;
        multiply<T>(sum[band][j], a[0], a[1], a[2], a[3],
                    __byte_perm(v[0][band].at[j / 2], v[1][band].at[j / 2], halves),
                    __byte_perm(v[2][band].at[j / 2], v[3][band].at[j / 2], halves));
      }
    }

    // The warps join what they have, a band at a time. 16 threads finish each row.
    const u32 at = threadIdx.x / 16, row = top + at;
    const u32 head = shared * p.group + row / queries, query = row % queries;
    const i64 place = (entry * p.heads + head) * p.queries + query;
    float* partial = partials + (place * parts + part) * (2 + p.value_width);
    EACH(h, 2) EACH(bit, 2) total[h] += __shfl_xor_sync(FULL_WARP, total[h], 1 << bit);
    EACH(band, BANDS) {
      __syncthreads();
      EACH(h, 2) {
        if (t == 0) peaks[warp][g + 8 * h] = peak[h], totals[warp][g + 8 * h] = total[h];
        EACH(j, 8) EACH(i, 2) sums[warp][g + 8 * h][16 * t + 8 * i + j] = sum[band][j][2 * h + i];
      }
      __syncthreads();
      if (row >= rows) continue;
      float highest = minus_infinity<float>(), whole = 0, decays[WARPS];
      EACH(w, WARPS) highest = fmax(highest, peaks[w][at]);
      EACH(w, WARPS) decays[w] = __expf(peaks[w][at] - shift_for(highest));
      EACH(w, WARPS) whole += totals[w][at] * decays[w];
#pragma unroll 1
      for (int n = 0; n < BAND / 16; n++) {
        const int within = threadIdx.x % 16 + 16 * n, column = BAND * band + within;
        float mixed = 0;
        EACH(w, WARPS) mixed += sums[w][at][within] * decays[w];
        if (column >= p.value_width) break;
        if (parts > 1)
          partial[2 + column] = mixed;
        else
          p.out.at<T>(entry, head)(query, column) = T(whole == 0 ? mixed : mixed / whole);
      }
      if (band || threadIdx.x % 16) continue;
      if (parts > 1) partial[0] = highest, partial[1] = whole;
      if (parts == 1 && p.logsumexp.data)
        p.logsumexp.at<float>(entry, head)(query, 0) = highest + log(whole);
    }
  }
}
