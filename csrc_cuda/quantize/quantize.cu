// Quantises a matrix.
//
// The values that share a scale are a region, and a team of threads takes each: some lanes of a warp, a
// block, or the whole grid. A team reads its region twice, 8 values to a thread at a time: for the largest
// magnitude, and to encode.
//
// Policies: an Encoder (formats/encoders.cuh) chooses the scale and stores the values.
#include "formats/encoders.cuh"
#include "ptx/sync.cuh"

template <class Encoder, int kThreads>
struct Quantize {
  struct Arguments {
    Matrix x;
    i64 batch_stride;  // bytes
    Destination to;
    u32* meeting;  // where the team is the grid: two zeros, for the largest magnitude and the arrivals
    i64 regions;
    int rows, k, region_rows, region_k;
    int team;  // threads: a power of two up to a warp's, or a block's, or the grid's
  };

  static INLINE u32 largest_of_team(u32 largest, const Arguments& arguments) {
    for (int lanes = 1; lanes < min(arguments.team, kWarpSize); lanes *= 2)
      largest = max(largest, __shfl_xor_sync(~0u, largest, lanes));
    if (arguments.team <= kWarpSize) return largest;
    __shared__ u32 of_warp[kThreads / kWarpSize], of_grid;
    if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = largest;
    __syncthreads();
    for (const u32 other : of_warp) largest = max(largest, other);
    if (!arguments.meeting) return largest;
    if (threadIdx.x == 0) {  // the launch is cooperative, so all blocks are running
      atomicMax(arguments.meeting, largest);
      __threadfence();
      atomicAdd(arguments.meeting + 1, 1);
      for (u32 tries = 0; atomicAdd(arguments.meeting + 1, 0) < gridDim.x; ++tries) {
        if (tries == 1u << 26) __trap();
        __nanosleep(200);
      }
      __threadfence();
      of_grid = atomicMax(arguments.meeting, 0);
    }
    __syncthreads();
    return of_grid;
  }

  // It overlaps the previous kernel only where the next is our product.
  static INLINE void run(const Arguments& arguments) {
    if constexpr (kHasDependentLaunch) let_next_kernel_start();
    const u32 team = arguments.team, region_rows = arguments.region_rows, region_k = arguments.region_k;
    const u32 across = (arguments.k + region_k - 1) / region_k;
    const u32 down = (arguments.rows + region_rows - 1) / region_rows;
    const u64 thread = u64(blockIdx.x) * kThreads + threadIdx.x, region = thread / team;
    const u64 band = region / across, member = band / down;
    const int first_row = band % down * region_rows, first_k = region % across * region_k;
    const int end_row = region < arguments.regions ? min(first_row + region_rows, arguments.rows) : 0;
    const u32 length = min(region_k, arguments.k - first_k), runs = (length + 7) / 8, rank = thread % team;
    const u32 own_row = first_row + rank / runs, own_run = rank % runs;
    const u32 row_step = team / runs, run_step = team % runs;
    Matrix x = arguments.x;
    x.data += member * arguments.batch_stride;
    const auto for_each_run = [&](auto visit) {
      for (u32 row = own_row, at = own_run; row < end_row;) {
        const int k = first_k + 8 * at, count = length - 8 * at;
        visit(x.load(row, k, count), (member * arguments.rows + row) * arguments.k + k, count);
        row += row_step, at += run_step;
        if (at >= runs) ++row, at -= runs;
      }
    };

    if constexpr (kHasDependentLaunch) wait_for_previous_kernel(false);
    u32 largest = 0;
    for_each_run([&](const Run<float>& run, i64, int) { largest = largest_magnitude(run, largest); });
    const Encoder encoder(largest_of_team(largest, arguments), x.format, arguments.to);
    if (rank == 0 && end_row) encoder.store_scale(arguments.to, region);
    for_each_run(
        [&](const Run<float>& run, i64 index, int count) { encoder.store(arguments.to, index, run, count); });
  }
};
