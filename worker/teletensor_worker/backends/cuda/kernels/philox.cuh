// Philox4x32-10, from Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
// It has no state: the bits are a function of a 64-bit key and a counter, so they do not depend on
// which thread computes them, nor on the card.
#pragma once

#include "common.cuh"

struct RandomBits {
  u32 at[4];
};

__device__ inline RandomBits philox(u64 key, u64 counter) {
  u32 a = counter, b = counter >> 32, c = 0, d = 0, low_key = key, high_key = key >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u64 first = u64(0xd2511f53u) * a, second = u64(0xcd9e8d57u) * c;
    a = u32(second >> 32) ^ b ^ low_key;
    b = u32(second);
    c = u32(first >> 32) ^ d ^ high_key;
    d = u32(first);
    low_key += 0x9e3779b9u;
    high_key += 0xbb67ae85u;
  }
  return {a, b, c, d};
}
