// Division by a number that is fixed for a launch. A GPU has no integer divider: `/` takes about 20
// instructions at 32 bits and 70 at 64. Multiplying by a reciprocal that the host has prepared
// (`divisor.py`) takes three.
#pragma once

#include "common.cuh"

__device__ inline u32 high_product(i32 a, i32 b) { return __umulhi(a, b); }
__device__ inline u64 high_product(i64 a, i64 b) { return __umul64hi(a, b); }

// I is i32 or i64. Dividends must not be negative.
template <class I>
struct Divisor {
  I value, magic, shift;

  __device__ I quotient(I n) const { return (high_product(n, magic) + n) >> int(shift); }

  // Removes the lowest digit of a mixed-radix number and returns it.
  __device__ I take_digit(I& n) const {
    I rest = quotient(n), digit = n - rest * value;
    n = rest;
    return digit;
  }
};
