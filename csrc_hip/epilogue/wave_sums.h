// Where the waves of a workgroup split K: their accumulators are added in LDS, in order. If the grid's y
// splits K too, they go to `partials`, [splits, m, n], and sum_splits.hip adds those in order. Nothing is
// atomic, so the bits never vary.
#pragma once
#include "isa/wave.h"

constexpr int kMaxWaves = 8;

struct WaveSums {
  float sums[2][4][kWaveSize];  // [tile][e][lane]
};

// Two tiles at a time, whose elements are dealt to the waves. `corners` has such `sums` for each wave.
template <int kRowTiles, class Tile, int kTiles, class Corner>
INLINE void finish_tiles(const Tile (&tiles)[kTiles], Corner* corners, int waves, const auto& result,
                         float* partials, int first_token, int first_row) {
  constexpr int kAtOnce = min(2, kTiles) * 4;
  const int wave = wave_index(), lane = lane_index();
#pragma unroll
  for (int first = 0; first < kTiles; first += 2) {
    if (first > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      corners[wave].sums[i / 4][i % 4][lane] = tiles[first + i / 4].sums[i % 4];
    __syncthreads();
    for (int i = wave; i < kAtOnce; i += waves) {
      const int tile = first + i / 4, token = first_token + tile / kRowTiles * 16 + Tile::token(lane, i % 4);
      const int row = first_row + tile % kRowTiles * 16 + Tile::row(lane);
      if (token >= result.m || row >= result.n) continue;
      float sum = 0;
      for (int other = 0; other < waves; ++other) sum += corners[other].sums[i / 4][i % 4][lane];
      if (partials) {
        partials[(i64(blockIdx.y) * result.m + token) * result.n + row] = sum;
      } else {
        result.finish(0, token, row, sum);
      }
    }
  }
}
