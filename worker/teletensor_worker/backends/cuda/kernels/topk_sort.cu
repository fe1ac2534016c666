// Stable sorts of whole slices, which carry an index with each element. A block sorts a tile by
// radix, lowest digit first. A few tiles are then merged; many are left to topk_sweep.cu.
//
// In every kernel `origins[slice][i]` is the index that goes with element i; if it is null, that
// is i itself. `target` is the layout of both `values` and `indices`.
#include "topk_digits.cuh"

constexpr int ITEMS = 8;

extern __shared__ __align__(16) u8 workspace[];

// Up to blockDim.x x ITEMS elements. Each warp holds a stretch of them, 32 neighbours at a time.
template <class Bits, class Index>
struct Tile {
  Bits bits[ITEMS];
  Index origins[ITEMS];
  u32 count;

  // In shared memory: starts[warp][digit], and the elements as `sort_by_digit` leaves them.
  u16* starts = reinterpret_cast<u16*>(workspace);
  Index* sorted_origins = reinterpret_cast<Index*>(starts + blockDim.x / 32 * DIGITS);
  Bits* sorted_bits = reinterpret_cast<Bits*>(sorted_origins + length());

  __device__ static u32 length() { return blockDim.x * ITEMS; }
  __device__ static u32 place(int i) { return (threadIdx.x / 32 * ITEMS + i) * 32 + lane(); }

  __device__ void load(const Slice<Bits, Index>& slice, const Index* from, Index start) {
    count = min(slice.length - start, Index(length()));
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      Index at = start + min(place(i), count - 1);
      bits[i] = slice[at];
      origins[i] = from ? from[at] : at;
    }
  }

  __device__ void load_sorted() {
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      bits[i] = sorted_bits[place(i)], origins[i] = sorted_origins[place(i)];
  }

  // Places beyond `count` get the last digit, so they stay at the end.
  __device__ void sort_by_digit(const Order& order, u32 shift) {
    __syncthreads();
    reinterpret_cast<Run<u16, DIGITS / 32>*>(starts)[threadIdx.x] = {};
    __syncwarp();
    u16* warp_starts = starts + threadIdx.x / 32 * DIGITS;
    u32 digits[ITEMS], ranks[ITEMS];  // A rank counts this warp's earlier elements of that digit.
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      digits[i] = place(i) < count ? digit_of(bits[i], order, shift) : DIGITS - 1;
      ranks[i] = rank_in_warp(digits[i], warp_starts);
    }
    __syncthreads();
    turn_counts_into_starts();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      u32 to = warp_starts[digits[i]] + ranks[i];
      sorted_bits[to] = bits[i], sorted_origins[to] = origins[i];
    }
    __syncthreads();
  }

  // A running sum over the counts, by digit and within a digit by warp.
  __device__ void turn_counts_into_starts() {
    constexpr int SHARE = DIGITS / 32;
    u32 warps = blockDim.x / 32, first = threadIdx.x * SHARE;
    u32 cell = first % warps * DIGITS + first / warps, cells[SHARE], before[SHARE], sum = 0;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) {
      cells[i] = cell, before[i] = sum;
      sum += starts[cell];
      cell += DIGITS;
      if (cell >= warps * DIGITS) cell -= warps * DIGITS - 1;
    }
    u32 start = block_sums(sum).before;
#pragma unroll
    for (int i = 0; i < SHARE; ++i) starts[cells[i]] = start + before[i];
  }
};

// Sorts each tile of each slice by itself.
template <class Bits, class Index, class TargetIndex>
__global__ void __launch_bounds__(1024)
    sort_tiles(Bits* data, LAYOUT layout, Order order, const Index* origins, u64 tiles,
               Bits* values, TargetIndex* indices, LAYOUT target) {
  Tile<Bits, Index> tile;
  for (u64 item = blockIdx.x; item < layout.slices * tiles; item += gridDim.x) {
    Part<Index> part(item, layout.slices, tile.length(), layout.length);
    tile.load(layout.slice<Index>(data, part.slice),
              origins ? origins + part.slice * layout.length : nullptr, part.begin);
#pragma unroll 1
    for (u32 shift = 0; shift < 8 * sizeof(Bits); shift += 8) {
      tile.sort_by_digit(order, shift);
      tile.load_sorted();
    }
    auto result = target.slice<Index>(values, part.slice);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (tile.place(i) >= tile.count) break;
      Bits* value = &result[part.begin + tile.place(i)];
      *value = tile.bits[i];
      indices[value - values] = tile.origins[i];
    }
  }
}

// Merges the sorted tiles of each slice. An element's place is the number of those that go before
// it, which a binary search in each other tile gives.
template <class Bits, class Index>
__global__ void __launch_bounds__(256)
    merge_tiles(Bits* data, LAYOUT layout, Order order, const Index* origins, u32 tile_length,
                Bits* values, u64* indices, LAYOUT target) {
  u32 length = layout.length;
  for (u64 item = grid_thread(); item < layout.slices * length; item += grid_threads()) {
    u64 number = item / length;
    const Bits* row = data + number * length;
    u32 at = item - number * length, place = at % tile_length, own = at - place;
    Key<Bits> key = order.key(row[at]);
    for (u32 other = 0; other < length; other += tile_length) {
      // Equal keys go first if they come from an earlier tile.
      if (other == own || (other > own && key == 0)) continue;
      Key<Bits> last_before = key - (other > own);
      u32 low = other;
      for (u32 rest = min(tile_length, length - other); rest; rest /= 2)
        if (order.key(row[low + rest / 2]) <= last_before) low += rest - rest / 2;
      place += low - other;
    }
    Bits* value = &target.slice<Index>(values, number)[place];
    *value = row[at];
    indices[value - values] = origins[item];
  }
}
