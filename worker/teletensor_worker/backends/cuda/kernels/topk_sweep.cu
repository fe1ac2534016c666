// A stable sort of long slices by radix, lowest digit first, across the whole grid.
//
// One launch counts all digits. Each digit then takes one sweep over memory, in which a block sorts
// a tile by that digit and learns from the tiles before it where its elements go. A digit that is
// the same throughout each slice, as the high bytes of most integers are, takes no sweep.
#include "topk_digits.cuh"

extern __shared__ __align__(16) u8 workspace[];

// Starts as zeros.
struct Progress {
  u64 varying;     // The bits in which some key differs from the first of its slice.
  u64 tickets[8];  // For each sweep, how many tiles have been handed out.
};

// Adds to totals[slice][byte][digit].
template <class Bits, class Index>
__global__ void __launch_bounds__(DIGITS)
    count_digits(Bits* data, LAYOUT layout, Order order, u64 parts, u64 part_length,
                 Progress* progress, Index* totals) {
  constexpr int LOADS = 8, BYTES = sizeof(Bits);
  __shared__ u32 counts[BYTES][DIGITS];
  Key<Bits> varying = 0;
  for (u64 item = blockIdx.x; item < layout.slices * parts; item += gridDim.x) {
    const Part<Index> part(item, layout.slices, part_length, layout.length);
    const auto slice = layout.slice<Index>(data, part.slice);
    const Key<Bits> first = order.key(slice[0]);
#pragma unroll
    for (int byte = 0; byte < BYTES; ++byte) counts[byte][threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 1
    for (Index start = part.begin + threadIdx.x; start < part.end; start += LOADS * DIGITS) {
      Bits bits[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) bits[i] = slice[min(start + i * DIGITS, part.end - 1)];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        const Key<Bits> key = order.key(bits[i]);
        varying |= key ^ first;
        if (start + i * DIGITS >= part.end) continue;
#pragma unroll
        for (int byte = 0; byte < BYTES; ++byte) atomicAdd(&counts[byte][u8(key >> 8 * byte)], 1u);
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int byte = 0; byte < BYTES; ++byte) {
      if (const Index count = counts[byte][threadIdx.x])
        atomicAdd(totals + (part.slice * BYTES + byte) * DIGITS + threadIdx.x, count);
    }
  }
#pragma unroll
  for (int d = 1; d < 32; d *= 2) varying |= __shfl_xor_sync(FULL_WARP, varying, d);
  if (lane() == 0 && varying & ~*const_cast<volatile u64*>(&progress->varying))
    atomicOr(&progress->varying, u64(varying));
}

// What a tile tells the later ones about one digit: first its own count, and then where its last
// element of that digit went. The top byte says which, and in which sweep, so no fence is needed.
struct Notice {
  static constexpr int MARK_SHIFT = 56;
  volatile u64 word;

  __device__ static u32 mark(u32 byte, bool is_end) { return 2 * byte + 1 + is_end; }
  __device__ void post(u32 byte, bool is_end, u64 number) {
    word = u64(mark(byte, is_end)) << MARK_SHIFT | number;
  }
};

// Where a tile's first element of one digit goes. `notices` are that digit's, DIGITS apart.
// Tiles are handed out in order, so one that is waited for has at least started.
template <class Index>
__device__ Index look_back(const Notice* notices, u32 tile, u32 byte) {
  constexpr int AT_ONCE = 8;
  Index start = 0;
  while (true) {
    u64 words[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) words[i] = notices[u64(max(i32(tile) - 1 - i, 0)) * DIGITS].word;
#pragma unroll
    for (u64 word : words) {
      const u32 mark = word >> Notice::MARK_SHIFT;
      if (mark < Notice::mark(byte, false)) break;
      start += Index(word & ((1ull << Notice::MARK_SHIFT) - 1)), --tile;
      if (mark == Notice::mark(byte, true)) return start;
    }
  }
}

// Sorts by one digit. `origins[slice][i]` is the index that goes with element i of `data`; if it is
// null, that is i itself.
//
// Between sweeps, slices are rows that lie in turn in the spare arrays and in the results' memory,
// in such a way that the last sweep reads the spare ones. If it `stays_in_rows` it writes them
// instead, for `spread_rows`.
template <class Bits, class Index, int THREADS, int ITEMS>
__global__ void __launch_bounds__(THREADS, 1024 / THREADS)
    sweep(Bits* data, LAYOUT layout, Order order, const Index* origins, u32 byte, u32 tiles,
          Progress* progress, const Index* totals, Notice* notices, Bits* spare_values,
          Index* spare_origins, bool stays_in_rows, Bits* values, u64* indices) {
  __shared__ Index moves[DIGITS];  // From a place in the sorted tile to one in the slice.
  __shared__ u64 ticket;
  constexpr u32 WARPS = THREADS / 32, TILE = THREADS * ITEMS;
  const u32 shift = 8 * byte;
  u16* const starts = reinterpret_cast<u16*>(workspace);  // [warp][digit]
  u16* const warp_starts = starts + threadIdx.x / 32 * DIGITS;
  Index* const sorted_origins = reinterpret_cast<Index*>(starts + WARPS * DIGITS);
  Bits* const sorted_bits = reinterpret_cast<Bits*>(sorted_origins + TILE);

  const u64 varying = max(progress->varying, 1ull);  // Even equal keys take one sweep.
  if (u8(varying >> shift) == 0) return;
  u32 later_steps = stays_in_rows;
#pragma unroll 1
  for (u64 rest = varying >> shift >> 8; rest; rest >>= 8) later_steps += u8(rest) != 0;
  const bool is_first = (varying & ((1ull << shift) - 1)) == 0;
  const bool is_last = later_steps == 0, to_spare = later_steps % 2;
  Index* const result_origins = reinterpret_cast<Index*>(indices);
  if (!is_first) origins = to_spare ? result_origins : spare_origins;
  // Strided slices share their cache lines, so tiles that run together should be of different ones.
  const bool across = is_first && layout.step != 1;

  while (true) {
    if (threadIdx.x == 0) ticket = atomicAdd(progress->tickets + byte, 1ull);
    __syncthreads();
    if (ticket >= layout.slices * tiles) return;
    const u32 divisor = across ? layout.slices : tiles;
    const u32 slow = u32(ticket) / divisor, fast = u32(ticket) % divisor;
    const u32 number = across ? fast : slow, tile = across ? slow : fast;
    const u64 row = number * layout.length;
    const Index begin = Index(tile) * TILE;
    const i32 count = min(Index(layout.length) - begin, Index(TILE));

    // Each warp holds a stretch of the tile, 32 neighbours at a time.
    const i32 own = threadIdx.x / 32 * ITEMS * 32 + lane(), left = count - own;
    Slice<Bits, Index> source = {(to_spare ? values : spare_values) + row, 1};
    if (is_first) source = layout.slice<Index>(data, number);
    const Bits* element = &source[begin + own];
    Bits bits[ITEMS] = {};
#pragma unroll
    for (int i = 0; i < ITEMS; ++i, element += 32 * source.step)
      if (32 * i < left) bits[i] = *element;

    reinterpret_cast<Run<u16, DIGITS / 32>*>(starts)[threadIdx.x] = {};
    __syncwarp();
    // Ranking goes through shared memory, so that its loop need not be unrolled. It leaves each
    // element's digit, and above that its rank among the warp's of that digit.
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) sorted_bits[own + 32 * i] = bits[i];
#pragma unroll 2
    for (int i = 0; i < ITEMS; ++i) {
      u32 digit = digit_of(sorted_bits[own + 32 * i], order, shift);
      if (32 * i >= left) digit = DIGITS - 1;  // What lies beyond the slice stays at the end.
      sorted_origins[own + 32 * i] = rank_in_warp(digit, warp_starts) * DIGITS + digit;
    }
    u32 places[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) places[i] = sorted_origins[own + 32 * i];
    __syncthreads();

    // The first threads each follow one digit.
    const bool follows = threadIdx.x < DIGITS;
    Notice* const digit_notices = notices + u64(number) * tiles * DIGITS + threadIdx.x;
    u32 members = 0;
    u64 total = 0;  // Of the whole slice, from which the first tile learns where digits start.
    if (follows) {
      if (tile == 0) total = totals[(u64(number) * sizeof(Bits) + byte) * DIGITS + threadIdx.x];
#pragma unroll
      for (u32 warp = 0; warp < WARPS; ++warp) members += starts[warp * DIGITS + threadIdx.x];
      if (tile) digit_notices[u64(tile) * DIGITS].post(byte, false, members);
    }
    const u64 before = block_sums(total << 16 | members).before;
    const u32 start_in_tile = u16(before);
    if (follows) {
#pragma unroll 4
      for (u32 warp = 0, start = start_in_tile; warp < WARPS; ++warp) {
        u16& cell = starts[warp * DIGITS + threadIdx.x];
        const u32 in_warp = cell;
        cell = start, start += in_warp;
      }
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      places[i] = warp_starts[places[i] % DIGITS] + places[i] / DIGITS;
      sorted_bits[places[i]] = bits[i];
    }
    Index carried[ITEMS];
    const Index* const origin = origins + row + begin + own;
    const i32 stored = origins ? left : 0;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i)
      carried[i] = 32 * i < stored ? origin[32 * i] : begin + own + 32 * i;
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) sorted_origins[places[i]] = carried[i];

    if (follows) {
      const Index start = tile ? look_back<Index>(digit_notices, tile, byte) : before >> 16;
      digit_notices[u64(tile) * DIGITS].post(byte, true, start + members);
      moves[threadIdx.x] = start - start_in_tile;
    }
    __syncthreads();

    Bits* const to_values = (to_spare ? spare_values : values) + row;
    Index* const to_origins = (to_spare ? spare_origins : result_origins) + row;
    // A loop over ITEMS would be unrolled in full, and twice, which is slow to compile.
    constexpr int AT_ONCE = ITEMS % 6 ? 4 : 6;
    static_assert(ITEMS % AT_ONCE == 0);
