// One kernel for every reduction and every layout. cuda/reduce_plan.py chooses its geometry.
//
//   group   the elements that make one result
//   line    those of a group that lie along one chosen dimension
//   tile    up to Depth evenly spaced loads from a line, which a thread issues before it uses any
//   lanes   the threads of a block that share a group
//   parts   the blocks that share a group; if there are several, a second launch merges them
//
// A load is Run neighbours from one line, or one element each from Width neighbouring groups, or a
// single element. Who folds which tile, and the order of the merges, depend on the plan alone, so
// the result is the same to the bit on any grid. Tiny groups have a plainer kernel, at the end.
#include "divisor.cuh"
#include "reduce_short.cuh"

constexpr int MAX_DIMS = 32;
constexpr int MAX_STATE_BYTES = 24;

// A position, or a step between positions. The index counts results for a group, and a group's
// elements in row-major order for a line.
struct Place {
  i64 offset, index;
};

struct Dim {
  Divisor<i64> size;
  Place step;
};

// Some of the input's dimensions, counted through as one. The last needs no division.
struct Space {
  i64 count;
  i64 begin, end;  // The others, in Plan::dims, fastest first.
  Place last_step;
};

struct Plan {
  Space groups, lines;

  // Tile t of a line holds loads t, t + T, t + 2T and so on, where T is the line's number of
  // tiles, so that neighbouring lanes read neighbouring addresses.
  Place step;          // From one element of a line to the next.
  Place jump;          // From one load of a tile to the next.
  i64 tiles;           // In a group.
  i64 long_tiles;      // So many of a line's tiles have one load more than the rest,
  i64 loads;           // which have so many.
  i64 lines_first;     // Whether consecutive tiles belong to consecutive lines or to the same one.
  Divisor<i64> minor;  // The number of whichever comes first.

  // The elements of a line that its tiles cover. With Run > 1, a few at its ends may be left over.
  i64 body;
  i64 group_edges;
  Divisor<i64> line_edges;

  // A block's threads are a (teams, lanes, across) array. Only the middle axis shares a group.
  i64 teams, lanes, across;
  i64 parts;
  Divisor<i64> batches;  // How many blocks it takes to cover every group once.

  Dim dims[MAX_DIMS];

  __device__ Place locate(const Space& space, i64 n) const {
    Place place = {0, 0};
#pragma unroll 1
    for (int d = int(space.begin); d < int(space.end); ++d) {
      i64 coordinate = dims[d].size.take_digit(n);
      place.offset += coordinate * dims[d].step.offset;
      place.index += coordinate * dims[d].step.index;
    }
    return {place.offset + n * space.last_step.offset, place.index + n * space.last_step.index};
  }
};

// One load, kept as whole words until it is used. Unpacking narrow elements any earlier would
// wait for each load before issuing the next.
template <class T, int N>
struct Load {
  static constexpr int COUNT = N;
  Vector<u32, sizeof(T) * N / 4> words;

  __device__ T operator[](int i) const {
    Vector<T, N> elements;
    memcpy(&elements, &words, sizeof(words));
    return elements.at[i];
  }
};

template <class T>
struct Load<T, 1> {
  static constexpr int COUNT = 1;
  T element;

  __device__ T operator[](int) const { return element; }
};

// What an op sees of a tile: the elements of one group, in the order of their indices.
template <class L, int Run, int Depth>
struct Tile {
  static constexpr int MOST = Run * Depth, WIDTH = L::COUNT / Run;

  const L (&loaded)[Depth];
  int loads;
  int column;  // Which of a load's groups this is.
  i64 seen;    // How many elements this thread has folded before.
  i64 first_index, index_per_load, index_per_element;

  __device__ int size() const { return loads * Run; }
  __device__ auto front() const { return loaded[0][column]; }

  __device__ i64 index(u32 slot) const {
    return first_index + slot / Run * index_per_load + slot % Run * index_per_element;
  }

  template <class Visit>
  __device__ void each(Visit visit) const {
#pragma unroll
    for (int k = 0; k < Depth; ++k) {
      if (k > 0 && k >= loads) break;
#pragma unroll
      for (int j = 0; j < Run; ++j) visit(loaded[k][column + j], k * Run + j);
    }
  }
};

// How many elements lie between `line` and the next address that suits a load of Run.
template <int Run, class T>
__device__ int head_of(const T* line) {
  return Run == 1 ? 0 : -u32(reinterpret_cast<u64>(line) / sizeof(T)) % Run;
}

