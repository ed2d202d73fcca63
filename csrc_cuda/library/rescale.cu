// Finishes the fp32 sums of the vendor's library, which cannot scale each column itself: out = sums * factors
// + bias, rounded once. A thread owns eight columns of one row.
//
// Config (kernels/library/decoded.py): kThreads in a block, and Format, that of the bias and the result.
#include "epilogue/matrix.cuh"

template <class Config>
struct Rescale {
  using Format = typename Config::Format;

  struct Arguments {
    const Run<float>*sums, *factors;
    const uint4* bias;  // null for none
    uint4* out;
    u32 out_stride, row_runs, runs;  // in runs of eight
  };

  static INLINE void run(const Arguments& arguments) {
    const u32 index = blockIdx.x * Config::kThreads + threadIdx.x;
    if (index >= arguments.runs) return;
    const u32 row = index / arguments.row_runs, column = index % arguments.row_runs;
    const Run<float> sums = arguments.sums[index], factors = arguments.factors[column];
    Run<float> results = Matrix::widened<Format>(arguments.bias ? arguments.bias[column] : uint4{});
#pragma unroll
    for (int i = 0; i < 8; ++i) results.value[i] += __fmul_rn(sums.value[i], factors.value[i]);
    arguments.out[u64(row) * arguments.out_stride + column] = Matrix::rounded<Format>(results);
  }
};
