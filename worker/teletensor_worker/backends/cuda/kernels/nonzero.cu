// The coordinates of the nonzero elements, in row-major order.
//
// The output cannot be allocated until it has been counted, which would mean reading the input
// twice. Instead a `mark_*` kernel reads it once and leaves one bit per element, in row-major
// order, and a count per tile. `scan_counts` turns the counts into each tile's first row, and
// `write_rows` works from the bits alone. So do `write_picked` and `write_placed`, for
// masked_select and masked_scatter.
//
// Elements are read as unsigned integers W, and are nonzero if they share a bit with `mask`. For
// floats the mask leaves out the sign, so -0.0 is zero, and NaNs and subnormals are not.

#include "common.cuh"
#include "space.cuh"
#include "watch.cuh"

constexpr int THREADS = 256;
constexpr int TILE = 64 * THREADS;  // One 64-bit word of marks for each thread.
constexpr int SCAN_THREADS = 1024;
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

template <int WARPS, class T>
__device__ Prefix<T> block_prefix(T value) {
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

__device__ inline void store_count(int own, u32* count) {
  int total = block_prefix<THREADS / 32>(own).total;
  if (threadIdx.x == 0) *count = total;
}

// A contiguous input. It may start `lead` elements past a 16-byte boundary: the marks then start at
// that boundary, with `lead` zeros, so that every load is aligned all the same.
//
// A thread takes enough neighbouring elements to fill a Marks (u8 or u16) on its own.
template <class W, class Marks>
__global__ void __launch_bounds__(THREADS)
    mark_contiguous(const W* __restrict__ x, i64 size, i64 lead, W mask, i64 tiles,
                    Marks* __restrict__ marks, u32* __restrict__ counts) {
  constexpr int GROUP = 8 * sizeof(Marks), WIDTH = 16 / sizeof(W);
  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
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
    store_count(count, counts + tile);
  }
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
    mark_along_rows(const W* __restrict__ x, const Walk<I> walk, W mask, i64 tiles,
                    u32* __restrict__ marks, u32* __restrict__ counts) {
  constexpr int BATCH = 8;  // Loads in flight per thread.
  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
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
    store_count(count, counts + tile);
  }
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
    count_marks(const u64* __restrict__ marks, i64 tiles, u32* __restrict__ counts) {
  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    store_count(__popcll(marks[tile * THREADS + threadIdx.x]), counts + tile);
  }
}

// One block. first_rows[t] becomes the sum of the counts before tile t, for t from 0 to `tiles`.
// Both arrays are padded to a whole number of vectors.
__global__ void __launch_bounds__(SCAN_THREADS)
    scan_counts(const Vector<u32, 4>* __restrict__ counts, i64 tiles,
                Vector<i64, 4>* __restrict__ first_rows, i64* total, i64 most, const Watch watch) {
  i64 carried = 0;
  for (i64 done = 0; 4 * done <= tiles; done += SCAN_THREADS) {
    i64 at = done + threadIdx.x;
    Vector<u32, 4> own = 4 * at < tiles ? counts[at] : Vector<u32, 4>{};
    u32 sum = 0, before[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      before[i] = sum;
      if (4 * at + i < tiles) sum += own.at[i];
    }
    Prefix<u32> prefix = block_prefix<SCAN_THREADS / 32>(sum);
    i64 base = carried + prefix.before;
    if (4 * at <= tiles) {
      first_rows[at] = {{base, base + before[1], base + before[2], base + before[3]}};
    }
    carried += prefix.total;
  }
  if (threadIdx.x == 0) *total = carried;
  if (threadIdx.x == 0 && carried > most) watch.fail(Fault::SHORT_SOURCE, carried, most);
}

// Coordinate d of a row-major position is position / pitch % size.
template <class I>
struct Shape {
  I tiles, lead, rank;
  struct {
    Divisor<I> pitch, size;
  } dims[MAX_RANK];
};

// In a full tile, neighbouring threads would write 128 bytes apart, all into one bank.
__device__ inline int swizzled(int slot) { return slot ^ (slot >> 5 & 62); }

// Lists a tile's marked positions in order, and returns how many there are.
__device__ inline int list_marks(const u64* tile_marks, u16 (&positions)[TILE]) {
  u64 word = tile_marks[threadIdx.x];
  auto [slot, count] = block_prefix<THREADS / 32>(__popcll(word));
#pragma unroll
  for (int half = 0; half < 64; half += 32) {
    for (u32 left = word >> half; left; left &= left - 1) {
      positions[swizzled(slot++)] = threadIdx.x * 64 + half + __ffs(left) - 1;
    }
  }
  __syncthreads();
  return count;
}

// Turns each tile's list into rows with one thread per coordinate, so that stores are contiguous
// whatever the rank and however sparse the marks.
template <class I>
__global__ void __launch_bounds__(THREADS)
    write_rows(const u64* __restrict__ marks, const i64* __restrict__ first_rows,
               const Shape<I> shape, i64* __restrict__ out) {
  __shared__ u16 positions[TILE];
  // The block writes whole rows in each step, so a thread keeps to one dimension.
  int rank = shape.rank, rows_per_step = THREADS / rank, own_row = threadIdx.x / rank;
  auto dim = shape.dims[threadIdx.x % rank];
  for (i64 tile = blockIdx.x; tile < shape.tiles; tile += gridDim.x) {
    i64* target = out + first_rows[tile] * rank + threadIdx.x;
    int rows = list_marks(marks + tile * THREADS, positions);
    if (own_row >= rows_per_step) continue;
    I start = tile * TILE - shape.lead;
#pragma unroll 4
    for (int row = own_row; row < rows; row += rows_per_step) {
      I outer = dim.pitch.quotient(start + positions[swizzled(row)]);
      *target = dim.size.take_digit(outer);
      target += rows_per_step * rank;
    }
  }
}

// Copies the marked elements of `x`, whose space counts them in row-major order.
template <class W, class S>
__global__ void __launch_bounds__(THREADS)
    write_picked(const u64* __restrict__ marks, const i64* __restrict__ first_rows,
                 const W* __restrict__ x, W* __restrict__ out, const S space, i64 tiles, i64 lead) {
  constexpr int BATCH = 8;  // Loads in flight per thread.
  __shared__ u16 positions[TILE];
  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    W* target = out + first_rows[tile];
    const int count = list_marks(marks + tile * THREADS, positions);
    const typename S::Integer start = tile * TILE - lead;
    for (int first = threadIdx.x; first < count; first += BATCH * THREADS) {
      W picked[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int slot = min(first + i * THREADS, count - 1);
        picked[i] = x[space.offsets(start + positions[swizzled(slot)])[0]];
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (first + i * THREADS < count) target[first + i * THREADS] = picked[i];
      }
    }
  }
}

// Copies the elements of `source`, in order, to the marked ones of `out`, if there are enough.
template <class W, class Target, class Source>
__global__ void __launch_bounds__(THREADS)
    write_placed(const u64* __restrict__ marks, const i64* __restrict__ first_rows, W* out,
                 const W* __restrict__ source, const Watch watch, const Target places,
                 const Source elements, i64 tiles, i64 lead) {
  __shared__ u16 positions[TILE];
  if (watch.tripped() || first_rows[tiles] > elements.count) return;
  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int count = list_marks(marks + tile * THREADS, positions);
    const i64 start = tile * TILE - lead, first = first_rows[tile];
#pragma unroll 4
    for (int slot = threadIdx.x; slot < count; slot += THREADS) {
      out[places.offsets(start + positions[swizzled(slot)])[0]] =
          source[elements.offsets(first + slot)[0]];
    }
  }
}
