// The scales that change along K, as far as a lane of the decode kernel needs them for one chunk of one band.
// They are loaded a chunk ahead, or only prefetched into L2.
//
// `for_each` names them to `visit(decoder, where they are kept, their tensor, row, group)`. There, `k`
// is where this lane's first vector starts, and `left` what is left of the chunk from there.
#pragma once
#include "decode/schedule.cuh"
#include "epilogue/gated.cuh"
#include "ptx/sync.cuh"

struct NoScales {
  static constexpr bool kOnAccumulators = false;

  template <class... Anything>
  INLINE void for_each(Anything&&...) {}
  INLINE GroupScales of_vector(int /*tile*/, int /*step*/, int /*half*/) const { return {}; }
  INLINE bool are_usual(int /*tile*/) const { return false; }
};

// For a decoder that applies them: those of each vector of weights.
template <class B, int kBandTiles, int kSteps>
struct VectorScales {
  static constexpr bool kOnAccumulators = false;

  GroupScales words[kBandTiles][kSteps * kTileHalves];

  template <class Epilogue, class Schedule, class Visit>
  INLINE void for_each(const Epilogue& epilogue, const Schedule& schedule, int band, int k, int left,
                       Visit visit) {
#pragma unroll
    for (int i = 0; i < kBandTiles * kTileHalves * kSteps; ++i) {
      const int tile = i / (kTileHalves * kSteps), half = i / kSteps % kTileHalves, step = i % kSteps;
      const int row = band + tile * schedule.partition.tile_rows + 8 * half + lane_index() / 4;
      if (row < schedule.end && step * 4 * B::kPerVector < left) {
        visit(B{}, words[tile][step * kTileHalves + half], epilogue.scales.inner_b, epilogue.weight_row(row),
              first_group<B>(u32(k) / B::kPerVector + 4 * step));
      }
    }
  }

  INLINE GroupScales of_vector(int tile, int step, int half) const {
    return words[tile][step * kTileHalves + half];
  }
  INLINE bool are_usual(int tile) const { return B::are_usual(words[tile]); }
};

// For one that does not. A warp's slice of a chunk is one group, and the scales go with this lane's
// accumulators: two tokens, by two rows of each half of a tile.
template <class A, class B, int kBandTiles, int kSteps>
struct AccumulatorScales : NoScales {
  static constexpr bool kOnAccumulators = true;

  GroupScales a[2], b[kBandTiles][kTileHalves][2];

  template <class Epilogue, class Schedule, class Visit>
  INLINE void for_each(const Epilogue& epilogue, const Schedule& schedule, int band, int k, int left,
                       Visit visit) {
    static_assert(kSteps * 4 * B::kPerVector == B::kGroup, "a slice must be one group");
    const int lane = lane_index(), group = u32(k) / B::kGroup;
    if (left + k % B::kGroup <= 0) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 8 * i + lane / 4;
      if (token < schedule.operands.m) visit(A{}, a[i], epilogue.scales.inner_a, token, group);
    }
#pragma unroll
    for (int i = 0; i < kBandTiles * 4; ++i) {
      const int row = band + i / 4 * schedule.partition.tile_rows + i / 2 % 2 * 8 + 2 * (lane % 4) + i % 2;
      if (row < schedule.end)
        visit(B{}, b[i / 4][i / 2 % 2][i % 2], epilogue.scales.inner_b, epilogue.weight_row(row), group);
    }
  }

  // For element e of an accumulator.
  INLINE float factor(int tile, int half, int e) const {
    return A::factor(a[e / 2].scale) * B::factor(b[tile][half][e % 2].scale);
  }
};

template <class A, class B, int kBandTiles, int kSteps>
using ChunkScales = Either<B::kGroup == 0, NoScales,
                           Either<B::kAppliesScales, VectorScales<B, kBandTiles, kSteps>,
                                  AccumulatorScales<A, B, kBandTiles, kSteps>>>;
