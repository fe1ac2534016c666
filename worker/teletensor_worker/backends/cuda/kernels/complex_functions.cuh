// Functions of complex numbers, in the precision of their parts. They have C's branch cuts, on
// which the sign of a zero picks the side, and the Array API standard's special values. Nothing
// overflows or underflows unless the result does. The inverse functions are by Kahan's formulas.
//
// Written out at each use, they would take several times as long to compile.
#pragma once

#include "complex.cuh"

namespace primitives {

// The overloads below would hide these.
using ::cosh, ::exp, ::exp2, ::log, ::log10, ::log2, ::rint, ::rsqrt, ::sinh, ::sqrt, ::tanh;

template <class T>
struct Limits {
  static constexpr bool IS_WIDE = sizeof(T) == 8;
  static constexpr T EPSILON = IS_WIDE ? 0x1p-52 : 0x1p-23;
  // Numbers beyond these are scaled before they are added, and `RAISE` has an exact root.
  static constexpr T LARGE = IS_WIDE ? 0x1p1021 : 0x1p125, SMALL = 1 / LARGE, RAISE = 0x1p64;
  // The greatest whole number whose exponential is finite, and that exponential.
  static constexpr T STEP = IS_WIDE ? 709 : 88;
  static constexpr T EXP_STEP = IS_WIDE ? 8.218407461554972e307 : 1.6516362549940018e38;
  static constexpr T SATURATED = IS_WIDE ? 22 : 11;  // From here on, tanh rounds to 1.
};

constexpr double LN_2 = 0.693147180559945309, HALF_PI = 1.57079632679489662;

template <class T> __device__ Complex<T> swapped(Complex<T> z) { return {z.imag, z.real}; }
template <class T> __device__ Complex<T> times_i(Complex<T> z) { return {-z.imag, z.real}; }
template <class T> __device__ Complex<T> over_i(Complex<T> z) { return {z.imag, -z.real}; }

template <class T>
__device__ Complex<T> scaled(Complex<T> z, T factor) {
  return {multiply(z.real, factor), multiply(z.imag, factor)};
}

// The greater magnitude of the two parts. It ignores a NaN.
template <class T> __device__ T extent(Complex<T> z) { return fmax(fabs(z.real), fabs(z.imag)); }

// A power of four that brings the parts away from both ends of the range.
template <class T>
__device__ T moderator(Complex<T> z) {
  if (extent(z) < Limits<T>::SMALL) return Limits<T>::RAISE;
  return extent(z) > Limits<T>::LARGE ? 0.25 : 1;
}

template <class T> __device__ Complex<T> rint(Complex<T> z) { return {rint(z.real), rint(z.imag)}; }

template <class T>
__device__ __noinline__ Complex<T> sqrt(Complex<T> z) {
  const auto [x, y] = z;
  if (isinf(y) || (x == 0 && y == 0)) return {fabs(y), y};
  const T factor = moderator(z);
  const T root = sqrt((fabs(x) * factor + absolute(scaled(z, factor))) / 2) / sqrt(factor);
  const T other = fabs(y) / (2 * root);
  return x < 0 ? Complex<T>{other, copysign(root, y)} : Complex<T>{root, copysign(other, y)};
}

template <class T> __device__ Complex<T> rsqrt(Complex<T> z) { return reciprocal(sqrt(z)); }

// `z * exp(x)`, for parts that are not zero.
template <class T>
__device__ Complex<T> times_exp(Complex<T> z, T x) {
  for (int i = 0; i < 2 && x > Limits<T>::STEP; ++i)
    z = scaled(z, Limits<T>::EXP_STEP), x -= Limits<T>::STEP;
  return scaled(z, exp(x));
}

template <class T>
__device__ __noinline__ Complex<T> exp(Complex<T> z) {
  const auto [x, y] = z;
  if (y == 0) return {exp(x), y};
  if (isinf(x) && !isfinite(y))
    return x < 0 ? Complex<T>{0, copysign(T(0), y)} : Complex<T>{x, y - y};
  return times_exp(Complex<T>{cos(y), sin(y)}, x);
}

template <class T>
__device__ __noinline__ Complex<T> exp2(Complex<T> z) {
  const T whole = rint(fmin(fmax(z.real, T(-2200)), T(2200)));
  if (z.imag == 0) return {exp2(z.real), z.imag};
  const Complex<T> rest = exp(scaled(Complex<T>{z.real - whole, z.imag}, T(LN_2)));
  return {ldexp(rest.real, int(whole)), ldexp(rest.imag, int(whole))};
}

// `z` times cosh(x) in its real part, and times sinh(x) in the other.
template <class T>
__device__ Complex<T> times_hyperbolic(Complex<T> z, T x) {
  if (!(fabs(x) > Limits<T>::STEP)) return {z.real * cosh(x), z.imag * sinh(x)};
  z = scaled(x < 0 ? conjugate(z) : z, Limits<T>::EXP_STEP / 2);
  return times_exp(z, fabs(x) - Limits<T>::STEP);
}

template <class T>
__device__ __noinline__ Complex<T> cosh(Complex<T> z) {
  const auto [x, y] = z;
  if (y == 0) return {cosh(x), copysign(T(1), x) * y};
  if (!isfinite(y) && x == 0) return {y - y, x};
  if (!isfinite(y) && isinf(x)) return {fabs(x), y - y};
  return times_hyperbolic(Complex<T>{cos(y), sin(y)}, x);
}

template <class T>
__device__ __noinline__ Complex<T> sinh(Complex<T> z) {
  const auto [x, y] = z;
  if (y == 0) return {sinh(x), y};
  if (!isfinite(y) && (x == 0 || isinf(x))) return {x, y - y};
  return swapped(times_hyperbolic(Complex<T>{sin(y), cos(y)}, x));
}

template <class T>
__device__ __noinline__ Complex<T> tanh(Complex<T> z) {
  const auto [x, y] = z;
  if (isinf(x)) return {copysign(T(1), x), copysign(T(0), y)};
  if (y == 0) return {tanh(x), y};
  if (!isfinite(y)) return {x == 0 ? x : y - y, y - y};
  const T slope = tan(y), secant_squared = 1 + slope * slope;
  if (fabs(x) > Limits<T>::SATURATED) {
    const T decay = exp(-fabs(x));
    return {copysign(T(1), x), 4 * slope / secant_squared * decay * decay};
  }
  const T sine = sinh(x), divisor = 1 + secant_squared * sine * sine;
  return {secant_squared * sqrt(1 + sine * sine) * sine / divisor, slope / divisor};
}

template <class T> __device__ Complex<T> cos(Complex<T> z) { return cosh(times_i(z)); }
template <class T> __device__ Complex<T> sin(Complex<T> z) { return over_i(sinh(times_i(z))); }
template <class T> __device__ Complex<T> tan(Complex<T> z) { return over_i(tanh(times_i(z))); }

template <class T>
__device__ T log_of_magnitude(Complex<T> z) {
  if (!(extent(z) > T(0.6) && extent(z) < T(1.5))) {
    const T factor = moderator(z);
    return log(absolute(scaled(z, factor))) - (factor < 1 ? -2 : factor > 1 ? 64 : 0) * T(LN_2);
  }
  // Near the unit circle the squares cancel against 1, and their rounding errors are what is left.
  const auto [a, b] = fabs(z.real) < fabs(z.imag) ? swapped(z) : z;
  const T first = square(a), second = square(b);
  return log1p(first - 1 + second + (fma(a, a, -first) + fma(b, b, -second))) / 2;
}

template <class T>
__device__ __noinline__ Complex<T> log(Complex<T> z) {
  return {log_of_magnitude(z), atan2(z.imag, z.real)};
}

template <class T> __device__ Complex<T> log2(Complex<T> z) { return scaled(log(z), T(1 / LN_2)); }

template <class T>
__device__ Complex<T> log10(Complex<T> z) {
  return scaled(log(z), T(0.434294481903251828));
}

template <class T>
__device__ Complex<T> whole_power(Complex<T> base, int exponent) {
  for (; exponent % 2 == 0; exponent /= 2) base = square(base);
  Complex<T> result = base;
  while (exponent /= 2) {
    base = square(base);
    if (exponent % 2) result = multiply(result, base);
  }
  return result;
}

// As in NumPy, small whole exponents multiply, so that `z ** 2` is `z * z`.
template <class T>
__device__ __noinline__ Complex<T> power(Complex<T> base, Complex<T> exponent) {
  const T n = exponent.real, zero = 0;
  if (n == 0 && exponent.imag == 0) return {1, 0};
  if (base.real == 0 && base.imag == 0)
    return n > 0 ? Complex<T>{} : Complex<T>{zero / zero, zero / zero};
  if (exponent.imag != 0 || n != rint(n) || fabs(n) >= 100)
    return exp(multiply(exponent, log(base)));
  const Complex<T> result = whole_power(base, int(fabs(n)));
  if (n > 0) return result;
  const bool is_in_range = isfinite(result) && extent(result) > Limits<T>::SMALL;
  return is_in_range ? reciprocal(result) : whole_power(reciprocal(base), int(-n));
}

// Whether the 1 in `1 - z * z` is lost.
template <class T>
__device__ bool is_far(Complex<T> z) {
  return extent(z) > 1 / Limits<T>::EPSILON;
}

// Whether the `z * z` is.
template <class T>
__device__ bool is_near_zero(Complex<T> z) {
  return fabs(z.real) < Limits<T>::EPSILON && fabs(z.imag) < Limits<T>::EPSILON;
}

// The real parts of arcsin and arccos, and the imaginary part of arcsin.
template <class T>
struct Arcs {
  T sine, cosine, height;
};

template <class T>
__device__ Arcs<T> arcs(Complex<T> z) {
  const auto [x, y] = z;
  if (is_near_zero(z) || (x == 0 && isnan(y))) return {x, T(HALF_PI) - x, y};
  if (is_far(z))
    return {atan2(x, fabs(y)), atan2(fabs(y), x), copysign(log_of_magnitude(z) + T(LN_2), y)};
  const Complex<T> below = sqrt(Complex<T>{1 - x, -y}), above = sqrt(Complex<T>{1 + x, y});
  return {atan2(x, below.real * above.real - below.imag * above.imag),
          2 * atan2(below.real, above.real),
          copysign(asinh(below.real * above.imag - below.imag * above.real), y)};
}

template <class T>
__device__ __noinline__ Complex<T> arcsin(Complex<T> z) {
  const Arcs<T> found = arcs(z);
  return {found.sine, found.height};
}

template <class T>
__device__ __noinline__ Complex<T> arccos(Complex<T> z) {
  const Arcs<T> found = arcs(z);
  return {found.cosine, -found.height};
}

template <class T>
__device__ Complex<T> arccosh(Complex<T> z) {
  const Complex<T> turned = arccos(z);
  return {fabs(turned.imag), copysign(turned.real, z.imag)};
}

template <class T>
__device__ __noinline__ Complex<T> arctanh(Complex<T> z) {
  const T x = fabs(z.real), y = z.imag;
  if (is_near_zero(z) || (x == 0 && isnan(y))) return z;
  Complex<T> result;
  if (is_far(z)) {
    const T half = absolute(scaled(z, T(0.5)));
    result = {isinf(z) ? 0 : x / 4 / half / half, isnan(z) && !isinf(y) ? x + y : T(HALF_PI)};
  } else if (x == 1 && fabs(y) < Limits<T>::EPSILON) {
    result = {(T(LN_2) - log(fabs(y))) / 2, y == 0 ? y : T(HALF_PI / 2)};
  } else {
    result = {log1p(4 * x / (square(1 - x) + y * y)) / 4,
              atan2(2 * y, (1 - x) * (1 + x) - y * y) / 2};
  }
  return {copysign(result.real, z.real), copysign(result.imag, y)};
}

template <class T>
__device__ Complex<T> arcsinh(Complex<T> z) {
  return swapped(arcsin(swapped(z)));
}

template <class T>
__device__ Complex<T> arctan(Complex<T> z) {
  return swapped(arctanh(swapped(z)));
}

}  // namespace primitives
