// Radix selection: finds the k best of each slice and writes them in the order of their indices.
//
// Histograms of one digit after another narrow down the bucket of keys that holds the k-th best.
// The winners are everything below that bucket, and as many of its first members as make up k.
// Keeping the order of the indices is what gives ties to the lowest, here and in later steps.
#include "topk.cuh"

constexpr int BINS_PER_THREAD = 8;

// A histogram while the bucket is sought, then a list of one tile's winners.
extern __shared__ __align__(16) u32 workspace[];

// The keys low to low + 2^bits - 1. Of the elements that have them, the first `wanted` win.
template <class Bits, class Index>
struct Bucket {
  Index wanted;
  Key<Bits> low = 0;
  u32 bits = 8 * sizeof(Bits);
  bool settled = false;  // Its members are all equal, or all wanted.

  __device__ bool holds(Key<Bits> key) const {
    Key<Bits> width = bits ? ~Key<Bits>(0) >> (8 * sizeof(key) - bits) : 0;
    return key - low <= width;
  }
  __device__ u32 bits_below_digit(u32 digit_bits) const { return bits - min(bits, digit_bits); }

  // Shrinks to the bin that holds the last winner. The whole block must call this.
  template <class Count>
  __device__ void narrow(const Count* histogram, u32 digit_bits) {
    __shared__ Index found_bin, found_before, found_count;
    u32 first = threadIdx.x * BINS_PER_THREAD;
    Run<Count, BINS_PER_THREAD> counts = {};
    if (first < 1u << digit_bits)
      counts = reinterpret_cast<const Run<Count, BINS_PER_THREAD>*>(histogram)[threadIdx.x];
    Index sum = 0;
#pragma unroll
    for (int i = 0; i < BINS_PER_THREAD; ++i) sum += counts[i];
    Index before = block_sums(sum).before;
    if (before < wanted && wanted <= before + sum) {
      u32 bin = first;
      while (before + histogram[bin] < wanted) before += histogram[bin++];
      found_bin = bin, found_before = before, found_count = histogram[bin];
    }
    __syncthreads();
    bits = bits_below_digit(digit_bits);
    low += Key<Bits>(found_bin) << bits;
    wanted -= found_before;
    settled = bits == 0 || wanted == found_count;
  }
};

// What a selection looks at: every slice whole, or the k chunks of it that pruning has left.
struct Selection {
  u64 k;
  u64 positions;  // Candidates in each slice, with the padding that aligns them.
  u32 chunk_shift, digit_bits;
  u64 parts, part_length;  // How blocks share a slice, where they do.
};

// The candidates of one slice, numbered by position in the order of their indices.
template <class Bits, class Index>
struct Candidates {
  Slice<Bits, Index> slice;
  const Index* chunks;  // Ascending, or null for the whole slice.
  u32 shift;
  Index positions;

  __device__ Candidates(Bits* data, const Layout& layout, const Index* all_chunks,
                        const Selection& selection, u64 number)
      : slice(layout.slice<Index>(data, number)),
        chunks(all_chunks ? all_chunks + number * selection.k : nullptr),
        shift(selection.chunk_shift),
        positions(selection.positions) {}

  __device__ Index index(Index position) const {
    if (position >= positions) return slice.length;
    if (chunks) position = chunks[position >> shift] << shift | (position & ((1u << shift) - 1));
    return position - slice.lead();
  }
};

// Counts of the elements below a bucket and inside it.
template <class Index>
struct Tally {
  Index below, inside;
};

// The keys of blockDim.x x ITEMS candidates, in registers. Each thread holds neighbours.
//
// Padding has the worst key. Counting it does no harm, since k real candidates are at least as
// good, and after the slice it loses every tie. Only the padding before the slice needs a mask.
template <class Bits, class Index, int RUNS>
struct Tile {
  static constexpr int ITEMS = RUNS * RUN;
  Key<Bits> keys[ITEMS];
  u32 real;  // One bit for each key, clear for padding before the slice.
  Index start;

  __device__ static Index length() { return blockDim.x * ITEMS; }

