// Where the warps of a block, which split K, add up their accumulators for one band.
//
// The accumulators lie in shared memory as they lay in registers. Thread i adds element i of each warp's, in
// the order of the warps, and so finishes one result of each tile.
#pragma once
#include "decode/schedule.cuh"
#include "ptx/accumulator.cuh"
#include "ptx/sync.cuh"

template <class Sum, int kBandTiles, int kWarps>
struct WarpPartials {
  static constexpr int kThreads = kWarps * kWarpSize;
  static_assert(kThreads == kTileHalves * kWarpSize * 4, "a thread finishes one result of each tile");

  Accumulator<Sum> of[kBandTiles][kWarps][kTileHalves][kWarpSize];

  // This thread's result within a tile.
  static INLINE int token() { return Accumulator<Sum>::row(threadIdx.x / 4 % kWarpSize, threadIdx.x % 4); }
  static INLINE int row() {
    return threadIdx.x / 4 / kWarpSize * 8 + Accumulator<Sum>::column(threadIdx.x / 4, threadIdx.x % 4);
  }

  INLINE void gather(const Accumulator<Sum> (&sums)[kBandTiles][kTileHalves], int tokens) {
    sync_threads<kThreads>();  // the previous band's have been read
#pragma unroll
    for (int i = 0; i < kBandTiles * kTileHalves; ++i) {
      const int tile = i / kTileHalves, half = i % kTileHalves;
      if (quad_index() < tokens) of[tile][threadIdx.x / kWarpSize][half][lane_index()] = sums[tile][half];
    }
    sync_threads<kThreads>();
  }

  INLINE Sum total(int tile) const {
    Sum sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp)
      sum += reinterpret_cast<const Sum*>(of[tile][warp])[threadIdx.x];
    return sum;
  }
};
