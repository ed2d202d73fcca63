// One operand of the Hopper kernel: how its producer thread brings it into the ring by TMA, and how wgmma
// finds it there.
#pragma once
#include "hopper/pipeline.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

// One line of K is kWidth bytes for each of kExtent rows, in boxes of at most 128. With kTransposed it is
// stored the other way round, in boxes of 64 values of k by 64 rows. The CTAs of a pair each load half of
// what they share, for both. A row of the tensor holds kGroup of these rows.
template <int kExtent, int kElementBytes, int kWidth, bool kTransposed, bool kAlongRows, int kGroup = 1>
struct HopperOperand {
  static_assert(!kTransposed || kExtent % 64 == 0, "transposed operands come in whole boxes");
  static constexpr int kBoxes = kTransposed ? kExtent / 64 : (kWidth + kLineBytes - 1) / kLineBytes;
  static constexpr int kBytes = (kExtent * kWidth + 1023) / 1024 * 1024;  // as the swizzle needs
  static constexpr int kBoxBytes = kBytes / kBoxes, kWarpgroupBytes = 64 * kWidth;
  static constexpr int kDescriptorStep = (kTransposed ? 16 * kLineBytes : 32) / 16;  // for 32 bytes of K

  TensorMap map;
  u64 policy;          // for L2
  int line_bytes;      // less than kBytes if it has fewer rows: stale ones make results that nobody stores
  int prefetch_lines;  // fetched into L2 while the previous kernel ends (PDL)
  int prepared;        // so it need not wait for that kernel at all
  int batched;         // or else the whole batch shares it

  static INLINE u64 descriptor(u32 address) {
    return matrix_descriptor(address, kTransposed ? kBoxBytes : 16);
  }

  // All that its producer thread does. `offset` is this operand's within a line of the ring.
  template <class Config, class Pipeline, class Scheduler = typename Config::Scheduler>
  INLINE void produce(const typename Scheduler::Arguments& tiles, Pipeline pipeline, u32 offset) const {
    const HopperPlan& plan = pipeline.plan;
    const int lines = plan.own_lines(), first_line = plan.first_line();
    const int half = kAlongRows ? 0 : plan.place_in_pair() * (kTransposed ? 32 : kExtent / 2);
    const auto for_each_box = [&](BlockTile at, int line, auto visit) {
      const int first = u32(kAlongRows ? at.row : at.column) / kGroup;
#pragma unroll
      for (int i = 0; i < Pipeline::kTeams * kBoxes; ++i) {
        const int team = i / kBoxes, box = i % kBoxes;
        const int k = ((first_line + line) * Pipeline::kTeams + team) * (kGroup * kWidth / kElementBytes);
        const int x = (kTransposed ? first : k) + 64 * box, y = half + (kTransposed ? k : first);
        visit(offset + team * Pipeline::kPartBytes + box * kBoxBytes + half * kLineBytes,
              TensorMap::Corner{x, y, at.member * batched});
      }
    };

    Scheduler scheduler(tiles);
    BlockTile at = place<Config>(scheduler.tile(plan.first_tile()), plan);
#pragma unroll 1
    for (int line = 0; line < min(lines, prefetch_lines); ++line) {
      for_each_box(at, line, [&](u32, TensorMap::Corner corner) { map.prefetch_to_l2(corner, policy); });
    }
    if (plan.in_cluster()) cluster_wait();
    if (!prepared) wait_for_previous_kernel(!Scheduler::kWaitsForProducer);

    for (u32 index = plan.first_tile(); scheduler.has(index);
         at = place<Config>(scheduler.tile(index += plan.tile_step()), plan)) {
      if (kAlongRows != Config::kSwapped) scheduler.wait_for_rows(kAlongRows ? at.row : at.column, kExtent);
#pragma unroll 1
      for (int line = 0; line < lines; pipeline.advance()) {
        const int end = min(line + plan.stage_lines, lines);
        Barrier& full = pipeline.barriers.full[pipeline.slot];
        pipeline.wait_until_empty();
        full.arrive_expecting((end - line) * Pipeline::kTeams * line_bytes);
#pragma unroll 1
        for (u32 to = pipeline.stage(); line < end; ++line, to += Pipeline::kLineStep) {
          for_each_box(at, line, [&](u32 within, TensorMap::Corner corner) {
            map.load(to + within, corner, full, !kAlongRows && plan.paired, policy);
          });
        }
      }
    }
    // The other CTA of a pair still arrives on our barriers, so this one must not leave yet.
#pragma unroll 1
    for (int i = 0; plan.paired && i < plan.stages; ++i, pipeline.advance()) pipeline.wait_until_empty();
  }
};
