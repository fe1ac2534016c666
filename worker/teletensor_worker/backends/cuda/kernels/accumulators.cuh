// What a generated kernel's reductions keep. Each starts as the summary of no elements, and has:
//
//   fold(loads, sample)   takes in a tile, of which the first `loads` vectors count, if any
//   merge(other)          takes in another summary
//
// Most cards are slow at float64. So floats are summed as floats within a tile, and only the tile's
// sum is widened. The rare tile that overflows or underflows is done again in double precision.
#pragma once

#include "compensated.cuh"
#include "primitives.cuh"

namespace primitives {

// A tile's elements from one group.
template <class T, int Depth, int Run>
struct Sample {
  T at[Depth][Run];

  template <class Visit>
  __device__ void each(int loads, Visit visit) const {
#pragma unroll
    for (int u = 0; u < Depth; ++u) {
#pragma unroll
      for (int v = 0; v < Run; ++v) {
        if (u < loads) visit(at[u][v], u, v);
      }
    }
  }

  template <class Total, class Term>
  __device__ Total sum(int loads, Term term) const {
    Total total = 0;
    each(loads, [&](T x, int, int) { total += term(Total(x)); });
    return total;
  }
};

// Integers are kept in a u64, which wraps round as every narrower or signed type would.
template <class T> struct Widened { using Type = u64; };
template <> struct Widened<float> { using Type = double; };
template <> struct Widened<double> { using Type = double; };

// Whether a float sum of squares has neither overflowed nor lost its small terms.
__device__ inline bool is_moderate(float squares) { return squares > 1e-30f && squares < 1e37f; }

template <class T>
struct Sum {
  using Wide = typename Widened<T>::Type;
  Wide total = 0;

  template <class S>
  __device__ void fold(int loads, const S& sample) {
    auto same = [](auto x) { return x; };
    if constexpr (IS_SAME<T, bool>) {
      total += sample.template sum<u32>(loads, same);
    } else if constexpr (IS_SAME<T, float>) {
      const float sum = sample.template sum<float>(loads, same);
      if (isfinite(sum)) total += sum;
      else total += sample.template sum<double>(loads, same);
    } else {
      total += sample.template sum<Wide>(loads, same);
    }
  }
  __device__ void merge(const Sum& other) { total += other.total; }
  __device__ Wide value() const { return total; }
};

// For terms from 0 to 1, which can neither overflow nor cancel.
template <class T>
struct SumOfShares {
  T total = 0;

  template <class S>
  __device__ void fold(int loads, const S& sample) {
    total += sample.template sum<T>(loads, [](T x) { return x; });
  }
  __device__ void merge(const SumOfShares& other) { total += other.total; }
  __device__ T value() const { return total; }
};

template <class T>
struct SumOfSquares : Sum<double> {
  template <class S>
  __device__ void fold(int loads, const S& sample) {
    auto squared = [](auto x) { return x * x; };
    const T sum = sample.template sum<T>(loads, squared);
    if (IS_SAME<T, double> || !loads || is_moderate(sum)) total += sum;
    else total += sample.template sum<double>(loads, squared);
  }
};

template <class T>
struct Product {
  using Wide = typename Widened<T>::Type;
  Wide total = 1;

  template <class S>
  __device__ void fold(int loads, const S& sample) {
    if constexpr (IS_SAME<T, float>) {
      CompensatedProduct product;
      sample.each(loads, [&](T x, int, int) { product.multiply(x); });
      if (product.is_tame) return void(total *= product.wide());
    }
    sample.each(loads, [&](T x, int, int) { total *= Wide(x); });
  }
  __device__ void merge(const Product& other) { total *= other.total; }
  __device__ Wide value() const { return total; }
};

// Deviations are measured from the mean of a thread's first tile. So little cancels even if the
// mean is large or an element wild, and a constant group gives exactly zero.
template <class T>
struct Moments {
  double count = 0, sum = 0, squares = 0;
  T pivot = 0;

  template <class S>
  __device__ void fold(int loads, const S& sample) {
    if (loads == 0) return;
    const int size = loads * int(sizeof(sample.at[0]) / sizeof(T));
    auto gap = [&](auto x) { return x - pivot; };
    auto squared = [&](auto x) { return gap(x) * gap(x); };
    if (count == 0) {
      pivot = sample.at[0][0];
      const T mean = pivot + moderate_quotient(sample.template sum<T>(loads, gap), T(size));
      pivot = isfinite(mean) ? mean : pivot;
    }
    const T tile_squares = sample.template sum<T>(loads, squared);
    if (is_moderate(tile_squares)) {
      sum += sample.template sum<T>(loads, gap);
      squares += tile_squares;
    } else {
      sum += sample.template sum<double>(loads, gap);
      squares += sample.template sum<double>(loads, squared);
    }
    count += size;
  }

  __device__ void merge(const Moments& other) {
    if (count == 0) pivot = other.pivot;
    const double shift = other.count ? double(other.pivot) - double(pivot) : 0;
    const double shifted = other.sum + other.count * shift;
    squares += other.squares + shift * (other.sum + shifted);
    sum += shifted;
    count += other.count;
  }

