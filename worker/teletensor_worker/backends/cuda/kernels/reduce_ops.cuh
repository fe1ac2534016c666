// What each reduction computes. reduce.cu decides who reads what, and asks an op for:
//
//   State                     the summary of some of a group's elements
//   identity()                the summary of none, as a State or as something that converts to one
//   fold(that, tile)          takes in a few more elements, which are already in registers
//   merge(a, b)               joins two summaries
//   store(states, outputs)    writes the results of neighbouring groups
//
// An op's fields are run-time settings, laid out as in cuda/reduce.py. Whatever costs at most one
// instruction per element is a field, not a template parameter, so that there is less to compile.
#pragma once

#include "compensated.cuh"

constexpr int THREADS = 256;

// A state for each group of each thread. It is the thread's own until the lanes are merged.
template <class State, int Width>
__device__ auto& stash() {
  __shared__ State states[Width][THREADS];
  return states;
}

// Where the results of N neighbouring groups go. `at` is a multiple of N.
struct Outputs {
  void* first;
  void* second;
  i64 at;
};

template <class Out, class S, int N, class Result>
__device__ void put(void* out, i64 at, const S (&states)[N], Result result) {
  Vector<Out, N> vector;
#pragma unroll
  for (int i = 0; i < N; ++i) vector.at[i] = Out(result(states[i]));
  *reinterpret_cast<Vector<Out, N>*>(static_cast<Out*>(out) + at) = vector;
}

// The output's type is chosen at run time. It only has to be told from the others of its kind.
struct OutputType {
  i32 bytes;
  i32 is_bfloat;

  template <int N>
  __device__ void store(void* out, i64 at, const double (&values)[N]) const {
    auto same = [](double value) { return value; };
    if (bytes == 4) put<float>(out, at, values, same);
    else if (bytes == 8) put<double>(out, at, values, same);
    else if (is_bfloat) put<bf16>(out, at, values, same);
    else put<f16>(out, at, values, same);
  }

  __device__ void store(void* out, i64 at, float value) const {
    if (bytes == 4) static_cast<float*>(out)[at] = value;
    else if (is_bfloat) static_cast<bf16*>(out)[at] = bf16(value);
    else static_cast<f16*>(out)[at] = f16(value);
  }

  template <int N>
  __device__ void store(void* out, i64 at, const u64 (&values)[N]) const {
    auto same = [](u64 value) { return value; };
    if (bytes == 8) put<u64>(out, at, values, same);
    else if (bytes == 4) put<u32>(out, at, values, same);
    else if (bytes == 2) put<u16>(out, at, values, same);
    else put<u8>(out, at, values, same);
  }
};

// Sums and products are kept in a double or, for integer results, in a u64, which wraps as every
// narrower or signed type would.
template <class Wide>
struct Sum {
  double divisor;  // 1 for a sum and n for a mean
  OutputType type;

  using State = Wide;

  __device__ State identity() const { return 0; }

  template <class Tile>
  __device__ void fold(State& state, const Tile& tile) const {
    Wide sum = 0;
    tile.each([&](auto x, int) { sum += Wide(x); });
    state += sum;
  }

  __device__ State merge(State a, State b) const { return a + b; }

  template <int N>
  __device__ void store(State (&states)[N], Outputs out) const {
    constexpr bool is_float = Wide(0.5) != 0;
    if (is_float && divisor != 1) {
#pragma unroll
      for (int i = 0; i < N; ++i) states[i] /= divisor;
    }
    type.store(out.first, out.at, states);
  }
};

template <class Wide>
struct Product {
  OutputType type;

  using State = Wide;

  __device__ State identity() const { return 1; }

  template <class Tile>
  __device__ void fold(State& state, const Tile& tile) const {
    tile.each([&](auto x, int) { state *= Wide(x); });
  }

  __device__ State merge(State a, State b) const { return a * b; }

  template <int N>
  __device__ void store(const State (&states)[N], Outputs out) const {
    type.store(out.first, out.at, states);
  }
};

// For narrow floats and a narrow result. A tile that would leave a float's range is done again.
struct NarrowProduct : Product<double> {
  template <class Tile>
  __device__ void fold(State& state, const Tile& tile) const {
    CompensatedProduct product;
    tile.each([&](auto x, int) { product.multiply(x); });
    if (product.is_tame) state *= product.wide();
    else Product::fold(state, tile);
  }
};

