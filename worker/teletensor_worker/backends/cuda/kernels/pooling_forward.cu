// Forward pooling. An op is written once, against a window that offers:
//
//   each(visit)    calls visit(value, cell) on the thread's cells in row-major order, and maybe on
//                  some outside the input, which hold the op's `outside()` value
//   merged(part)   combines the parts of all the threads that share the window
//   any(truth)     whether it holds for some thread that must merge in step with this one
//   first_cell, area, uniform

#include "pooling.cuh"

// A sum that overflows is taken again, of terms that are scaled down.
constexpr float UP = 0x1p64f, DOWN = 0x1p-64f;

template <class A, class I>
struct Pick {
  A value;
  I cell;

  __device__ Pick from_lane(int flip) const {
    return {__shfl_xor_sync(FULL_WARP, value, flip), __shfl_xor_sync(FULL_WARP, cell, flip)};
  }

  // The first maximum wins, unless there is a NaN: then the last NaN does.
  __device__ void merge(Pick other) {
    bool tie_won = other.value == value && other.cell < cell;
    bool nan_won = other.value != other.value && (value == value || other.cell > cell);
    if (other.value > value || tie_won || nan_won) *this = other;
  }
};

template <class A>
struct Sum {
  A value;

  __device__ Sum from_lane(int flip) const { return {__shfl_xor_sync(FULL_WARP, value, flip)}; }
  __device__ void merge(Sum other) { value += other.value; }
};

struct Max {
  static constexpr bool RANDOM = false;
  __device__ static float outside() { return __uint_as_float(0xff800000u); }  // -inf

  template <class A, class I, class Window>
  __device__ static Pick<A, I> pool(const Window& window) {
    Pick<A, I> best{outside(), window.first_cell};
    window.each([&](A value, I cell) {
      if (value > best.value || value != value) best = {value, cell};
    });
    return window.merged(best);
  }
};

struct Average {
  static constexpr bool RANDOM = false;
  __device__ static float outside() { return 0; }

  template <class A, class I, class Window>
  __device__ static Pick<A, I> pool(const Window& window) {
    Sum<A> sum{};
    window.each([&](A value, I) { sum.value += value; });
    const A total = window.merged(sum).value;
    A mean = window.area.mean(total);
    if (window.any(!isfinite(total))) {
      Sum<A> scaled{};
      window.each([&](A value, I) { scaled.value += value * DOWN; });
      const A rescued = window.area.mean(window.merged(scaled).value) * UP;
      if (!isfinite(total)) mean = rescued;
    }
    return {mean};
  }
};

// Negative cells and NaNs weigh nothing.
template <class A>
__device__ A weight(A value) {
  return value > 0 ? value : A(0);
}

// Which cell is picked depends on how the running sum rounds, so the sum is taken strictly in
// row-major order, as on the CPU: this op's windows are never shared between threads.
struct Stochastic {
  static constexpr bool RANDOM = true;
  __device__ static float outside() { return 0; }

  template <class A, class I, class Window>
  __device__ static Pick<A, I> pool(const Window& window) {
    A total = 0, running = 0, scale = 1;
    window.each([&](A value, I) { total += weight(value); });
    if (!isfinite(total)) {
      total = 0, scale = DOWN;
      window.each([&](A value, I) { total += weight(value) * DOWN; });
    }
    A threshold = window.uniform * total;
    if (!(threshold <= total)) threshold = 0;  // No cell would reach it: take the first.
    Pick<A, I> pick{};
    bool reached = false;
    window.each([&](A value, I cell) {
      if (!reached) pick = {value, cell};
      running = fma(weight(value), scale, running);
      reached = running >= threshold;
    });
    return pick;
  }
};

// Sums are in double, since the square of a float may be too large or too small for a float.
struct StochasticMean {
  static constexpr bool RANDOM = false;
  __device__ static float outside() { return 0; }

