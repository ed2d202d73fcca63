// The tile scheduler (schedule/scheduler.cuh) for `offsets=`: a grouped GEMM, in which each group of tokens
// has its own matrix of b. Only the device knows where the groups end, so each CTA first counts their tiles.
#pragma once
#include "epilogue/matrix.cuh"
#include "ptx/sync.cuh"
#include "schedule/scheduler.cuh"

constexpr int kMaxGroups = 1024;

struct Groups {
  const int* ends;
  int count, tokens;
};

// Where each group starts, in tokens and in tiles of them. An end counts as at least the one before it, and
// as at most the number of tokens, so no offsets lead outside the tensors.
struct GroupTable {
  u32 begins[kMaxGroups + 1], first_tiles[kMaxGroups + 1];

  // By every thread of the block, once the ends are written. The first warp does it, in registers.
  INLINE void fill(const Groups& groups, u32 tile_tokens) {
    constexpr int kEach = 8;    // groups that follow each other, for a lane
    u32 tokens = 0, tiles = 0;  // before this round's groups
    if (threadIdx.x == 0) begins[0] = first_tiles[0] = 0;
#pragma unroll 1
    for (int first = 0; first < groups.count && warp_index() == 0; first += kEach * kWarpSize) {
      const int own = first + kEach * lane_index();
      u32 ends[kEach], counts[kEach];
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        ends[i] = min(max(int(load_current(groups.ends + min(own + i, groups.count - 1))), 0), groups.tokens);
      const u32 begin = accumulate(ends, tokens, [](u32 x, u32 y) { return max(x, y); });
#pragma unroll
      for (int i = 0; i < kEach; ++i)
        counts[i] = (ends[i] - (i ? ends[i - 1] : begin) + tile_tokens - 1) / tile_tokens;
      accumulate(counts, tiles, [](u32 x, u32 y) { return x + y; });
#pragma unroll
      for (int i = 0; i < kEach; ++i) begins[own + i + 1] = ends[i], first_tiles[own + i + 1] = counts[i];
    }
    __syncthreads();
  }

  // The last group that starts at or before this token, or tile.
  static INLINE int find(const u32* starts, int groups, u32 value) {
    int found = 0;
#pragma unroll 1
    for (int step = 1 << 31 - __clz(groups); step; step /= 2) {
      if (found + step < groups && starts[found + step] <= value) found += step;
    }
    return found;
  }

 private:
  // An inclusive scan of a warp's values, which goes on from `carried` and leaves its end there. Returns what
  // comes before this lane's first.
  template <int kCount, class Combine>
  static INLINE u32 accumulate(u32 (&values)[kCount], u32& carried, Combine combine) {
#pragma unroll
    for (int i = 1; i < kCount; ++i) values[i] = combine(values[i - 1], values[i]);
    const u32 before = combine(carried, of_earlier_lanes(values[kCount - 1], combine));
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = combine(before, values[i]);
    carried = __shfl_sync(~0u, values[kCount - 1], kWarpSize - 1);
    return before;
  }
};

// The tokens are the kernel's rows, or with kSwapped its columns. Each group is in the dense order.
template <bool kSwapped>
class GroupedScheduler : public FixedSchedule {
 public:
  struct Arguments {
    Groups groups;
    int n;  // as the kernel's tiles cover it
    u32 tile_tokens, n_tiles, band;
    // Of the result, in the rows past the last group. Within a layer of experts it is 0: nothing reads those
    // rows, and the ends were written before the previous kernel let this one start.
    int zeroed_columns;
  };
  using Table = GroupTable;
  static constexpr bool kGrouped = true;

  // By every thread of the grid, before anything else.
  static INLINE void set_up(const Arguments& arguments, Table& table, const Matrix& out) {
    if constexpr (kHasDependentLaunch) {
      if (arguments.zeroed_columns) wait_for_previous_kernel();
    }
    table.fill(arguments.groups, arguments.tile_tokens);
    if (blockIdx.y > 0 || arguments.zeroed_columns == 0) return;
#pragma unroll 1
    for (int row = table.begins[arguments.groups.count] + blockIdx.x; row < arguments.groups.tokens;
         row += gridDim.x) {
#pragma unroll 1
      for (int column = threadIdx.x; column < arguments.zeroed_columns; column += blockDim.x)
        out.clear(row, column);
    }
  }

  INLINE GroupedScheduler(const Arguments& arguments, const Table& table) : all(arguments), table(table) {}

  INLINE bool has(u32 index) const { return index < table.first_tiles[all.groups.count] * all.n_tiles; }

  INLINE WorkTile tile(u32 index) const {
    const int group = Table::find(table.first_tiles, all.groups.count, index / all.n_tiles);
    const u32 first = table.first_tiles[group], token_tiles = max(1, table.first_tiles[group + 1] - first);
    const DenseScheduler::Arguments grid = {0, 0, kSwapped ? all.n_tiles : token_tiles,
                                            kSwapped ? token_tiles : all.n_tiles, all.band};
    const WorkTile found = DenseScheduler(grid).tile(min(index - first * all.n_tiles, grid.tiles() - 1));
    const Span tokens = {int(table.begins[group]), int(table.begins[group + 1])}, outputs = {0, all.n};
    return {group, found.row, found.column, kSwapped ? outputs : tokens, kSwapped ? tokens : outputs};
  }

 private:
  const Arguments& all;
  const Table& table;
};

// For a kernel with a CTA for each number. False if this one has no tile. The table borrows the dynamic
// shared memory.
template <class Scheduler>
INLINE bool own_tile(const typename Scheduler::Arguments& arguments, const Matrix& out, WorkTile& tile) {
  auto& table = *reinterpret_cast<typename Scheduler::Table*>(dynamic_shared);
  if constexpr (Scheduler::kGrouped) Scheduler::set_up(arguments, table, out);
  const Scheduler scheduler(arguments, table);
  const bool has_one = !Scheduler::kGrouped || scheduler.has(blockIdx.x);
  tile = scheduler.tile(blockIdx.x);
  if constexpr (Scheduler::kGrouped) __syncthreads();
  if constexpr (Scheduler::kGrouped && kHasDependentLaunch) {
    if (!has_one)
      wait_for_previous_kernel();  // or with no tiles at all, this kernel could end before that one
  }
  return has_one;
}
