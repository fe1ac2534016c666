// The coordinates of the nonzero elements, in row-major order.
//
// The output cannot be allocated until it has been counted, which would mean reading the input
// twice. Instead a `mark_*` kernel reads it once and leaves one bit per element, in row-major
// order, and a count for each span of the input. The host adds up the counts, and `write_rows`
// works from the bits alone. There are at most a few thousand spans, so no launch is spent on
// scanning their counts: a block finds its first row by adding up the ones before its own.
//
// Elements are read as unsigned integers W, and are nonzero if they share a bit with `mask`. For
// floats the mask leaves out the sign, so -0.0 is zero, and NaNs and subnormals are not.

#include "common.cuh"
#include "divisor.cuh"

constexpr int THREADS = 256;
constexpr int TILE = 64 * THREADS;  // One 64-bit word of marks for each thread.
constexpr int MAX_RANK = 32;

template <class T>
struct Prefix {
  T before, total;  // Sums over the earlier threads, and over the whole block.
};

template <class T>
__device__ T warp_running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    T earlier = __shfl_up_sync(FULL_WARP, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}

template <class T>
__device__ Prefix<T> block_prefix(T value) {
  constexpr int WARPS = THREADS / 32;
  __shared__ T warp_sums[WARPS];
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  T running = warp_running_sum(value);
  __syncthreads();  // The block has finished with its previous tile.
  if (lane == 31) warp_sums[warp] = running;
  __syncthreads();
  T through = warp_running_sum(lane < WARPS ? warp_sums[lane] : T(0));
  return {__shfl_sync(FULL_WARP, through, warp) - warp_sums[warp] + running - value,
          __shfl_sync(FULL_WARP, through, WARPS - 1)};
}

// A span is `length` neighbouring tiles, and is one block's work.
struct Spans {
  i64 count, length, tiles;

  __device__ i64 first_tile(i64 span) const { return span * length; }
  __device__ i64 end_tile(i64 span) const { return min((span + 1) * length, tiles); }
};

// Adds up, over each span's tiles and over the block, what `marked_in(tile)` returns.
template <class Marked>
__device__ void count_spans(const Spans& spans, i64* counts, Marked marked_in) {
  for (i64 span = blockIdx.x; span < spans.count; span += gridDim.x) {
    i64 own = 0;
#pragma unroll 1
    for (i64 tile = spans.first_tile(span); tile < spans.end_tile(span); ++tile) {
      own += marked_in(tile);
    }
    i64 total = block_prefix(own).total;
    if (threadIdx.x == 0) counts[span] = total;
  }
}

// A contiguous input. It may start `lead` elements past a 16-byte boundary: the marks then start at
// that boundary, with `lead` zeros, so that every load is aligned all the same.
//
// A thread takes enough neighbouring elements to fill a Marks (u8 or u16) on its own.
template <class W, class Marks>
__global__ void __launch_bounds__(THREADS, 4)
    mark_contiguous(const W* __restrict__ x, i64 size, i64 lead, W mask, const Spans spans,
                    Marks* __restrict__ marks, i64* __restrict__ counts) {
  constexpr int GROUP = 8 * sizeof(Marks), WIDTH = 16 / sizeof(W);
  count_spans(spans, counts, [&](i64 tile) {
    i64 start = tile * TILE - lead;
    Marks* tile_marks = marks + tile * (TILE / GROUP);
    int count = 0;
    auto mark_groups = [&](auto load) {
#pragma unroll 4
      for (int step = 0; step < 64 / GROUP; ++step) {
        int group = step * THREADS + threadIdx.x;
        u32 found = 0;
#pragma unroll
        for (int i = 0; i < GROUP; i += WIDTH) {
          Vector<W, WIDTH> part = load(start + group * GROUP + i);
#pragma unroll
          for (int j = 0; j < WIDTH; ++j) found |= u32((part.at[j] & mask) != 0) << (i + j);
        }
        tile_marks[group] = found;
        count += __popc(found);
      }
    };
    if (start >= 0 && start + TILE <= size) {
      mark_groups([&](i64 at) { return *reinterpret_cast<const Vector<W, WIDTH>*>(x + at); });
    } else {
      mark_groups([&](i64 at) {
        Vector<W, WIDTH> part;
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) part.at[j] = u64(at + j) < u64(size) ? x[at + j] : 0;
        return part;
      });
    }
    return count;
  });
}

template <class I>
struct Dim {
  Divisor<I> size;
  I stride;  // In memory.
  I pitch;   // In row-major order.
};

template <class I>
struct Walk {
  I items, rank;
  Dim<I> dims[MAX_RANK];  // The one that neighbouring threads differ in comes first.
};

