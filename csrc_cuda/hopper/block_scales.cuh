// The Hopper kernel's fp32 scales for each 128 values of K. They travel through the ring beside their lines,
// so that no consumer ever waits for global memory.
//
// A team's part of a line has a scale for each of the tile's rows, and then kColumnScales for its columns:
// one for each, or one for each span of them. A warp of their own copies them by cp.async, as their strides
// are too small for TMA.
#pragma once
#include "epilogue/gated.cuh"
#include "hopper/work.cuh"
#include "ptx/cluster.cuh"

template <class Config>
struct BlockScales {
  static constexpr int kRows = Config::kRows, kColumnScales = Config::kColumnScales;
  static constexpr int kCount = Config::kBlockScales ? kRows + (kColumnScales + 1) / 2 * 2 : 0;
  static constexpr int kPartBytes = 4 * kCount, kColumnsAt = 4 * kRows;
  static constexpr int kArrivals = Config::kBlockScales ? kWarpSize : 0;  // on a stage's barrier

  alignas(8) float values[kCount ? Config::kMaxLines * Config::kTeams * kCount : 1];

  // By all threads, before the first barrier. An operand with no such scales keeps these.
  INLINE void fill_with_ones() {
#pragma unroll 1
    for (u32 i = threadIdx.x; kCount && i < sizeof values / sizeof(float); i += blockDim.x) values[i] = 1;
  }

  // All that their warp does.
  template <class Scheduler, class Pipeline>
  static INLINE void produce(const Scheduler& scheduler, Pipeline pipeline,
                             const typename Config::Epilogue& epilogue, int k) {
    constexpr int kTeams = Config::kTeams;
    const HopperPlan& plan = pipeline.plan;
    const int lines = plan.own_lines() * Config::kStagesPerLine, last_block = u32(k - 1) / kScaleBlock;
    if (plan.in_cluster()) cluster_wait();
    for (u32 index = plan.first_tile(); scheduler.has(index); index += plan.tile_step()) {
      const BlockTile at = place<Config>(scheduler.tile(index), plan);
      Scale of_b = epilogue.scales.inner_b;
      if (Scheduler::kGrouped && of_b.data) of_b.move_to(at.member);
      const Scale& of_a = epilogue.scales.inner_a;
      const int first_block = min(plan.first_line() * kTeams, last_block);
      Cursor<kRows, kRows, kRowSides<Config>> rows(Config::kSwapped ? of_b : of_a, at.row, at.rows,
                                                   epilogue.side_rows(), first_block);
      Cursor<kColumnScales, Config::kColumns, kColumnSides<Config>> columns(
          Config::kSwapped ? of_a : of_b, at.column, at.columns, epilogue.side_rows(), first_block);
      if (index == plan.first_tile()) {
        Config::kSwapped ? rows.prefetch() : columns.prefetch();
        wait_for_previous_kernel(!Scheduler::kWaitsForProducer);
      }
      int blocks_left = last_block - first_block;
#pragma unroll 1
      for (int line = 0; line < lines; line += plan.stage_lines, pipeline.advance()) {
        pipeline.wait_until_empty();
        u32 to = pipeline.stage_scales() + 4 * lane_index();
        // They come with a line's first half. Past the end of K the last ones stand in, as the operands are
        // zero there.
        const int parts = line % Config::kStagesPerLine ? 0 : kTeams * min(plan.stage_lines, lines - line);
#pragma unroll 1
        for (int part = parts; part; --part, to += kPartBytes) {
          rows.copy(to), columns.copy(to + kColumnsAt);
          if (blocks_left-- > 0) rows.advance(), columns.advance();
        }
        pipeline.barriers.full[pipeline.slot].arrive_after_copies();
      }
    }
    cp_async_wait_all();
  }

 private:
  // A lane's place in its share of kScales, which are evenly spaced over kExtent rows or columns.
  template <int kScales, int kExtent, int kSides>
  class Cursor {
    static constexpr int kRounds = (kScales + kWarpSize - 1) / kWarpSize;

   public:
    INLINE Cursor(const Scale& scale, int first, int end, int side_rows, int block)
        : step(scale.block_stride), left(scale.data ? kScales - lane_index() : 0) {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const int place = (i * kWarpSize + lane_index()) * (kExtent / max(kScales, 1));
        const bool is_second = kSides == 2 && place >= kExtent / 2;
        from[i] = scale.address(
            is_second * side_rows + min(first + place - is_second * (kExtent / 2), end - 1), block);
      }
    }

    INLINE void prefetch() const {
      for_each([&](int i) { prefetch_to_l2(from[i]); });
    }
    INLINE void copy(u32 to) const {
      for_each([&](int i) { cp_async_or_zeros<4>(to + 4 * kWarpSize * i, from[i], true); });
    }
    INLINE void advance() {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) from[i] += step;
    }

   private:
    template <class Visit>
    INLINE void for_each(Visit visit) const {
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        if (i * kWarpSize < left) visit(i);
      }
    }

    const char* from[kRounds ? kRounds : 1];
    i64 step;
    int left;
  };
};