// count_nonzero, any and all, over elements read as unsigned integers.
struct Count {
  u64 mask;    // The bits that make an element nonzero: all but a float's sign.
  i64 needed;  // The result is whether the count reaches this, or the count itself if negative.

  using State = i64;

  __device__ State identity() const { return 0; }

  template <class Tile>
  __device__ void fold(State& state, const Tile& tile) const {
    int count = 0;
    tile.each([&](auto x, int) { count += (x & decltype(x)(mask)) != 0; });
    state += count;
  }

  __device__ State merge(State a, State b) const { return a + b; }

  template <int N>
  __device__ void store(const State (&states)[N], Outputs out) const {
    if (needed < 0) put<i64>(out.first, out.at, states, [](i64 count) { return count; });
    else put<bool>(out.first, out.at, states, [&](i64 count) { return count >= needed; });
  }
};

// An order maps elements to keys, so that the extreme wanted is always the largest key.
// Integers are read as unsigned: flipping the top bit orders signed ones, and flipping every bit
// reverses the order.
template <class T, class K>
struct IntegerOrder {
  u64 flip;

  using Key = K;
  using Element = T;
  __device__ Key lowest() const { return 0; }
  __device__ Key key(T x) const { return Key(x) ^ Key(flip); }
  __device__ T element(Key key) const { return T(key ^ Key(flip)); }
  __device__ bool beats(Key a, Key b) const { return a > b; }
};

// NaN beats every number in both directions. NaNs tie, and so do the two zeros.
template <class T, class K>
struct FloatOrder {
  double sign;

  using Key = K;
  using Element = T;
  __device__ Key lowest() const { return __uint_as_float(0xff800000u); }
  __device__ Key key(T x) const { return Key(x) * Key(sign); }
  __device__ T element(Key key) const { return T(key * Key(sign)); }
  __device__ bool beats(Key a, Key b) const { return !(a <= b) & (b == b); }
};

// amin and amax.
template <class Order>
struct Extreme {
  Order order;

  using State = typename Order::Key;

  __device__ State identity() const { return order.lowest(); }

  template <class Tile>
  __device__ void fold(State& state, const Tile& tile) const {
    tile.each([&](auto x, int) { state = merge(state, order.key(x)); });
  }

  __device__ State merge(State a, State b) const { return order.beats(b, a) ? b : a; }

  template <int N>
  __device__ void store(const State (&states)[N], Outputs out) const {
    auto element = [&](State key) { return order.element(key); };
    put<typename Order::Element>(out.first, out.at, states, element);
  }
};

// The first extreme's index into the first output, and its value into the second if there is one.
template <class Order>
struct ArgExtreme {
  Order order;

  struct State {
    typename Order::Key key;
    i64 index;
  };

  __device__ State identity() const { return {order.lowest(), 0x7fffffffffffffffll}; }

  // Indices ascend within a tile, so only its winner needs a 64-bit index and the tie rule.
  template <class Tile>
  __device__ void fold(State& state, const Tile& tile) const {
    auto best = order.lowest();
    int best_slot = 0;
    tile.each([&](auto x, int slot) {
      auto key = order.key(x);
      bool wins = order.beats(key, best);
      best = wins ? key : best;
      best_slot = wins ? slot : best_slot;
    });
    state = merge(state, {best, tile.index(best_slot)});
  }

  __device__ State merge(State a, State b) const {
    bool wins = order.beats(b.key, a.key) | (!order.beats(a.key, b.key) & (b.index < a.index));
    return wins ? b : a;
  }

  template <int N>
  __device__ void store(const State (&states)[N], Outputs out) const {
    put<i64>(out.first, out.at, states, [](State state) { return state.index; });
    auto element = [&](State state) { return order.element(state.key); };
    if (out.second) put<typename Order::Element>(out.second, out.at, states, element);
  }
};

// The second pass of an op, whose elements are the states that the first pass left.
template <class Op>
struct Merging : Op {
  template <class Tile>
  __device__ void fold(typename Op::State& state, const Tile& tile) const {
    tile.each([&](auto part, int) { state = this->merge(state, part); });
  }
};
