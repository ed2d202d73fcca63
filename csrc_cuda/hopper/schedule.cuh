// Which tiles a block of the Hopper kernel takes, and how it goes round its ring.
//
// A line is 128 bytes of K, or 128 values where weights are decoded, for each team. A stage holds one or more
// lines of both operands. Where blocks are paired, the two of a cluster take tiles one above the other, and
// share their columns' operand.
//
// The copy engine is several times slower past a tensor's edge than within it. So a last tile is moved back
// until it ends at the edge, and stores some of its neighbour's results again, with the same bits.
#pragma once
#include "hopper/ready.cuh"
#include "ptx/cluster.cuh"
#include "ptx/sync.cuh"
#include "schedule/tile_order.cuh"

constexpr int kLineBytes = 128;

// Filled in by hopper_launch.py.
struct HopperPlan {
  TileOrder order;  // of the pairs' tiles, where there are pairs
  u32 tiles;
  int paired;
  int last_row, last_column;  // at which a tile starts
  int lines, longer_shares;   // of K: in each share at least one line, and in the first few one more
  int stage_lines, stages;
  Ready ready;
};

template <int kRows, int kColumns, int kBytesPerTeam, int kTeamCount, bool kIsStreamed>
struct HopperSchedule {
  static constexpr int kMaxStages = 16, kTeams = kTeamCount, kPartBytes = kBytesPerTeam;
  static constexpr bool kStreams = kIsStreamed;
  static constexpr int kLineStep = kTeams * kPartBytes;

  struct Barriers {
    Barrier full[kMaxStages], empty[kMaxStages], landed[kRows / 16];
  };

  const HopperPlan& plan;
  Barriers& barriers;
  u32 ring;
  int slot = 0;
  u32 parity = 0;

  INLINE int place_in_pair() const { return blockIdx.x & plan.paired; }
  INLINE bool in_cluster() const { return gridDim.y > 1 || plan.paired; }

  INLINE int first_line() const { return blockIdx.y * plan.lines + min(blockIdx.y, plan.longer_shares); }
  INLINE int lines() const { return plan.lines + (blockIdx.y < plan.longer_shares); }

  INLINE u32 first_tile() const { return blockIdx.x >> plan.paired; }
  INLINE u32 tile_step() const { return gridDim.x >> plan.paired; }

  // In elements.
  INLINE TileOrder::Place corner(u32 tile) const {
    auto [batch, row, column] = plan.order[tile];
    if (kStreams) row = (row + plan.ready.first_tile_row) % plan.order.rows;
    return {batch, min(((row << plan.paired) + place_in_pair()) * kRows, plan.last_row),
            min(column * kColumns, plan.last_column)};
  }

  INLINE u32 stage() const { return ring + slot * plan.stage_lines * kLineStep; }
  INLINE u32 behind_ring() const { return ring + plan.stages * plan.stage_lines * kLineStep; }

  INLINE void wait_until_empty() const { barriers.empty[slot].wait(parity ^ 1); }
  INLINE void wait_until_full() const { barriers.full[slot].wait(parity); }
  INLINE void advance() {
    if (++slot == plan.stages) slot = 0, parity ^= 1;
  }

  // By a whole warp. Both blocks of a pair write to the stage, so both are told.
  INLINE void release(int used_slot) const {
    Barrier& empty = barriers.empty[used_slot];
    if (!plan.paired) {
      if (lane_index() == 0) empty.arrive();
    } else if (lane_index() < 2) {
      arrive_in_block(lane_index(), shared_address(&empty));
    }
  }
};
