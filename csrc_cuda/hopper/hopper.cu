// out = a @ b.T + bias on wgmma, for aligned operands (sm_90a).
//
// One block stays on each multiprocessor and takes tile after tile (hopper/schedule.cuh). One thread for each
// operand feeds a ring through the copy engine (hopper/operand.cuh), running on into the next tile, while up
// to four warpgroups multiply, 64 rows each. Here `rows` is whichever operand lies along wgmma's M: a, or
// with kSwapped b, which lets the tile fit the number of tokens in steps of 16.
//
// With kTeams, so many warpgroups take the same rows and a part of each line. That hides the time for
// decoding where there are too few rows to do it.
//
// A cluster does one of two things. Two blocks along x take neighbouring tiles, and load what they share only
// once. Or blocks along y split K (hopper/sums.cuh). The sums leave by hopper/output.cuh.
//
// Shared memory holds the ring, then each warp's output buffers, then what other blocks send.
//
// Policies: Math (hopper/math.cuh, hopper/decoding.cuh) multiplies a line, and Epilogue stores the result.
#include "hopper/copied.cuh"
#include "hopper/decoding.cuh"
#include "hopper/sums.cuh"

// If the copy engine stores the result, Result is its format and kCopyBuffers the number of output buffers of
// each warp; else that is 0. Unless kRegisters is 0, the loaders are a whole warpgroup, and give up theirs so
// that the other threads have that many. With kStreams, a's rows come with flags (hopper/ready.cuh).
template <class Math, class Epilogue, class Result, int kRows, int kColumns, bool kSwapped, int kCopyBuffers,
          int kRegisters, int kTeams, int kEarlyTensors, bool kStreams>
struct Hopper {
  using Rows = typename Math::Rows;
  using Columns = typename Math::Columns;
  using Schedule = HopperSchedule<kRows, kColumns, Rows::kBytes + Columns::kBytes, kTeams, kStreams>;
  using Sums = typename Math::Sums;
  using Copied = Either<kCopyBuffers != 0, CopiedOutput<Result, kCopyBuffers, kColumns / 8, kEarlyTensors>,
                        NoCopiedOutput>;

  struct Arguments {
    Rows rows;
    Columns columns;
    TensorMap out;
    Epilogue epilogue;
    i64 out_batch_stride, bias_batch_stride;  // in bytes
    int row_count, column_count, k;
    HopperPlan plan;
  };

  static constexpr int kTeamWarps = kRows / 16, kWarps = kTeams * kTeamWarps;
  static constexpr int kPlainBuffers = kTeams > 1 && kColumns > 32 ? 2 : 1;
  static constexpr int kBufferBytes = (kCopyBuffers ? kCopyBuffers : kPlainBuffers) * kOutputBufferBytes;

  static INLINE int team(int warp) { return kTeams > 1 ? u32(warp) / kTeamWarps : 0; }
  static INLINE int in_team(int warp) { return warp - team(warp) * kTeamWarps; }

  // The loops run at least once. Behind one that might not, ptxas 13.0 copies the sums before the last wait.
  template <class Policy>
  static INLINE void multiply_tile(Schedule& schedule, Policy math, Sums& sums, Copied& copied, int warp) {
    const int lines = schedule.lines();
    // A warpgroup stalls behind these loads, so each makes them at another time, once the ring has filled.
    const int fetch_line = min(lines - 1, 2 + warp / 4 * 6 + blockIdx.x % 4);
    int line = 0, previous = -1;
    do {
      const int end = min(line + schedule.plan.stage_lines, lines);
      u32 address = schedule.stage() + team(warp) * Schedule::kPartBytes;
      schedule.wait_until_full();
#pragma unroll 1
      do {
        const auto release = [&] {
          if (previous >= 0) schedule.release(previous);
        };
        math.multiply(sums, address + in_team(warp) / 4 * Rows::kWarpgroupBytes, address + Rows::kBytes, line,
                      release);
        if (EpilogueFunction::kTensors && line == fetch_line) copied.fetch_tensors();
        address += Schedule::kLineStep;
        previous = -1;
      } while (++line < end);
      previous = schedule.slot;
      schedule.advance();
    } while (line < lines);
    wgmma_wait<0>();
    schedule.release(previous);
    math.finish(sums);
  }