  __device__ void load(const Candidates<Bits, Index>& from, Index position, const Order& order,
                       bool in_any_order = false) {
    start = position;
    Slice<Bits, Index> slice = from.slice;
    Index indices[RUNS];
#pragma unroll
    for (int r = 0; r < RUNS; ++r) indices[r] = from.index(start + threadIdx.x * ITEMS + r * RUN);
    if (in_any_order && slice.step != 1 && !from.chunks) {
      // Without vector loads, a warp touches fewer cache lines if its lanes take turns.
      Index first = min(start + threadIdx.x, slice.length);
      slice = {slice.first + i64(first) * slice.step, slice.step * blockDim.x,
               (slice.length - first + blockDim.x - 1) / blockDim.x};
#pragma unroll
      for (int r = 0; r < RUNS; ++r) indices[r] = r * RUN;
    }
    Run<Bits, RUN> runs[RUNS];
#pragma unroll
    for (int r = 0; r < RUNS; ++r) runs[r] = slice.template read<RUN>(indices[r], order.worst);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) keys[i] = order.key(runs[i / RUN][i % RUN]);
    real = indices[0] > Index(0) - RUN ? ~0u << (Index(0) - indices[0]) : ~0u;
  }

  __device__ void count_digits(const Bucket<Bits, Index>& bucket, u32 digit_bits) const {
    u32 shift = bucket.bits_below_digit(digit_bits);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      if (bucket.holds(keys[i])) atomicAdd(&workspace[(keys[i] - bucket.low) >> shift], 1u);
  }

  // This thread's keys below the bucket and inside it, as one bit each.
  __device__ Tally<u32> classify(const Bucket<Bits, Index>& bucket) const {
    u32 below = 0, inside = 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (keys[i] < bucket.low) below |= 1u << i;
      if (bucket.holds(keys[i])) inside |= 1u << i;
    }
    return {below, inside & real};
  }

  // Writes this tile's winners after those of the tiles `seen`, and adds it to them.
  __device__ void write_winners(const Candidates<Bits, Index>& from,
                                const Bucket<Bits, Index>& bucket, Tally<Index>& seen,
                                Bits* __restrict__ values, Index* __restrict__ indices) const {
    auto [below, inside] = classify(bucket);
    auto [before, total] = block_sums<u32>(__popc(below) << 16 | __popc(inside));
    Index taken = min(seen.inside, bucket.wanted);
    u32 room = min(bucket.wanted - taken, length());

    // Winners are listed first, so that whole warps can then write them side by side.
    u16* list = reinterpret_cast<u16*>(workspace);
    u32 ties = min(before & 0xffff, room), slot = (before >> 16) + ties;
    for (u32 rest = below | (ties < room ? inside : 0); rest; rest &= rest - 1) {
      u32 i = __ffs(rest) - 1;
      if (below >> i & 1 || ties++ < room) list[slot++] = threadIdx.x * ITEMS + i;
    }
    __syncthreads();
    u32 winners = (total >> 16) + min(total & 0xffff, room);
#pragma unroll 1
    for (u32 j = threadIdx.x; j < winners; j += blockDim.x) {
      Index index = from.index(start + list[j]);
      indices[seen.below + taken + j] = index;
      if (values) values[seen.below + taken + j] = from.slice[index];
    }
    __syncthreads();
    seen.below += total >> 16;
    seen.inside += total & 0xffff;
  }
};

__device__ inline void clear_histogram() {
  reinterpret_cast<Run<u32, BINS_PER_THREAD>*>(workspace)[threadIdx.x] = {};
  __syncthreads();
}

// One block does all the work for a slice. A slice that fits in one tile is read only once.
// Writes indices[slice][k] and, unless it is null, values[slice][k].
template <class Bits, class Index, int RUNS>
__global__ void __launch_bounds__(1024)
    select_in_block(Bits* data, LAYOUT layout, Order order, const Index* chunks,
                    Selection selection, Bits* values, Index* indices) {
  Tile<Bits, Index, RUNS> tile;
  bool resident = selection.positions <= tile.length();
  for (u64 number = blockIdx.x; number < layout.slices; number += gridDim.x) {
    Candidates<Bits, Index> candidates(data, layout, chunks, selection, number);
    Bucket<Bits, Index> bucket{Index(selection.k)};
    Tally<Index> seen = {};
    u64 row = number * selection.k;
    Bits* const winners = values ? values + row : nullptr;
    // Passes count digits, and a last one writes. One loop serves both, to compile `load` once.
#pragma unroll 1
    for (bool loaded = false;; loaded = resident) {
      if (!bucket.settled) clear_histogram();
#pragma unroll 1
      for (Index start = 0; start < candidates.positions; start += tile.length()) {
        if (!loaded) tile.load(candidates, start, order);
        if (!bucket.settled) tile.count_digits(bucket, selection.digit_bits);
        else tile.write_winners(candidates, bucket, seen, winners, indices + row);
      }
      if (bucket.settled) break;
      __syncthreads();
      bucket.narrow(workspace, selection.digit_bits);
    }
  }
}

