// Adds slices of a source to the slices of a target, its *slots*, that a vector of indices names.
//
// `link` lists the slices that go to each slot, and `add_lists` sums each list in registers. So
// every element is rounded and written once, with no atomics. A list is walked step by step, and
// must be short: what a crowded slot gets beyond that is first summed atomically, by `spill`.
//
// All scratch starts as zeros. The spaces count runs of N elements.
#include "indices.cuh"

constexpr u32 LONGEST_LIST = 32;
constexpr int STRETCH = 64;  // The links are padded to a multiple of this.

enum Operand { TARGET, SOURCE, SLICE, IN_SLICE, IN_FOLD, OPERANDS };

// A link is a slice's number plus one, or zero at the end of a list. That of a slice which is in no
// list, because its slot is crowded, is the complement of the slot's number.
struct Slot {
  u32 count;
  i32 first;
  u32 spill;  // Which of the crowded slots this is.
};

// Also reports a bad index.
template <class S, class X>
__global__ void __launch_bounds__(THREADS)
    link(Slot* slots, i32* links, u32* crowded, const typename X::Data data, const Watch watch,
         const S space, const X indices) {
  using Batch = Items<1, S, X>;
  for (i64 batch = blockIdx.x; batch < Batch::batches(space); batch += gridDim.x) {
    const Batch items(batch, space, indices, data, watch);
    const i32 slice = batch * THREADS + threadIdx.x, at = items.valid[0] ? items.indexed[0] : -1;
    // The lanes that name one slot count as one, lest they queue up at a crowded one.
    const u32 rivals = __match_any_sync(FULL_WARP, at);
    const u32 earlier = __popc(rivals & (1u << threadIdx.x % 32) - 1);
    if (at < 0) continue;
    const u32 before = earlier ? 0 : atomicAdd(&slots[at].count, __popc(rivals));
    const u32 rank = __shfl_sync(rivals, before, __ffs(rivals) - 1) + earlier;
    links[slice] = rank < LONGEST_LIST ? atomicExch(&slots[at].first, slice + 1) : ~at;
    if (rank == LONGEST_LIST) slots[at].spill = atomicAdd(crowded, 1);
  }
}

// A thread takes one run of STRETCH slices, and adds to memory only when their slot changes. A
// crowded slot has N rows of `width` sums, so that neighbouring threads add to neighbouring ones.
template <class T, class Sum, int N, class S>
__global__ void __launch_bounds__(THREADS)
    spill(Sum* spills, const Vector<T, N>* __restrict__ source, const Slot* __restrict__ slots,
          const i32* __restrict__ links, const u32* crowded, const S space, i64 width, i64 jump) {
  constexpr int BATCH = 4;
  if (!*crowded) return;
  for (i64 item = i64(blockIdx.x) * THREADS + threadIdx.x; item < space.count;
       item += i64(gridDim.x) * THREADS) {
    const auto at = space.offsets(item);
    Sum sums[N] = {};
    i32 held = 0;
    const auto turn_to = [&](i32 link) {
      if (held) {
        Sum* row = spills + slots[~held].spill * N * width + at[IN_SLICE];
#pragma unroll
        for (int j = 0; j < N; ++j) atomicAdd(row + j * width, sums[j]), sums[j] = 0;
      }
      held = link;
    };
#pragma unroll 1
    for (int done = 0; done < STRETCH; done += BATCH) {
      i32 own[BATCH];
      Vector<T, N> runs[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i) own[i] = links[at[SLICE] + done + i];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (own[i] < 0) runs[i] = source[at[SOURCE] + (done + i) * jump];
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (own[i] < 0 && own[i] != held) turn_to(own[i]);
#pragma unroll
        for (int j = 0; j < N; ++j) sums[j] += Sum(runs[i].at[j]);
      }
    }
    turn_to(0);
  }
}

// The space is that of cuda/folds.py, and its SLICE counts slots. Slices are `jump` apart.
template <class T, class Sum, int N, int DEPTH, class S, class I = typename S::Integer>
__global__ void __launch_bounds__(THREADS)
    add_lists(Vector<T, N>* target, const Vector<T, N>* __restrict__ source,
              const Slot* __restrict__ slots, const i32* __restrict__ links,
              const Sum* __restrict__ spills, const Watch watch, const S space,
              const Offsets<I, OPERANDS> step, I length, i64 width, i64 jump) {
  if (watch.tripped()) return;
  for (i64 item = i64(blockIdx.x) * THREADS + threadIdx.x; item < space.count;
       item += i64(gridDim.x) * THREADS) {
    const auto at = space.offsets(item);
    const Slot slot = slots[at[SLICE]];
    if (!slot.first) continue;
    const auto exists = [&](int i) { return at[IN_FOLD] + i * step[IN_FOLD] < length; };
    Vector<T, N> before[DEPTH] = {};
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      if (exists(i)) before[i] = target[at[TARGET] + i * step[TARGET]];
    }
    Sum sums[DEPTH * N];
#pragma unroll
    for (int k = 0; k < DEPTH * N; ++k) {
      const bool has_spill = slot.count > LONGEST_LIST && exists(k / N);
      const i64 place = at[IN_SLICE] + k / N * step[IN_SLICE];
      // Only a negative zero leaves the sign of any zero that is added to it.
      sums[k] = has_spill ? spills[(slot.spill * N + k % N) * width + place] : -Sum(0);
    }
#pragma unroll 1
    for (i32 link = slot.first; link;) {
      const I start = at[SOURCE] + I(link - 1) * I(jump);
      link = links[link - 1];
      Vector<T, N> runs[DEPTH] = {};
#pragma unroll
      for (int i = 0; i < DEPTH; ++i) {
        if (exists(i)) runs[i] = source[start + i * step[SOURCE]];
      }
#pragma unroll
      for (int k = 0; k < DEPTH * N; ++k) sums[k] += Sum(runs[k / N].at[k % N]);
    }
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      Vector<T, N> after;
#pragma unroll
      for (int j = 0; j < N; ++j) after.at[j] = T(Sum(before[i].at[j]) + sums[i * N + j]);
      if (exists(i)) target[at[TARGET] + i * step[TARGET]] = after;
    }
  }
}
