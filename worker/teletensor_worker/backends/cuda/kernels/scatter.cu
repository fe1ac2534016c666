// Writes to the elements that indices name. cuda/scatter.py says which kernels run, and why.
#include "complex.cuh"
#include "indices.cuh"

using primitives::c128, primitives::c64;

// Reports a bad index before anything is written.
template <int DEPTH, class S, class X>
__global__ void __launch_bounds__(THREADS)
    check(const typename X::Data data, const Watch watch, const S space, const X indices) {
  using Batch = Items<DEPTH, S, X>;
  for (i64 batch = blockIdx.x; batch < Batch::batches(space); batch += gridDim.x) {
    Batch(batch, space, indices, data, watch);
  }
}

template <int BYTES>
struct WordFor {
  using Type = u32;
};

template <>
struct WordFor<8> {
  using Type = u64;
};

// For what has no atomic instruction. Narrow elements are swapped with the word that holds them.
template <class T, class Change>
__device__ void change_atomically(T* element, Change change) {
  using Word = typename WordFor<sizeof(T)>::Type;
  const int shift = 8 * (reinterpret_cast<u64>(element) % sizeof(Word));
  const Word mask = ~Word(0) >> 8 * (sizeof(Word) - sizeof(T)) << shift;
  Word* word = reinterpret_cast<Word*>(reinterpret_cast<u8*>(element) - shift / 8);
  for (Word seen = *word;;) {
    Word bits = seen >> shift;
    T value;
    memcpy(&value, &bits, sizeof(T));
    value = change(value);
    memcpy(&bits, &value, sizeof(T));
    const Word changed = seen & ~mask | bits << shift & mask;
    if (changed == seen) return;
    const Word before = atomicCAS(word, seen, changed);
    if (before == seen) return;
    seen = before;
  }
}

struct Replace {
  template <class W>
  __device__ static void write(W* target, const Vector<W, 1>& value) {
    *target = value.at[0];
  }
};

struct Add {
  template <class T, class V, int N>
  __device__ static void write(T* target, const Vector<V, N>& values) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
    if constexpr (N == 4) {  // Only float32 is added in runs.
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target),
                   "f"(float(values.at[0])), "f"(float(values.at[1])), "f"(float(values.at[2])),
                   "f"(float(values.at[3]))
                   : "memory");
      return;
    }
#endif
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (sizeof(T) >= 4) atomicAdd(target + i, T(values.at[i]));
      else change_atomically(target + i, [&](T old) { return T(old + values.at[i]); });
    }
  }
};

// For elements that are each named once.
struct AddAlone {
  template <class T, class V, int N>
  __device__ static void write(T* target, const Vector<V, N>& values) {
    auto run = *reinterpret_cast<Vector<T, N>*>(target);
#pragma unroll
    for (int i = 0; i < N; ++i) run.at[i] = T(run.at[i] + values.at[i]);
    *reinterpret_cast<Vector<T, N>*>(target) = run;
  }
};

struct Multiply {
  template <class T>
  __device__ static void write(T* target, const Vector<T, 1>& value) {
    change_atomically(target, [&](T old) { return T(old * value.at[0]); });
  }

  __device__ static void write(c64* target, const Vector<c64, 1>& value) {
    change_atomically(target, [&](c64 old) { return multiply(old, value.at[0]); });
  }

  // Before Hopper nothing swaps 16 bytes, so an element is changed under a lock.
  __device__ static void write(c128* target, const Vector<c128, 1>& value) {
    static u32 locks[1024];
    u32* lock = locks + reinterpret_cast<u64>(target) / sizeof(c128) % 1021;
    for (bool is_done = false; !is_done;) {
      if (atomicExch(lock, 1)) continue;
      __threadfence();
      volatile double* parts = &target->real;
      const c128 product = multiply(c128{parts[0], parts[1]}, value.at[0]);
      parts[0] = product.real, parts[1] = product.imag;
      __threadfence();
      atomicExch(lock, 0);
      is_done = true;
    }
  }
};

// Products of halves are gathered as floats. Their scratch starts as zeros, which stand for 1.
__device__ inline float toggle_one(float x) {
  return __uint_as_float(__float_as_uint(x) ^ 0x3f800000);
}

struct GatherProduct {
  template <class V>
  __device__ static void write(float* product, const Vector<V, 1>& value) {
    const float factor = value.at[0];
    change_atomically(product, [&](float old) { return toggle_one(toggle_one(old) * factor); });
  }
};

struct ApplyProduct {
  template <class T, int N>
  __device__ static void write(T* target, const Vector<float, N>& products) {
#pragma unroll
    for (int i = 0; i < N; ++i) target[i] = T(target[i] * toggle_one(products.at[i]));
  }
};

