// Distances between all pairs of points. cuda/distance.py chooses among three ways:
//
//   by_tiles    sums the differences of 64 by 64 pairs at a time, as a matrix product would
//   by_pairs    gives each pair a thread or a warp, where there are too few points to fill tiles
//   from_dots   takes |a - b|^2 = |a|^2 + |b|^2 - 2 a.b, with the products from the tensor cores
//
// Arithmetic is in C, which is float unless the result is double. Whatever that cannot be trusted
// with is done again by a warp: a pair so near that the formula cancels, or a sum that leaves the
// range of C. Only the latter takes doubles.
#include "space.cuh"

constexpr int THREADS = 256;
constexpr int SIDE = 64, EACH = 4, APART = SIDE / EACH;  // A thread has EACH by EACH pairs.
constexpr int DEPTH = 16;                                // Coordinates in shared memory at once.
constexpr int CARRY_EVERY = 256;  // So many terms are summed in C, and those sums in a double.

enum Norm { COUNT, MANHATTAN, EUCLIDEAN, GREATEST, POWER };

// The operands of each kernel's `batch` are the result, a and b. The result's rows are runs.
struct Problem {
  i64 m, n, width, pitch;
  i64 a_down, a_across, b_down, b_across;
  double p;
};

template <class C, class V>
__device__ bool is_trusted(V sum) {
  return sizeof(C) == 4 ? sum > V(1e-28) && sum < V(1e37) : sum > 1e-280 && sum < 1e300;
}

// The steps of `sqrt`, without the branch to those for the ends of the range. They are slow to
// compile, and a tile does its untrusted sums again.
__device__ inline float root_of_trusted(float x) {
  float inverse;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  const float guess = __fmul_rn(x, inverse);
  return fmaf(fmaf(-guess, guess, x), inverse / 2, guess);
}

// A fifth of the steps of `pow`, to run and to compile. Its error grows with p, but the root takes
// that back: it moves a distance by 6e-6 at most, and that only at the ends of the range.
__device__ inline float power(float x, float p) {
  int exponent;
  const float fraction = frexpf(x, &exponent);
  return exp2f(fmaf(p, exponent, p * __log2f(fraction)));
}
__device__ inline double power(double x, double p) { return pow(x, p); }

__device__ __noinline__ double any_root(double x, double p) { return pow(x, 1 / p); }

template <Norm NORM, class C>
struct Metric {
  C p;

  template <class V>
  __device__ static V join(V a, V b) {
    return NORM != GREATEST ? a + b : a > b || a != a ? a : b;
  }

  __device__ C add(C sum, C gap) const {
    if constexpr (NORM == COUNT) return sum + (gap != 0);
    else if constexpr (NORM == EUCLIDEAN) return fma(gap, gap, sum);
    else if constexpr (NORM == POWER) return sum + power(fabs(gap), p);
    else return join(sum, C(fabs(gap)));
  }

  // Powers up to 1 bring a number no nearer to the ends of the range.
  template <class V>
  __device__ bool doubts(V sum) const {
    return (NORM == EUCLIDEAN || (NORM == POWER && p > 1)) && !is_trusted<C>(sum);
  }

  template <class V>
  __device__ C root(V sum) const {
    if constexpr (NORM == EUCLIDEAN) return sqrt(C(sum));
    else if constexpr (NORM == POWER) return any_root(sum, p);
    else return sum;
  }
};

// One pair, by a team of 1 or 32 lanes.
template <int TEAM, Norm NORM, class C, class T>
__device__ __noinline__ C one_pair(const T* a, const T* b, i64 width, i64 a_across, i64 b_across,
                                   Metric<NORM, C> metric) {
  auto over_team = [](double value, auto join) {
#pragma unroll 1
    for (int distance = 1; distance < TEAM; distance *= 2)
      value = join(value, __shfl_xor_sync(FULL_WARP, value, distance));
    return value;
  };
  const int member = threadIdx.x % TEAM;
  double total = 0;
  for (i64 first = member; first < width; first += CARRY_EVERY * TEAM) {
    C sum = 0;
#pragma unroll 4
    for (i64 k = first; k < min(first + CARRY_EVERY * TEAM, width); k += TEAM)
      sum = metric.add(sum, C(a[k * a_across]) - C(b[k * b_across]));
    total = metric.join(total, double(sum));
  }
  total = over_team(total, [&](double x, double y) { return metric.join(x, y); });
  if (!metric.doubts(total) || total != total) return metric.root(total);

  // Measured by the largest difference, no power is above 1 and their sum is at least 1.
  auto gap = [&](i64 k) { return fabs(double(C(a[k * a_across])) - double(C(b[k * b_across]))); };
  double largest = 0;
#pragma unroll 1
  for (i64 k = member; k < width; k += TEAM) largest = fmax(largest, gap(k));
  largest = over_team(largest, [](double x, double y) { return fmax(x, y); });
  if (largest == 0 || isinf(largest)) return largest;
  const Metric<NORM, double> wide = {metric.p};
  total = 0;
#pragma unroll 1
  for (i64 k = member; k < width; k += TEAM) total = wide.add(total, gap(k) / largest);
  return largest * wide.root(over_team(total, [](double x, double y) { return x + y; }));
}

