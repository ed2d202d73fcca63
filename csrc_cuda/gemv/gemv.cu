// GEMV: out = a @ b.T + bias for one token. The time is that of reading b once.
//
// Each of many small blocks (CTAs) owns a few rows of b, and its warps split K. There is nothing to set up,
// so the first loads leave within a block's first instructions, and the hardware hands blocks to whichever SM
// memory serves fastest. The warps' sums meet in shared memory, in a fixed order.
//
// Config (kernels/gemv/config.py):
//   kWarps, kRows   of a block
//   kParts          the warps that split K: all of them, unless each side of a gated GEMM has its own
//   kLoads          what is in flight in one round: vectors of each row by a thread, or lines by a warp
//   Sums            multiplies a warp's part: RowSums (gemv/rows.cuh) or LineSums (gemv/lines.cuh)
//   A, B            the operands' decoders (formats/decoder.cuh)
//   Epilogue        stores the result
#pragma once
#include "epilogue/gated.cuh"
#include "formats/all.cuh"
#include "gemv/lines.cuh"
#include "gemv/rows.cuh"

template <class Config>
struct Gemv {
  using Sums = typename Config::Sums;
  using Epilogue = typename Config::Epilogue;
  static constexpr int kParts = Config::kParts, kRows = Config::kRows;
  static_assert(kRows <= Config::kWarps * kWarpSize, "a thread finishes one sum");

  struct Arguments {
    GemvOperands operands;
    EarlyLoads early;
    Epilogue epilogue;
  };

  // For one row of a, whose sums go to one row of the result.
  static INLINE void multiply(const GemvOperands& operands, const Epilogue& epilogue, int token, int result) {
    __shared__ float of_warps[kParts][kRows];
    const int first_row = blockIdx.x * kRows, row = first_row + threadIdx.x;
    const bool finishes = threadIdx.x < kRows && row < operands.n;
    typename Epilogue::Fetched fetched;
    if (finishes) fetched = epilogue.fetch(token, row);
    Sums::add_up(operands, epilogue, token, first_row, of_warps[threadIdx.x / kWarpSize % kParts]);
    __syncthreads();
    if (!finishes) return;
    float total = 0;
#pragma unroll
    for (int part = 0; part < kParts; ++part) total += of_warps[part][threadIdx.x];
    epilogue.store(result, row, total, fetched);
  }

  static INLINE void run(const Arguments& arguments) {
    if (threadIdx.x < kRows)
      arguments.early.template fetch<Sums>(arguments.operands, arguments.epilogue,
                                           blockIdx.x * kRows + threadIdx.x);
    wait_for_previous_kernel();
    multiply(arguments.operands, arguments.epilogue, 0, 0);
  }
};
