// What one CTA of the Hopper kernel computes: some of the scheduler's tiles, over one split of K.
//
// K is counted in lines (k-blocks). A line is 128 bytes of K, or 128 values where weights are decoded, for
// each team. Where CTAs are paired, a tile of the scheduler's is two of theirs, one above the other, and they
// share their columns' operand.
//
// TMA is several times slower past a tensor's edge than within it. So a last tile is moved back until it ends
// at the edge, and stores some of its neighbour's results again, with the same bits.
#pragma once
#include "ptx/sync.cuh"
#include "schedule/grouped.cuh"
#include "weights/lines.cuh"

constexpr int kLineBytes = 128;

// What the host chooses for each problem, with no new compilation.
struct HopperPlan {
  int paired;
  int first_row, first_column;  // of this launch. An earlier one has the outputs before them.
  int last_row, last_column;    // at which a tile may start. The GEMM's sizes, if no tile may be moved back.
  int lines, longer_splits;     // each split of K has `lines`, at least 1, and the first few have one more
  int inboxes_in_ring;          // for split-K, where they are too large for a place of their own
  int stage_lines, stages;      // of the ring

  INLINE bool in_cluster() const { return gridDim.y > 1 || paired; }
  INLINE int place_in_pair() const { return blockIdx.x & paired; }

  INLINE int first_line() const { return blockIdx.y * lines + min(blockIdx.y, longer_splits); }
  INLINE int own_lines() const { return lines + (blockIdx.y < longer_splits); }

  // The kernel is persistent: a CTA takes every so many of the scheduler's numbers.
  INLINE u32 first_tile() const { return blockIdx.x >> paired; }
  INLINE u32 tile_step() const { return gridDim.x >> paired; }
};

// A CTA's tile, in elements.
struct BlockTile {
  int member;
  int row, column;    // its first
  int rows, columns;  // where its GEMM ends, or its spare rows start
};

// The sides of a tile along its rows, and along its columns: see epilogue/gated.cuh.
template <class Config>
constexpr int kRowSides = Config::kSwapped ? Config::Epilogue::kSides : 1;
template <class Config>
constexpr int kColumnSides = Config::kSwapped ? 1 : Config::Epilogue::kSides;

template <class Config>
INLINE BlockTile place(const WorkTile& tile, const HopperPlan& plan) {
  constexpr int kHeight = (Config::kRows - Config::kSpareRows) / kRowSides<Config>;
  const int row = ((tile.row << plan.paired) + plan.place_in_pair()) * kHeight;
  const int column = tile.column * (Config::kColumns / kColumnSides<Config>);
  BlockTile at = {tile.member, tile.rows.begin + min(plan.first_row + row, plan.last_row),
                  tile.columns.begin + min(plan.first_column + column, plan.last_column), tile.rows.end,
                  tile.columns.end};
  if (Config::kSpareRows) at.rows = min(at.rows, at.row + kHeight);
  return at;
}
