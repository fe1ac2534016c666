// Sums and moments of floats, as ops for reduce.cu.
//
// Most cards are slow at float64, so where the result is narrower, a thread works in floats that
// carry their rounding errors, and only its summary is a double. No intermediate may overflow or
// underflow: a tile that would is done again in a slower way.
#pragma once

#include "reduce_ops.cuh"

struct NarrowSum : Sum<double> {
  struct Running {
    float sum, excess;  // `excess` is what rounding has added to `sum`.
    double rest;

    __device__ operator double() const { return rest + (double(sum) - double(excess)); }
  };

  __device__ Running identity() const { return {}; }

  template <class Tile>
  __device__ void fold(Running& running, const Tile& tile) const {
    float sum = running.sum, excess = running.excess;
    tile.each([&](auto x, int) {  // Knuth's two-sum.
      const float before = sum, term = x, taken = (sum += term) - before;
      excess -= (before - (sum - taken)) + (term - taken);
    });
    if (isfinite(excess)) running.sum = sum, running.excess = excess;
    else Sum::fold(running.rest, tile);
  }
};

// Of doubles. What would overflow is kept scaled down.
struct WideSum {
  static constexpr double UP = 0x1p64, DOWN = 0x1p-64;

  double divisor;
  OutputType type;

  struct State {
    double sum, scaled;
  };

  __device__ State identity() const { return {}; }

  template <class Tile>
  __device__ void fold(State& state, const Tile& tile) const {
    double sum = 0;
    tile.each([&](double x, int) { sum += x; });
    if (isfinite(sum += state.sum)) state.sum = sum;
    else tile.each([&](double x, int) { state.scaled += x * DOWN; });
  }

  __device__ State merge(State a, State b) const {
    const double sum = a.sum + b.sum, scaled = a.scaled + b.scaled;
    return isfinite(sum) ? State{sum, scaled} : State{0, scaled + a.sum * DOWN + b.sum * DOWN};
  }

  template <int N>
  __device__ void store(const State (&states)[N], Outputs out) const {
    double totals[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const auto [sum, scaled] = states[i];
      const bool fits = isfinite(scaled * UP + sum);
      totals[i] = fits ? scaled * UP + sum : scaled + sum * DOWN;
      if (divisor != 1) totals[i] /= divisor;
      if (!fits) totals[i] *= UP;
    }
    type.store(out.first, out.at, totals);
  }
};

// Right to the last bit or two. A count needs none of the special cases of a division, each of
// which adds to the time that compiling takes.
__device__ inline double reciprocal_of_count(double count) {
  double guess;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(guess) : "d"(count));
  guess = fma(guess, fma(-count, guess, 1.0), guess);
  return fma(guess, fma(-count, guess, 1.0), guess);
}

// var and std into the first output, and the mean into the second if there is one. For elements
// whose squares a double holds.
struct Moments {
  double divisor;  // max(0, n - correction)
  OutputType type;
  i64 root;

  struct State {
    double count, mean, squares;  // `squares` sums the squared deviations from `mean`.
  };

  __device__ State identity() const { return {0, 0, 0}; }

  // Welford's update, a tile at a time: three operations an element and one division a tile.
  // Deviations are taken from the mean so far, or at first from one of the elements. Either way
  // the subtraction below cancels no more than the tile's length in relative terms, whatever the
  // data, and a constant group gives exactly zero.
  template <class Tile>
  __device__ static void fold(State& state, const Tile& tile) {
    double pivot = state.count ? state.mean : double(tile.front());
    double sum = 0, squares = 0;
    tile.each([&](auto x, int) {
      double deviation = double(x) - pivot;
      sum += deviation;
      squares += deviation * deviation;
    });
    take_in(state, tile.size(), pivot, sum, squares);
  }

  // `sum` and `squares` are of deviations from `pivot`, which is the mean so far if there is one.
  __device__ static void take_in(State& state, double count, double pivot, double sum,
                                 double squares) {
    count += state.count;
    double shift = sum * reciprocal_of_count(count);
    state = {count, pivot + shift, state.squares + (squares - sum * shift)};
  }

  // Chan's merge.
  __device__ static State merge(State a, State b) {
    if (b.count == 0) return a;
    if (a.count == 0) return b;
    double count = a.count + b.count;
    double gap = b.mean - a.mean;
    double shift = gap * (b.count * reciprocal_of_count(count));
    return {count, a.mean + shift, a.squares + b.squares + gap * shift * a.count};
  }

  __device__ double spread(State state) const {
    return spread_of(state.squares < 0 ? 0 : state.squares, divisor, root);
  }

  __device__ __noinline__ static double spread_of(double squares, double divisor, bool root) {
    return root ? sqrt(squares / divisor) : squares / divisor;
  }

  template <int N>
  __device__ void store(const State (&states)[N], Outputs out) const {
    store_as(*this, states, out);
  }