  __device__ double origin() const { return pivot; }
  __device__ double first_moment() const { return sum; }
  __device__ double second_moment() const { return squares; }
};

template <class T, bool IsGreatest>
__device__ T worst() {
  if constexpr (IS_FLOAT<T>) {
    return reinterpret<float>(IsGreatest ? 0xff800000u : 0x7f800000u);
  } else {
    const T least = T(-1) < T(0) ? T(1ull << (8 * sizeof(T) - 1)) : T(0);
    return IsGreatest ? least : T(~least);
  }
}

// T has at least 32 bits.
template <class T, bool IsGreatest>
struct Extreme {
  T best = worst<T, IsGreatest>();

  template <class S>
  __device__ void fold(int loads, const S& sample) {
    sample.each(loads, [&](T x, int, int) { merge({x}); });
  }
  __device__ void merge(const Extreme& other) {
    best = IsGreatest ? maximum(best, other.best) : minimum(best, other.best);
  }
  __device__ T value() const { return best; }
};

// The first extreme, or the first NaN.
template <class T, class Index, bool IsGreatest>
struct ExtremeAt {
  T best = worst<T, IsGreatest>();
  Index where = worst<Index, false>();

  template <class S, class Indices>
  __device__ void fold(int loads, const S& sample, const Indices& indices) {
    sample.each(loads, [&](T x, int u, int v) { merge({x, indices.at[u][v]}); });
  }
  __device__ static bool beats(T a, T b) { return !(IsGreatest ? a <= b : a >= b) & (b == b); }
  __device__ void merge(const ExtremeAt& other) {
    const bool wins = beats(other.best, best) | (!beats(best, other.best) & (other.where < where));
    best = wins ? other.best : best;
    where = wins ? other.where : where;
  }
  __device__ T value() const { return best; }
  __device__ Index index() const { return where; }
};

template <class T> using Greatest = Extreme<T, true>;
template <class T> using Least = Extreme<T, false>;
template <class T, class Index> using GreatestAt = ExtremeAt<T, Index, true>;
template <class T, class Index> using LeastAt = ExtremeAt<T, Index, false>;

template <class State>
struct Words {
  u32 at[sizeof(State) / 4];
};

// The state whose `i`th word is `word(own word, i)`.
template <class State, class Word>
__device__ State by_words(const State& state, Word word) {
  auto words = reinterpret<Words<State>>(state);
#pragma unroll
  for (int i = 0; i < sizeof(State) / 4; ++i) words.at[i] = word(words.at[i], i);
  return reinterpret<State>(words);
}

// Leaves in the first of `Count` threads, which are `Across` apart in one warp, the merge of all.
template <int Count, int Across, class State>
__device__ void merge_in_warp(State& state) {
#pragma unroll
  for (int distance = Across; distance < Count * Across; distance *= 2) {
    auto shuffle = [&](u32 x, int) { return __shfl_xor_sync(FULL_WARP, x, distance); };
    state.merge(by_words(state, shuffle));
  }
}

// Merges the lanes of each group, for lane 0 or else `ForAll`. Every thread of the block must call.
template <int Threads, int Lanes, int Across, bool ForAll, class State>
__device__ void merge_lanes(State& state) {
  constexpr int IN_WARP = Lanes * Across < 32 ? Lanes : 32 / Across, WARPS = Lanes / IN_WARP;
  const int column = threadIdx.x % Across, rank = threadIdx.x / Across % IN_WARP;
  merge_in_warp<IN_WARP, Across>(state);
  if constexpr (WARPS > 1) {
    // Word by word, so that neighbouring threads use neighbouring banks.
    __shared__ u32 words[sizeof(State) / 4][Threads / 32][Across];
    const int warp = threadIdx.x / 32, first_warp = warp / WARPS * WARPS;
    if (rank == 0) by_words(state, [&](u32 x, int i) { return words[i][warp][column] = x; });
    __syncthreads();
    if (ForAll || warp == first_warp) {
      state = State();
#pragma unroll 1
      for (int other = 0; other < WARPS; other += IN_WARP) {
        auto read = [&](u32, int i) { return words[i][first_warp + other + rank][column]; };
        if (other + rank < WARPS) state.merge(by_words(state, read));
      }
      merge_in_warp<(WARPS < IN_WARP ? WARPS : IN_WARP), Across>(state);
    }
    __syncthreads();  // The next merge writes the same words.
  }
  if constexpr (ForAll && IN_WARP > 1) {
    const int first = threadIdx.x - rank * Across;
    state = by_words(state, [&](u32 x, int) { return __shfl_sync(FULL_WARP, x, first); });
  }
}

// The sum over a block's threads that have the same lane, for the first `Lanes` of them.
template <int Threads, int Lanes>
__device__ float sum_teams(float x) {
  __shared__ float sums[Threads];
#pragma unroll
  for (int distance = Lanes; distance < 32; distance *= 2) {
    x += __shfl_xor_sync(FULL_WARP, x, distance);
  }
  sums[threadIdx.x] = x;
  __syncthreads();
  constexpr int STEP = Lanes < 32 ? 32 : Lanes;
#pragma unroll
  for (int other = STEP; other < Threads; other += STEP) x += sums[threadIdx.x % STEP + other];
  __syncthreads();
  return x;
}

}  // namespace primitives
