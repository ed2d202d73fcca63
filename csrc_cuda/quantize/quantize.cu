// Quantises any matrix. The time is that of reading it twice, the second time mostly from cache.
// quantize/rows.cu is quicker for the usual ones.
//
// The values that share a scale are a region, and a team of threads owns each: some lanes of a warp, a block,
// or for a per-tensor scale the whole grid. A team reads its region, 8 values to a thread at a time, for its
// extremes, and again to encode. Blocks never wait for each other, as they need not all be resident:
// a team that is the grid makes the two passes in two launches.
//
// Config (kernels/quantizer.py): kThreads in a block, and an Encoder (formats/encoder.cuh).
#include "epilogue/matrix.cuh"
#include "formats/all.cuh"
#include "quantize/team.cuh"

template <class Config>
struct Quantize {
  using Encoder = typename Config::Encoder;
  static constexpr int kThreads = Config::kThreads;

  struct Arguments {
    Matrix x;
    i64 batch_stride;  // bytes
    Destination to;
    u32* block_maxima;  // null unless the team is the grid: each block's largest magnitude
    i64 regions;
    int rows, k, region_rows, region_k;
    int team;            // threads: a power of two up to a warp's, or a block's, or the grid's
    bool only_measures;  // the first of two launches, which fills block_maxima
  };

  // It is launched with PDL only where the next kernel is a GEMM that waits for it.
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
    Extremes extremes;
    if (arguments.block_maxima && !arguments.only_measures) {
#pragma unroll 1
      for (u32 block = threadIdx.x; block < gridDim.x; block += kThreads)
        extremes.add(Extremes{load_element<4>(arguments.block_maxima + block)});
    } else {
      for_each_run([&](const Run<float>& run, i64, int) { extremes.add(run); });
    }
    extremes = {largest_of_team<kThreads>(extremes.positive, team),
                largest_of_team<kThreads>(extremes.negative, team)};
    if (arguments.only_measures) {
      if (threadIdx.x == 0) arguments.block_maxima[blockIdx.x] = extremes.magnitude();
      return;
    }
    const Encoder encoder(extremes, x.format, arguments.to);
    if (rank == 0 && end_row) encoder.store_scale(arguments.to, region);
    for_each_run(
        [&](const Run<float>& run, i64 index, int count) { encoder.store(arguments.to, index, run, count); });
  }
};