// Folds one thread's share of the group at `x`: every `sharers`-th tile from `rank` on.
template <int Run, int Depth, class Op, class Running, class T, int Width>
__device__ void fold_share(const Op& op, Running (&states)[Width], const T* x, const Plan& plan,
                           int rank, int sharers) {
  using L = Load<T, Run * Width>;
  i64 seen = 0;

#pragma unroll 1
  for (i64 t = rank; t < plan.tiles; t += sharers) {
    i64 tile = t;
    Place line = {0, 0};
    if (plan.lines.count > 1) {
      i64 major = t, minor = plan.minor.take_digit(major);
      tile = plan.lines_first ? major : minor;
      line = plan.locate(plan.lines, plan.lines_first ? minor : major);
    }
    const int loads = int(plan.loads) + (tile < plan.long_tiles);
    const i64 start = head_of<Run>(x + line.offset) + tile * Run;
    const T* source = x + line.offset + (Run > 1 ? start : start * plan.step.offset);

    L loaded[Depth] = {};
#pragma unroll
    for (int k = 0; k < Depth; ++k) {
      if (k == 0 || k < loads) loaded[k] = *reinterpret_cast<const L*>(source);
      source += plan.jump.offset;
    }
#pragma unroll
    for (int column = 0; column < Width; ++column) {
      op.fold(states[column],
              Tile<L, Run, Depth>{loaded, loads, column, seen, line.index + start * plan.step.index,
                                  plan.jump.index, plan.step.index});
    }
    seen += loads * Run;
  }

  // Lines may differ in alignment. Each has the same number of loose elements all the same: only
  // how they divide between its two ends varies.
  if constexpr (Run > 1) {
#pragma unroll 1
    for (i64 e = rank; e < plan.group_edges; e += sharers) {
      i64 number = e, at = plan.line_edges.take_digit(number);
      const Place line = plan.locate(plan.lines, number);
      if (at >= head_of<Run>(x + line.offset)) at += plan.body;
      const Load<T, 1> loaded[] = {{x[line.offset + at]}};
      const i64 index = line.index + at * plan.step.index;
      op.fold(states[0], Tile<Load<T, 1>, 1, 1>{loaded, 1, 0, seen++, index, 0, 0});
    }
  }
}

template <class State>
__device__ State shuffle_down(State state, int distance) {
  u32 words[sizeof(State) / 4];
  memcpy(words, &state, sizeof(State));
#pragma unroll
  for (u32& word : words) word = __shfl_down_sync(FULL_WARP, word, distance);
  memcpy(&state, words, sizeof(State));
  return state;
}