template <int TEAM, Norm NORM, class C, class T, class S>
__global__ void __launch_bounds__(THREADS)
    by_pairs(T* out, const T* a, const T* b, const S pairs, const Problem problem) {
  // Here `pairs` has the points as its last two axes, and counts whole teams.
  for (i64 pair = (i64(blockIdx.x) * THREADS + threadIdx.x) / TEAM; pair < pairs.count;
       pair += i64(gridDim.x) * (THREADS / TEAM)) {
    const auto at = pairs.offsets(pair);
    const C distance = one_pair<TEAM>(a + at[1], b + at[2], problem.width, problem.a_across,
                                      problem.b_across, Metric<NORM, C>{C(problem.p)});
    if (threadIdx.x % TEAM == 0) out[at[0]] = T(distance);
  }
}

// A block's pairs. Pair (i, j) of a thread is row + APART * i and column + APART * j of the tile.
template <Norm NORM, class C, class T>
struct Tile {
  const Problem& problem;
  const Metric<NORM, C> metric = {C(problem.p)};
  const int row = threadIdx.x / APART, column = threadIdx.x % APART;
  i64 item, top, left;
  int rows, columns;
  T* out;
  const T *a, *b;
  C distances[EACH][EACH];
  u32 doubts = 0;  // A bit for each pair.

  __device__ static u32 along(i64 points) { return (points + SIDE - 1) / SIDE; }

  template <class S>
  __device__ static i64 count(const S& batch, const Problem& problem) {
    return i64(batch.count) * along(problem.m) * along(problem.n);
  }

  template <class S>
  __device__ Tile(u32 number, T* out, const T* a, const T* b, const S& batch,
                  const Problem& problem)
      : problem(problem) {
    left = i64(number % along(problem.n)) * SIDE, number /= along(problem.n);
    top = i64(number % along(problem.m)) * SIDE, item = number / along(problem.m);
    rows = min(problem.m - top, i64(SIDE)), columns = min(problem.n - left, i64(SIDE));
    const auto at = batch.offsets(item);
    this->out = out + at[0] + top * problem.pitch + left;
    this->a = a + at[1] + top * problem.a_down, this->b = b + at[2] + left * problem.b_down;
  }

  template <class Visit>
  __device__ static void each(Visit visit) {
#pragma unroll
    for (int at = 0; at < EACH * EACH; ++at) visit(at / EACH, at % EACH);
  }

  // Calls visit(i, j, element) for the pairs that exist, in a matrix whose tile starts at `corner`.
  template <class E, class Visit>
  __device__ void each_in(E* corner, i64 pitch, Visit visit) const {
    E* own = corner + row * pitch + column;
#pragma unroll
    for (int i = 0; i < EACH; ++i, own += APART * pitch) {
#pragma unroll
      for (int j = 0; j < EACH; ++j) {
        if (APART * i < rows - row && APART * j < columns - column) visit(i, j, own[APART * j]);
      }
    }
  }

  __device__ u32 existing() const {
    const int down = (rows - row + APART - 1) / APART,
              across = (columns - column + APART - 1) / APART;
    return ((1u << across) - 1) * 0x1111 & ((1u << EACH * down) - 1);
  }