  template <class A, class I, class Window>
  __device__ static Pick<A, I> pool(const Window& window) {
    double total, weighted;
    auto measure = [&](auto scaled) {
      Sum<double> sum{}, squares{};
      window.each([&](A value, I) {
        double wide = scaled(weight(value));
        sum.value += wide;
        squares.value += wide * wide;
      });
      total = window.merged(sum).value, weighted = window.merged(squares).value;
      return total > 0 ? weighted / total : 0.0;
    };
    double mean = measure([](double x) { return x; });
    if constexpr (sizeof(A) == sizeof(double)) {
      const bool is_wild = total > 0 && !(weighted > 1e-280 && weighted < 1e308);
      if (window.any(is_wild)) {
        const double scale = total > 1 ? 0x1p-600 : 0x1p600;
        const double rescued = measure([&](double x) { return x * scale; }) / scale;
        if (is_wild) mean = rescued;
      }
    }
    return {A(mean)};
  }
};

// What an op may ask about a window, other than its cells.
template <class A, class I>
struct Facts {
  I first_cell;
  Count<A> area;
  A uniform;

  template <class Op, class L>
  __device__ static Facts of(const L& layout, const Place<I>& at, I row, const void* uniforms,
                             bool doubles) {
    Facts facts{layout.down.first_cell(row) * layout.pitch + layout.across.first_cell(at.column),
                layout.down.template counted_cells<A>(row) *
                    layout.across.template counted_cells<A>(at.column)};
    if (Op::RANDOM && row < layout.down.pooled) {
      I offset = layout.extra.of(at, row, at.column);
      facts.uniform = doubles ? A(static_cast<const double*>(uniforms)[offset])
                              : A(static_cast<const float*>(uniforms)[offset]);
    }
    return facts;
  }
};

// A window whose cells are in one thread's registers.
template <class A, class I, class Down, class Across>
struct HeldWindow : Facts<A, I> {
  const A (*rows)[Across::KERNEL];
  I corner, pitch;

  template <class Visit>
  __device__ void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < Down::SPAN; i += Down::DILATION) {
#pragma unroll
      for (int j = 0; j < Across::KERNEL; ++j) {
        visit(rows[i][j], corner + i * pitch + j * Across::DILATION);
      }
    }
  }

  template <class Part>
  __device__ Part merged(Part part) const {
    return part;
  }

  __device__ bool any(bool truth) const { return truth; }
};

// Small windows. A thread loads all the cells under ROWS outputs of one column, then pools them.
template <class Op, bool INDICES, class T, class I, class Down, class Across, int ROWS>
__global__ void __launch_bounds__(THREADS)
    pool_strips(const T* __restrict__ x, const void* __restrict__ uniforms, bool doubles,
                T* __restrict__ out, i64* __restrict__ indices,
                const Layout<I, Down, Across> layout) {
  using A = Wide<T>;
  constexpr int HEIGHT = (ROWS - 1) * Down::STRIDE + Down::SPAN;
  const Down& down = layout.down;
  const Across& across = layout.across;
  for (I item = I(blockIdx.x) * THREADS + threadIdx.x; item < layout.walk.items;
       item += I(gridDim.x) * THREADS) {
    Place<I> at = layout.walk.place(item);
    if (at.column >= across.pooled) continue;
    I first_row = at.strip * ROWS, top = down.start(first_row), left = across.start(at.column);

    A cells[HEIGHT][Across::KERNEL];  // The compiler drops the rows that no window uses.
#pragma unroll
    for (int i = 0; i < HEIGHT; ++i) {
#pragma unroll
      for (int j = 0; j < Across::KERNEL; ++j) {
        I h = top + i, w = left + j * Across::DILATION;
        bool inside = within(h, down.size) & within(w, across.size);
        cells[i][j] = load_if(inside, x + layout.input.of(at, h, w), T(Op::outside()));
      }
    }

    Pick<A, I> picks[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      picks[r] = Op::template pool<A, I>(HeldWindow<A, I, Down, Across>{
          Facts<A, I>::template of<Op>(layout, at, first_row + r, uniforms, doubles),
          cells + r * Down::STRIDE, (top + r * Down::STRIDE) * layout.pitch + left, layout.pitch});
    }

#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      I target = (at.plane * down.pooled + first_row + r) * across.pooled + at.column;
      if (first_row + r >= down.pooled) continue;
      out[target] = T(picks[r].value);
      if (INDICES) indices[target] = picks[r].cell;
    }
  }
}

