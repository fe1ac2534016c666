// The element that a stable sort would put in a given place, found without sorting or moving any.
//
// An element's key followed by its index is a number that no other in the line has. A pass counts
// the next digit of those that agree with the digits found so far, and the counts tell that digit
// of the answer. Once a block has a thread for each candidate, a last pass lists them, and each
// finds its own place. For most data that makes three passes, of which one goes to memory.
//
// A block does all passes over a line. If lines are too few to fill the GPU, several blocks share
// each, a launch is one pass, and the block that finishes last draws the conclusion.
//
// If `ranks` is null, the answer is the median, or else the first NaN.
#include "space.cuh"
#include "topk.cuh"

constexpr int BINS_EACH = 8;  // A digit has so many values for each thread.
constexpr int MAX_THREADS = 256;

// What is known of one answer. It starts as zeros.
template <class K, class Index>
struct Search {
  K key, key_mask;
  Index index, index_mask;
  Index below, above;  // How many elements are ruled out on each side.
  u32 bits, is_done;
};

// Where the blocks that share a line meet. It too starts as zeros.
template <class K, class Index>
struct Meeting {
  Search<K, Index> search;
  u32 arrived, listed;
  Index nan_mark;  // The complement of the first NaN's index, or 0.
  Index counts[BINS_EACH * MAX_THREADS];
  Index indices[MAX_THREADS];
  K keys[MAX_THREADS];
};

struct Course {
  i64 length, step;
  i64 parts, part_length;
  i64 index_bits, digit_bits;
  i64 meeting_bytes;
};

template <class T>
__device__ T fresh(const T& stored) {
  return *const_cast<const volatile T*>(&stored);
}

__device__ inline i64 wanted_rank(const i64* ranks, i64 offset, i64 length) {
  return ranks ? max(min(ranks[offset], length - 1), i64(0)) : (length - 1) / 2;
}

