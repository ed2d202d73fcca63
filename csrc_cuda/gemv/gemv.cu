// out = a @ b.T + bias for one row of a. The time is that of reading b once.
//
// Each of many small blocks takes a few rows of b, and its warps share K. There is nothing to set up, so the
// first loads leave within a block's first instructions, and the hardware hands blocks to whichever
// multiprocessor memory serves fastest. The warps' sums meet in shared memory, in a fixed order.
//
// Policies: Sums (gemv/rows.cuh, gemv/mxfp4.cuh) multiplies a warp's part, and Epilogue stores the result.
#include "gemv/mxfp4.cuh"
#include "ptx/sync.cuh"

template <class Sums, class Epilogue>
struct Gemv {
  struct Arguments {
    GemvOperands operands;
    int early_blocks;  // which may start before the previous kernel has ended
    u32 early_bytes;   // of each of their lines of b, fetched into L2 meanwhile
    Epilogue epilogue;
  };

  static INLINE void run(const Arguments& arguments) {
    __shared__ float of_warps[Sums::kWarps][Sums::kRows];
    const GemvOperands& operands = arguments.operands;
    const int first_row = blockIdx.x * Sums::kRows, row = first_row + threadIdx.x;
    const bool finishes = threadIdx.x < Sums::kRows && row < operands.n;
    if (finishes && blockIdx.x < arguments.early_blocks && row % Sums::kLineRows == 0) {
      prefetch_bulk_to_l2(operands.line(row / Sums::kLineRows), arguments.early_bytes, evict_first_policy());
    }
    wait_for_previous_kernel();

    typename Epilogue::Fetched fetched;
    if (finishes) fetched = arguments.epilogue.fetch(0, row);
    Sums::add_up(operands, arguments.epilogue, first_row, of_warps[threadIdx.x / kWarpSize]);
    __syncthreads();
    if (!finishes) return;
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < Sums::kWarps; ++warp) total += of_warps[warp][threadIdx.x];
    arguments.epilogue.store(0, row, total, fetched);
  }
};