  // A thread fetches coordinate `column` of the points that are its rows.
  __device__ Vector<C, EACH> fetch(const T* points, int count, i64 down, i64 across, i64 first) {
    Vector<C, EACH> found = {};
    const T* point = points + row * down + (first + column) * across;
    const int left = first + column < problem.width ? count - row : 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i, point += APART * down) {
      if (APART * i < left) found.at[i] = C(*point);
    }
    return found;
  }

  __device__ void sum_differences() {
    static_assert(DEPTH == APART);
    __shared__ Vector<C, EACH> of_a[DEPTH][APART + 1], of_b[DEPTH][APART + 1];
    volatile double totals[EACH * EACH];  // Seldom used, so kept out of the registers.
    C sums[EACH][EACH] = {};
    Vector<C, EACH> next_a = {}, next_b = {};
    // Each turn fetches for the next, and the first does nothing else.
#pragma unroll 1
    for (i64 first = -DEPTH; first < problem.width;) {
      __syncthreads();
      of_a[column][row] = next_a, of_b[column][row] = next_b;
      __syncthreads();
      const int depth = first < 0 ? 0 : min(problem.width - first, i64(DEPTH));
      first += DEPTH;
      next_a = fetch(a, rows, problem.a_down, problem.a_across, first);
      next_b = fetch(b, columns, problem.b_down, problem.b_across, first);
      constexpr int AT_ONCE = NORM == POWER ? 1 : 4;  // Coordinates past the end are zeros.
#pragma unroll 1
      for (int done = 0; done < depth; done += AT_ONCE) {
#pragma unroll
        for (int k = 0; k < AT_ONCE; ++k) {
          const auto x = of_a[done + k][row], y = of_b[done + k][column];
#pragma unroll
          for (int at = 0; at < EACH * EACH; ++at) {
            C& sum = sums[at / EACH][at % EACH];
            sum = metric.add(sum, x.at[at / EACH] - y.at[at % EACH]);
          }
        }
      }
      if (sizeof(C) == 4 && first && first % CARRY_EVERY == 0) {
        each([&](int i, int j) {
          volatile double& total = totals[i * EACH + j];
          total = metric.join(first > CARRY_EVERY ? double(total) : 0.0, double(sums[i][j]));
          sums[i][j] = 0;
        });
      }
    }
    if (sizeof(C) == 4 && problem.width > CARRY_EVERY - DEPTH) {
      each([&](int i, int j) {
        sums[i][j] = metric.join(double(totals[i * EACH + j]), double(sums[i][j]));
      });
    }
    doubts = 0;
    each([&](int i, int j) {
      const C sum = sums[i][j];
      doubts |= metric.doubts(sum) << (i * EACH + j);
      if constexpr (NORM == EUCLIDEAN && sizeof(C) == 4) distances[i][j] = root_of_trusted(sum);
      else distances[i][j] = metric.root(sum);
    });
    doubts &= existing();
  }

  __device__ void store() {
    each_in(out, problem.pitch, [&](int i, int j, T& result) { result = T(distances[i][j]); });
    for (u32 lanes; (lanes = __ballot_sync(FULL_WARP, doubts));) {
      const int lane = __ffs(lanes) - 1, pair = __ffs(__shfl_sync(FULL_WARP, doubts, lane)) - 1;
      const int owner = threadIdx.x / 32 * 32 + lane;
      const int i = owner / APART + APART * (pair / EACH),
                j = owner % APART + APART * (pair % EACH);
      const C distance = one_pair<32>(a + i * problem.a_down, b + j * problem.b_down, problem.width,
                                      problem.a_across, problem.b_across, metric);
      if (threadIdx.x == owner) out[i * problem.pitch + j] = T(distance), doubts &= doubts - 1;
    }
  }
};

// Does the tiles that are marked in `wanted`, or all if that is null.
template <Norm NORM, class C, class T, class S>
__global__ void __launch_bounds__(THREADS, sizeof(C) == 4 ? 3 : 2)
    by_tiles(T* out, const T* a, const T* b, const bool* wanted, const S batch,
             const __grid_constant__ Problem problem) {
  using Pairs = Tile<NORM, C, T>;
  if (wanted) {  // Mostly there is none, which all threads together learn soonest.
    bool any = false;
#pragma unroll 1
    for (i64 number = blockIdx.x + i64(threadIdx.x) * gridDim.x;
         number < Pairs::count(batch, problem); number += i64(THREADS) * gridDim.x)
      any |= wanted[number];
    if (!__syncthreads_or(any)) return;
  }
  for (i64 number = blockIdx.x; number < Pairs::count(batch, problem); number += gridDim.x) {
    if (wanted && !wanted[number]) continue;
    Pairs tile(number, out, a, b, batch, problem);
    tile.sum_differences();
    tile.store();
  }
}

// What `from_dots` needs of a point besides its factors.
template <class C>
struct alignas(2 * sizeof(C)) Summary {
  C square;  // Of its length, or NaN if that is not to be trusted.
  C scale;   // What its factors were divided by.
};

// The mean of a few of b's points. Measured from there, few pairs cancel, even in a far cloud.
template <class C, class T, class S>
__global__ void __launch_bounds__(THREADS)
    find_origin(C* origins, const T* b, const S batch, const Problem problem) {
  constexpr int SAMPLES = 16;
  for (i64 at = i64(blockIdx.x) * THREADS + threadIdx.x; at < batch.count * problem.width;
       at += i64(gridDim.x) * THREADS) {
    const T* first =
        b + batch.offsets(at / problem.width)[2] + at % problem.width * problem.b_across;
    C mean = 0;
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i)
      mean += C(first[problem.n / SAMPLES * i * problem.b_down]) / SAMPLES;
    origins[at] = isfinite(mean) ? mean : 0;
  }
}

