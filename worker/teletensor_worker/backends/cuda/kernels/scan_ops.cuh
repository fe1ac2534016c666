// What each scan computes. scan.cu gives a thread N neighbouring elements, and asks an op for:
//
//   Cell                            what an element is while it waits in shared memory
//   State                           a summary of neighbours, which is all that threads exchange
//   identity(), merge(a, b)         of summaries, the earlier first
//   total<N>(cells, stretch)        the summary of the thread's elements
//   run<N>(before, cells, stretch)  replaces them by their results
#pragma once

#include "compensated.cuh"

struct Stretch {
  i64 start;     // Where in its line a thread's first element is.
  bool is_tame;  // A note from `total` to `run`.
};

// Any op whose state is a number of type S.
template <class Self, class C, class S>
struct Plain {
  using Cell = C;
  using State = S;

  template <int N>
  __device__ static S total(const C* cells, Stretch&) {
    S state = Self::identity();
#pragma unroll 4
    for (int i = 0; i < N; ++i) state = Self::merge(state, S(cells[i]));
    return state;
  }

  template <int N>
  __device__ static void run(S state, C* cells, Stretch) {
#pragma unroll 4
    for (int i = 0; i < N; ++i) cells[i] = C(state = Self::merge(state, S(cells[i])));
  }
};

template <class C, class S>
struct Sum : Plain<Sum<C, S>, C, S> {
  __device__ static S identity() { return S(-0.0); }
  __device__ static S merge(S a, S b) { return a + b; }
};

template <class C, class S>
struct Product : Plain<Product<C, S>, C, S> {
  __device__ static S identity() { return 1; }
  __device__ static S merge(S a, S b) { return a * b; }
};

// Within a thread the product is a compensated float, unless it would leave that one's range.
struct FloatProduct : Product<float, double> {
  template <int N>
  __device__ static double total(const float* cells, Stretch& stretch) {
    CompensatedProduct product;
#pragma unroll 8
    for (int i = 0; i < N; ++i) product.multiply(cells[i]);
    stretch.is_tame = product.is_tame;
    return product.is_tame ? product.wide() : Product::total<N>(cells, stretch);
  }

  // What comes before may be far beyond a float's range, so its exponent is applied last.
  template <int N>
  __device__ static void run(double before, float* cells, Stretch stretch) {
    if (!stretch.is_tame) return Product::run<N>(before, cells, stretch);
    int exponent;
    const double fraction = frexp(before, &exponent);
    exponent = min(max(exponent, -252), 252);
    const float first = __int_as_float(127 + exponent / 2 << 23);
    const float second = __int_as_float(127 + exponent - exponent / 2 << 23);
    CompensatedProduct product = {float(fraction), float(fraction - float(fraction))};
#pragma unroll 8
    for (int i = 0; i < N; ++i) {
      product.multiply(cells[i]);
      cells[i] = product.rounded() * first * second;
    }
  }
};

// log(exp(a) + exp(b)).
template <class C>
__device__ C log_add(C a, C b) {
  if (a == b) return a + C(0.693147180559945309);  // Infinities too.
  return (a > b ? a : b) + log1p(exp(-fabs(a - b)));
}

// For doubles a call costs nothing beside the work, and a scan compiles in a quarter of the time.
__device__ __noinline__ double log_add(double a, double b) { return log_add<double>(a, b); }

// For logcumsumexp.
template <class C>
struct LogSum : Plain<LogSum<C>, C, C> {
  __device__ static C identity() { return __uint_as_float(0xff800000u); }
  __device__ static C merge(C a, C b) { return log_add(a, b); }
};

// The place of the extreme so far, for cummax and cummin. NaN wins, and among equals the latest.
// A cell holds an element, as a C, and then the bits of its result.
template <class C, class Place, bool LARGEST>
struct LatestExtreme {
  union Cell {
    C element;
    Place place;

    Cell() = default;
    template <class In>
    __device__ explicit Cell(In x) : element(x) {}
    __device__ explicit operator i64() const { return place; }
  };

  struct State {
    C element;
    Place after;  // One more than its place, or 0 for none.
  };

  __device__ static State identity() { return {}; }

  __device__ static State merge(State a, State b) {
    const C x = a.element, y = b.element;
    return b.after && (!a.after || y != y || (LARGEST ? y >= x : y <= x)) ? b : a;
  }

  template <int N>
  __device__ static State total(const Cell* cells, Stretch& stretch) {
    State state = {};
#pragma unroll 4
    for (int i = 0; i < N; ++i)
      state = merge(state, {cells[i].element, Place(stretch.start + i + 1)});
    return state;
  }

  template <int N>
  __device__ static void run(State state, Cell* cells, Stretch stretch) {
#pragma unroll 4
    for (int i = 0; i < N; ++i) {
      state = merge(state, {cells[i].element, Place(stretch.start + i + 1)});
      cells[i].place = state.after - 1;
    }
  }
};

// Most cards are slow at float64. So within a thread the sum is a float and, if COMPENSATED, what
// rounding has added to it. Stretches that a float cannot hold go by the plain sum.
// Unrolling the loops in full would only add to the time that compiling takes.
template <bool COMPENSATED>
struct FloatSum : Sum<float, double> {
  static constexpr float SAFE = 1e36f;  // Some dozens of these add up to less than a float's range.

  __device__ static void add(float& sum, float& excess, float x) {
    const float before = sum;
    sum += x;
    if (COMPENSATED) {  // Knuth's two-sum.
      const float taken = sum - before;
      excess -= (before - (sum - taken)) + (x - taken);
    }
  }

  template <int N>
  __device__ static double total(const float* cells, Stretch& stretch) {
    float sum = -0.0f, excess = 0, largest = 0;
#pragma unroll 16
    for (int i = 0; i < N; ++i)
      add(sum, excess, cells[i]), largest = fmaxf(largest, fabsf(cells[i]));
    stretch.is_tame = largest < SAFE;
    if (!stretch.is_tame) return Sum::total<N>(cells, stretch);
    return double(sum) - double(excess);
  }

  template <int N>
  __device__ static void run(double before, float* cells, Stretch stretch) {
    float sum = before;
    if (!(stretch.is_tame && fabsf(sum) < SAFE)) return Sum::run<N>(before, cells, stretch);
    float excess = COMPENSATED ? float(sum - before) : 0;
#pragma unroll 16
    for (int i = 0; i < N; ++i) {
      add(sum, excess, cells[i]);
      cells[i] = sum - excess;
    }
  }
};
