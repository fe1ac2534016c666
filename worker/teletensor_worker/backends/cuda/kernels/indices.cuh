// Tensors of indices, as gather.cu and scatter.cu read them. cuda/indices.py packs them.
//
// In the kernels' spaces, operand 0 is the tensor that is indexed, operand 1 the one that is not,
// and the indices follow. An index that is out of range is never used as an address.
#pragma once

#include "space.cuh"
#include "watch.cuh"

constexpr int THREADS = 256;

template <int COUNT>
struct Addresses {
  const void* of[COUNT];
};

// One dimension for each type.
template <class... Types>
struct Indices {
  static constexpr int COUNT = sizeof...(Types);
  using Data = Addresses<COUNT>;
  struct Values {
    i64 of[COUNT];
  };

  i64 from_end;  // Whether negative indices count from the end.
  struct {
    i64 size, stride;
  } dims[COUNT];

  __device__ static bool is_signed(int j) {
    const bool signs[] = {(Types(-1) < 0)...};
    return signs[j];
  }

  __device__ i64 from_front(const Values& values, int j) const {
    return values.of[j] + (is_signed(j) && from_end && values.of[j] < 0 ? dims[j].size : 0);
  }

  template <class O>
  __device__ static Values load(const Data& data, const O& offsets) {
    Values values;
    int j = 0;
    ((values.of[j] = static_cast<const Types*>(data.of[j])[offsets[2 + j]], ++j), ...);
    return values;
  }

  // Adds what they stand for to `offset`, and returns whether all are in range.
  template <class I>
  __device__ bool locate(const Values& values, I& offset) const {
    bool valid = true;
#pragma unroll
    for (int j = 0; j < COUNT; ++j) {
      const i64 index = from_front(values, j);
      valid &= u64(index) < u64(dims[j].size);
      offset += (valid ? I(index) : I(0)) * I(dims[j].stride);
    }
    return valid;
  }

  __device__ void report(const Values& values, const Watch& watch) const {
#pragma unroll
    for (int j = 0; j < COUNT; ++j) {
      const Fault fault = is_signed(j) ? Fault::BAD_INDEX : Fault::BAD_UNSIGNED_INDEX;
      if (u64(from_front(values, j)) >= dims[j].size) watch.fail(fault, values.of[j], dims[j].size);
    }
  }
};

// DEPTH items of one thread, a block's width apart. All of their indices are loaded before any is
// used, and likewise their elements, so that the two trips to memory are each made once.
template <int DEPTH, class S, class X>
struct Items {
  using I = typename S::Integer;

  I indexed[DEPTH], plain[DEPTH];  // Offsets in operands 0 and 1.
  bool exists[DEPTH], valid[DEPTH];

  __device__ Items(i64 batch, const S& space, const X& indices, const typename X::Data& data,
                   const Watch& watch) {
    const I first = I(batch) * (DEPTH * THREADS) + I(threadIdx.x);
    typename X::Values values[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      exists[i] = first + i * THREADS < space.count;
      auto offsets = space.offsets(exists[i] ? first + i * THREADS : 0);
      indexed[i] = offsets[0], plain[i] = offsets[1];
      values[i] = X::load(data, offsets);
    }
    bool all_valid = true;
    typename X::Values bad = {};
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      valid[i] = indices.locate(values[i], indexed[i]);
      if (!valid[i]) bad = values[i], all_valid = false;
      valid[i] &= exists[i];
    }
    if (!all_valid) indices.report(bad, watch);
  }

  __device__ static i64 batches(const S& space) {
    return (i64(space.count) + DEPTH * THREADS - 1) / (DEPTH * THREADS);
  }
};