// The threads that share a window, as powers of two: at most a warp, or else the whole block.
struct Team {
  int log_size, log_across;
};

// A window that is read from memory. Its cells are dealt out to the team in both directions.
template <class Op, class T, class I>
struct SharedWindow : Facts<Wide<T>, I> {
  const T* plane;
  const Layout<I>& layout;
  Team team;
  I row, column;

  template <class Visit>
  __device__ void each(Visit visit) const {
    constexpr int BATCH = 4;  // Loads in flight per thread.
    const Axis<I>&down = layout.down, &across = layout.across;
    int member = threadIdx.x & ((1 << team.log_size) - 1);
    I top = down.first_cell(row) + (member >> team.log_across) * down.dilation();
    I left =
        across.first_cell(column) + (member & ((1 << team.log_across) - 1)) * across.dilation();
    I bottom = min(down.start(row) + down.span(), down.size);
    I right = min(across.start(column) + across.span(), across.size);
    I step = across.dilation() << team.log_across, hop = step * layout.input.column;
#pragma unroll 1
    for (I h = top; h < bottom; h += down.dilation() << (team.log_size - team.log_across)) {
      const T* next = plane + (h * layout.input.row + left * layout.input.column);
      I w = left;
      auto visit_batch = [&](bool full) {
        Wide<T> values[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i, next += hop) {
          values[i] = load_if(full || w + i * step < right, next, T(Op::outside()));
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i, w += step) visit(values[i], h * layout.pitch + w);
      };
#pragma unroll 1
      while (w + (BATCH - 1) * step < right) visit_batch(true);
      if (w < right) visit_batch(false);
    }
  }

  // Every thread of the team gets the whole.
  template <class Part>
  __device__ Part merged(Part part) const {
    __shared__ Part warps[32];
    int size = 1 << team.log_size;
    for (int flip = 1; flip < min(size, 32); flip *= 2) part.merge(part.from_lane(flip));
    if (size > 32) {
      __syncthreads();  // The previous merge has been read.
      if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = part;
      __syncthreads();
      part = warps[threadIdx.x % (size / 32)];
      for (int flip = 1; flip < size / 32; flip *= 2) part.merge(part.from_lane(flip));
    }
    return part;
  }

  // Of a merged value, which is the same all through a team that is larger than a warp.
  __device__ bool any(bool truth) const { return __any_sync(FULL_WARP, truth); }
};

// Windows of any size, up to a whole plane. Every strip is one row high.
template <class Op, bool INDICES, class T, class I>
__global__ void __launch_bounds__(1024)
    pool_teams(const T* __restrict__ x, const void* __restrict__ uniforms, bool doubles,
               T* __restrict__ out, i64* __restrict__ indices, const Layout<I> layout,
               const Team team) {
  using A = Wide<T>;
  I teams = blockDim.x >> team.log_size;
  for (I first = blockIdx.x * teams; first < layout.walk.items; first += gridDim.x * teams) {
    // Merging needs every thread, so a team with no window repeats another's and writes nothing.
    I item = first + (threadIdx.x >> team.log_size);
    Place<I> at = layout.walk.place(min(item, layout.walk.items - 1));
    bool needed = item < layout.walk.items && at.column < layout.across.pooled;
    at.column = min(at.column, layout.across.pooled - 1);
    Pick<A, I> pick = Op::template pool<A, I>(SharedWindow<Op, T, I>{
        Facts<A, I>::template of<Op>(layout, at, at.strip, uniforms, doubles),
        x + layout.input.of(at, 0, 0), layout, team, at.strip, at.column});
    if (needed && (threadIdx.x & ((1 << team.log_size) - 1)) == 0) {
      I target = (at.plane * layout.down.pooled + at.strip) * layout.across.pooled + at.column;
      out[target] = T(pick.value);
      if (INDICES) indices[target] = pick.cell;
    }
  }
}
