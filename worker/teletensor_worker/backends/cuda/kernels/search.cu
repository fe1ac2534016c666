// searchsorted. It compares keys, so NaN is the greatest, the zeros tie, and subnormals count.
#include "space.cuh"
#include "topk.cuh"

// The operands of `space` are the results, the sequences and the values.
template <class Bits, class S>
__global__ void __launch_bounds__(256)
    search_sorted(i64* out, const Bits* __restrict__ sequences, const Bits* __restrict__ values,
                  const S space, const Order order, i64 length, i64 step, bool right) {
  using I = typename S::Integer;
  for (i64 item = grid_thread(); item < space.count; item += grid_threads()) {
    const auto offsets = space.offsets(item);
    const Bits* sequence = sequences + offsets[1];
    const Key<Bits> key = order.key(values[offsets[2]]);
    I found = 0;
    for (I rest = length; rest; rest /= 2) {
      const Key<Bits> probe = order.key(sequence[(found + rest / 2) * I(step)]);
      if (right ? probe <= key : probe < key) found += rest - rest / 2;
    }
    out[offsets[0]] = found;
  }
}