enum Stage { COUNT, TALLY, WRITE };

// The same steps for a few long slices, each shared between blocks, as one launch per step: a
// histogram for each digit, then a tally of each part, then the winners. Blocks keep no state but
// histograms[slice][digit][bin], which starts as zeros and from which each works out the bucket.
template <class Bits, class Index, int RUNS, Stage STAGE>
__global__ void __launch_bounds__(256)
    select_in_grid(Bits* data, LAYOUT layout, Order order, const Index* chunks, Selection selection,
                   u32 step, Index* histograms, Tally<Index>* tallies, Bits* values,
                   Index* indices) {
  Tile<Bits, Index, RUNS> tile;
  u32 digit_bits = selection.digit_bits;
  u32 digits = (8 * sizeof(Bits) + digit_bits - 1) / digit_bits;
  for (u64 item = blockIdx.x; item < layout.slices * selection.parts; item += gridDim.x) {
    Part<Index> part(item, layout.slices, selection.part_length, selection.positions);
    Candidates<Bits, Index> candidates(data, layout, chunks, selection, part.slice);
    Tally<Index>* slice_tallies = tallies + part.slice * selection.parts;
    Index* histogram = histograms + (part.slice * digits << digit_bits);
    Bucket<Bits, Index> bucket{Index(selection.k)};
    for (u32 digit = 0; digit < step && !bucket.settled; ++digit, histogram += 1 << digit_bits)
      bucket.narrow(histogram, digit_bits);

    Tally<Index> tally = {};
    if constexpr (STAGE == COUNT) {
      if (bucket.settled) continue;
      clear_histogram();
      for (Index start = part.begin; start < part.end; start += tile.length()) {
        tile.load(candidates, start, order, /*in_any_order=*/true);
        tile.count_digits(bucket, digit_bits);
      }
      __syncthreads();
#pragma unroll 1
      for (u32 bin = threadIdx.x; bin < 1u << digit_bits; bin += blockDim.x)
        if (workspace[bin]) atomicAdd(&histogram[bin], Index(workspace[bin]));
      __syncthreads();
    } else if constexpr (STAGE == TALLY) {
      for (Index start = part.begin; start < part.end; start += tile.length()) {
        tile.load(candidates, start, order, /*in_any_order=*/true);
        auto [below, inside] = tile.classify(bucket);
        tally.below += __popc(below), tally.inside += __popc(inside);
      }
      tally = {block_sums(tally.below).total, block_sums(tally.inside).total};
      if (threadIdx.x == 0) slice_tallies[part.number] = tally;
    } else {
#pragma unroll 1
      for (u32 earlier = threadIdx.x; earlier < part.number; earlier += blockDim.x)
        tally.below += slice_tallies[earlier].below, tally.inside += slice_tallies[earlier].inside;
      tally = {block_sums(tally.below).total, block_sums(tally.inside).total};
      u64 row = part.slice * selection.k;
      for (Index start = part.begin; start < part.end; start += tile.length()) {
        tile.load(candidates, start, order);
        tile.write_winners(candidates, bucket, tally, values ? values + row : nullptr,
                           indices + row);
      }
    }
  }
}

// Copies strided slices into aligned rows of `pitch` sectors, from slice `first` on. A selection
// reads its slices several times, and would fetch a whole sector for each element every time.
template <class Bits, class Index>
__global__ void __launch_bounds__(256)
    copy_to_rows(Bits* data, LAYOUT layout, u64 first, u64 slices, u64 pitch, Bits* rows) {
  constexpr int SECTOR = 32 / sizeof(Bits);
  for (u64 item = grid_thread(); item < slices * pitch; item += grid_threads()) {
    u64 sector = item / slices, row = item - sector * slices;
    reinterpret_cast<Run<Bits, SECTOR>*>(rows)[row * pitch + sector] =
        layout.slice<Index>(data, first + row).template read<SECTOR>(sector * SECTOR, 0);
  }
}
