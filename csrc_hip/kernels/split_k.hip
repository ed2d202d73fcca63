// out = a @ b.T + bias for at most 128 rows of a (tokens), on 16 x 16 matrix instructions.
//
// A workgroup takes all the tokens, kRowTiles * 16 rows of b, and one split of K: the grid is row groups by
// splits. Its eight waves take turns along the split, a cache line at a time. A wave loads whole lines, eight
// lanes to a row, and turns them into MFMA's order through its own corner of LDS, so the main loop has no
// barrier.
//
// The accumulators meet as in epilogue/wave_sums.h. Several splits are how a small N fills the chip.
//
// Config: Format, kScaled, kTokenTiles, kRowTiles.
#include "epilogue/wave_sums.h"
#include "isa/memory.h"
#include "kernels/accumulators.h"
#include "kernels/rows.h"

using Tile = MfmaTile<Config::Format>;

constexpr int kTokenTiles = Config::kTokenTiles, kRowTiles = Config::kRowTiles;
constexpr int kWaves = kMaxWaves;
constexpr int kLineVectors = 8;
constexpr int kStep = kLineVectors * kPerVector;
constexpr int kTilesInFlight = kTokenTiles < 4 ? 4 : 2;  // of weights; the activations need registers too
constexpr int kSteps = kRowTiles < kTilesInFlight ? kTilesInFlight / kRowTiles : 1;

struct Arguments : RowArguments {
  float* partials;  // [splits, m, n], or null for one split
  int split_length;
};

// 16 rows by one step.
struct Fragment {
  Vector half[2];
};

union Corner {
  Vector lines[16][kLineVectors + 1];  // the padding spreads a column over the banks
  decltype(WaveSums::sums) sums;

  // From rows lane / 8 and 8 + lane / 8, to the two halves of the step in row lane % 16.
  INLINE Fragment rearrange(const Fragment& loaded) {
    const int lane = lane_index();
    for (int h = 0; h < 2; ++h) lines[8 * h + lane / kLineVectors][lane % kLineVectors] = loaded.half[h];
    sync_wave();
    const Fragment operand = {{lines[lane % 16][lane / 16], lines[lane % 16][4 + lane / 16]}};
    sync_wave();
    return operand;
  }
};

template <auto kLoad>
INLINE Fragment load_fragment(Rows matrix, int first_row, int row_end, int k, int k_end) {
  const int row = first_row + lane_index() / kLineVectors, at = k + lane_index() % kLineVectors * kPerVector;
  return {{kLoad(matrix.at(row, at), at < k_end && row < row_end),
           kLoad(matrix.at(row + 8, at), at < k_end && row + 8 < row_end)}};
}

extern "C" __global__ __launch_bounds__(kWaves* kWaveSize) void split_k(Arguments args) {
  __shared__ Corner corners[kWaves];
  const int m = args.result.m, n = args.result.n;
  const int wave = wave_index();
  const int first_row = blockIdx.x * kRowTiles * kTileSize;
  const int k_begin = blockIdx.y * args.split_length, k_end = min(args.k, k_begin + args.split_length);
  Corner& corner = corners[wave];

  Tile tiles[kTokenTiles * kRowTiles] = {};
  for (int start = k_begin + wave * kStep; start < k_end; start += kSteps * kWaves * kStep) {
    Fragment weights[kSteps][kRowTiles], x[kSteps][kTokenTiles];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int at = start + step * kWaves * kStep;
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        weights[step][r] = load_fragment<load_once>(args.b, first_row + kTileSize * r, n, at, k_end);
      }
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t)
        x[step][t] = load_fragment<load>(args.a, kTileSize * t, m, at, k_end);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (start + step * kWaves * kStep >= k_end) continue;
#pragma unroll
      for (Fragment& fragment : weights[step]) fragment = corner.rearrange(fragment);
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
        const Fragment tokens = corner.rearrange(x[step][t]);
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
          const int h = i / kRowTiles, r = i % kRowTiles;
          tiles[t * kRowTiles + r].add(tokens.half[h], weights[step][r].half[h]);
        }
      }
    }
  }
  finish_tiles<kRowTiles>(tiles, corners, kWaves, args.result, args.partials, 0, first_row);
}
