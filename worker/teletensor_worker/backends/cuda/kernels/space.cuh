// Walks through several strided operands in step. cuda/space.py merges and packs the axes.
#pragma once

#include "divisor.cuh"

template <class I, int OPERANDS>
struct Offsets {
  I at[OPERANDS];

  __device__ I operator[](int operand) const { return at[operand]; }
};

// I is i32 if every count and offset fits it. The fastest axis comes first.
template <class I, int RANK, int OPERANDS>
struct Space {
  using Integer = I;

  I count;
  struct {
    Divisor<I> size;
    I strides[OPERANDS];
  } axes[RANK];

  __device__ Offsets<I, OPERANDS> offsets(I item) const {
    Offsets<I, OPERANDS> found = {};
#pragma unroll
    for (int d = 0; d < RANK; ++d) {
      I digit = d + 1 < RANK ? axes[d].size.take_digit(item) : item;
#pragma unroll
      for (int j = 0; j < OPERANDS; ++j) found.at[j] += digit * axes[d].strides[j];
    }
    return found;
  }
};
