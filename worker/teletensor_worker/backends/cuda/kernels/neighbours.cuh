// What the kernels of a nearest-neighbour search share. search.py defines the terms.
#pragma once
#include "common.cuh"

constexpr int TEAM = 8;  // Lanes that share a row. With 16-byte loads they read one cache line.
constexpr u32 INFINITY_BITS = 0x7f800000u;

enum Metric { IP, COSINE, L2 };

// Which rows each query may find. With no `flags`, all of them.
struct Mask {
  const u8* flags;
  i64 queries, query_step, row_step;

  __device__ bool varies() const { return query_step != 0; }
  __device__ bool allows(i64 query, i64 row) const {
    return !flags || (query < queries && flags[query * query_step + row * row_step]);
  }
  // False only if no query may find the row.
  __device__ bool may_allow(i64 row) const { return varies() || allows(0, row); }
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