// Leaves in lane 0 the merge of all lanes, by folding the upper half onto the lower until one is
// left. Every thread of the block must call it.
template <class Op, int Width>
__device__ void merge_lanes(const Op& op, typename Op::State (&states)[Width], int lane, int lanes,
                            int across) {
  using State = typename Op::State;
  auto& retired = stash<State, Width>();
  const int team_size = lanes * across;
  const bool within_warp = team_size <= 32 && (team_size & (team_size - 1)) == 0;

#pragma unroll 1
  for (int live = lanes; live > 1;) {
    const int half = (live + 1) / 2, distance = half * across;
    if (!within_warp) {
      if (half <= lane && lane < live) {
#pragma unroll
        for (int i = 0; i < Width; ++i) retired[i][threadIdx.x] = states[i];
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      State other;
      if (within_warp) other = shuffle_down(states[i], distance);
      if (lane + half < live) {
        if (!within_warp) other = retired[i][threadIdx.x + distance];
        states[i] = op.merge(states[i], other);
      }
    }
    live = half;
  }
  if (!within_warp && lanes > 1) __syncthreads();  // The next batch writes `retired` again.
}

// With several parts, writes their states to `partials` as a (parts, results) array instead of
// writing results. Several states a thread need more registers, and so fewer resident blocks.
template <class Op, class T, int Run, int Width, int Depth>
__global__ void __launch_bounds__(THREADS, Width > 1 ? 3 : 4)
    reduce(const T* __restrict__ x, typename Op::State* partials, void* first, void* second,
           const __grid_constant__ Plan plan, const Op op) {
  static_assert(Run == 1 || Width == 1);
  static_assert(sizeof(typename Op::State) <= MAX_STATE_BYTES);
  const u32 teams = plan.teams, lanes = plan.lanes, across = plan.across, parts = plan.parts;
  const u32 row = threadIdx.x / across, team = row / lanes;
  const u32 slot = team * across + threadIdx.x % across;
  const bool spare = team >= teams;
  const u32 lane = spare ? lanes : row % lanes;

#pragma unroll 1
  for (i64 item = blockIdx.x; item < plan.batches.value * parts; item += gridDim.x) {
    i64 part = 0, batch = item;
    if (parts > 1) batch = plan.batches.take_digit(part = item);
    const i64 number = batch * (teams * across) + slot;
    const bool active = !spare && number < plan.groups.count;
    const Place group = plan.locate(plan.groups, number);

    decltype(op.identity()) running[Width];
#pragma unroll
    for (auto& each : running) each = op.identity();
    const int rank = part * lanes + lane;
    if (active) fold_share<Run, Depth>(op, running, x + group.offset, plan, rank, parts * lanes);
    typename Op::State states[Width];
#pragma unroll
    for (int i = 0; i < Width; ++i) states[i] = running[i];
    merge_lanes(op, states, lane, lanes, across);

    if (active && lane == 0) {
      if (parts == 1) {
        op.store(states, {first, second, group.index});
      } else {
#pragma unroll
        for (int i = 0; i < Width; ++i) {
          partials[part * plan.groups.count * Width + group.index + i] = states[i];
        }
      }
    }
  }
}

template <class Op, class T>
__device__ __noinline__ void reduce_alone(Op op, const T* x, i64 step, int length, Outputs out) {
  typename Op::State state[] = {op.identity()};
#pragma unroll 1
  for (int seen = 0; seen < length; ++seen) {
    const Load<T, 1> loaded[] = {{x[seen * step]}};
    op.fold(state[0], Tile<Load<T, 1>, 1, 1>{loaded, 1, 0, seen, seen, 0, 0});
  }
  op.store(state, out);
}

// For groups of a few elements that no vector load suits. There `reduce` would spend most of its
// time on geometry, with one or two loads in flight. Here a thread has Width whole groups of one
// line each, a block's width apart.
template <class Op, class T, int Width, int Depth>
__global__ void __launch_bounds__(THREADS, 4)
    reduce_short(const T* __restrict__ x, void*, void* first, void* second,
                 const __grid_constant__ Plan plan, const Op op) {
  using L = Load<T, 1>;
  const int length = plan.body;

#pragma unroll 1
  for (i64 batch = blockIdx.x; batch < plan.batches.value; batch += gridDim.x) {
    const i64 number = batch * (Width * THREADS) + threadIdx.x;
    const int groups = min(i64(Width * THREADS), plan.groups.count - number);
    Place places[Width];
    decltype(op.identity()) running[Width];
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      // Past the end, read the first group again and drop the result.
      places[i] = plan.locate(plan.groups, i * THREADS < groups ? number + i * THREADS : 0);
      running[i] = op.identity();
    }

#pragma unroll 1
    for (int seen = 0; seen < length; seen += Depth) {
      const int loads = min(Depth, length - seen);
      L loaded[Width][Depth] = {};
#pragma unroll
      for (int k = 0; k < Depth; ++k) {
        const T* source = x + (seen + k) * plan.step.offset;
#pragma unroll
        for (int i = 0; i < Width; ++i) {
          if (k == 0 || k < loads) loaded[i][k] = {source[places[i].offset]};
        }
      }
#pragma unroll
      for (int i = 0; i < Width; ++i) {
        op.fold(running[i], Tile<L, 1, Depth>{loaded[i], loads, 0, seen, seen, 1, 0});
      }
    }

    // Rolled up, since an op's `store` is long. Each turn takes the first, and moves the rest up.
#pragma unroll 1
    for (int done = 0; done < groups; done += THREADS) {
      const Outputs out = {first, second, places[0].index};
      if constexpr (HAS_PLAIN<Op>) {
        if (!op.finish(running[0], length, out))
          reduce_alone<typename Op::Plain>(op, x + places[0].offset, plan.step.offset, length, out);
      } else {
        typename Op::State state[] = {running[0]};
        op.store(state, out);
      }
#pragma unroll
      for (int i = 1; i < Width; ++i) running[i - 1] = running[i], places[i - 1] = places[i];
    }
  }
}
