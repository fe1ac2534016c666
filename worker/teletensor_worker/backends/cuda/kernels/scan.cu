// Running totals along any dimension, in one pass over memory. cuda/scan.py chooses the geometry.
//
//   line   the elements that make one running total
//   tile   what a block holds in shared memory: a stretch of SPAN elements from each of LINES lines
//   team   the threads that share a line's stretch, each with ITEMS neighbours
//
// A tile is loaded and stored in whichever order suits the input and the output, so strides and
// alignment do not matter. The tiles of a long line exchange their totals through memory. Unlike in
// the usual decoupled look-back, which totals are merged does not depend on timing, so the result
// is the same to the bit in every run.
#include "scan_ops.cuh"
#include "space.cuh"

constexpr int THREADS = 256;

template <int TEAM, int ITEMS>
struct Geometry {
  static constexpr u32 SPAN = TEAM * ITEMS, LINES = THREADS / TEAM;
  static constexpr u32 CELLS = THREADS * (ITEMS + 1) + LINES;

  // Padded, so that neither neighbouring threads nor neighbouring lines meet in one bank.
  __device__ static u32 cell(u32 line, u32 at) {
    return line * (TEAM * (ITEMS + 1) + (TEAM > 1)) + at + at / ITEMS;
  }

  // Calls visit(i, element, cell, exists) for each element that this thread moves to or from
  // operand number OPERAND. ACROSS neighbouring threads take neighbouring lines. All sizes are
  // powers of two, so each coordinate is a part that depends on the thread plus a constant.
  template <int OPERAND, u32 ACROSS, class T, class S, class I, class Visit>
  __device__ static void each(T* data, const S& lines, I first_line, I start, I length, I step,
                              Visit visit) {
    auto line = [](u32 slot) { return slot % ACROSS + slot / (ACROSS * SPAN) * ACROSS; };
    auto at = [](u32 slot) { return slot / ACROSS % SPAN; };
    const u32 own = threadIdx.x % THREADS;
    first_line += line(own), start += at(own);
    const I lines_left = lines.count - first_line, left = length - start;
    data += start * step;
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
      const u32 rest = i * THREADS;
      T* element = data + lines.offsets(first_line + line(rest))[OPERAND] + I(at(rest)) * step;
      visit(i, element, cell(line(own), at(own)) + cell(line(rest), at(rest)),
            I(line(rest)) < lines_left && I(at(rest)) < left);
    }
  }
};

template <class State>
__device__ State shuffle_up(State state, int distance) {
  u32 words[sizeof(State) / 4];
  memcpy(words, &state, sizeof(State));
#pragma unroll
  for (u32& word : words) word = __shfl_up_sync(FULL_WARP, word, distance);
  memcpy(&state, words, sizeof(State));
  return state;
}

template <class State>
struct Prefix {
  State before, total;  // Over the team's earlier threads, and over all of them.
};

// The whole block must call it, with a barrier between one call and the next.
template <class Op, int TEAM>
__device__ Prefix<typename Op::State> team_prefix(typename Op::State own) {
  using State = typename Op::State;
  constexpr int LANES = TEAM < 32 ? TEAM : 32, PARTS = TEAM / LANES;
  __shared__ State totals[THREADS / LANES];
  const int lane = threadIdx.x % LANES, part = threadIdx.x / LANES;
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    State earlier = shuffle_up(own, distance);
    if (lane >= distance) own = Op::merge(earlier, own);
  }
  if (lane == LANES - 1) totals[part] = own;
  const State within = shuffle_up(own, 1);
  __syncthreads();
  Prefix<State> prefix = {Op::identity(), Op::identity()};
#pragma unroll
  for (int i = 0; i < PARTS; ++i) {
    if (i == part % PARTS) prefix.before = prefix.total;
    prefix.total = Op::merge(prefix.total, totals[part / PARTS * PARTS + i]);
  }
  if (lane) prefix.before = Op::merge(prefix.before, within);
  return prefix;
}

// A state that one block leaves for others. Each word carries its own mark, so no fence is needed.
template <class State>
struct Mailbox {
  static constexpr int WORDS = sizeof(State) / 4;
  volatile u64 marked[WORDS];

  __device__ void post(State state) {
    u32 words[WORDS];
    memcpy(words, &state, sizeof(State));
#pragma unroll
    for (int i = 0; i < WORDS; ++i) marked[i] = 1ull << 32 | words[i];
  }

