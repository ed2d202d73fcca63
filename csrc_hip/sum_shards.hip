// The second pass of split-K: each thread adds one result's partial sums in order, and finishes it.
//
// A counter per tile would save this launch, but it would need another to zero the counters: memory that is
// kept between calls cannot be shared by streams and graphs.
#include "gemm.h"

constexpr int kThreads = 256;

// `partials` is [shards, m, n]. The grid is groups of rows by tokens.
extern "C" __global__ __launch_bounds__(kThreads) void sum_shards(GEMM_PARAMETERS, const float* partials,
                                                                  int shards) {
  const int token = blockIdx.y, row = blockIdx.x * kThreads + threadIdx.x;
  if (row >= n) return;
  float sum = 0;
#pragma unroll 8
  for (i64 shard = 0; shard < shards; ++shard) sum += partials[(shard * m + token) * n + row];
  GEMM_FROM_PARAMETERS.finish(token, row, sum);
}
