// Copies a batch of buffers to or from the fixed places that a graph's kernels know.
// Every buffer starts at a multiple of 16 bytes, and has `share` blocks to itself.
#include "common.cuh"

constexpr int BATCH = 32;  // As in replay.py.

struct Words {
  u64 at[BATCH];
};

using Bytes16 = Vector<u64, 2>;

template <bool INWARD>
__global__ void shuttle(const __grid_constant__ Words moving, const __grid_constant__ Words fixed,
                        const __grid_constant__ Words sizes, u32 share) {
  const u32 which = blockIdx.x / share;
  const u64 first = blockIdx.x % share * blockDim.x + threadIdx.x, nbytes = sizes.at[which];
  const u8* from = reinterpret_cast<const u8*>(INWARD ? moving.at[which] : fixed.at[which]);
  u8* to = reinterpret_cast<u8*>(INWARD ? fixed.at[which] : moving.at[which]);
  for (u64 i = first; i < nbytes / 16; i += share * blockDim.x)
    reinterpret_cast<Bytes16*>(to)[i] = reinterpret_cast<const Bytes16*>(from)[i];
  if (const u64 last = nbytes / 16 * 16 + first; last < nbytes) to[last] = from[last];
}