  template <class Op, int N>
  __device__ void store_as(const Op& op, const State (&states)[N], Outputs out) const {
    double spreads[N], means[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      spreads[i] = op.spread(states[i]);
      means[i] = states[i].count ? states[i].mean : spreads[i];  // NaN for an empty group.
    }
    type.store(out.first, out.at, spreads);
    if (out.second) type.store(out.second, out.at, means);
  }
};

// A stretch of elements is summed in floats, from a pivot near the mean, and then carried.
struct NarrowMoments : Moments {
  static constexpr int STRETCH = 128;

  struct Running {
    State* carried;  // In shared memory, which leaves the registers to the stretch.
    int count;
    float pivot, sum, squares, excess;

    __device__ operator State() const {
      State stretch = {};
      if (count) take_in(stretch, count, pivot, sum, double(squares) - double(excess));
      return carried ? merge(*carried, stretch) : stretch;
    }
  };

  __device__ Running identity() const { return {}; }

  template <class Tile>
  __device__ void fold(Running& running, const Tile& tile) const {
    State& carried = stash<State, Tile::WIDTH>()[tile.column][threadIdx.x];
    if (tile.seen == 0) {
      float front = tile.front(), sum = 0;
      tile.each([&](auto x, int) { sum += float(x) - front; });
      running.pivot = front + __fdividef(sum, tile.size());
      carried = {};
    }
    running.carried = &carried;
    float sum = 0, squares = running.squares, excess = running.excess, largest = 0;
    tile.each([&](auto x, int) {  // Kahan's sum.
      const float deviation = float(x) - running.pivot, before = squares;
      const float term = fmaf(deviation, deviation, -excess);
      squares += term, excess = (squares - before) - term;
      sum += deviation, largest = fmaxf(largest, fabsf(deviation));
    });
    const bool is_tame = squares < 1e37f && (largest > 1e-12f || largest == 0);
    if (is_tame) {
      running.count += tile.size(), running.sum += sum;
      running.squares = squares, running.excess = excess;
      if (running.count < STRETCH) return;
    }
    State state = summary(running);
    if (!is_tame) {
      float elements[Tile::MOST];
      tile.each([&](auto x, int slot) { elements[slot] = float(x); });
      state = fold_in_doubles(state, elements, tile.size());
    }
    carried = state, running = {&carried, 0, float(state.mean)};
  }

  __device__ __noinline__ static State summary(Running running) { return running; }

  __device__ __noinline__ static State fold_in_doubles(State state, const float* elements,
                                                       int count) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) state = merge(state, {1, elements[i], 0 * elements[i]});
    return state;
  }
};

// Of doubles. Where `squares` would leave their range, it holds minus the standard deviation.
struct WideMoments : Moments {
  __device__ static bool is_tame(double squares) { return squares > 1e-280 && squares < 1e300; }

  __device__ static double deviation(State state) {
    return state.squares < 0 ? -state.squares : spread_of(state.squares, state.count, true);
  }

  __device__ __noinline__ static double length(double a, double b) { return hypot(a, b); }

  __device__ __noinline__ static State merge_scaled(State a, State b) {
    if (a.count == 0) return b;
    const double count = a.count + b.count, each = reciprocal_of_count(count);
    const double of_a = a.count * each, of_b = b.count * each;
    const double gap = b.mean - a.mean, weight = sqrt(of_a * of_b);
    const bool is_near = isfinite(gap);
    const double mean = is_near ? a.mean + gap * of_b : a.mean * of_a + b.mean * of_b;
    const double between = is_near ? gap * weight : b.mean * weight - a.mean * weight;
    const double within = length(deviation(a) * sqrt(of_a), deviation(b) * sqrt(of_b));
    return {count, mean, -length(within, between)};
  }

  __device__ __noinline__ static State fold_scaled(State state, const double* elements, int count) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) state = merge_scaled(state, {1, elements[i], 0});
    return state;
  }

  template <class Tile>
  __device__ void fold(State& state, const Tile& tile) const {
    State next = state;
    Moments::fold(next, tile);
    bool stands = is_tame(next.squares);
    if (next.squares == 0) {
      stands = !state.count || state.mean == next.mean;
      tile.each([&](double x, int) { stands &= x == next.mean; });
    }
    if (stands && !(state.squares < 0)) {
      state = next;
      return;
    }
    double elements[Tile::MOST];
    tile.each([&](double x, int slot) { elements[slot] = x; });
    state = fold_scaled(state, elements, tile.size());
  }

  __device__ State merge(State a, State b) const {
    const State both = Moments::merge(a, b);
    const bool stands = is_tame(both.squares) || (both.squares == 0 && a.mean == b.mean);
    if (a.count == 0 || b.count == 0 || (stands && !(a.squares < 0 || b.squares < 0))) return both;
    return merge_scaled(a, b);
  }

  __device__ double spread(State state) const {
    if (!isfinite(state.mean)) return state.mean - state.mean;
    if (!(state.squares < 0)) return Moments::spread(state);
    const double scaled = -state.squares * spread_of(state.count, divisor, true);
    return root ? scaled : scaled * scaled;
  }

  template <int N>
  __device__ void store(const State (&states)[N], Outputs out) const {
    store_as(*this, states, out);
  }
};
