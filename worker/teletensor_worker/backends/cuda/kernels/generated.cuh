// All that a generated kernel builds on. cuda/generator/ writes the kernels themselves.
#pragma once

#include "accumulators.cuh"
#include "complex_functions.cuh"
#include "divisor.cuh"
#include "philox.cuh"
#include "primitives.cuh"
#include "watch.cuh"

namespace primitives {

template <class Index, int N>
struct Sizes {
  Index at[N];
};

template <class T, int N>
struct Loose {
  T at[N];

  __device__ T operator[](int i) const { return at[i]; }
};

template <int Bytes> struct Word {
  struct alignas(Bytes < 16 ? Bytes : 16) Type { u32 at[Bytes / 4]; };
};
template <> struct Word<1> { using Type = u8; };
template <> struct Word<2> { using Type = u16; };

// One load, kept as whole words until it is used. Unpacking narrow elements any earlier would wait
// for each load before issuing the next.
template <class T, int N>
struct Packed {
  typename Word<sizeof(T) * N>::Type words;

  __device__ T operator[](int i) const {
    if constexpr (IS_SAME<T, bool>) return reinterpret<Loose<u8, N>>(words)[i] != 0;
    else return reinterpret<Loose<T, N>>(words)[i];
  }
};

template <int N, class T>
__device__ Packed<T, N> load(const T* address) {
  return *reinterpret_cast<const Packed<T, N>*>(address);
}

template <class T, int N>
__device__ void store(T* address, const Loose<T, N>& elements) {
  *reinterpret_cast<Packed<T, N>*>(address) = reinterpret<Packed<T, N>>(elements);
}

// How many of a lane's `Depth` loads, which are `Lanes` apart, come before the `rest` runs out.
template <int Lanes, int Depth, class Index>
__device__ int loads_below(Index rest) {
  return u32(min(rest, Index(Lanes * Depth)) + Lanes - 1) / Lanes;
}

template <class T, int N, class Index, class Step, class Element>
__device__ Loose<T, N> gather(Index start, Step step, Element element) {
  Loose<T, N> elements;
#pragma unroll
  for (int i = 0; i < N; ++i) elements.at[i] = element(start + i * step);
  return elements;
}

// N elements of the endless sequence that a seed stands for, from a multiple of N on. Each block of
// 128 random bits makes as many elements as it has room for, so the sequence does not depend on N.
template <class T, int N, class Make>
__device__ Loose<T, N> from_blocks(u64 seed, u64 start, Make make) {
  constexpr int PER_BLOCK = 16 / sizeof(T);
  Loose<T, N> elements;
#pragma unroll
  for (int i = 0; i < N; i += PER_BLOCK) {
    const Loose<T, PER_BLOCK> block = make(philox(seed, (start + i) / PER_BLOCK));
#pragma unroll
    for (int j = 0; j < PER_BLOCK; ++j) {
      if constexpr (N >= PER_BLOCK) elements.at[i + j] = block.at[j];
      else if (j < N || start % PER_BLOCK / N == j / N) elements.at[j % N] = block.at[j];
    }
  }
  return elements;
}

template <class T, int N>
__device__ Loose<T, N> random_bits(u64 seed, u64 start) {
  using Block = Loose<T, 16 / sizeof(T)>;
  return from_blocks<T, N>(seed, start, [](RandomBits bits) { return reinterpret<Block>(bits); });
}

// `__logf` and `rsqrt` to the bit, without their steps for subnormal numbers.
__device__ inline float log_of_normal(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x * 0x1.62e43p-1f;
}
__device__ inline float rsqrt_of_normal(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Minus the logarithm of a fraction that is neither 0 nor 1. Near 1 the quick logarithm has too
// few digits, and a series takes over.
__device__ inline float exponential_variate(u32 bits) {
  const float rest = ~bits * 0x1p-32f + 0x1p-33f;
  const float series = rest * (1 + rest * (0.5f + rest * (1 / 3.f + rest * 0.25f)));
  return rest < 1 / 32.f ? series : -log_of_normal(bits * 0x1p-32f + 0x1p-33f);
}

__device__ inline double exponential_variate(u64 bits) { return -log1p((bits >> 11) * -0x1p-53); }

// The tails come from small angles, which keep all their digits.
__device__ inline float cauchy_variate(u32 bits) {
  float sine, cosine;
  sincospif(i32(bits) * 0x1p-32f + 0x1p-33f, &sine, &cosine);
  return __fdividef(cosine, sine);
}
__device__ __noinline__ double cauchy_variate(u64 bits) {
  const double turn = i64(bits) * 0x1p-64 + 0x1p-65;
  return cospi(turn) / sinpi(turn);
}

__device__ __noinline__ bool lower_half_carries(u64 rest, u64 count, u64 seed, u64 position) {
  return __umul64hi(random_bits<u64, 1>(seed ^ 0x9e3779b97f4a7c15ull, position)[0], count) > ~rest;
}

// Scales a fraction of 128 bits, which leaves no bias that could be measured. Its lower half is
// drawn only where it could carry, which is once in 2^64 / highest.
__device__ inline u64 integer_variate(u64 bits, u64 highest, u64 seed, u64 position) {
  const u64 count = highest + 1, rest = bits * count;
  const u64 whole = count ? __umul64hi(bits, count) : bits;
  return whole + (rest > ~count && lower_half_carries(rest, count, seed, position));
}

// Box and Muller's transform.
template <class T, int N>
__device__ Loose<T, N> random_normal(u64 seed, u64 start) {
  return from_blocks<T, N>(seed, start, [](RandomBits bits) {
    Loose<T, 16 / sizeof(T)> block;
    if constexpr (IS_SAME<T, float>) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const float squared = 2 * exponential_variate(bits.at[i]);
        const float radius = squared * rsqrt_of_normal(squared);
        const float angle = i32(bits.at[i + 1]) * 0x1.921fb6p-30f;  // From -pi to pi.
        block.at[i] = radius * __sinf(angle);
        block.at[i + 1] = radius * __cosf(angle);
      }
    } else {
      const auto words = reinterpret<Loose<u64, 2>>(bits);
      const double radius = sqrt(-2 * log(words[0] * 0x1p-64 + 0x1p-65));
      block = {radius * sinpi(words[1] * 0x1p-63), radius * cospi(words[1] * 0x1p-63)};
    }
    return block;
  });
}

__device__ inline bool report(bool is_bad, i64 value, i64 limit, const Watch& watch, Fault fault) {
  if (is_bad) watch.fail(fault, value, limit);
  return is_bad;
}

}  // namespace primitives
