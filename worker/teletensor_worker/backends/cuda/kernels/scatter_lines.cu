// Scatters in which writes can meet only within a line, and the line is the fastest axis. A team
// of threads takes a whole line, and so needs nothing from others: no table of claims, no global
// atomics.
//
// The indices have been checked. `space` counts through the lines, each `length` items long.
#include "indices.cuh"

constexpr int DEPTH = 4;

extern __shared__ __align__(16) u8 workspace[];

// Calls take(valid, offset, value) in every lane for each TEAM items of a line, in order.
template <int TEAM, class V, class S, class X, class Take>
__device__ void walk(i64 line, i64 length, const V* source, const typename X::Data& data,
                     const S& space, const X& indices, Take take) {
  for (i64 done = 0; done < length; done += TEAM * DEPTH) {
    const i64 first = done + threadIdx.x % TEAM;
    typename X::Values named[DEPTH];
    V values[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      const auto offsets = space.offsets(line * length + min(first + TEAM * i, length - 1));
      named[i] = X::load(data, offsets), values[i] = source[offsets[1]];
    }
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      typename S::Integer offset = 0;
      const bool valid = indices.locate(named[i], offset) && first + TEAM * i < length;
      take(valid, offset, values[i]);
    }
  }
}

template <int TEAM>
__device__ i64 first_line() { return (i64(blockIdx.x) * THREADS + threadIdx.x) / TEAM; }

template <int TEAM>
__device__ i64 lines_at_once() { return i64(gridDim.x) * (THREADS / TEAM); }

// A team is a part of a warp, or the whole block.
template <int TEAM>
__device__ void meet() {
  if constexpr (TEAM > 32) __syncthreads();
  else __syncwarp(FULL_WARP >> (32 - TEAM) << threadIdx.x % 32 / TEAM * TEAM);
}

// Of the lanes that name one element, the last writes.
template <class W, class S, class X>
__global__ void __launch_bounds__(THREADS)
    replace_in_lines(W* target, const W* __restrict__ source, const typename X::Data data,
                     const Watch watch, const S space, const X indices, i64 lines, i64 length) {
  if (watch.tripped()) return;
  for (i64 line = first_line<32>(); line < lines; line += lines_at_once<32>()) {
    W* start = target + space.offsets(line * length)[0];
    walk<32>(line, length, source, data, space, indices, [&](bool valid, auto offset, W value) {
      const u32 rivals = __match_any_sync(FULL_WARP, offset) & __ballot_sync(FULL_WARP, valid);
      if (rivals >> threadIdx.x % 32 == 1) start[offset] = value;
      __syncwarp();
    });
  }
}

// Sums a line in shared memory first. The one index has a stride of 1 there, and `step` in memory.
template <class T, class Sum, int TEAM, class S, class X>
__global__ void __launch_bounds__(THREADS)
    add_in_lines(T* target, const T* __restrict__ source, const typename X::Data data,
                 const Watch watch, const S space, const X indices, i64 lines, i64 length,
                 i64 step) {
  if (watch.tripped()) return;
  const int size = indices.dims[0].size, member = threadIdx.x % TEAM;
  Sum* sums = reinterpret_cast<Sum*>(workspace) + threadIdx.x / TEAM * size;
  for (i64 line = first_line<TEAM>(); line < lines; line += lines_at_once<TEAM>()) {
#pragma unroll 1
    for (int at = member; at < size; at += TEAM) sums[at] = 0;
    meet<TEAM>();
    walk<TEAM>(line, length, source, data, space, indices, [&](bool valid, auto offset, T value) {
      if (valid) atomicAdd(sums + offset, Sum(value));
    });
    meet<TEAM>();
    T* start = target + space.offsets(line * length)[0];
#pragma unroll 1
    for (int first = member; first < size; first += TEAM * DEPTH) {
      T before[DEPTH];
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) before[i] = start[min(first + TEAM * i, size - 1) * step];
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        const int at = first + TEAM * i;
        if (at < size && sums[at] != 0) start[at * step] = T(Sum(before[i]) + sums[at]);
      }
    }
  }
}
