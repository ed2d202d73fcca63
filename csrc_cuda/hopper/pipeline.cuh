// The Hopper kernel's ring of stages in shared memory, and one thread's place in it.
//
// A stage holds one or more lines of both operands, and any block scales have a ring beside it. The
// producers' copies complete its `full` barrier, and the consumer warps hand it back through its `empty`
// barrier.
#pragma once
#include "hopper/block_scales.cuh"
#include "ptx/cluster.cuh"
#include "ptx/sync.cuh"

template <class Config, int kBytesPerTeam>
struct HopperPipeline {
  static constexpr int kTeams = Config::kTeams, kPartBytes = kBytesPerTeam;
  static constexpr int kLineStep = kTeams * kPartBytes;

  struct Barriers {
    Barrier full[Config::kMaxStages], empty[Config::kMaxStages];
    Barrier landed[Config::kRows / 16];  // for split-K: see hopper/reduce.cuh
    BlockTile starting[Config::Scheduler::kGrouped ? Config::kMaxStages : 1];
  };

  const HopperPlan& plan;
  Barriers& barriers;
  u32 ring, scales;
  int slot = 0;
  u32 parity = 0;

  INLINE u32 stage() const { return ring + slot * plan.stage_lines * kLineStep; }
  INLINE u32 stage_scales() const {
    return scales + slot * plan.stage_lines * kTeams * BlockScales<Config>::kPartBytes;
  }
  INLINE u32 behind_ring() const { return ring + plan.stages * plan.stage_lines * kLineStep; }

  INLINE void wait_until_empty() const { barriers.empty[slot].wait(parity ^ 1); }
  INLINE void wait_until_full() const { barriers.full[slot].wait(parity); }
  INLINE void advance() {
    if (++slot == plan.stages) slot = 0, parity ^= 1;
  }

  // A group's tile takes so long to find that a producer leaves it beside its first stage, for all consumers.
  INLINE void announce(const BlockTile& tile) const { barriers.starting[slot] = tile; }
  INLINE BlockTile announced() const {
    wait_until_full();
    return barriers.starting[slot];
  }

  // One lane can stand for its warp. But racecheck does not see that, and it follows all that TMA does not
  // write: block scales, and a group's tile.
  static constexpr int kReleasingLanes = Config::kBlockScales || Config::Scheduler::kGrouped ? kWarpSize : 1;

  INLINE int releases_per_stage(int warps) const { return warps * (kReleasingLanes + plan.paired); }

  // By a whole warp. Both CTAs of a pair write to the stage, so both are told.
  INLINE void release(int used_slot) const {
    Barrier& empty = barriers.empty[used_slot];
    const bool paired = !Config::kSwapped && !Config::Scheduler::kGrouped && plan.paired;
    if constexpr (kReleasingLanes > 1) {
      empty.arrive();
      if (paired && lane_index() == 0) arrive_in_block(1 - plan.place_in_pair(), shared_address(&empty));
    } else if (!paired) {
      if (lane_index() == 0) empty.arrive();
    } else if (lane_index() < 2) {
      arrive_in_block(lane_index(), shared_address(&empty));
    }
  }
};
