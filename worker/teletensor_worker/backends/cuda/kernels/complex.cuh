// The arithmetic of complex numbers in generated kernels.
#pragma once

#include "primitives.cuh"

namespace primitives {

template <class T> __device__ T real(Complex<T> z) { return z.real; }
template <class T> __device__ T imag(Complex<T> z) { return z.imag; }
template <class T> __device__ Complex<T> joined(T real, T imag) { return {real, imag}; }

template <class T>
__device__ Complex<T> add(Complex<T> a, Complex<T> b) {
  return {a.real + b.real, a.imag + b.imag};
}

template <class T>
__device__ Complex<T> subtract(Complex<T> a, Complex<T> b) {
  return {a.real - b.real, a.imag - b.imag};
}

template <class T>
__device__ Complex<T> multiply(Complex<T> a, Complex<T> b) {
  return {multiply(a.real, b.real) - multiply(a.imag, b.imag),
          multiply(a.real, b.imag) + multiply(a.imag, b.real)};
}

// Smith's method, which squares nothing. Halving large operands keeps its sums in range.
template <class T>
__device__ Complex<T> divide(Complex<T> a, Complex<T> b) {
  if (b.real == 0 && b.imag == 0) return {a.real / fabs(b.real), a.imag / fabs(b.imag)};
  if (fabs(b.real) < fabs(b.imag)) a = {a.imag, -a.real}, b = {b.imag, -b.real};
  const T half = fmax(fabs(b.real), fmax(fabs(a.real), fabs(a.imag))) > T(1e38) ? 0.5 : 1;
  const T ratio = b.imag / b.real, divisor = half * b.real + half * b.imag * ratio;
  return {(half * a.real + half * a.imag * ratio) / divisor,
          (half * a.imag - half * a.real * ratio) / divisor};
}

template <class T> __device__ Complex<T> negative(Complex<T> z) { return {-z.real, -z.imag}; }
template <class T> __device__ Complex<T> conjugate(Complex<T> z) { return {z.real, -z.imag}; }
template <class T> __device__ Complex<T> square(Complex<T> z) { return multiply(z, z); }
template <class T> __device__ T absolute(Complex<T> z) { return hypot(z.real, z.imag); }

template <class T>
__device__ Complex<T> reciprocal(Complex<T> z) {
  return divide(Complex<T>{1, 0}, z);
}

template <class T>
__device__ bool equal(Complex<T> a, Complex<T> b) {
  return a.real == b.real && a.imag == b.imag;
}

template <class T> __device__ bool not_equal(Complex<T> a, Complex<T> b) { return !equal(a, b); }

template <class T> __device__ bool isnan(Complex<T> z) { return isnan(z.real) || isnan(z.imag); }
template <class T> __device__ bool isinf(Complex<T> z) { return isinf(z.real) || isinf(z.imag); }
template <class T> __device__ bool isfinite(Complex<T> z) { return !isnan(z) && !isinf(z); }

}  // namespace primitives
