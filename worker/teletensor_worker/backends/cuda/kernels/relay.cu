// A graph's arguments are fixed, and flags are lent anew for each run. So a graph's kernels watch
// a word of their own, which these two join to the client's. Each runs on one thread.
#include "watch.cuh"

constexpr u64 INHERITED = 1, OWN = 2;

struct Relay {
  u64 raised;
  Report report;
};

__global__ void relay_in(Relay* relay, const Watch outer) {
  relay->raised = outer.tripped() ? INHERITED : 0;
}

__global__ void relay_out(const Relay* relay, const Watch outer) {
  if (relay->raised & OWN) outer.fail(relay->report);
}
