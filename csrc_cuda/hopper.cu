// out = a @ b.T + bias on wgmma, for aligned operands (sm_90a).
//
// One block stays on each multiprocessor and takes tile after tile (hopper_schedule.cuh). One thread for each
// operand feeds a ring through the copy engine (hopper_operand.cuh), running on into the next tile, while up
// to three warpgroups multiply, 64 rows each. Here `rows` is whichever operand lies along wgmma's M: a, or
// with kSwapped b, which lets the tile fit the number of tokens in steps of 16.
//
// A cluster does one of two things. Two blocks along x take neighbouring tiles, and load what they share only
// once. Or blocks along y split K (hopper_cluster.cuh). The sums leave by hopper_output.cuh.
//
// Shared memory holds the ring, then each warp's output buffers, then what other blocks send.
#include "hopper_cluster.cuh"
#include "hopper_operand.cuh"
#include "hopper_output.cuh"

// kCopyBuffers is the number of output buffers of each warp if the copy engine stores the result, and else 0.
template <class Format, int kRows, int kColumns, bool kSwapped, bool kTransposedRows, bool kTransposedColumns,
          int kCopyBuffers>
struct Hopper {
  using Rows = HopperOperand<kRows, Format::kBytes, kTransposedRows, true>;
  using Columns = HopperOperand<kColumns, Format::kBytes, kTransposedColumns, false>;
  using Schedule = HopperSchedule<kRows, kColumns>;
  using Sums = Accumulator<typename Format::Sum>[kColumns / 8];

  struct Arguments {
    Rows rows;
    Columns columns;
    TensorMap out;
    BiasEpilogue epilogue;
    i64 out_batch_stride, bias_batch_stride;  // in bytes
    int row_count, column_count;
    HopperPlan plan;
  };

  static constexpr int kWarps = kRows / 16;
  static constexpr bool kTradesRegisters =
      kRows * kColumns > 128 * 128;  // the loaders then are a whole warpgroup
  static constexpr int kBufferBytes = (kCopyBuffers ? kCopyBuffers : 1) * kOutputBufferBytes;

  // The loops run at least once. Behind one that might not, ptxas 13.0 copies the sums before the last wait.
  static INLINE void multiply_tile(Schedule& schedule, Sums& sums, int warp) {
    const HopperPlan& plan = schedule.plan;
    const int lines = schedule.lines();
    int line = 0, previous = -1;
    do {
      const int end = min(line + plan.stage_lines, lines);
      u64 rows = Rows::descriptor(schedule.stage() + warp / 4 * Rows::kBlockBytes);
      u64 columns = Columns::descriptor(schedule.stage() + Rows::kBytes);
      schedule.wait_until_full();
#pragma unroll 1
      do {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          wgmma<kTransposedRows, kTransposedColumns>(Format{}, sums, rows + i * Rows::kDescriptorStep,
                                                     columns + i * Columns::kDescriptorStep,
                                                     line > 0 || i > 0);
        }
        wgmma_commit();
        rows += Schedule::kBytesPerLine / 16, columns += Schedule::kBytesPerLine / 16;
        wgmma_wait<1>();
        if (previous >= 0) schedule.release(previous);
        previous = -1;
      } while (++line < end);
      previous = schedule.slot;
      schedule.advance();
    } while (line < lines);
    wgmma_wait<0>();
    schedule.release(previous);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) pin(sums[i / 4].value[i % 4]);
  }

  static INLINE void multiply_everything(const Arguments& arguments, Schedule schedule, int warp) {
    const u32 own_buffers = schedule.behind_ring() + warp * kBufferBytes;
    const u32 inboxes = schedule.behind_ring() + kWarps * kBufferBytes;
    if (schedule.in_cluster()) cluster_wait();
    int turn = 0;
    for (u32 tile = schedule.first_tile(); tile < arguments.plan.tiles; tile += schedule.tile_step()) {
      const auto [batch, first_row, column] = schedule.corner(tile);
      const int row = first_row + 16 * warp;
      const BiasEpilogue epilogue =
          arguments.epilogue.shifted(batch * arguments.out_batch_stride, batch * arguments.bias_batch_stride);
      Sums sums;
      wait_for_previous_kernel();
      multiply_tile(schedule, sums, warp);
      if (row >= arguments.row_count) continue;
      if constexpr (kCopyBuffers > 0) {
        const u16* bias = reinterpret_cast<const u16*>(arguments.epilogue.bias.data);
        store_by_copy_engine<Format, kCopyBuffers>(sums, own_buffers, turn, arguments.out, bias,
                                                   {column, row, batch}, arguments.column_count);
      } else if (gridDim.y == 1 || add_across_cluster(sums, warp, inboxes, schedule.barriers.landed[warp])) {
        store_by_warp<kSwapped>(sums, own_buffers, epilogue, row, column, arguments.row_count,
                                arguments.column_count);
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
    let_next_kernel_start();
    if (warp == 0) {
      if (lane < arguments.plan.stages) {
        barriers.full[lane].init(2);
        barriers.empty[lane].init(kWarps << arguments.plan.paired);
      }
      if (lane < kWarps) barriers.landed[lane].init(1);
      publish_barriers_to_cluster();
      fence_for_copy_engine();
    } else if (warp >= kWarps && elect_one()) {
      (warp == kWarps ? arguments.rows.map : arguments.columns.map).prefetch_descriptor();
    }
    __syncthreads();
    if (schedule.in_cluster()) cluster_arrive();
    if (warp < kWarps) {
      if constexpr (kTradesRegisters) grow_registers<kRows == 128 ? 232 : 152>();
      multiply_everything(arguments, schedule, warp);
    } else {
      if constexpr (kTradesRegisters) shrink_registers<40>();
      if (warp == kWarps && elect_one()) arguments.rows.load_everything(schedule, 0);
      if (warp == kWarps + 1 && elect_one()) arguments.columns.load_everything(schedule, Rows::kBytes);
    }
  }
};
