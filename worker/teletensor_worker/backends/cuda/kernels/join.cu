// Copies up to N tensors into their places in one.
#include "primitives.cuh"
#include "space.cuh"

using namespace primitives;

constexpr int THREADS = 256;

template <class T, int N>
struct Each {
  T of[N];
};

// The operands of a part's space are the result, from its start, and the part. Each part has whole
// tiles of its own, and `ends` counts those up to and with it.
template <int N, int DEPTH, class To, class From, class S>
__global__ void __launch_bounds__(THREADS)
    join(To* out, const __grid_constant__ Each<const From*, N> parts,
         const __grid_constant__ Each<i64, N> starts, const __grid_constant__ Each<S, N> spaces,
         const __grid_constant__ Each<u32, N> ends) {
  using I = typename S::Integer;
  static_assert(N <= 128);
  for (u32 tile = blockIdx.x; tile < ends.of[N - 1]; tile += gridDim.x) {
    int part = 0;
#pragma unroll
    for (int step = 64; step; step /= 2) {
      if (part + step < N && ends.of[part + step - 1] <= tile) part += step;
    }
    const S space = spaces.of[part];
    const I first = I(tile - (part ? ends.of[part - 1] : 0)) * (DEPTH * THREADS) + threadIdx.x;
    From items[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
      items[i] = parts.of[part][space.offsets(min(first + i * THREADS, space.count - 1))[1]];
    To* start = out + starts.of[part];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      if (first + i * THREADS >= space.count) break;
      To& place = start[space.offsets(first + i * THREADS)[0]];
      if constexpr (IS_SAME<To, From>) place = items[i];
      else place = cast<To>(items[i]);
    }
  }
}
