// How a warp of the Hopper kernel stores its 16 x kColumns accumulators, with no barrier and no help.
// hopper/tma_output.cuh has the quicker way. Both take a function that gives each fragment of 8 columns.
#pragma once
#include "epilogue/output_tile.cuh"
#include "hopper/math.cuh"

constexpr int kOutputBufferBytes = 2048;

// The scales of a warp's rows and columns. They are loaded before the tile is multiplied, each column's by
// one lane.
template <bool kSwapped, int kColumns>
struct TileScales {
  float of_row[2], of_column[(kColumns + kWarpSize - 1) / kWarpSize];

  INLINE TileScales(const BiasEpilogue&, const WarpTile&) {}

  INLINE TileScales(const ScaledEpilogue& epilogue, const WarpTile& tile) {
    const Scale &rows = kSwapped ? epilogue.scales.b : epilogue.scales.a,
                &columns = kSwapped ? epilogue.scales.a : epilogue.scales.b;
    of_row[0] = rows.at(tile.lane_row(0)), of_row[1] = rows.at(tile.lane_row(1));
#pragma unroll
    for (int i = 0; i * kWarpSize < kColumns; ++i)
      of_column[i] = columns.at(min(tile.column + i * kWarpSize + lane_index(), tile.columns - 1));
  }

  // Fragment j, with the scales applied.
  template <class Sum>
  INLINE Accumulator<Sum> apply(const BiasEpilogue&, const Accumulator<Sum>& acc, int /*j*/) const {
    return {acc.value[0], acc.value[1], acc.value[2], acc.value[3]};
  }

  template <class Sum>
  INLINE Accumulator<float> apply(const ScaledEpilogue& epilogue, const Accumulator<Sum>& acc, int j) const {
    Accumulator<float> scaled;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int holder = j % 4 * 8 + Accumulator<float>::column(lane_index(), i);
      const float column = __shfl_sync(~0u, of_column[j / 4], holder);
#pragma unroll
      for (int e = i; e < 4; e += 2) {
        const float row = of_row[e / 2];
        Sum sum = acc.value[e];
        pin(sum);  // or all would be scaled at once, into registers of their own
        scaled.value[e] = epilogue.scaled(sum, kSwapped ? column : row, kSwapped ? row : column);
      }
    }
    return scaled;
  }
};

// Any result and bias, through an output tile in one buffer. With kSwapped, the accumulators' rows are the
// result's columns.
template <bool kSwapped, class Sum, int kFragments, class Fragments>
INLINE void store_by_warp(Fragments fragment, u32 buffer, const BiasEpilogue& epilogue, int first_row,
                          int first_column, int rows, int columns) {
  // Four are faster, but beside the widest tile's accumulators only an int32 result has the registers.
  constexpr bool kIsTight = kSwapped || (kFragments == 32 && !kIsInteger<Sum>);
  constexpr int kAtOnce = kIsTight || kFragments % 4 ? 2 : 4, kWidth = 8 * kAtOnce;
  using Tile = OutputTile<Sum, 1, kSwapped ? kWidth : 16, kSwapped ? 16 : kWidth, kSwapped>;
  const Tile tile{buffer};
#pragma unroll 1
  for (int first = 0; first < kFragments && first_column + 8 * first < columns; first += kAtOnce) {
#pragma unroll
    for (int j = 0; j < kFragments; j += kAtOnce) {
      if (j != first) continue;  // registers cannot be indexed
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Accumulator<Sum> acc = fragment(j + i);
        tile.write(0, 0, 8 * i, acc, 0), tile.write(0, 8, 8 * i, acc, 1);
      }
    }
    __syncwarp();
    Run<Sum> totals[Tile::kRuns / kWarpSize] = {};
#pragma unroll
    for (int i = 0; i < Tile::kRuns / kWarpSize; ++i)
      tile.add_to(totals[i], i * kWarpSize + lane_index(), load_shared);
#pragma unroll
    for (int i = 0; i < Tile::kRuns / kWarpSize; ++i) {
      // Or the addresses would all be made beforehand, and need more registers than the largest tiles have.
      const int run = i * kWarpSize + lane_index() + kSwapped * zero_after(first);
      const int m = Tile::run_row(run) + (kSwapped ? first_column + 8 * first : first_row);
      const int n = Tile::run_column(run) + (kSwapped ? first_row : first_column + 8 * first);
      const int left = (kSwapped ? rows : columns) - n;
      if (m < (kSwapped ? columns : rows) && left > 0) epilogue.store(m, n, totals[i], left);
    }
    __syncwarp();
  }
}
