// index_select, gather and indexing by arrays. W is an element, or a run of them that moves as one.
#include "indices.cuh"

template <class W, int DEPTH, class S, class X>
__global__ void __launch_bounds__(THREADS)
    gather(W* __restrict__ out, const W* __restrict__ x, const typename X::Data data,
           const Watch watch, const S space, const X indices) {
  const bool may_write = !watch.tripped();  // It is needed last, so no load waits for it.
  using Batch = Items<DEPTH, S, X>;
  for (i64 batch = blockIdx.x; batch < Batch::batches(space); batch += gridDim.x) {
    const Batch items(batch, space, indices, data, watch);
    W picked[DEPTH] = {};
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      if (items.valid[i]) picked[i] = x[items.indexed[i]];
    }
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      if (items.exists[i] && may_write) out[items.plain[i]] = picked[i];
    }
  }
}

// A thread takes DEPTH elements that share their indices. The space is that of cuda/folds.py.
template <class W, int DEPTH, class S, class X, class I = typename S::Integer>
__global__ void __launch_bounds__(THREADS)
    gather_folded(W* __restrict__ out, const W* __restrict__ x, const typename X::Data data,
                  const Watch watch, const S space, const Offsets<I, 3 + X::COUNT> step, I length,
                  const X indices) {
  constexpr int IN_FOLD = 2 + X::COUNT;
  const bool may_write = !watch.tripped();
  for (i64 item = i64(blockIdx.x) * THREADS + threadIdx.x; item < space.count;
       item += i64(gridDim.x) * THREADS) {
    const auto at = space.offsets(item);
    const auto values = X::load(data, at);
    const auto exists = [&](int i) { return at[IN_FOLD] + i * step[IN_FOLD] < length; };
    I start = at[0];
    const bool valid = indices.locate(values, start);
    W picked[DEPTH] = {};
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      if (valid && exists(i)) picked[i] = x[start + i * step[0]];
    }
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      if (may_write && exists(i)) out[at[1] + i * step[1]] = picked[i];
    }
    if (!valid) indices.report(values, watch);
  }
}
