// One operand of the Hopper kernel: how its producer thread brings it into the ring by TMA, and how wgmma
// finds it there.
#pragma once
#include "hopper/pipeline.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

// One line of K is kWidth bytes for each of kExtent rows, in kParts boxes. With kTransposed it is stored the
// other way round, in boxes of 64 values of k by 64 rows. The CTAs of a pair each load half of what they
// share, for both. A row of the tensor holds kGroup of these rows. Each side of a gated GEMM has its own
// boxes. Where a stage holds half a line, kWidth is that of the half; or with a kPeriod of 2, the whole line
// comes with its first half.
template <class Config, bool kAlongRows, int kElementBytes, int kWidth, bool kTransposed = false,
          int kGroup = 1, int kParts = (kWidth + kLineBytes - 1) / kLineBytes, int kPeriod = 1>
struct HopperOperand {
  static constexpr int kExtent = kAlongRows ? Config::kRows : Config::kColumns;
  static constexpr int kSides = kAlongRows ? kRowSides<Config> : kColumnSides<Config>;
  static_assert(!kTransposed || (kExtent % 64 == 0 && kSides == 1),
                "transposed operands come in whole boxes");
  static constexpr int kBoxes = kTransposed ? kExtent / 64 : kParts;
  static constexpr int kSideBytes = (kExtent * kWidth / kBoxes / kSides + 127) / 128 * 128;  // as TMA needs
  static constexpr int kBoxBytes = kSides * kSideBytes;
  static constexpr int kBytes = (kBoxes * kBoxBytes + 1023) / 1024 * 1024;            // as the swizzle needs
  static constexpr int kWarpBytes = kWarpRows * kWidth / (kTransposed ? 1 : kParts);  // within a box
  static constexpr int kBoxLength = kTransposed ? 64 : kGroup * kWidth / kElementBytes / kParts;  // elements
  static constexpr int kDescriptorStep = (kTransposed ? 16 * kLineBytes : 32) / 16;  // for 32 bytes of K

  TensorMap map;
  u64 policy;          // for L2
  int line_bytes;      // less than kBytes if it has fewer rows: stale ones make results that nobody stores
  int prefetch_lines;  // fetched into L2 while the previous kernel ends (PDL)
  int prepared;        // so it need not wait for that kernel at all
  int batched;         // or else the whole batch shares it
  int side_rows;       // of the tensor, from the first side to the second

  static INLINE u64 descriptor(u32 address) {
    return matrix_descriptor(address, kTransposed ? kBoxBytes : 16);
  }

  // Where a warp's rows start.
  static INLINE u32 warp_offset(u32 warp) {
    constexpr u32 kSideWarps = kExtent / kWarpRows / kSides;
    return kSides == 1 ? warp * kWarpBytes : warp / kSideWarps * kSideBytes + warp % kSideWarps * kWarpBytes;
  }

  // All that its producer thread does. `offset` is this operand's within a line of the ring.
  template <class Scheduler, class Pipeline>
  INLINE void produce(const Scheduler& scheduler, Pipeline pipeline, u32 offset) const {
    const HopperPlan& plan = pipeline.plan;
    const int lines = plan.own_lines() * Config::kStagesPerLine,
              first_line = plan.first_line() * Config::kStagesPerLine;
    const bool shared = !kAlongRows && plan.paired;
    const int half = kAlongRows || kSides == 2 ? 0 : plan.place_in_pair() * (kTransposed ? 32 : kExtent / 2);
    const auto for_each_box = [&](BlockTile at, int line, auto visit) {
      if (line % kPeriod) return;
      const int first = u32(kAlongRows ? at.row : at.column) / kGroup;
#pragma unroll
      for (int i = 0; i < Pipeline::kTeams * kBoxes * kSides; ++i) {
        const int team = i / kSides / kBoxes, box = i / kSides % kBoxes, side = i % kSides;
        if (kSides == 2 && shared && side != plan.place_in_pair()) continue;
        const int k =
            ((first_line + line) / kPeriod * Pipeline::kTeams + team) * (kGroup * kWidth / kElementBytes);
        const int x = (kTransposed ? first : k) + kBoxLength * box,
                  y = half + side * side_rows + (kTransposed ? k : first);
        visit(offset + team * Pipeline::kPartBytes + box * kBoxBytes + side * kSideBytes + half * kLineBytes,
              TensorMap::Corner{x, y, at.member * batched});
      }
    };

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
        if (Scheduler::kGrouped && kAlongRows && line == 0) pipeline.announce(at);
        full.arrive_expecting(line % kPeriod ? 0 : (end - line) * Pipeline::kTeams * line_bytes);
#pragma unroll 1
        for (u32 to = pipeline.stage(); line < end; ++line, to += Pipeline::kLineStep) {
          for_each_box(at, line, [&](u32 within, TensorMap::Corner corner) {
            map.load(to + within, corner, full, shared, policy);
          });
        }
      }
    }
    // The other CTA of a pair still arrives on our barriers, so this one must not leave yet.
#pragma unroll 1
    for (int i = 0; plan.paired && i < plan.stages; ++i, pipeline.advance()) pipeline.wait_until_empty();
  }
};
