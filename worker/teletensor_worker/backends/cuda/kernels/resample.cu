// Each thread makes one element of (outer, count, inner) from a few of (outer, size, inner).
#include "common.cuh"

// Dividing is most of the work, so Index is 32 bits wide wherever that is enough.
template <class T, class W, class Index>
__global__ void resample(const T* x, const i64* places, const W* weights, T* out, Index total,
                         Index count, Index inner, i64 size, i64 taps) {
  const Index step = Index(gridDim.x) * blockDim.x;
  for (Index at = Index(blockIdx.x) * blockDim.x + threadIdx.x; at < total; at += step) {
    const Index line = at / inner, outer = line / count;
    const T* source = x + i64(outer) * size * inner + (at - line * inner);
    const i64 first = i64(line - outer * count) * taps;
    W sum = 0;
    for (i64 tap = first; tap < first + taps; tap++) {
      const i64 place = places[tap];
      const W weight = weights[tap];
      if (weight != 0 && u64(place) < u64(size)) sum += weight * W(source[place * inner]);
    }
    out[at] = T(sum);
  }
}
