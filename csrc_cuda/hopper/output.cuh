// How a warp of the Hopper kernel stores its 16 x kColumns accumulators, with no barrier and no help.
// hopper/tma_output.cuh has the quicker way. Both take a function that gives each fragment of 8 columns.
#pragma once
#include "epilogue/output_tile.cuh"
#include "hopper/math.cuh"

constexpr int kOutputBufferBytes = 2048;

// The scales of a warp's rows and columns. They are loaded before the tile is multiplied, each column's by
// one lane.
template <class Config>
struct TileScales {
  static constexpr bool kSwapped = Config::kSwapped;
  static constexpr int kColumns = Config::kColumns;
  float of_row[2], of_column[(kColumns + kWarpSize - 1) / kWarpSize];

  INLINE TileScales(const BiasEpilogue&, const WarpTile&) {}

  INLINE TileScales(const ScaledEpilogue& epilogue, const WarpTile& tile) {
    const Scale &rows = kSwapped ? epilogue.scales.b : epilogue.scales.a,
                &columns = kSwapped ? epilogue.scales.a : epilogue.scales.b;
    of_row[0] = rows.at(tile.lane_row(0)), of_row[1] = rows.at(tile.lane_row(1));
#pragma unroll
    for (int i = 0; i * kWarpSize < kColumns; ++i)
      of_column[i] = columns.at(tile.column_at<kColumns, kColumnSides<Config>>(i * kWarpSize + lane_index()));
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

// The warps of a team. Where the rows have two sides, those at the same place of each make the same results.
template <class Config>
struct TeamWarps {
  static constexpr int kCount = Config::kRows / kWarpRows, kSides = kRowSides<Config>,
                       kPlaces = kCount / kSides;

  static INLINE int team(u32 warp) { return Config::kTeams > 1 ? warp / kCount : 0; }
  static INLINE int in_team(u32 warp) { return warp - team(warp) * kCount; }
  static INLINE int side(u32 warp) { return kSides > 1 && in_team(warp) >= kPlaces; }
  static INLINE int place(u32 warp) { return in_team(warp) - side(warp) * kPlaces; }

  // From a warp's output buffers to those at the same place of the second side.
  static constexpr int kSideBytes = kPlaces * Config::kOutputBuffers * kOutputBufferBytes;

  static INLINE void sync_sides(u32 warp) {
    constexpr int kLastBarrier = 15;
    kSides == 2 ? sync_threads<2 * kWarpSize>(kLastBarrier - place(warp)) : __syncwarp();
  }
};

// Any result, bias and epilogue, through an output tile in one buffer. With kSwapped, the accumulators' rows
// are the result's columns. Two warps that make the same results read each other's buffers, and store half
// each.
template <class Config, class Sum, class Fragments, class Epilogue>
INLINE void store_by_warp(Fragments fragment, u32 buffer, const Epilogue& epilogue, const WarpTile& at,
                          int warp) {
  using Warps = TeamWarps<Config>;
  constexpr bool kSwapped = Config::kSwapped, kTogether = Warps::kSides == 2;
  constexpr int kFragments = Config::kColumns / 8, kSums = Epilogue::kSums, kSides = kColumnSides<Config>;
  // Four are faster, but beside the widest tile's accumulators only an int32 result has the registers.
  constexpr bool kIsTight = kSums == 1 && (kSwapped || (kFragments == 32 && !kIsInteger<Sum>));
  constexpr int kAtOnce = kIsTight || kFragments % 4 ? 2 : 4, kWidth = 8 * kAtOnce,
                kOfSide = kAtOnce / kSides;
  using Tile = OutputTile<Sum, 1, kSwapped ? kWidth : 16, kSwapped ? 16 : kWidth, kSwapped>;
  constexpr int kResults = Tile::kRuns / kSums, kRounds = (kResults + kWarpSize - 1) / kWarpSize;
  const Tile tile{buffer};
  const auto run = [&](int result, int i) {
    return kTogether ? Warps::side(warp) * kResults + result : Tile::template run_for<Epilogue>(result, i);
  };
#pragma unroll 1
  for (int first = 0; first < kFragments / kSides && at.column + 8 * first < at.columns; first += kOfSide) {
#pragma unroll
    for (int j = 0; j < kFragments / kSides; j += kOfSide) {
      if (j != first) continue;  // registers cannot be indexed
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const Accumulator<Sum> acc = fragment(j + i % kOfSide + i / kOfSide * kFragments / 2);
        tile.write(0, 0, 8 * i, acc, 0), tile.write(0, 8, 8 * i, acc, 1);
      }
    }
    Warps::sync_sides(warp);
    Run<Sum> totals[kRounds][kSums] = {};
#pragma unroll
    for (int i = 0; i < kRounds * kSums; ++i) {
      const Tile from{buffer + kTogether * (i % kSums - Warps::side(warp)) * Warps::kSideBytes};
      from.add_to(totals[i / kSums][i % kSums],
                  run((i / kSums * kWarpSize + lane_index()) % kResults, i % kSums), load_shared);
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      // Or the addresses would all be made beforehand, and need more registers than the largest tiles have.
      const int result = i * kWarpSize + lane_index() + kSwapped * zero_after(first);
      const int m = Tile::run_row(run(result, 0)) + (kSwapped ? at.column + 8 * first : at.row);
      const int n = Tile::run_column(run(result, 0)) + (kSwapped ? at.row : at.column + 8 * first);
      const int left = (kSwapped ? at.rows : at.columns) - n;
      if ((kResults >= kWarpSize || result < kResults) && m < (kSwapped ? at.columns : at.rows) && left > 0)
        epilogue.store(m, n, totals[i], left);
    }
    Warps::sync_sides(warp);
  }
}
