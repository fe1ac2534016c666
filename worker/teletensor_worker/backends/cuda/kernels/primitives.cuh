// The steps that formulas are made of, under NumPy's names. Where CUDA's math library has a
// function of the same name and meaning, such as `exp`, nothing is needed here.
//
// The operands of a step have one type, which is never a 16-bit float. Each step rounds by itself,
// so a chain gives the same bits whether it runs as one kernel or as many.
#pragma once

#include "common.cuh"

namespace primitives {

template <class T> constexpr bool IS_FLOAT = false;
template <> constexpr bool IS_FLOAT<float> = true;
template <> constexpr bool IS_FLOAT<double> = true;

template <class T> constexpr bool IS_HALF = false;
template <> constexpr bool IS_HALF<f16> = true;
template <> constexpr bool IS_HALF<bf16> = true;

template <class T>
struct alignas(2 * sizeof(T)) Complex {
  T real, imag;
};
using c64 = Complex<float>;
using c128 = Complex<double>;

template <class T> constexpr bool IS_COMPLEX = false;
template <class T> constexpr bool IS_COMPLEX<Complex<T>> = true;

template <class A, class B> constexpr bool IS_SAME = false;
template <class T> constexpr bool IS_SAME<T, T> = true;

template <class To, class From>
__device__ To reinterpret(From x) {
  To y;
  memcpy(&y, &x, sizeof(To));
  return y;
}

template <class To, class From>
__device__ To cast(From x) {
  if constexpr (IS_COMPLEX<To>) {
    using Part = decltype(To::real);
    if constexpr (IS_COMPLEX<From>) return {Part(x.real), Part(x.imag)};
    else return {cast<Part>(x), 0};
  } else if constexpr (IS_COMPLEX<From>) {
    if constexpr (IS_SAME<To, bool>) return x.real != 0 || x.imag != 0;
    else return cast<To>(x.real);
  }
  else if constexpr (IS_HALF<From>) return cast<To>(float(x));
  else if constexpr (IS_HALF<To> && !IS_FLOAT<From>) return To(float(x));
  else if constexpr (IS_HALF<To> || IS_FLOAT<To> || !IS_FLOAT<From>) return To(x);
  else if constexpr (IS_SAME<To, bool>) return x != 0;
  // A float that does not fit wraps round as on a CPU, where a GPU would clamp it.
  else if constexpr (sizeof(To) < 4) return To(i32(x));
  else if constexpr (IS_SAME<To, i32>) return To(x);
  else return IS_SAME<To, u64> && x > 0 ? To(x) : To(i64(x));
}

template <class T> __device__ T where(bool condition, T a, T b) { return condition ? a : b; }

// Signed integers wrap round, which C++ promises only for unsigned ones.
template <class T>
__device__ auto wrapping(T x) {
  if constexpr (IS_FLOAT<T>) return x;
  else if constexpr (sizeof(T) == 8) return u64(x);
  else return u32(x);
}

template <class T> __device__ T add(T a, T b) { return T(wrapping(a) + wrapping(b)); }
template <class T> __device__ T subtract(T a, T b) { return T(wrapping(a) - wrapping(b)); }
template <class T> __device__ T multiply(T a, T b) { return T(wrapping(a) * wrapping(b)); }
// These never merge with an addition. If they did, `a * b - max(a * b)` could be far above 0.
__device__ inline float multiply(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double multiply(double a, double b) { return __dmul_rn(a, b); }
// Of floats only. The product is not rounded, so it cannot overflow by itself.
template <class T> __device__ T add_scaled(T x, T y, T alpha) { return fma(alpha, y, x); }
template <class T> __device__ T divide(T a, T b) { return a / b; }
// For a divisor far from both ends of the range: then floats need no slow path, and are 2 ulp off.
__device__ inline float moderate_quotient(float a, float b) { return __fdividef(a, b); }
__device__ inline double moderate_quotient(double a, double b) { return a / b; }
template <class T> __device__ T negative(T x) { return T(-wrapping(x)); }
template <class T> __device__ T square(T x) { return multiply(x, x); }
template <class T> __device__ T reciprocal(T x) { return 1 / x; }

template <class T>
__device__ T absolute(T x) {
  if constexpr (IS_FLOAT<T>) return fabs(x);
  else return x < T(0) ? negative(x) : x;
}

// Of integers only. A divisor of zero is reported elsewhere.
template <class T>
__device__ T floor_divide(T a, T b) {
  if (b == 0) return 0;
  if (b < T(0) && b == T(-1)) return negative(a);
  return a / b - (a % b != 0 && (a < T(0)) != (b < T(0)));
}

template <class T>
__device__ T remainder(T a, T b) {
  return subtract(a, multiply(floor_divide(a, b), b));
}

template <class T>
__device__ T gcd(T a, T b) {
  while (b != 0) {
    T rest = remainder(a, b);
    a = b, b = rest;
  }
  return absolute(a);
}

template <class T>
__device__ __noinline__ T any_power(T base, T exponent) {
  if constexpr (IS_FLOAT<T>) {
    return pow(base, exponent);
  } else {
    T result = 1;
    for (auto rest = wrapping(exponent); rest; rest >>= 1, base = square(base)) {
      if (rest & 1) result = multiply(result, base);
    }
    return result;
  }
}

// The exponent is mostly one small number for all elements, and `pow` takes 70 instructions.
template <class T>
__device__ T power(T base, T exponent) {
  if (exponent == 2) return square(base);
  if (exponent == 3) return multiply(square(base), base);
  return exponent == 1 ? base : any_power(base, exponent);
}

// A NaN wins.
template <class T> __device__ T maximum(T a, T b) { return a != a || a > b ? a : b; }
template <class T> __device__ T minimum(T a, T b) { return a != a || a < b ? a : b; }
#if __CUDA_ARCH__ >= 800
__device__ inline float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ inline float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#endif

template <class T>
__device__ T logaddexp(T a, T b) {
  // Two infinities of one sign have no difference.
  return maximum(a, b) + log1p(exp(a == b ? T(0) : -fabs(a - b)));
}

// CUDA's have a long way round for large angles. Written out at each use, that takes ten times as
// long to compile as the rest of a kernel.
template <class T> __device__ __noinline__ T sin(T x) { return ::sin(x); }
template <class T> __device__ __noinline__ T cos(T x) { return ::cos(x); }
template <class T> __device__ __noinline__ T tan(T x) { return ::tan(x); }

template <class T> __device__ T arcsin(T x) { return asin(x); }
template <class T> __device__ T arccos(T x) { return acos(x); }
template <class T> __device__ T arctan(T x) { return atan(x); }
template <class T> __device__ T arcsinh(T x) { return asinh(x); }
template <class T> __device__ T arccosh(T x) { return acosh(x); }
template <class T> __device__ T arctanh(T x) { return atanh(x); }
template <class T> __device__ T arctan2(T y, T x) { return atan2(y, x); }

template <class T> __device__ bool isnan(T x) { return x != x; }
template <class T> __device__ bool isfinite(T x) { return !IS_FLOAT<T> || x - x == 0; }
template <class T> __device__ bool isinf(T x) { return !isfinite(x) && !isnan(x); }
__device__ inline bool signbit(float x) { return reinterpret<i32>(x) < 0; }
__device__ inline bool signbit(double x) { return reinterpret<i64>(x) < 0; }

template <class T> __device__ T invert(T x) { return IS_SAME<T, bool> ? T(!x) : T(~wrapping(x)); }
template <class T> __device__ T bitwise_and(T a, T b) { return a & b; }
template <class T> __device__ T bitwise_or(T a, T b) { return a | b; }
template <class T> __device__ T bitwise_xor(T a, T b) { return a ^ b; }
template <class T> __device__ T left_shift(T x, T count) { return T(wrapping(x) << count); }
template <class T> __device__ T right_shift(T x, T count) { return x >> count; }

template <class T> __device__ bool logical_not(T x) { return x == 0; }
template <class T> __device__ bool logical_and(T a, T b) { return (a != 0) & (b != 0); }
template <class T> __device__ bool logical_or(T a, T b) { return (a != 0) | (b != 0); }
template <class T> __device__ bool logical_xor(T a, T b) { return (a != 0) != (b != 0); }

// No type holds both an i64 and a u64, so comparisons also take one of each.
template <class T> __device__ bool equal(T a, T b) { return a == b; }
template <class T> __device__ bool less(T a, T b) { return a < b; }
template <class T> __device__ bool less_equal(T a, T b) { return a <= b; }
__device__ inline bool equal(i64 a, u64 b) { return a >= 0 && u64(a) == b; }
__device__ inline bool equal(u64 a, i64 b) { return equal(b, a); }
__device__ inline bool less(i64 a, u64 b) { return a < 0 || u64(a) < b; }
__device__ inline bool less(u64 a, i64 b) { return b >= 0 && a < u64(b); }
template <class A, class B> __device__ bool less_equal(A a, B b) { return !less(b, a); }
template <class A, class B> __device__ bool not_equal(A a, B b) { return !equal(a, b); }
template <class A, class B> __device__ bool greater(A a, B b) { return less(b, a); }
template <class A, class B> __device__ bool greater_equal(A a, B b) { return less_equal(b, a); }

}  // namespace primitives