// NaN wins.
template <bool GREATEST>
struct Extreme {
  template <class T>
  __device__ static void write(T* target, const Vector<T, 1>& value) {
    const T own = value.at[0];
    change_atomically(target, [&](T old) {
      return own != own || (GREATEST ? own > old : own < old) ? own : old;
    });
  }
};

using Least = Extreme<false>;
using Greatest = Extreme<true>;

// Each item is N elements of `source`, or of `number` if that is null. Block b writes to replica
// b % replicas of the target. With `reports` false, a bad index only means "skip this one".
template <class Combine, class T, class V, int N, int DEPTH, class S, class X>
__global__ void __launch_bounds__(THREADS)
    scatter(T* target, const Vector<V, N>* __restrict__ source, const Vector<u64, 2> number,
            const typename X::Data data, const Watch watch, const S space, const X indices,
            bool reports, u32 replicas, i64 replica_stride) {
  if (watch.tripped()) return;
  using Batch = Items<DEPTH, S, X>;
  Watch reporter = watch;
  if (!reports) reporter.report = nullptr;
  Vector<V, N> constant;
  memcpy(&constant, &number, sizeof(constant));
  target += (blockIdx.x & (replicas - 1)) * replica_stride;
  for (i64 batch = blockIdx.x; batch < Batch::batches(space); batch += gridDim.x) {
    const Batch items(batch, space, indices, data, reporter);
    Vector<V, N> values[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) values[i] = source ? source[items.plain[i]] : constant;
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      if (items.valid[i]) Combine::write(target + i64(items.indexed[i]) * N, values[i]);
    }
  }
}

// Adds the replicas to the target. Operand 0 is the target, and 1 a replica.
template <class T, class Sum, class S>
__global__ void __launch_bounds__(THREADS)
    add_replicas(T* target, const Sum* __restrict__ sums, const Watch watch, const S space,
                 u32 replicas) {
  if (watch.tripped()) return;
  for (i64 item = i64(blockIdx.x) * THREADS + threadIdx.x; item < space.count;
       item += i64(gridDim.x) * THREADS) {
    auto offsets = space.offsets(item);
    Sum sum = 0;
#pragma unroll 8
    for (u32 i = 0; i < replicas; ++i) sum += sums[i * i64(space.count) + offsets[1]];
    if (sum != 0) target[offsets[0]] = T(Sum(target[offsets[0]]) + sum);
  }
}

// A hash table from each place that is written to the last item that writes it. An entry has the
// place, plus one, above the item's number. So the greater of two entries for a place is the later.
struct Claims {
  static constexpr int ITEM_BITS = 21;

  u64* entries;
  u32 bits;  // The logarithm of their number.

  __device__ u32 home(u64 key) const { return key * 0x9e3779b97f4a7c15ull >> (64 - bits); }
  __device__ u32 after(u32 at) const { return (at + 1) & ((1u << bits) - 1); }

  __device__ void make(u64 place, u32 item) const {
    const u64 key = place + 1, own = key << ITEM_BITS | item;
    for (u32 at = home(key);; at = after(at)) {
      u64 entry = atomicCAS(entries + at, 0ull, own);
      if (entry >> ITEM_BITS == key && entry < own) atomicMax(entries + at, own);
      if (entry == 0 || entry >> ITEM_BITS == key) return;
    }
  }

  __device__ u32 last_item(u64 place) const {
    for (u32 at = home(place + 1);; at = after(at)) {
      u64 entry = *const_cast<volatile u64*>(entries + at);
      if (entry >> ITEM_BITS == place + 1) return entry & ((1u << ITEM_BITS) - 1);
    }
  }
};

enum Phase { CLAIM = 1, RESOLVE = 2 };

// Finds which item is the last to write each place. `places[item]` becomes the offset that it
// writes, less `lowest`, or -1 if a later item writes there too. `lasts[item]` is that last item.
// `entries` starts as zeros. One block can do both phases in one launch.
template <class S, class X>
__global__ void __launch_bounds__(THREADS)
    find_last(u64* entries, i64* places, i32* lasts, const typename X::Data data, const Watch watch,
              const S space, const X indices, i64 lowest, u32 bits, u32 phases) {
  using Batch = Items<1, S, X>;
  const Claims claims = {entries, bits};
#pragma unroll 1
  for (u32 phase = CLAIM; phase <= RESOLVE; phase *= 2) {
    if (!(phases & phase)) continue;
    for (i64 batch = blockIdx.x; batch < Batch::batches(space); batch += gridDim.x) {
      const Batch items(batch, space, indices, data, watch);
      const i64 place = items.indexed[0] - lowest;
      const i32 item = batch * THREADS + threadIdx.x;
      if (phase == CLAIM) {
        if (items.valid[0]) claims.make(place, item);
      } else if (items.exists[0]) {
        lasts[item] = items.valid[0] ? claims.last_item(place) : -1;
        places[item] = lasts[item] == item ? place : -1;
      }
    }
    __syncthreads();
  }
}
