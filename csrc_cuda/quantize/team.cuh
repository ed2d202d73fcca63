// The threads that share a scale.
#pragma once
#include "ptx/sync.cuh"

// Among each `count` neighbours in a warp, which is a power of two.
INLINE u32 largest_of_lanes(u32 largest, u32 count) {
#pragma unroll
  for (u32 lanes = 1; lanes < kWarpSize; lanes *= 2) {
    if (lanes < count) largest = max(largest, __shfl_xor_sync(~0u, largest, lanes));
  }
  return largest;
}

// By every thread of the block. A team is a power of two of a warp's lanes, or else the whole block.
template <int kThreads>
INLINE u32 largest_of_team(u32 largest, u32 team) {
  largest = largest_of_lanes(largest, team);
  if (team <= kWarpSize) return largest;
  __shared__ u32 of_warp[kThreads / kWarpSize];
  if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  largest = of_warp[lane_index() % (kThreads / kWarpSize)];
  __syncthreads();  // before the next call writes there
  return largest_of_lanes(largest, kThreads / kWarpSize);
}
