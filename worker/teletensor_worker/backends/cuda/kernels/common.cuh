// Types that every kernel shares. No CUDA header is included: compiles stay fast, and NVRTC is all
// that a worker needs.
#pragma once

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 FULL_WARP = 0xffffffffu;

// The 16-bit floats are for storage only: arithmetic converts them to float.
struct f16 {
  u16 bits;
  f16() = default;
  __device__ explicit f16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ explicit f16(double x) { asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(x)); }
  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct bf16 {
  u16 bits;
  bf16() = default;
  __device__ explicit bf16(float x) {
#if __CUDA_ARCH__ >= 800
    u32 pair;  // Converting two runs at a higher rate than converting one.
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(0.f), "f"(x));
    bits = pair;
#else
    u32 wide = __float_as_uint(x);  // Round to nearest, ties to even.
    bits = x != x ? 0x7fc0 : (wide + 0x7fffu + (wide >> 16 & 1)) >> 16;
#endif
  }
  __device__ explicit bf16(double x) : bf16(float(x)) {}
  __device__ operator float() const { return __uint_as_float(u32(bits) << 16); }
};

// N neighbouring elements that load or store as one instruction. The address must be aligned.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
  T at[N];
};