  template <class Policy>
  static INLINE void multiply_everything(const Arguments& arguments, Schedule schedule, int warp) {
    const u32 own_buffers = schedule.behind_ring() + warp * kBufferBytes;
    const u32 inboxes = schedule.behind_ring() + kWarps * kBufferBytes;
    if (schedule.in_cluster()) cluster_wait();
    int turn = 0;
    for (u32 index = schedule.first_tile(); index < arguments.plan.tiles; index += schedule.tile_step()) {
      const TileOrder::Place at = schedule.corner(index);
      const WarpTile tile = {at.row + 16 * in_team(warp), at.column,   arguments.row_count,
                             arguments.column_count,      arguments.k, schedule.first_line()};
      Sums sums;
      if constexpr (Math::kPromotes) memset(sums, 0, sizeof sums);
      wait_for_previous_kernel(!kStreams);  // the next one's blocks would take the producer's room
      const TileScales<kSwapped, kColumns> scales(arguments.epilogue, tile);
      const BiasEpilogue& rest = arguments.epilogue.unscaled();
      Copied copied(rest, tile, at.batch);
      multiply_tile(schedule, Policy(arguments.epilogue, tile), sums, copied, warp);
      const auto fragment = [&](int j) { return scales.apply(arguments.epilogue, sums[j], j); };
      if (tile.row >= tile.rows) continue;
      if constexpr (kTeams > 1) {
        if (!add_across_teams<kTeams, kTeamWarps, kBufferBytes>(sums, warp, own_buffers)) continue;
      }
      if (!kCopyBuffers && gridDim.y > 1 &&
          !add_across_cluster(sums, warp, inboxes, schedule.barriers.landed[warp]))
        continue;
      if constexpr (kCopyBuffers > 0) {
        copied.store(fragment, own_buffers, turn, arguments.out);
      } else {
        store_by_warp<kSwapped, decltype(+fragment(0).value[0]), kColumns / 8>(
            fragment, own_buffers,
            rest.shifted(at.batch * arguments.out_batch_stride, at.batch * arguments.bias_batch_stride,
                         {0, u32(at.batch)}),
            tile.row, tile.column, tile.rows, tile.columns);
      }
    }
    if (kCopyBuffers > 0 && lane_index() == 0) wait_until_stores_are_read<0>();
  }

  static INLINE void run(const Arguments& arguments) {
    using Barriers = typename Schedule::Barriers;
    __shared__ Barriers storage;
    // Through a shuffle, or the compiler would derive these again at each use, from a slow special register.
    Barriers& barriers = *static_cast<Barriers*>(__cvta_shared_to_generic(uniform(shared_address(&storage))));
    const u32 ring = uniform((dynamic_shared_address() + 1023) & ~1023u);  // as the swizzle needs
    const Schedule schedule{arguments.plan, barriers, ring};
    const int warp = warp_index(), lane = lane_index();
    if (warp == 0) {
      if (lane < arguments.plan.stages) {
        barriers.full[lane].init(2);
        barriers.empty[lane].init(kWarps << arguments.plan.paired);
      }
      if (lane < kTeamWarps) barriers.landed[lane].init(1);
      publish_barriers_to_cluster();
      fence_for_copy_engine();
    } else if (warp >= kWarps && elect_one()) {
      (warp == kWarps ? arguments.rows.map : arguments.columns.map).prefetch_descriptor();
    }
    __syncthreads();
    if (schedule.in_cluster()) cluster_arrive();
    if (warp < kWarps) {
      if constexpr (kRegisters > 0) grow_registers<kRegisters>();
      if constexpr (Math::kHasShortcut) {
        if (arguments.epilogue.scales.all_usual)
          return multiply_everything<typename Math::Shortcut>(arguments, schedule, warp);
      }
      multiply_everything<Math>(arguments, schedule, warp);
    } else {
      if constexpr (kRegisters > 0) shrink_registers<kWarps == 16 ? 32 : 40>();
      if (warp == kWarps && elect_one()) arguments.rows.load_everything(schedule, 0);
      if (warp == kWarps + 1 && elect_one()) arguments.columns.load_everything(schedule, Rows::kBytes);
    }
  }
};
