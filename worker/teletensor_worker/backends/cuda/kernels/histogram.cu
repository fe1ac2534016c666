// bincount and histc. A block counts the first bins in shared memory, and adds them to the totals
// when it has done all of its share. Any further bins are counted in the totals themselves.
#include "space.cuh"
#include "watch.cuh"

constexpr int THREADS = 512;
constexpr u64 TOP_BIT = 1ull << 63;
constexpr i64 NO_BIN = -1;

extern __shared__ __align__(16) u8 workspace[];

// Keys that rise with the numbers. NaNs lie beyond the infinities.
__device__ inline u64 key_of(double x) {
  const u64 bits = __double_as_longlong(x);
  return bits & TOP_BIT ? ~bits : bits | TOP_BIT;
}

__device__ inline double double_of(u64 key) {
  return __longlong_as_double(key & TOP_BIT ? key ^ TOP_BIT : ~key);
}

// The greatest key, and the complement of the least, so that both start as zeros.
struct Extremes {
  u64 greatest, not_least;

  __device__ void include(u64 least, u64 most) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      least = min(least, __shfl_xor_sync(FULL_WARP, least, distance));
      most = max(most, __shfl_xor_sync(FULL_WARP, most, distance));
    }
    if (threadIdx.x % 32) return;
    if (most > *const_cast<volatile u64*>(&greatest)) atomicMax(&greatest, most);
    if (~least > *const_cast<volatile u64*>(&not_least)) atomicMax(&not_least, ~least);
  }
};

// The most loads that a thread is to have in flight.
template <int N = 8>
struct Loads {
  static constexpr int MOST = N;
};

// The binners. Each has a `run` that calls `pass` with a function from an element to its bin, and
// with its `Loads`.

// For bincount. It finds the extremes as it goes, and leaves out what lies beyond the bins.
template <class T>
struct ByValue {
  template <class Pass>
  __device__ void run(T sample, i64 bins, Extremes* extremes, const Watch&, Pass pass) const {
    T least = sample, most = sample;
    pass([&](T x) {
      least = x < least ? x : least, most = x > most ? x : most;
      return u64(i64(x)) < u64(bins) ? i64(x) : NO_BIN;
    }, Loads<>());
    constexpr u64 FLIP = T(-1) < 0 ? TOP_BIT : 0;
    extremes->include(u64(i64(least)) ^ FLIP, u64(i64(most)) ^ FLIP);
  }
};

// For a histc that spans its data. W holds any element.
template <class T, class W>
struct Measure {
  template <class Pass>
  __device__ void run(T sample, i64, Extremes* extremes, const Watch&, Pass pass) const {
    W least = sample, most = sample;
    pass([&](T element) {
      const W x = element;
      least = x < least || x != x ? x : least, most = x > most || x != x ? x : most;
      return NO_BIN;
    }, Loads<>());
    extremes->include(key_of(least), key_of(most));
  }
};

// For histc, with the arithmetic of ops/histogram.py. Equal ends stand for the measured ones.
template <class T, bool NARROW>
struct ByRange {
  double low, high;

  template <class W, class Bin>
  __device__ static auto binning(W start, W stop, i64 bins) {
    const W shrink = isfinite((stop - start) * W(bins)) ? 1 : 0x1p-64f;
    const W count = bins * shrink, width = (stop - start) * shrink;
    const Bin last = bins - 1;
    return [=](T element) {
      const W x = element;
      const Bin bin = min(Bin((x - start) * count / width), last);
      return x >= start && x <= stop ? i64(bin) : NO_BIN;
    };
  }

  __device__ static double margin(double x) { return max(1.0, fabs(x) - nextafter(fabs(x), 0.0)); }

  template <class Pass>
  __device__ void run(T, i64 bins, Extremes* extremes, const Watch& watch, Pass pass) const {
    double start = low, stop = high;
    if (start == stop) {
      start = double_of(~extremes->not_least), stop = double_of(extremes->greatest);
      if (start != start || stop != stop) start = stop = start + stop;
    }
    if (!isfinite(stop - start)) {
      return watch.fail(Fault::BAD_RANGE, __double_as_longlong(start), __double_as_longlong(stop));
    }
    if (start == stop) start -= margin(start), stop += margin(stop);
    const double scaled = double(float(stop) - float(start)) * bins;
    if constexpr (!NARROW) {
      pass(binning<double, i64>(start, stop, bins), Loads<>());
    } else if (1e-30 < scaled && scaled < 1e38 && bins < 1 << 30) {
      pass(binning<float, i32>(start, stop, bins), Loads<>());
    } else {  // Rare, and divisions of doubles are slow to compile.
      pass(binning<double, i64>(start, stop, bins), Loads<1>());
    }
  }
};

struct Bins {
  i64 count;
  i64 local;   // So many are in shared memory,
  i64 copies;  // each so many times, for lanes whose sums would otherwise queue up.
  i64 before, after;  // The elements at the ends that make no whole vector.
};

// The operands of `space` are `x`, in vectors of N, and the weights, if there are any.
template <class T, int N, class Weight, class Local, class Total, class Binner, class S>
__global__ void __launch_bounds__(THREADS, 2)
    tally(Total* totals, Extremes* extremes, const T* __restrict__ x,
          const Weight* __restrict__ weights, const Watch watch, const S space, const Bins bins,
          const Binner binner) {
  constexpr bool WEIGHTED = Local(0.5) != 0;
  const u32 local_bins = bins.local, copies = WEIGHTED ? bins.copies : 1;
  Local* local = reinterpret_cast<Local*>(workspace);
#pragma unroll 1
  for (u32 at = threadIdx.x; at < local_bins * copies; at += THREADS) local[at] = 0;
  __syncthreads();

  auto add = [&](i64 bin, Local amount) {
    if (u64(bin) < local_bins)
      atomicAdd(local + u32(bin) * copies + (threadIdx.x & (copies - 1)), amount);
    else if (bin != NO_BIN)
      atomicAdd(totals + bin, Total(amount));
  };
  binner.run(x[0], bins.count, extremes, watch, [&](auto bin_of, auto loads) {
    constexpr int MOST = decltype(loads)::MOST, DEPTH = sizeof(T) * N == 16 && MOST > 4 ? 4 : MOST;
    const auto* vectors = reinterpret_cast<const Vector<T, N>*>(x + bins.before);
#pragma unroll 1
    for (i64 first = i64(blockIdx.x) * (DEPTH * THREADS) + threadIdx.x; first < space.count;
         first += i64(gridDim.x) * (DEPTH * THREADS)) {
      Vector<T, N> loaded[DEPTH];
      Local amounts[DEPTH];
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        const auto offsets = space.offsets(min(first + i * THREADS, i64(space.count) - 1));
        loaded[i] = vectors[offsets[0]];
        amounts[i] = WEIGHTED ? Local(weights[offsets[1]]) : Local(1);
      }
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        if (first + i * THREADS >= space.count) break;
#pragma unroll
        for (int j = 0; j < N; ++j) add(bin_of(loaded[i].at[j]), amounts[i]);
      }
    }
    if (N > 1 && blockIdx.x == 0 && threadIdx.x < bins.before + bins.after) {
      add(bin_of(x[threadIdx.x + (threadIdx.x < bins.before ? 0 : i64(space.count) * N)]), 1);
    }
  });

  __syncthreads();
#pragma unroll 1
  for (u32 bin = threadIdx.x; bin < local_bins; bin += THREADS) {
    Local sum = 0;
    for (u32 copy = 0; copy < copies; ++copy) sum += local[bin * copies + copy];
    if (sum != 0) atomicAdd(totals + bin, Total(sum));
  }
}
