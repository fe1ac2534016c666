// What the sorts by radix share. A digit is one byte of a key.
#pragma once
#include "topk.cuh"

constexpr u32 DIGITS = 256;

template <class Bits>
__device__ u32 digit_of(Bits bits, const Order& order, u32 shift) {
  return order.key(bits) >> shift & (DIGITS - 1);
}

// The lanes whose digit is this lane's. Eight votes beat `__match_any_sync` on varied digits.
// In C++ they would take more instructions, and much longer to compile.
__device__ inline u32 lanes_with(u32 digit) {
#define VOTE(bit)                                            \
  "and.b32 votes, %1, " #bit "; setp.ne.u32 set, votes, 0;"  \
  "vote.sync.ballot.b32 votes, set, -1;"                     \
  "@!set not.b32 votes, votes; and.b32 %0, %0, votes;"
  u32 peers = FULL_WARP;
  asm volatile("{.reg .pred set; .reg .b32 votes;" VOTE(1) VOTE(2) VOTE(4) VOTE(8)
               VOTE(16) VOTE(32) VOTE(64) VOTE(128) "}" : "+r"(peers) : "r"(digit));
  return peers;
#undef VOTE
}

// Adds each lane's digit to the warp's `counts`. Returns how many of that digit came before it.
__device__ inline u32 rank_in_warp(u32 digit, u16* counts) {
  const u32 peers = lanes_with(digit);
  const u32 rank = counts[digit] + __popc(peers & ((1u << lane()) - 1));
  __syncwarp();
  if (peers >> lane() == 1) counts[digit] = rank + 1;
  __syncwarp();
  return rank;
}
