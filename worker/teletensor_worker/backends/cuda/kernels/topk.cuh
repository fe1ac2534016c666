// What the topk kernels share: the order of elements, where slices lie, and how to read them.
//
// Kernels move elements as raw unsigned `Bits` and learn the order at run time, so they are
// compiled once for each width, not for each dtype. `Index` counts within one slice.
#pragma once
#include "common.cuh"

constexpr int MAX_DIMS = 31;
constexpr int RUN = 8;  // Neighbouring elements that one thread reads at once.

// Keys are as wide as their elements, but are held in whole registers.
template <class Bits>
using Key = decltype(Bits() + 0u);

// Maps bits to keys. The best element has the lowest key, and equal elements have equal keys.
//
// A float's rank is its signed magnitude plus that of infinity. Minus infinity gets 0, the two
// zeros meet, and a NaN of either sign lands above plus infinity, by wrapping round if negative.
// An integer's rank is its bits.
struct Order {
  u64 sign;     // The sign bit of a float, else 0.
  u64 zero;     // The rank of zero.
  u64 ceiling;  // The highest rank, which all NaNs share.
  u64 flip;     // Undoes two's complement, and reverses the order if the largest are wanted.
  u64 worst;    // The bits of an element that beats no other. Slices are padded with it.

  template <class Bits>
  __device__ Key<Bits> key(Bits bits) const {
    using K = Key<Bits>;
    K rank = bits & K(sign) ? K(zero + sign) - bits : K(zero) + bits;
    return min(rank, K(ceiling)) ^ K(flip);
  }
};

// N elements, kept packed so that a thread can have several loads in flight before it uses one.
template <class Bits, int N>
struct alignas(sizeof(Bits) == 1 ? RUN : 16) Run {
  static constexpr int PER_WORD = sizeof(Key<Bits>) / sizeof(Bits);
  Key<Bits> words[N / PER_WORD];

  __device__ static int shift(int i) { return i % PER_WORD * 8 * sizeof(Bits); }
  __device__ Bits operator[](int i) const { return words[i / PER_WORD] >> shift(i); }
};

template <class Bits, class Index>
struct Slice {
  Bits* first;
  i64 step;
  Index length;

  __device__ Bits& operator[](Index i) const { return first[i64(i) * step]; }

  // How far the slice starts past an aligned run. Kernels that cut it into runs from index -lead
  // get vector loads whatever its address.
  __device__ Index lead() const { return step == 1 ? u64(first) / sizeof(Bits) % RUN : 0; }

  // Elements i to i + N - 1, with `padding` for those outside. Negative indices have wrapped round.
  template <int N>
  __device__ Run<Bits, N> read(Index i, Bits padding) const {
    using R = Run<Bits, N>;
    if (step == 1 && i < length && i + N <= length && u64(first + i) % alignof(R) == 0)
      return *reinterpret_cast<const R*>(first + i);
    return read_singly<N>(first + (i64(Index(i + RUN)) - RUN) * step, step, i, length, padding);
  }

  // Out of line, since each copy would take as long to compile as a small kernel.
  template <int N>
  __device__ __noinline__ static Run<Bits, N> read_singly(const Bits* element, i64 step, Index i,
                                                          Index length, Bits padding) {
    using R = Run<Bits, N>;
    R run = {};
#pragma unroll
    for (int j = 0; j < N; ++j, element += step)
      run.words[j / R::PER_WORD] |= Key<Bits>(i + j < length ? *element : padding) << R::shift(j);
    return run;
  }
};

// Where the slices of one operand lie, in elements. `sizes` and `strides` are those of the other
// dimensions, fastest first; there is at least one.
struct Layout {
  u64 slices, length;
  i64 step, rank;
  u64 sizes[MAX_DIMS];
  i64 strides[MAX_DIMS];

  template <class Index, class Bits>
  __device__ Slice<Bits, Index> slice(Bits* data, u64 number) const {
    int d = 0;
#pragma unroll 1
    for (; d < rank - 1; ++d) {
      data += i64(number % sizes[d]) * strides[d];
      number /= sizes[d];
    }
    return {data + i64(number) * strides[d], step, Index(length)};
  }
};

// Every kernel takes its layouts by value and indexes them in place, in constant memory.
#define LAYOUT const __grid_constant__ Layout

__device__ inline u32 lane() { return threadIdx.x % 32; }
__device__ inline u64 grid_thread() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline u64 grid_threads() { return u64(gridDim.x) * blockDim.x; }

// A team is an aligned group of 1, 2, 4, ... or 32 lanes. The whole warp must make these calls.
template <class T>
__device__ T team_min(T value, u32 team) {
#pragma unroll
  for (u32 d = 1; d < 32; d *= 2) {
    if (d >= team) break;
    value = min(value, __shfl_xor_sync(FULL_WARP, value, d));
  }
  return value;
}

template <class T>
__device__ T team_running_sum(T value, u32 team = 32) {
#pragma unroll
  for (u32 d = 1; d < 32; d *= 2) {
    T below = __shfl_up_sync(FULL_WARP, value, d);
    if ((lane() & (team - 1)) >= d) value += below;
  }
  return value;
}

template <class T>
struct Sums {
  T before, total;  // Over the threads before this one, and over the whole block.
};

template <class T>
__device__ Sums<T> block_sums(T value) {
  __shared__ T warp_totals[32];
  T running = team_running_sum(value);
  if (blockDim.x == 32) return {running - value, __shfl_sync(FULL_WARP, running, 31)};
  if (lane() == 31) warp_totals[threadIdx.x / 32] = running;
  __syncthreads();
  T warp_total = lane() < blockDim.x / 32 ? warp_totals[lane()] : 0;
  __syncthreads();
  T warps = team_running_sum(warp_total);
  T earlier_warps = __shfl_sync(FULL_WARP, warps - warp_total, threadIdx.x / 32);
  return {earlier_warps + running - value, __shfl_sync(FULL_WARP, warps, 31)};
}

// One block's share of a slice that several blocks work on. Neighbouring blocks take the same part
// of neighbouring slices, because strided slices share their cache lines.
template <class Index>
struct Part {
  u64 slice;
  u32 number;
  Index begin, end;

  __device__ Part(u64 item, u64 slices, Index part_length, Index length)
      : slice(item % slices),
        number(item / slices),
        begin(number * part_length),
        end(min(begin + part_length, length)) {}
};
