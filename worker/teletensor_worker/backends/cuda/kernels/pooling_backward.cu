// Backward pooling, as a gather: each input cell adds up what the windows over it send, in a fixed
// order. Scattering from the windows would need a pass of zeros first, and atomics, whose order
// varies. A gather also never uses a caller's index as an address, only compares it with its own.

#include "pooling.cuh"

// The windows `base + first` to `base + last` may cover a run of cells. The run starts `phase`
// cells after window `base` does.
template <class I>
struct Reach {
  I base, phase, first, last;
};

// The run is LENGTH cells from `start`, which counts the padding. For a compiled axis the bounds
// are constants, so loops over them unroll, and may include windows that do not exist. There a run
// is either one cell or a whole number of strides, and then starts where a window does. For any
// other axis, the bounds hold just the windows that exist and overlap the run.
template <int LENGTH, class I, class Along>
__device__ Reach<I> reach(const Along& axis, I start) {
  I base = axis.strides_in(start), phase = start - base * axis.stride();
  if constexpr (Along::COMPILED) {
    constexpr int FIRST = -(Along::SPAN - 1) / Along::STRIDE, LAST = (LENGTH - 1) / Along::STRIDE;
    return {base, LENGTH > 1 ? 0 : phase, FIRST, LAST};
  } else {
    I first = phase < axis.span() ? -axis.strides_in(axis.span() - 1 - phase) : 1;
    I last = min(axis.strides_in(phase + LENGTH - 1), axis.pooled - 1 - base);
    return {base, phase, max(first, -base), last};
  }
}

// A thread takes ROWS cells of one column. With PICKED, a window's gradient goes to the cell that
// `indices` names. Without, it is shared out evenly.
template <bool PICKED, class T, class I, class Down, class Across, int ROWS>
__global__ void __launch_bounds__(THREADS, 4)
    gather_gradients(const T* __restrict__ grad, const i64* __restrict__ indices,
                     T* __restrict__ out, const Layout<I, Down, Across> layout) {
  using A = Wide<T>;
  const Down& down = layout.down;
  const Across& across = layout.across;
  for (I item = I(blockIdx.x) * THREADS + threadIdx.x; item < layout.walk.items;
       item += I(gridDim.x) * THREADS) {
    Place<I> at = layout.walk.place(item);
    if (at.column >= across.size) continue;
    I top = at.strip * ROWS - (Down::COMPILED ? down.padding % Down::STRIDE : 0);
    Reach<I> rows = reach<ROWS>(down, top + down.padding);
    Reach<I> columns = reach<1>(across, at.column + across.padding);

    A sums[ROWS] = {};
#pragma unroll
    for (I i = rows.first; i <= rows.last; ++i) {
      I row = rows.base + i;
      bool covered[ROWS];
      I cells[ROWS];  // The indices that this row of windows may name.
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        covered[r] = down.covers(rows.phase + r - i * down.stride());
        cells[r] = covered[r] ? (top + r) * layout.pitch + at.column : -1;
      }

      A shares = 0;
#pragma unroll
      for (I j = columns.first; j <= columns.last; ++j) {
        I column = columns.base + j;
        I distance = columns.phase - j * across.stride();
        bool sends = Across::COMPILED ? within(row, down.pooled) & within(column, across.pooled) &
                                            across.covers(distance)
                                      : across.dilation() == 1 || across.covers(distance);
        A gradient = load_if(sends, grad + layout.input.of(at, row, column), T(0.0f));
        if constexpr (PICKED) {
          i64 index = load_if(sends, indices + layout.extra.of(at, row, column), i64(0));
          if (index < 0 || index != I(index)) gradient = 0;
#pragma unroll
          for (int r = 0; r < ROWS; ++r) {
            if (Down::COMPILED && !covered[r]) continue;  // Decided while compiling.
            if (I(index) == cells[r]) sums[r] += gradient;
          }
        } else {
          auto area =
              down.template counted_cells<A>(row) * across.template counted_cells<A>(column);
          A share = area.mean(gradient);
          if (sends) shares += share;
        }
      }
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        if (!PICKED && covered[r]) sums[r] += shares;
      }
    }

#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      if (!within(top + r, down.size)) continue;
      out[(at.plane * down.size + top + r) * across.size + at.column] = T(sums[r]);
    }
  }
}