  __device__ State wait() const {
    u32 words[WORDS];
    for (u64 all = 0; !(all >> 32);) {
      all = ~0ull;
#pragma unroll
      for (int i = 0; i < WORDS; ++i) {
        const u64 word = marked[i];
        words[i] = u32(word), all &= word;
      }
    }
    State state;
    memcpy(&state, words, sizeof(State));
    return state;
  }
};

// The total of a line before tile number `tile`, whose own is `total`.
//
// A line's tiles form groups. Each tile posts its own total, and waits for those before it in its
// group. The last of a group posts the total of the line so far instead, which the next group waits
// for. Tiles are handed out in order, so one that is waited for has at least started.
template <class Op, int TEAM>
__device__ typename Op::State look_back(Mailbox<typename Op::State>* boxes, i64 tile,
                                        typename Op::State total) {
  constexpr int EACH = TEAM < 32 ? 32 / TEAM : 1, GROUP = TEAM * EACH;
  const int member = threadIdx.x % TEAM, place = tile % GROUP;
  if (member == 0 && place != GROUP - 1) boxes[tile].post(total);
  auto own = Op::identity();
#pragma unroll 1
  for (int i = member * EACH; i < (member + 1) * EACH && i <= place; ++i) {
    const i64 other = tile - place - 1 + i;
    if (other >= 0) own = Op::merge(own, boxes[other].wait());
  }
  __syncthreads();
  const auto before = team_prefix<Op, TEAM>(own).total;
  if (member == 0 && place == GROUP - 1) boxes[tile].post(Op::merge(before, total));
  return before;
}

template <class I>
struct Course {
  I length, step_in, step_out;  // Along a line.
  Divisor<I> tiles;             // Of one line.
  Divisor<I> batches;           // How many tiles it takes to cover every line once.
};

// The operands of `lines` are the input and the output. If a line has several tiles, `scratch` is
// zeros: a count of the tiles handed out, and then a mailbox for each tile of each line.
template <class Op, class In, class Out, int TEAM, int ITEMS, int ACROSS_IN, int ACROSS_OUT,
          bool IS_PACKED, class S>
__global__ void __launch_bounds__(THREADS, 4)
    scan(Out* __restrict__ out, const In* __restrict__ x, u64* scratch, const S lines,
         const Course<typename S::Integer> course) {
  using I = typename S::Integer;
  using G = Geometry<TEAM, ITEMS>;
  using Cell = typename Op::Cell;
  __shared__ Cell cells[G::CELLS];
  __shared__ i64 ticket;
  const i64 count = i64(course.tiles.value) * course.batches.value;

  for (i64 turn = blockIdx.x; turn < count; turn += gridDim.x) {
    if (threadIdx.x == 0) ticket = scratch ? atomicAdd(scratch, 1ull) : turn;
    __syncthreads();
    I batch = ticket, tile = batch;  // Tiles that run together should be neighbours in memory.
    if (ACROSS_IN > 1) batch = course.batches.take_digit(tile);
    else tile = course.tiles.take_digit(batch);
    const I first_line = batch * G::LINES, start = tile * G::SPAN;

    In loaded[ITEMS] = {};
    auto each_input = [&](auto visit) {
      const I step = IS_PACKED ? 1 : course.step_in;
      G::template each<0, ACROSS_IN>(x, lines, first_line, start, course.length, step, visit);
    };
    each_input([&](u32 i, const In* element, u32, bool exists) {
      if (exists) loaded[i] = *element;
    });
    each_input([&](u32 i, const In*, u32 cell, bool) { cells[cell] = Cell(loaded[i]); });
    __syncthreads();

    // What lies past the end of a line is zeros, and affects only results that are not stored.
    const u32 line = threadIdx.x / TEAM;
    Cell* own = cells + G::cell(line, threadIdx.x % TEAM * ITEMS);
    Stretch stretch = {start + threadIdx.x % TEAM * ITEMS};
    auto [before, total] = team_prefix<Op, TEAM>(Op::template total<ITEMS>(own, stretch));
    if (scratch) {
      auto* boxes = reinterpret_cast<Mailbox<typename Op::State>*>(scratch + 1);
      boxes += i64(first_line + line) * course.tiles.value;
      before = Op::merge(look_back<Op, TEAM>(boxes, tile, total), before);
    }
    Op::template run<ITEMS>(before, own, stretch);
    __syncthreads();

    const I step = IS_PACKED ? 1 : course.step_out;
    G::template each<1, ACROSS_OUT>(out, lines, first_line, start, course.length, step,
                                    [&](u32, Out* element, u32 cell, bool exists) {
                                      if (exists) *element = Out(cells[cell]);
                                    });
  }
}
