// What the attention kernels share: their argument, and how a score is masked and dropped.
#pragma once
#include "common.cuh"

#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; i++)

template <class T>
struct Arithmetic {
  typedef float type;
};
template <>
struct Arithmetic<double> {
  typedef double type;
};

// One head of one entry of the batch.
template <class T>
struct Matrix {
  T* data;
  i64 row_step, column_step;
  __device__ T& operator()(i64 row, i64 column) const {
    return data[row * row_step + column * column_step];
  }
};

// (batch, heads, rows, columns), with steps in elements. `data` is null if it was not given.
struct Operand {
  void* data;
  i64 batch_step, head_step, row_step, column_step;
  template <class T>
  __device__ Matrix<T> at(i64 entry, i64 head) const {
    return {(T*)data + entry * batch_step + head * head_step, row_step, column_step};
  }
};

struct Problem {
  Operand query, key, value, mask, seeds, out, logsumexp;
  i64 batch, heads, group;  // `group` heads of queries share one of keys.
  i64 queries, keys, width, value_width, causal;
  u64 threshold;  // A weight is dropped if its 32 random bits are below this.
  double scale, survival;
};

// Out of line, since each division of 64 bits would add to the time that compiling takes.
__device__ __noinline__ u64 quotient(u64 a, u64 b) { return a / b; }

template <class W>
__device__ W minus_infinity() {
  return __uint_as_float(0xff800000u);
}

// What to subtract from scores whose greatest is `peak`. If all are hidden, their weights are 0.
template <class W>
__device__ W shift_for(W peak) {
  return peak == minus_infinity<W>() ? W(0) : peak;
}

// From a product to a score. The query must exist, and see the key.
template <class T, class W>
__device__ W score_of(W dot, const Problem& p, i64 entry, i64 head, i64 query, i64 key) {
  W score = dot * W(p.scale);
  return p.mask.data ? score + W(p.mask.at<T>(entry, head)(query, key)) : score;
}

// SplitMix64.
__device__ __noinline__ u32 random_bits(const u64* seed, u64 position) {
  u64 bits = *seed + position * 0x9e3779b97f4a7c15ull;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
  return (bits ^ bits >> 27) * 0x94d049bb133111ebull >> 32;
}

// 0 for a dropped weight, else the factor that makes up for those. The weight's position decides,
// so both passes agree however they walk the matrix.
template <class W>
__device__ W survival_of(const Problem& p, i64 entry, i64 head, i64 query, i64 key) {
  if (!p.seeds.data) return 1;
  const u64 position = (head * p.queries + query) * p.keys + key;
  return random_bits(&p.seeds.at<u64>(entry, 0)(0, 0), position) >= p.threshold ? p.survival : 0;
}
