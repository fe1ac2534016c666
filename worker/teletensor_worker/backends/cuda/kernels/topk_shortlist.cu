// Selects and sorts at once, for a small k. One block does all that is left of a slice's work.
//
// The candidates are dealt out to at least 2k groups, and the groups' best are ranked by counting.
// Nothing worse than the k-th of those can win, which mostly leaves a shortlist of little over k,
// and never much over half. Once no group has two candidates, the ranking is the result.
// After pruning this is done twice: to the chunks, and then to the elements of the k best.
#include "topk.cuh"

constexpr int ITEMS = 8;
constexpr u32 MAX_GROUPS = 256;

extern __shared__ __align__(16) u8 workspace[];

// No two are equal. Fillers, which lose to all others, have the top bit of their index set.
template <class K>
struct alignas(8) Entry {
  u32 index;
  K key;

  __device__ static Entry filler(u32 position) { return {~position, ~K(0)}; }
  __device__ bool is_real() const { return i32(index) >= 0; }
  __device__ bool operator<(const Entry& other) const {
    if constexpr (sizeof(K) == 4)
      return (u64(key) << 32 | index) < (u64(other.key) << 32 | other.index);
    else
      return (key < other.key) | ((key == other.key) & (index < other.index));
  }
};

// The best keys that pruning found. Without pruning there are no chunks.
struct Chunks {
  u64 count, shift;
  i64 step, slice_step;
};

// A team of neighbouring lanes holds a group. `target` is the layout of `values` and `indices`.
template <class Bits>
__global__ void __launch_bounds__(1024)
    shortlist(Bits* data, LAYOUT layout, Order order, Bits* best_keys, Chunks chunks,
              u32 team_shift, Bits* values, u64* indices, LAYOUT target) {
  using E = Entry<Key<Bits>>;
  __shared__ E leaders[MAX_GROUPS], winners[MAX_GROUPS / 2];
  __shared__ u32 listed;
  E* const list = reinterpret_cast<E*>(workspace);
  const u32 k = target.length, team = 1u << team_shift, groups = blockDim.x >> team_shift;
  const u32 group = threadIdx.x >> team_shift, member = threadIdx.x & (team - 1);
  const u32 first = member * groups + group, shift = chunks.shift;

  for (u64 number = blockIdx.x; number < layout.slices; number += gridDim.x) {
    const auto slice = layout.slice<u32>(data, number);
#pragma unroll 1
    for (int on_chunks = chunks.count != 0; on_chunks >= 0; --on_chunks) {
      const bool in_chunks = chunks.count && !on_chunks;
      Slice<Bits, u32> source = slice;
      if (on_chunks)
        source = {best_keys + number * chunks.slice_step, chunks.step, u32(chunks.count)};
      u32 count = in_chunks ? k << shift : source.length;
      E own[ITEMS];
      Bits bits[ITEMS] = {};
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        const u32 position = first + i * blockDim.x;
        u32 index = position < count ? position : ~0u;
        if (in_chunks && position < count) {
          const u32 chunk = winners[position >> shift].index;
          index = (chunk << shift) + (position & ((1u << shift) - 1)) - slice.lead();
        }
        if (index < source.length) bits[i] = source[index];
        own[i].index = index;
      }
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        own[i].key = on_chunks ? bits[i] : order.key(bits[i]);
        if (own[i].index >= source.length) own[i] = E::filler(first + i * blockDim.x);
      }

      while (true) {
        E leader = own[0];
#pragma unroll
        for (int i = 1; i < ITEMS; ++i) leader = own[i] < leader ? own[i] : leader;
#pragma unroll 1
        for (u32 d = 1; d < team; d *= 2) {
          const E rival = {__shfl_xor_sync(FULL_WARP, leader.index, d),
                           __shfl_xor_sync(FULL_WARP, leader.key, d)};
          leader = rival < leader ? rival : leader;
        }
        if (member == 0) leaders[group] = leader;
        __syncthreads();
        u32 rank = 0;
#pragma unroll 4
        for (u32 other = member; other < groups; other += team) rank += leaders[other] < leader;
#pragma unroll 1
        for (u32 d = 1; d < team; d *= 2) rank += __shfl_xor_sync(FULL_WARP, rank, d);
        if (member == 0 && rank < k) winners[rank] = leader;
        if (threadIdx.x == 0) listed = 0;
        __syncthreads();
        if (count <= groups) break;

        const E last = winners[k - 1];
        u32 kept = 0;
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) kept |= u32(own[i].is_real() && !(last < own[i])) << i;
        u32 slot = kept ? atomicAdd(&listed, __popc(kept)) : 0;
#pragma unroll
        for (int i = 0; i < ITEMS; ++i)
          if (kept >> i & 1) list[slot++] = own[i];
        __syncthreads();
        count = listed;
#pragma unroll
        for (int i = 0; i < ITEMS; ++i) {
          const u32 position = first + i * blockDim.x;
          own[i] = position < count ? list[position] : E::filler(position);
        }
      }
    }
    if (threadIdx.x < k) {
      const u32 index = winners[threadIdx.x].index;
      Bits* value = &target.slice<u32>(values, number)[threadIdx.x];
      *value = slice[index];
      indices[value - values] = index;
    }
  }
}