#pragma unroll 1
    for (i32 first = threadIdx.x; first < count; first += AT_ONCE * THREADS) {
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const i32 place = first + i * THREADS;
        const Bits value = sorted_bits[place];
        const Index origin = sorted_origins[place];
        const Index at = moves[digit_of(value, order, shift)] + place;
        if (place >= count) continue;
        to_values[at] = value;
        if (is_last) indices[row + at] = origin;
        else to_origins[at] = origin;
      }
    }
  }
}

// Moves sorted rows to results whose slices lie side by side. A sweep would write each of those
// elements to a sector of its own. Here neighbouring threads take a run each of neighbouring rows.
template <class Bits, class Index>
__global__ void __launch_bounds__(256)
    spread_rows(const Bits* __restrict__ rows, const Index* __restrict__ origins,
                Bits* __restrict__ values, u64* __restrict__ indices, LAYOUT target) {
  const u64 length = target.length, runs = (length + RUN - 1) / RUN;
  for (u64 item = grid_thread(); item < target.slices * runs; item += grid_threads()) {
    const u64 number = item % target.slices, start = item / target.slices * RUN;
    const auto result = target.slice<Index>(values, number);
    auto place = [&](int i) { return Index(min(start + i, length - 1)); };
    Bits bits[RUN];
    Index from[RUN];
#pragma unroll
    for (int i = 0; i < RUN; ++i)
      bits[i] = rows[number * length + place(i)], from[i] = origins[number * length + place(i)];
#pragma unroll
    for (int i = 0; i < RUN; ++i) {
      Bits* value = &result[place(i)];
      *value = bits[i], indices[value - values] = from[i];
    }
  }
}
