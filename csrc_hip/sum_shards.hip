// The second pass of split-K: each thread adds one result's partial sums in order, and finishes it.
//
// A counter per tile would save this launch, but it would need another to zero the counters: memory that is
// kept between calls cannot be shared by streams and graphs.
//
// Config: Format, for its kind of sums.
#include "gemm.h"

constexpr int kThreads = 256;

// `partials` is [shards, members, m, n].
extern "C" __global__ __launch_bounds__(kThreads) void sum_shards(Result result, const Format::Sum* partials,
                                                                  i64 results, int shards) {
  const i64 index = (i64(blockIdx.y) * gridDim.x + blockIdx.x) * kThreads + threadIdx.x,
            rows = index / result.n;
  if (index >= results) return;
  Format::Sum sum = 0;
#pragma unroll 8
  for (int shard = 0; shard < shards; ++shard) sum += partials[shard * results + index];
  result.finish(rows / result.m, rows % result.m, index % result.n, sum);
}
