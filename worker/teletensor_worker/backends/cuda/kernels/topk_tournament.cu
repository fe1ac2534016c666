// Selects and sorts at once, for slices so short that a few lanes hold one in their registers.
//
// Each lane of a team sorts its own ITEMS neighbours. Then, k times over, the best of the lanes'
// heads is taken, from the first lane that has it. Only keys are sorted, which is several times
// cheaper than moving indices with them; a winner's index is found afterwards from its key.
#include "topk.cuh"

constexpr int ITEMS = 16;
constexpr int THREADS = 128;

// Batcher's odd-even merge sort. It unrolls to 63 pairs of a minimum and a maximum.
template <class K>
__device__ void sort_registers(K (&keys)[ITEMS]) {
#pragma unroll
  for (int level = 0; 1 << level < ITEMS; ++level) {
#pragma unroll
    for (int step = 0; 1 << step < ITEMS; ++step) {
#pragma unroll
      for (int i = 0; i < ITEMS; ++i) {
        int distance = 1 << level >> step, j = i + distance;
        bool is_lower = (i & distance) == (step == 0 ? 0 : distance);
        if (distance > 0 && is_lower && i >> (level + 1) == j >> (level + 1)) {
          K low = min(keys[i], keys[j]);
          keys[j] = max(keys[i], keys[j]);
          keys[i] = low;
        }
      }
    }
  }
}

// `origins[slice][i]` is the index to report for element i; if it is null, that is i itself.
template <class Bits, class Index>
__global__ void __launch_bounds__(THREADS)
    tournament(Bits* data, LAYOUT layout, Order order, const Index* origins, u32 team_shift,
               Bits* values, u64* indices, LAYOUT target) {
  // Registers cannot be indexed by a variable, so each lane's queue is a column of this.
  __shared__ Key<Bits> queues[ITEMS][THREADS];
  u32 k = target.length, team = 1u << team_shift, member = lane() & (team - 1);
  u32 team_mask = FULL_WARP >> (32 - team) << (lane() - member);
  u64 lanes = layout.slices << team_shift;
  for (u64 item = grid_thread(); item - lane() < lanes; item += grid_threads()) {
    u64 number = min(item, lanes - 1) >> team_shift;  // Spare teams must join in the shuffles.
    auto slice = layout.slice<u32>(data, number);
    Run<Bits, ITEMS> run = slice.template read<ITEMS>(member * ITEMS, order.worst);
    Key<Bits> keys[ITEMS], sorted[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) sorted[i] = keys[i] = order.key(run[i]);
    sort_registers(sorted);
#pragma unroll
    for (int i = 1; i < ITEMS; ++i) queues[i][threadIdx.x] = sorted[i];

    auto result = target.slice<u32>(values, number);
    Key<Bits> head = sorted[0];
    u32 taken = 0, repeats = 0;  // Keys taken from this lane: all, and those equal to its head.
    for (u32 done = 0; done < k; done += team) {
      // Each member remembers one round, so that the team writes its results side by side.
      Key<Bits> won_key = 0;
      u32 won_lane = 0, won_repeats = 0, rounds = min(team, k - done);
      for (u32 round = 0; round < rounds; ++round) {
        Key<Bits> best = team_min(head, team);
        u32 winner = __ffs(__ballot_sync(FULL_WARP, head == best && taken < ITEMS) & team_mask) - 1;
        u32 winner_repeats = __shfl_sync(FULL_WARP, repeats, winner);
        if (member == round) won_key = best, won_lane = winner, won_repeats = winner_repeats;
        if (lane() == winner) {
          head = ++taken < ITEMS ? queues[taken][threadIdx.x] : ~Key<Bits>(0);
          repeats = head == best ? repeats + 1 : 0;
        }
      }
      u32 matches = 0;
#pragma unroll
      for (int i = 0; i < ITEMS; ++i)
        if (__shfl_sync(FULL_WARP, keys[i], won_lane) == won_key) matches |= 1u << i;
#pragma unroll 1
      for (; won_repeats; --won_repeats) matches &= matches - 1;
      if (member < rounds && item < lanes) {
        u32 i = (won_lane & (team - 1)) * ITEMS + __ffs(matches) - 1;
        Bits* value = &result[done + member];
        *value = slice[i];
        indices[value - values] = origins ? origins[number * slice.length + i] : i;
      }
    }
  }
}
