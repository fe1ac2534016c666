// A stable sort of short slices. Each element has a thread, which counts those that go before it.
//
// `origins[slice][i]` is the index that goes with element i; if it is null, that is i itself.
#include "topk.cuh"

constexpr u32 THREADS = 256;

template <class Bits, class Index>
__global__ void __launch_bounds__(THREADS)
    sort_by_counting(Bits* data, LAYOUT layout, Order order, const Index* origins, Bits* values,
                     u64* indices, LAYOUT target) {
  __shared__ Key<Bits> keys[THREADS];
  const u32 length = layout.length, at_once = THREADS / length;
  const u32 team = threadIdx.x / length, at = threadIdx.x % length;
  for (u64 first = u64(blockIdx.x) * at_once; first < layout.slices;
       first += u64(gridDim.x) * at_once) {
    const u64 number = first + team;
    const bool exists = team < at_once && number < layout.slices;
    const Bits bits = exists ? layout.slice<Index>(data, number)[at] : 0;
    const Index origin = exists && origins ? origins[number * length + at] : at;
    const Key<Bits> key = order.key(bits);
    __syncthreads();
    keys[threadIdx.x] = key;
    __syncthreads();
    if (!exists) continue;
    u32 place = 0;
#pragma unroll 8
    for (u32 other = 0; other < length; ++other) {
      const Key<Bits> rival = keys[team * length + other];
      place += other < at ? rival <= key : rival < key;
    }
    Bits* value = &target.slice<Index>(values, number)[place];
    *value = bits;
    indices[value - values] = origin;
  }
}