// Makes each point a row of factors of type F, with a warp for each.
//
// A float is scaled into the range of float16, and split into a high and a low part. With three
// TERMS, a's rows are (low, high, high) and b's are (high, low, high). Their product then has 22
// bits, and adds its small terms first.
template <int TERMS, class F, class C, class T, class S>
__global__ void __launch_bounds__(THREADS)
    make_factors(F* factors, Summary<C>* summaries, const C* origins, const T* points,
                 const S batch, const Problem problem, i64 padded, bool is_b) {
  const u32 count = is_b ? problem.n : problem.m, lane = threadIdx.x % 32;
  const i64 across = is_b ? problem.b_across : problem.a_across;
  for (u32 number = (blockIdx.x * THREADS + threadIdx.x) / 32; number < batch.count * count;
       number += gridDim.x * (THREADS / 32)) {
    const auto at = batch.offsets(number / count);
    const T* point =
        points + (is_b ? at[2] : at[1]) + number % count * (is_b ? problem.b_down : problem.a_down);
    const C* origin = origins + number / count * problem.width;
    auto coordinate = [&](i64 k) {
      return k < problem.width ? C(point[k * across]) - origin[k] : 0;
    };

    C largest = 0, scale = 1;
#pragma unroll 4
    for (i64 k = lane; k < problem.width; k += 32) largest = fmax(largest, fabs(coordinate(k)));
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      largest = fmax(largest, __shfl_xor_sync(FULL_WARP, largest, distance));
    if (sizeof(F) == 2 && is_trusted<C>(largest))
      scale = __uint_as_float(__float_as_uint(largest) & 0x7f800000u) / 8192;

    F* row = factors + number * TERMS * padded;
    const C shrink = 1 / scale;
    double square = 0;
    for (i64 first = lane; first < padded; first += 32 * DEPTH) {
      C sum = 0;
#pragma unroll 4
      for (i64 k = first; k < min(first + 32 * DEPTH, padded); k += 32) {
        const C x = coordinate(k) * shrink;
        const F high = F(x), low = F(x - C(high));
        row[(TERMS - 1) * padded + k] = high;
        if (TERMS == 3) row[k] = is_b ? high : low, row[padded + k] = is_b ? low : high;
        const C kept = TERMS == 3 ? x : C(high);
        sum = fma(kept, kept, sum);
      }
      square += sum;
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      square += __shfl_xor_sync(FULL_WARP, square, distance);
    square = square * scale * scale;
    if (largest != 0 && !is_trusted<C>(square)) square = __uint_as_float(0x7fc00000u);
    if (lane == 0) summaries[number] = {C(square), scale};
  }
}

__device__ inline double quick_root(double x) { return sqrt(x); }

__device__ inline float quick_root(float x) {
#if __CUDA_ARCH__ >= 800
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return sqrt(x);
#endif
}

// `dots` is a (batch, m, n) array with rows `pitch` apart, and may be the result itself. A pair is
// trusted if its square keeps `share` of the sum of its points' squares. A tile with many others is
// marked in `given_up`, for `by_tiles`.
template <class C, class T, class S>
__global__ void __launch_bounds__(THREADS, sizeof(C) == 4 ? 4 : 2)
    from_dots(T* out, const T* a, const T* b, const C* dots, const Summary<C>* of_a,
              const Summary<C>* of_b, bool* given_up, const S batch,
              const __grid_constant__ Problem problem, i64 pitch, double share) {
  constexpr int MANY_DOUBTFUL_THREADS = THREADS / 2;
  using Pairs = Tile<EUCLIDEAN, C, T>;
  for (i64 number = blockIdx.x; number < Pairs::count(batch, problem); number += gridDim.x) {
    Pairs tile(number, out, a, b, batch, problem);
    const i64 top = tile.item * problem.m + tile.top, left = tile.item * problem.n + tile.left;
    C products[EACH][EACH] = {};
    tile.each_in(dots + top * pitch + tile.left, pitch,
                 [&](int i, int j, C dot) { products[i][j] = dot; });
    Summary<C> x[EACH], y[EACH];
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      x[i] = (of_a + top)[min(tile.row + APART * i, tile.rows - 1)];
      y[i] = (of_b + left)[min(tile.column + APART * i, tile.columns - 1)];
    }
    tile.each([&](int i, int j) {
      const C both = x[i].square + y[j].square;
      const C square = fma(products[i][j] * (-2 * x[i].scale), y[j].scale, both);
      tile.doubts |= !(square > both * C(share)) << (i * EACH + j);
      tile.distances[i][j] = quick_root(square);
    });
    tile.doubts &= tile.existing();
    const bool gives_up = __syncthreads_count(tile.doubts) > MANY_DOUBTFUL_THREADS;
    if (threadIdx.x == 0) given_up[number] = gives_up;
    if (!gives_up) tile.store();
  }
}
