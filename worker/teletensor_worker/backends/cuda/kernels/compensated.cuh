// Floats that carry their rounding errors, in place of doubles, at which most cards are slow.
#pragma once

#include "common.cuh"

struct CompensatedSum {
  float value, error;

  __device__ void add(float term) {  // Knuth's two-sum.
    const float before = value, taken = (value += term) - before;
    error += (before - (value - taken)) + (term - taken);
  }

  __device__ void add_product(float a, float b) {
    const float product = __fmul_rn(a, b);
    add(product);
    error += fmaf(a, b, -product);
  }

  // The rounded quotient, and then what it leaves over. Adding an error of 0 would lose a sign.
  __device__ CompensatedSum over(float divisor) const {
    const float quotient = rounded() / divisor;
    return {quotient, __fdividef(fmaf(-quotient, divisor, value) + error, divisor)};
  }

  __device__ float rounded() const { return fabsf(error) > 0 ? value + error : value; }
};

// It has a double's precision, nearly, for as long as it is tame.
struct CompensatedProduct {
  float value = 1, error = 0;
  bool is_tame = true;

  __device__ void multiply(float factor) {
    const float before = value, size = fabsf(value = __fmul_rn(before, factor));
    error = fmaf(error, factor, fmaf(before, factor, -value));
    is_tame &= (size < 0x1p100f) & ((size > 0x1p-80f) | (before == 0) | (factor == 0));
  }

  __device__ float rounded() const { return fabsf(error) > 0 ? value + error : value; }
  __device__ double wide() const { return fabsf(error) > 0 ? double(value) + error : value; }
};
