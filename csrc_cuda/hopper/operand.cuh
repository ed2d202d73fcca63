// One operand of the Hopper kernel: how one thread brings it into the ring, and how wgmma finds it there.
#pragma once
#include "hopper/schedule.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

// One line of K is kWidth bytes for each of kExtent rows, in boxes of at most 128. With kTransposed it is
// stored the other way round, in boxes of 64 values of k by 64 rows. The blocks of a pair each load half of
// what they share, for both. A row of the tensor holds kGroup of these rows.
template <int kExtent, int kElementBytes, int kWidth, bool kTransposed, bool kAlongRows, int kGroup = 1>
struct HopperOperand {
  static_assert(!kTransposed || kExtent % 64 == 0, "transposed operands come in whole boxes");
  static constexpr int kBoxes = kTransposed ? kExtent / 64 : (kWidth + kLineBytes - 1) / kLineBytes;
  static constexpr int kBytes = (kExtent * kWidth + 1023) / 1024 * 1024;  // as the swizzle needs
  static constexpr int kBoxBytes = kBytes / kBoxes, kWarpgroupBytes = 64 * kWidth;
  static constexpr int kDescriptorStep = (kTransposed ? 16 * kLineBytes : 32) / 16;  // for 32 bytes of K

  TensorMap map;
  u64 policy;
  int line_bytes;      // less than kBytes if it has fewer rows: stale ones then make sums that nobody stores
  int prefetch_lines;  // fetched into L2 while the previous kernel ends
  int prepared;        // so it need not wait for that kernel at all
  int batched;         // or else the whole batch shares it

  static INLINE u64 descriptor(u32 address) {
    return matrix_descriptor(address, kTransposed ? kBoxBytes : 16);
  }

  // `offset` is this operand's within a line of the ring.
  template <class Schedule>
  INLINE void load_everything(Schedule schedule, u32 offset) const {
    const HopperPlan& plan = schedule.plan;
    const int lines = schedule.lines(), first_line = schedule.first_line();
    const int half = kAlongRows ? 0 : schedule.place_in_pair() * (kTransposed ? 32 : kExtent / 2);
    const auto for_each_box = [&](TileOrder::Place at, int line, auto visit) {
      const int first = u32(kAlongRows ? at.row : at.column) / kGroup;
#pragma unroll
      for (int i = 0; i < Schedule::kTeams * kBoxes; ++i) {
        const int team = i / kBoxes, box = i % kBoxes;
        const int k = ((first_line + line) * Schedule::kTeams + team) * (kGroup * kWidth / kElementBytes);
        const int x = (kTransposed ? first : k) + 64 * box, y = half + (kTransposed ? k : first);
        visit(offset + team * Schedule::kPartBytes + box * kBoxBytes + half * kLineBytes,
              TensorMap::Corner{x, y, at.batch * batched});
      }
    };

    TileOrder::Place at = schedule.corner(schedule.first_tile());
#pragma unroll 1
    for (int line = 0; line < min(lines, prefetch_lines); ++line) {
      for_each_box(at, line, [&](u32, TensorMap::Corner corner) { map.prefetch_to_l2(corner, policy); });
    }
    if (schedule.in_cluster()) cluster_wait();
    if (!prepared) wait_for_previous_kernel(!Schedule::kStreams);

    for (u32 tile = schedule.first_tile(); tile < plan.tiles;
         at = schedule.corner(tile += schedule.tile_step())) {
      if (kAlongRows && Schedule::kStreams) plan.ready.wait_for(at.row, kExtent);
#pragma unroll 1
      for (int line = 0; line < lines; schedule.advance()) {
        const int end = min(line + plan.stage_lines, lines);
        Barrier& full = schedule.barriers.full[schedule.slot];
        schedule.wait_until_empty();
        full.arrive_expecting((end - line) * Schedule::kTeams * line_bytes);
#pragma unroll 1
        for (u32 to = schedule.stage(); line < end; ++line, to += Schedule::kLineStep) {
          for_each_box(at, line, [&](u32 place, TensorMap::Corner corner) {
            map.load(to + place, corner, full, !kAlongRows && plan.paired, policy);
          });
        }
      }
    }
    // The other block of a pair still arrives on our barriers, so this one must not leave yet.
#pragma unroll 1
    for (int i = 0; plan.paired && i < plan.stages; ++i, schedule.advance()) schedule.wait_until_empty();
  }
};
