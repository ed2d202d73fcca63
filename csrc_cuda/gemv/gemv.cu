// GEMV: out = a @ b.T + bias for one token. The time is that of reading b once.
//
// Each of many small blocks (CTAs) owns a few rows of b, and its warps split K. There is nothing to set up,
// so the first loads leave within a block's first instructions, and the hardware hands blocks to whichever SM
// memory serves fastest. The warps' sums meet in shared memory, in a fixed order.
//
// Config (kernels/gemv.py):
//   kWarps, kRows   of a block
//   kLoads          what is in flight in one round: vectors of each row by a thread, or pieces by a warp
//   Sums            multiplies a warp's part: RowSums (gemv/rows.cuh) or PieceSums (gemv/pieces.cuh)
//   A, B            the activations' type, and the weights' decoder (formats/decoder.cuh)
//   Epilogue        stores the result
#include "formats/all.cuh"
#include "gemv/pieces.cuh"
#include "gemv/rows.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct Gemv {
  using Sums = typename Config::Sums;
  using Epilogue = typename Config::Epilogue;
  static constexpr int kWarps = Config::kWarps, kRows = Config::kRows;

  struct Arguments {
    GemvOperands operands;
    int early_blocks;  // which may start before the previous kernel has ended (PDL)
    u32 early_bytes;   // of each of their lines of b, fetched into L2 meanwhile
    Epilogue epilogue;
  };

  static INLINE void run(const Arguments& arguments) {
    __shared__ float of_warps[kWarps][kRows];
    const GemvOperands& operands = arguments.operands;
    const int first_row = blockIdx.x * kRows, row = first_row + threadIdx.x;
    const bool finishes = threadIdx.x < kRows && row < operands.n;
    if (finishes && blockIdx.x < arguments.early_blocks && row % Sums::kLineRows == 0) {
      Sums::prefetch(arguments.epilogue);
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
    for (int warp = 0; warp < kWarps; ++warp) total += of_warps[warp][threadIdx.x];
    arguments.epilogue.store(0, row, total, fetched);
  }
};
