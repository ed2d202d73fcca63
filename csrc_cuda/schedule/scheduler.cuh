// Tile schedulers: which tile of the result a CTA takes next. The Hopper and tiled kernels take one as a
// policy, and learn the rows and columns of their GEMM only from it.
//
// A scheduler numbers all the tiles of a launch. The kernel shares the numbers out among its CTAs, and knows
// how large a tile is. Each thread makes a scheduler of its own, and asks for rising numbers, so one may keep
// a cursor. It has:
//
//   Arguments                    what the host fills in (backends/cuda/kernels/scheduler.py)
//   Table                        what it keeps in shared memory
//   kGrouped                     whether each member has its own rows of a and of the result, and its own
//   scales
//                                of b. Then `set_up` fills the table first: see schedule/grouped.cuh.
//   Scheduler(arguments, table)  may otherwise run before the previous kernel has ended
//   has(index)                   whether there is a tile with that number
//   tile(index)                  its WorkTile. For other numbers it must not fault, and is not used.
//   wait_for_rows(first, count)  called before those rows of `a` are loaded
//   kWaitsForProducer            whether that waits for another kernel, which then needs room on the GPU
//
// The tiled kernels launch a CTA for each number that there may be, and never wait.
#pragma once
#include "ptx/types.cuh"

// Rows or columns of the result.
struct Span {
  int begin, end;
};

// A tile, and the GEMM that it belongs to. A launch may hold several GEMMs.
struct WorkTile {
  int member;          // which of them, for the operands that have a matrix for each
  int row, column;     // in tiles, from that GEMM's first
  Span rows, columns;  // of that GEMM, in elements. Nothing is stored past their ends.
};

// What most schedulers need not say.
struct FixedSchedule {
  struct Table {};
  static constexpr bool kGrouped = false, kWaitsForProducer = false;

  INLINE void wait_for_rows(u32 /*first*/, u32 /*count*/) const {}
};

// One GEMM. Tiles go in bands of `band` tile rows, column by column. So those that are worked on at one time
// make a near square, and share their operands in L2.
class DenseScheduler : public FixedSchedule {
 public:
  struct Arguments {
    int rows, columns;  // in elements
    u32 tile_rows, tile_columns, band;

    INLINE u32 tiles() const { return tile_rows * tile_columns; }
  };

  INLINE DenseScheduler(const Arguments& arguments) : grid(arguments) {}

  INLINE bool has(u32 index) const { return index < grid.tiles(); }

  INLINE WorkTile tile(u32 index) const {
    const u32 first = index / (grid.band * grid.tile_columns) * grid.band;
    const u32 in_band = index - first * grid.tile_columns, height = min(grid.band, grid.tile_rows - first);
    return {0, int(first + in_band % height), int(in_band / height), {0, grid.rows}, {0, grid.columns}};
  }

 private:
  const Arguments& grid;
};

// GEMMs of one size, one after another, each in the dense order. The kernels run a single GEMM as a batch of
// one, so that both share a compilation.
class BatchedScheduler : public FixedSchedule {
 public:
  struct Arguments {
    DenseScheduler::Arguments member;
    u32 tiles;  // of the whole batch
  };

  INLINE BatchedScheduler(const Arguments& arguments, const Table&) : batch(arguments) {}

  INLINE bool has(u32 index) const { return index < batch.tiles; }

  INLINE WorkTile tile(u32 index) const {
    const u32 member = index / batch.member.tiles();
    WorkTile found = DenseScheduler(batch.member).tile(index % batch.member.tiles());
    found.member = member;
    return found;
  }

 private:
  const Arguments& batch;
};
