// The scales that a lane of the decode kernel needs for one chunk of one group, loaded a chunk ahead.
//
// Each policy's `for_each` names them: `visit(where it is kept, its scale, its row, its block)`, as `load`
// takes them.
#pragma once
#include "decode/schedule.cuh"
#include "formats/decoders.cuh"
#include "formats/scales.cuh"
#include "ptx/sync.cuh"

template <int kGroupTiles, int kSteps>
struct NoScales {
  static constexpr bool kOnSums = false;

  static INLINE void load() {}
  template <class... Anything>
  INLINE void for_each(Anything&&...) {}
  INLINE bool are_usual(int /*tile*/) const { return false; }
};

// A vector of weights is one block. `k` is where this lane's first starts, and `left` what is left from
// there.
template <int kGroupTiles, int kSteps>
struct MxScales {
  static constexpr bool kOnSums = false;

  u32 of[kGroupTiles][kSteps][kTileRows / 8];

  static INLINE void load(u32& to, const Scale& scale, int row, int block) { to = scale.byte_at(row, block); }

  // In the whole warp.
  INLINE bool are_usual(int tile) const {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) largest = max(largest, of[tile][i / 2][i % 2]);
    return __all_sync(~0u, largest <= FromMxfp4<Bf16>::kLargestUsualScale);
  }

  template <class Schedule, class Visit>
  INLINE void for_each(const ScaledEpilogue& epilogue, const Schedule& schedule, int group, int k, int left,
                       Visit visit) {
#pragma unroll
    for (int i = 0; i < kGroupTiles * 2 * kSteps; ++i) {
      const int tile = i / (2 * kSteps), h = i / kSteps % 2, step = i % kSteps;
      const int row = group + tile * schedule.partition.tile_rows + 8 * h + lane_index() / 4;
      if (row < schedule.end && step * 4 * kMxBlock < left)
        visit(of[tile][step][h], epilogue.scales.inner_b, row, u32(k) / kMxBlock + 4 * step);
    }
  }
};

// A warp's slice of a chunk is one block, and the scales go with this lane's sums.
template <int kGroupTiles, int kSteps>
struct BlockScales {
  static constexpr bool kOnSums = true;
  static_assert(kSteps == 2, "two steps of FP8 make a block");

  u32 a[2], b[kGroupTiles][kTileRows / 8][2];

  static INLINE void load(u32& to, const Scale& scale, int row, int block) {
    to = __float_as_uint(scale.at(row, block));
  }

  template <class Schedule, class Visit>
  INLINE void for_each(const ScaledEpilogue& epilogue, const Schedule& schedule, int group, int k, int left,
                       Visit visit) {
    const int lane = lane_index(), block = u32(k) / kScaleBlock;
    if (left + k % kScaleBlock <= 0) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 8 * i + lane / 4;
      if (token < schedule.operands.m) visit(a[i], epilogue.scales.inner_a, token, block);
    }
#pragma unroll
    for (int i = 0; i < kGroupTiles * 4; ++i) {
      const int row = group + i / 4 * schedule.partition.tile_rows + i / 2 % 2 * 8 + 2 * (lane % 4) + i % 2;
      if (row < schedule.end) visit(b[i / 4][i / 2 % 2][i % 2], epilogue.scales.inner_b, row, block);
    }
  }

  INLINE float of(int tile, int h, int e) const {
    return __uint_as_float(a[e / 2]) * __uint_as_float(b[tile][h][e % 2]);
  }
};
