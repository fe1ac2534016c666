// The best key of every chunk of 2^shift neighbours: the one pass over the whole input.
//
// Rank the chunks of a slice by their best key, and the earlier first among equals. An element
// outside the first k chunks loses to the best of each of them, so only those are read again.
// That holds whatever the data, so sorted or constant input costs no more than random input.
#include "topk.cuh"

template <class Bits, int N>
__device__ Key<Bits> best_key(const Run<Bits, N>& run, const Order& order) {
  Key<Bits> best = order.key(run[0]);
#pragma unroll
  for (int i = 1; i < N; ++i) best = min(best, order.key(run[i]));
  return best;
}

// For slices whose own elements are closest in memory. A warp takes a span of 2 KiB, N elements
// to a lane at a time, and a team of its lanes shares a chunk. Writes best[slice][chunk].
template <class Bits, class Index, int N>
__global__ void __launch_bounds__(256)
    prune_rows(Bits* data, LAYOUT layout, Order order, u32 shift, u64 chunks, u64 spans,
               Bits* best) {
  constexpr int LOADS = 64 / sizeof(Run<Bits, N>);  // Enough in flight to keep memory busy.
  u32 team = (1u << shift) / N;
  for (u64 item = grid_thread() / 32; item < layout.slices * spans; item += grid_threads() / 32) {
    u64 number = item / spans;
    auto slice = layout.slice<Index>(data, number);
    Index start = (Index(item - number * spans) * LOADS * 32 + lane()) * N;
    Run<Bits, N> runs[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      runs[i] = slice.template read<N>(start + i * 32 * N - slice.lead(), order.worst);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      Key<Bits> key = team_min(best_key(runs[i], order), team);
      Index chunk = (start + i * 32 * N) >> shift;
      if ((lane() & (team - 1)) == 0 && chunk < Index(chunks)) best[number * chunks + chunk] = key;
    }
  }
}

// For slices that lie side by side. A thread takes a chunk, and its neighbours take the same chunk
// of the next slices. Writes best[chunk][slice].
template <class Bits, class Index>
__global__ void __launch_bounds__(256)
    prune_columns(Bits* data, LAYOUT layout, Order order, u32 shift, u64 chunks, Bits* best) {
  for (u64 item = grid_thread(); item < layout.slices * chunks; item += grid_threads()) {
    auto slice = layout.slice<Index>(data, item % layout.slices);
    Index start = Index(item / layout.slices) << shift;
    Key<Bits> key = Bits(~0ull);
    for (Index i = start; i < start + (1u << shift); i += RUN) {
      // Past the end, the last element is read again: it belongs to this chunk.
      Bits bits[RUN];
#pragma unroll
      for (int j = 0; j < RUN; ++j) bits[j] = slice[min(i + j, slice.length - 1)];
#pragma unroll
      for (int j = 0; j < RUN; ++j) key = min(key, order.key(bits[j]));
    }
    best[item] = key;
  }
}
