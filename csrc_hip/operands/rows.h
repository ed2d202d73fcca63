// Which rows of an operand a tile takes.
#pragma once
#include "epilogue/result.h"

// Evenly spaced rows. Those from `count` on lie past an edge, and it may be negative.
struct RowRun {
  int member, first, step, count;

  INLINE int row(int index) const { return first + index * step; }
};

// A tile's tokens, or its rows of b. For the latter, `first` and `end` count the result's columns.
//
// With a gated function, kPeriod rows of gates are followed by the rows that they gate, and so on. Then the
// two sums of a result are in the same lane, however b is stored. Otherwise kPeriod is 0.
template <int kPeriod = 0>
struct TileRows {
  int member, first, end;

  static INLINE int sum(u32 index) { return kPeriod ? index / max(kPeriod, 1) % 2 : 0; }
  INLINE int column(u32 index) const {
    constexpr u32 kRun = max(kPeriod, 1);
    return first + (kPeriod ? index / (2 * kRun) * kRun + index % kRun : index);
  }
  INLINE bool has(u32 index) const { return column(index) < end; }

  // Past the edge it repeats the last.
  INLINE int row(u32 index) const {
    const int own = min(column(index), end - 1);
    return kPeriod ? row_of(own, sum(index), end) : own;
  }

  // It holds to the end of a period.
  INLINE RowRun run_from(u32 index) const {
    return {member, row(index), kPeriod && EpilogueFunction::kInterleaved ? 2 : 1, end - column(index)};
  }
};

// The rows of b for a wave that multiplies so many.
template <int kWaveRows>
using WeightRows = TileRows<kSumsPerResult == 2 ? kWaveRows / 2 : 0>;