// Any strides. A warp takes 32 elements that are neighbours in row-major order, and votes.
template <class W, class I>
__global__ void __launch_bounds__(THREADS)
    mark_along_rows(const W* __restrict__ x, const Walk<I> walk, W mask, const Spans spans,
                    u32* __restrict__ marks, i64* __restrict__ counts) {
  constexpr int BATCH = 8;  // Loads in flight per thread.
  count_spans(spans, counts, [&](i64 tile) {
    int count = 0;
    for (int done = 0; done < TILE; done += BATCH * THREADS) {
      I first = I(tile) * TILE + done + I(threadIdx.x), rest[BATCH], offset[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i) rest[i] = min(first + i * THREADS, walk.items - 1);
#pragma unroll 1
      for (int d = 0; d < walk.rank - 1; ++d) {
        Dim<I> dim = walk.dims[d];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) offset[i] += dim.size.take_digit(rest[i]) * dim.stride;
      }
      W values[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        values[i] = x[offset[i] + rest[i] * walk.dims[walk.rank - 1].stride];
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        bool found = first + i * THREADS < walk.items && (values[i] & mask) != 0;
        u32 votes = __ballot_sync(FULL_WARP, found);
        if (threadIdx.x % 32 == 0) marks[(first >> 5) + i * (THREADS / 32)] = votes;
        count += found;
      }
    }
    return count;
  });
}

// A transposed input, whose rows run across memory. A thread takes a run of up to 32 elements of
// one row, and its neighbours take the rows that lie next to it in memory. Runs need not start on a
// word of `marks`, so they are ORed into zeros, and `count_marks` counts them afterwards.
template <class W, class I>
__global__ void __launch_bounds__(THREADS)
    mark_across_rows(const W* __restrict__ x, const Walk<I> walk, const Dim<I> row, W mask,
                     u32* __restrict__ marks) {
  for (i64 item = i64(blockIdx.x) * THREADS + threadIdx.x; item < walk.items;
       item += i64(gridDim.x) * THREADS) {
    I rest = item, offset = 0, position = 0;
#pragma unroll 1
    for (int d = 0; d < walk.rank; ++d) {
      I digit = walk.dims[d].size.take_digit(rest);
      offset += digit * walk.dims[d].stride;
      position += digit * walk.dims[d].pitch;
    }
    I row_end = (row.size.quotient(position) + 1) * row.size.value;
    int length = min(row_end - position, I(32));
    u32 found = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      found |= u32((x[offset + min(i, length - 1) * row.stride] & mask) != 0) << i;
    }
    u64 shifted = u64(found & FULL_WARP >> (32 - length)) << (position & 31);
    if (u32(shifted)) atomicOr(marks + (position >> 5), u32(shifted));
    if (shifted >> 32) atomicOr(marks + (position >> 5) + 1, u32(shifted >> 32));
  }
}

__global__ void __launch_bounds__(THREADS)
    count_marks(const u64* __restrict__ marks, const Spans spans, i64* __restrict__ counts) {
  count_spans(spans, counts,
              [&](i64 tile) { return __popcll(marks[tile * THREADS + threadIdx.x]); });
}

// Coordinate d of a row-major position is position / pitch % size.
template <class I>
struct Shape {
  I rank;
  struct {
    Divisor<I> pitch, size;
  } dims[MAX_RANK];
};

// In a full tile, neighbouring threads would write 128 bytes apart, all into one bank.
__device__ inline int swizzled(int slot) { return slot ^ (slot >> 5 & 62); }

// Lists a tile's marked positions in shared memory, then turns the list into rows with one thread
// per coordinate, so that stores are contiguous whatever the rank and however sparse the marks.
template <class I>
__global__ void __launch_bounds__(THREADS)
    write_rows(const u64* __restrict__ marks, const i64* __restrict__ counts, const Spans spans,
               i64 lead, const Shape<I> shape, i64* __restrict__ out) {
  __shared__ u16 positions[TILE];
  // The block writes whole rows in each step, so a thread keeps to one dimension.
  int rank = shape.rank, rows_per_step = THREADS / rank, own_row = threadIdx.x / rank;
  auto dim = shape.dims[threadIdx.x % rank];
  for (i64 span = blockIdx.x; span < spans.count; span += gridDim.x) {
    i64 tile = spans.first_tile(span), end = spans.end_tile(span), earlier = 0;
    u64 next = marks[tile * THREADS + threadIdx.x];
#pragma unroll 4
    for (int other = threadIdx.x; other < span; other += THREADS) earlier += counts[other];
    i64* target = out + block_prefix(earlier).total * rank + threadIdx.x;

    for (; tile < end; ++tile) {
      u64 word = next;
      if (tile + 1 < end) next = marks[(tile + 1) * THREADS + threadIdx.x];
      auto [slot, rows] = block_prefix(__popcll(word));
#pragma unroll
      for (int half = 0; half < 64; half += 32) {
        for (u32 left = word >> half; left; left &= left - 1) {
          positions[swizzled(slot++)] = threadIdx.x * 64 + half + __ffs(left) - 1;
        }
      }
      __syncthreads();
      I start = tile * TILE - lead;
#pragma unroll 4
      for (int row = 0; own_row < rows_per_step && row + own_row < rows; row += rows_per_step) {
        I outer = dim.pitch.quotient(start + positions[swizzled(row + own_row)]);
        target[row * rank] = dim.size.take_digit(outer);
      }
      target += rows * rank;
    }
  }
}
