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
