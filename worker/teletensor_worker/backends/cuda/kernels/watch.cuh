// How a kernel reports bad data without the host waiting for it. cuda/flags.py is the host's half.
//
// Each client has one word of flags on the device, and each op that can fail is lent a bit of it.
// The host knows which of those ops a tensor comes from, and hands a kernel their bits as a mask.
#pragma once

#include "common.cuh"

// As in flags.py, which has the messages.
enum class Fault : u32 {
  NONE,
  BAD_INDEX,        // value: the index; limit: the size of its dimension
  BAD_UNSIGNED_INDEX,
  ZERO_DIVISOR,
  BAD_PROBABILITY,  // value: the bits of a double
  BAD_RANGE,        // value and limit: the bits of two doubles
  BAD_WEIGHT,
  FEW_WEIGHTS,      // value: how many are not zero; limit: how many samples are wanted
  SHORT_SOURCE,     // value: how many elements a mask picks; limit: how many the source has
};

struct Report {
  Fault fault;
  u32 step;
  i64 value, limit;
};

struct Watch {
  u64* raised;
  u64 watched;     // The flags of the op's operands, and its own.
  Report* report;  // Null if the op has no flag.
  u32 bit;         // Its own flag.
  u32 step;        // Which step of a program this is.

  // Whether an earlier kernel has found a fault that forbids this one to write.
  __device__ bool tripped() const { return watched && *raised & watched; }

  // The first thread to get here reports. Data that an earlier fault has spoiled is no new fault.
  __device__ void fail(const Report& found) const {
    if (!report || *const_cast<volatile u64*>(raised) & watched) return;
    if (!(atomicOr(raised, 1ull << bit) >> bit & 1)) *report = found;
  }

  __device__ void fail(Fault fault, i64 value = 0, i64 limit = 0) const {
    fail({fault, step, value, limit});
  }
};
