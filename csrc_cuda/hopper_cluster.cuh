// Where the blocks of a cluster split K in the Hopper kernel. Warp w's sums belong to block w % blocks: the
// same warp of each other block sends its own there, as they lie in registers, and they are added in order of
// rank.
//
// Such a cluster has one tile. Its barriers must be ready in all blocks before any sends.
#pragma once
#include "accumulator.cuh"
#include "cluster.cuh"
#include "sync.cuh"

// True in the warp that then has the totals. `landed` is this warp's barrier, for one arrival.
template <class Sum, int kFragments>
INLINE bool add_across_cluster(Accumulator<Sum> (&sums)[kFragments], int warp, u32 inboxes, Barrier& landed) {
  constexpr int kFragmentBytes = kWarpSize * sizeof(Accumulator<Sum>), kBytes = kFragments * kFragmentBytes;
  const u32 rank = blockIdx.y, blocks = gridDim.y, owner = warp % blocks;
  const u32 inbox = inboxes + warp / blocks * (blocks - 1) * kBytes + lane_index() * sizeof(Accumulator<Sum>);
  if (rank != owner) {
    const u32 to = address_in_block(owner, inbox + (rank - (rank > owner)) * kBytes);
    const u32 counter = address_in_block(owner, shared_address(&landed));
#pragma unroll
    for (int j = 0; j < kFragments; ++j) send(to + j * kFragmentBytes, bit_cast<uint4>(sums[j]), counter);
    return false;
  }
  if (lane_index() == 0) landed.arrive_expecting((blocks - 1) * kBytes);
  landed.wait(0);
#pragma unroll 1
  for (u32 sender = 0; sender < blocks - 1; ++sender) {
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      const auto other =
          bit_cast<Accumulator<Sum>>(load_shared(inbox + sender * kBytes + j * kFragmentBytes));
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[j].value[e] += other.value[e];
    }
  }
  return true;
}
