// Ops for `reduce_short` on narrow floats. So few elements make a group that a double for each
// summary would be as slow as one for each element. These have no summary, and in place of `store`:
//
//   Plain                           the op in double precision, which has the same fields
//   finish(running, count, outputs) writes the results, or returns false to have `Plain` do so
#pragma once

#include "compensated.cuh"
#include "reduce_sums.cuh"

struct ShortSum : Sum<double> {
  using Plain = Sum<double>;

  __device__ CompensatedSum identity() const { return {}; }

  template <class Tile>
  __device__ void fold(CompensatedSum& sum, const Tile& tile) const {
    tile.each([&](auto x, int) { sum.add(x); });
  }

  __device__ bool finish(CompensatedSum sum, int, Outputs out) const {
    const float count = divisor, total = (count == 1 ? sum : sum.over(count)).rounded();
    type.store(out.first, out.at, total);
    return isfinite(total);
  }
};

struct ShortProduct : Product<double> {
  using Plain = Product<double>;

  __device__ CompensatedProduct identity() const { return {}; }

  template <class Tile>
  __device__ void fold(CompensatedProduct& product, const Tile& tile) const {
    tile.each([&](auto x, int) { product.multiply(x); });
  }

  __device__ bool finish(CompensatedProduct product, int, Outputs out) const {
    type.store(out.first, out.at, product.rounded());
    return product.is_tame;
  }
};

// Deviations are measured from the mean of the first tile, so a constant group gives exactly zero.
struct ShortMoments : Moments {
  using Plain = Moments;

  struct Running {
    float pivot, largest;
    CompensatedSum sum, squares;
  };

  __device__ Running identity() const { return {}; }

  template <class Tile>
  __device__ void fold(Running& running, const Tile& tile) const {
    if (tile.seen == 0) {
      float front = tile.front(), sum = 0;
      tile.each([&](auto x, int) { sum += float(x) - front; });
      running.pivot = front + __fdividef(sum, tile.size());
    }
    tile.each([&](auto x, int) {
      CompensatedSum deviation = {float(x), 0};
      deviation.add(-running.pivot);
      running.sum.add(deviation.value), running.sum.error += deviation.error;
      running.squares.add_product(deviation.value, deviation.value);
      running.squares.error += 2 * deviation.value * deviation.error;
      running.largest = fmaxf(running.largest, fabsf(deviation.value));
    });
  }

  __device__ bool finish(Running running, int count, Outputs out) const {
    auto [pivot, largest, sum, squares] = running;
    CompensatedSum mean = sum.over(count);
    squares.add_product(-mean.value, sum.value);
    squares.error -= mean.value * sum.error + mean.error * sum.value;
    mean.add(pivot);
    const float variance = squares.over(divisor).rounded();
    type.store(out.first, out.at, root ? sqrtf(variance) : variance);
    if (out.second) type.store(out.second, out.at, mean.rounded());
    return variance < 1e37f && (largest > 1e-12f || largest == 0);
  }
};

template <class Op, class = void>
constexpr bool HAS_PLAIN = false;
template <class Op>
constexpr bool HAS_PLAIN<Op, decltype(void(sizeof(typename Op::Plain)))> = true;
