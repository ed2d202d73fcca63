// The largest magnitude of the values that share a scale, as the bits of an fp32 value.
#pragma once
#include "formats/encoder.cuh"
#include "ptx/sync.cuh"

// What an encoder must be told of 16-bit values, along with their largest.
template <class Format>
constexpr ElementFormat kHalfFormat = kIsSame<Format, Fp16> ? ElementFormat::kFp16 : ElementFormat::kBf16;

// Of eight 16-bit floats.
template <class Format>
INLINE u32 largest_of_vector(uint4 v) {
  u32 pair = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) pair = __vmaxu2(pair, word_of(v, i) & twice(0x7fff));
  return __float_as_uint(Format::to_float(max(pair & 0xffff, pair >> 16)));
}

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