// The operands of `space` are the lines, the ranks and the results. `indices` may be null.
// `meetings` is for lines that are shared.
template <class Bits, class Index, bool IS_SHARED, class S>
__global__ void __launch_bounds__(MAX_THREADS)
    kth(Bits* values, i64* indices, Bits* x, const i64* ranks, u8* meetings, const S space,
        const Order order, const Course course) {
  using K = Key<Bits>;
  constexpr int KEY_BITS = 8 * sizeof(Bits), RUNS = sizeof(Bits) == 8 ? 1 : 2;
  __shared__ __align__(16) u32 counts[BINS_EACH * MAX_THREADS];
  __shared__ K keys[MAX_THREADS];
  __shared__ Index origins[MAX_THREADS];
  __shared__ Search<K, Index> shared_search;
  __shared__ u32 listed, is_last;
  __shared__ Index nan_mark;

  const bool nan_wins = !ranks && order.sign;
  auto& own_counts = reinterpret_cast<Run<u32, BINS_EACH>*>(counts)[threadIdx.x];

  for (i64 turn = blockIdx.x; turn < space.count * course.parts; turn += gridDim.x) {
    const i64 item = IS_SHARED ? turn / course.parts : turn, part = turn - item * course.parts;
    const auto offsets = space.offsets(item);
    const Slice<Bits, Index> line = {x + offsets[0], course.step, Index(course.length)};
    const Index rank = wanted_rank(ranks, offsets[1], course.length);
    const Index lead = line.lead(), begin = part * course.part_length;
    const Index end = min(i64(begin) + course.part_length, course.length + i64(lead));
    auto* meeting = reinterpret_cast<Meeting<K, Index>*>(meetings + item * course.meeting_bytes);
    Search<K, Index> search = {};
    if (IS_SHARED) search = meeting->search;

    while (!search.is_done) {
      const Index candidates = line.length - search.below - search.above;
      const bool lists = candidates <= blockDim.x, on_key = search.bits < KEY_BITS;
      const u32 left = (on_key ? KEY_BITS : KEY_BITS + course.index_bits) - search.bits;
      const u32 width = min(left, u32(course.digit_bits)), shift = left - width;
      __syncthreads();
      own_counts = {};
      if (threadIdx.x == 0) listed = 0, nan_mark = 0;
      __syncthreads();

      const u32 digit_mask = (1u << width) - 1;
#pragma unroll 1
      for (Index at = begin + threadIdx.x * RUN; at < end; at += RUNS * RUN * blockDim.x) {
        auto index_of = [&](int i) { return at + i / RUN * RUN * blockDim.x + i % RUN - lead; };
        Run<Bits, RUN> runs[RUNS];
#pragma unroll
        for (int r = 0; r < RUNS; ++r)
          runs[r] = line.template read<RUN>(index_of(r * RUN), Bits(0));
        u32 agree = 0, nans = 0;
#pragma unroll
        for (int i = 0; i < RUNS * RUN; ++i) {
          const K key = order.key(runs[i / RUN][i % RUN]);
          nans |= u32(key == K(order.ceiling)) << i;
          if ((key & search.key_mask) != search.key || index_of(i) >= line.length) continue;
          if (on_key && !lists) atomicAdd(counts + (key >> shift & digit_mask), 1u);
          else agree |= 1u << i;
        }
        if (nan_wins && nans) atomicMax(&nan_mark, ~index_of(__ffs(nans) - 1));
        for (; agree; agree &= agree - 1) {
          const Index index = index_of(__ffs(agree) - 1);
          if ((index & search.index_mask) != search.index) continue;
          const u32 slot = atomicAdd(lists ? &listed : counts + (index >> shift & digit_mask), 1u);
          if (lists) keys[slot] = order.key(line[index]), origins[slot] = index;
        }
      }
      __syncthreads();

      Index own[BINS_EACH], mark = nan_mark;
#pragma unroll
      for (int i = 0; i < BINS_EACH; ++i) own[i] = own_counts[i];
      if (IS_SHARED) {
        Index* totals = meeting->counts + threadIdx.x * BINS_EACH;
#pragma unroll
        for (int i = 0; i < BINS_EACH; ++i) {
          if (own[i]) atomicAdd(totals + i, own[i]);
        }
        if (threadIdx.x < listed) {
          const u32 slot = atomicAdd(&meeting->listed, 1u);
          meeting->keys[slot] = keys[threadIdx.x], meeting->indices[slot] = origins[threadIdx.x];
        }
        if (threadIdx.x == 0 && mark) atomicMax(&meeting->nan_mark, mark);
        __threadfence();
        __syncthreads();
        if (threadIdx.x == 0) is_last = atomicAdd(&meeting->arrived, 1u) == course.parts - 1;
        __syncthreads();
        if (!is_last) break;
        __threadfence();
#pragma unroll
        for (int i = 0; i < BINS_EACH; ++i) own[i] = fresh(totals[i]), totals[i] = 0;
        mark = fresh(meeting->nan_mark);
        keys[threadIdx.x] = fresh(meeting->keys[threadIdx.x]);
        origins[threadIdx.x] = fresh(meeting->indices[threadIdx.x]);
        __syncthreads();
      }

      auto answer = [&](Index index) {
        values[offsets[2]] = line[index];
        if (indices) indices[offsets[2]] = index;
      };
      if (mark) {
        search.is_done = true;
        if (threadIdx.x == 0) answer(~mark);
      } else if (lists) {
        search.is_done = true;
        if (threadIdx.x < candidates) {
          const K key = keys[threadIdx.x];
          const Index index = origins[threadIdx.x];
          Index place = search.below;
#pragma unroll 2
          for (u32 other = 0; other < candidates; ++other)
            place += keys[other] < key || (keys[other] == key && origins[other] < index);
          if (place == rank) answer(index);
        }
      } else {
        Index sum = 0;
#pragma unroll
        for (Index count : own) sum += count;
        Index below = search.below + block_sums(sum).before;
        if (rank - below < sum) {
          u32 bin = threadIdx.x * BINS_EACH;
          Index members = own[0];
#pragma unroll
          for (int i = 1; i < BINS_EACH; ++i) {
            if (rank - below >= members) below += members, members = own[i], ++bin;
          }
          Search<K, Index> next = search;
          const u64 digit = u64(bin) << shift, mask = u64(digit_mask) << shift;
          if (on_key) next.key |= digit, next.key_mask |= mask;
          else next.index |= digit, next.index_mask |= mask;
          next.below = below, next.above = line.length - below - members, next.bits += width;
          shared_search = next;
        }
        __syncthreads();
        search = shared_search;
      }
      if (IS_SHARED) {
        if (threadIdx.x == 0) meeting->search = search, meeting->arrived = 0;
        break;
      }
    }
  }
}

// For lines of up to LENGTH elements, which one thread can hold. It tries each as the answer.
template <class Bits, int LENGTH, class S>
__global__ void __launch_bounds__(MAX_THREADS)
    kth_by_counting(Bits* values, i64* indices, const Bits* x, const i64* ranks, const S space,
                    const Order order, int length, i64 step) {
  for (i64 item = grid_thread(); item < space.count; item += grid_threads()) {
    const auto offsets = space.offsets(item);
    const Bits* line = x + offsets[0];
    Key<Bits> keys[LENGTH];
    int numbers = 0;
#pragma unroll
    for (int i = 0; i < LENGTH; ++i) {
      keys[i] = order.key(i < length ? line[i * step] : Bits(order.worst));
      numbers += keys[i] != Key<Bits>(order.ceiling);
    }
    const bool nan_wins = !ranks && order.sign && numbers < length;
    const int rank = nan_wins ? numbers : wanted_rank(ranks, offsets[1], length);
#pragma unroll 1
    for (int at = 0; at < length; ++at) {
      const Bits bits = line[at * step];
      const Key<Bits> key = order.key(bits);
      int place = 0;
#pragma unroll
      for (int i = 0; i < LENGTH; ++i) place += i < at ? keys[i] <= key : keys[i] < key;
      if (place != rank) continue;
      values[offsets[2]] = bits;
      if (indices) indices[offsets[2]] = at;
    }
  }
}
