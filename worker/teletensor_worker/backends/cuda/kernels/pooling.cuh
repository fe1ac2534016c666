// What the forward and backward pooling kernels share: the geometry, and who works on what.
//
// Pooling does little arithmetic for each byte, so its speed is set by how few instructions go into
// finding the bytes. Small windows are therefore compiled in, which unrolls every loop, and a
// thread works down a strip of rows, which shares one index calculation and the rows that windows
// have in common. Neighbouring threads take neighbouring columns, so their accesses coalesce.
//
// I, the type of every index, is i32 unless the host finds that something might not fit.
#pragma once

#include "common.cuh"
#include "divisor.cuh"

constexpr int THREADS = 256;

// The type that arithmetic on T is done in.
template <class T>
struct Widen {
  using Type = float;
};
template <>
struct Widen<double> {
  using Type = double;
};
template <class T>
using Wide = typename Widen<T>::Type;

// A number of cells to divide by. `/` calls a subroutine for awkward operands, zero among them, and
// loads cannot be moved ahead of that call. Refining a product with the reciprocal has no branch,
// and rounds a normal quotient as `/` would for any count below about 10^5.
template <class A>
struct Count {
  A cells, reciprocal;

  __device__ static Count of(A cells) {
    A reciprocal = __fdividef(1.0f, cells);
    if (sizeof(A) > sizeof(float)) reciprocal *= fma(-reciprocal, cells, A(2));
    return {cells, reciprocal};
  }

  __device__ Count operator*(Count other) const {
    return {cells * other.cells, reciprocal * other.reciprocal};
  }

  __device__ A mean(A sum) const {
    A rough = sum * reciprocal, missing = fma(-rough, cells, sum);
    return missing == missing ? fma(missing, reciprocal, rough) : rough;
  }
};

// Whether 0 <= index < size.
__device__ inline bool within(i32 index, i32 size) { return u32(index) < u32(size); }
__device__ inline bool within(i64 index, i64 size) { return u64(index) < u64(size); }

// Compiles to a predicated load rather than a branch, so all of a thread's loads can be in flight.
template <class T>
__device__ T load_if(bool wanted, const T* address, T otherwise) {
  return wanted ? *address : otherwise;
}

// The windows along the height or the width. K, S and D are the kernel size, stride and dilation,
// or 0 for what comes from the launch: all three, or all but D.
template <class I, int K = 0, int S = 0, int D = 0>
struct Axis {
  static constexpr bool COMPILED = K > 0;
  static constexpr int KERNEL = K, STRIDE = S, DILATION = D, SPAN = (K - 1) * D + 1;

  I size, pooled, padding;
  I counted_padding;  // How much of the padding an average counts as cells.
  I given_span;
  Divisor<I> given_stride, given_dilation;

  // From a window's first cell to its last, inclusive.
  __device__ I span() const { return COMPILED ? SPAN : given_span; }
  __device__ I stride() const { return COMPILED ? S : given_stride.value; }
  __device__ I dilation() const { return D ? D : given_dilation.value; }
  __device__ I strides_in(I n) const { return COMPILED ? n / stride() : given_stride.quotient(n); }
  __device__ I dilations_in(I n) const { return D ? n / dilation() : given_dilation.quotient(n); }

  // Negative if the window starts in the padding.
  __device__ I start(I window) const { return window * stride() - padding; }

  __device__ I first_cell(I window) const {
    I skipped = max(-start(window), I(0));
    return start(window) + dilations_in(skipped + dilation() - 1) * dilation();
  }

  template <class A>
  __device__ Count<A> counted_cells(I window) const {
    I end = min(start(window) + span(), size + counted_padding);
    return Count<A>::of(end - max(start(window), -counted_padding));
  }

  // Whether a window has a cell this far from its start.
  __device__ bool covers(I distance) const {
    return within(distance, span()) && dilations_in(distance) * dilation() == distance;
  }
};

template <class I>
struct Place {
  I image, channel, strip, column;
  I plane;  // image * channels + channel
};

template <class I>
struct Strides {
  I image, channel, row, column;

  __device__ I of(const Place<I>& at, I h, I w) const {
    return at.image * image + at.channel * channel + h * row + w * column;
  }
};

// Numbers the strips in the output's order. If the input has its channels last in memory, that
// order would use one element of each sector it loads, so the channels are interleaved instead: a
// warp takes a small group of columns in each of several channels. The last group may overhang.
template <class I>
struct Walk {
  I items, interleaved;
  Divisor<I> columns, groups, strips, channels;

  __device__ Place<I> place(I item) const {
    Place<I> at;
    at.column = columns.take_digit(item);
    if (interleaved) {
      at.channel = channels.take_digit(item);
      at.column += groups.take_digit(item) * columns.value;
      at.strip = strips.take_digit(item);
    } else {
      at.strip = strips.take_digit(item);
      at.channel = channels.take_digit(item);
    }
    at.image = item;
    at.plane = item * channels.value + at.channel;
    return at;
  }
};

template <class I, class Down = Axis<I>, class Across = Axis<I>>
struct Layout {
  Walk<I> walk;
  Down down;
  Across across;
  I pitch;           // The index of cell (h, w) is h * pitch + w.
  Strides<I> input;  // Of x, or of the gradient.
  Strides<I> extra;  // Of the uniform numbers, or of the indices.
};
