// The second launch of split-K: each thread adds one result's partial sums in order, and finishes it.
//
// A counter per tile would save this launch, but it would need another to zero the counters: memory that is
// kept between calls cannot be shared by streams and graphs.
//
// Config: Sum (float or int), kScaled, kThreads.
#include "epilogue/result.h"

struct Arguments {
  Result<Config::kScaled> result;
  const Config::Sum* partials;  // [splits, members, m, n]
  i64 results;
  int splits;
};

extern "C" __global__ __launch_bounds__(Config::kThreads) void sum_splits(Arguments args) {
  const auto& result = args.result;
  const i64 index = (i64(blockIdx.y) * gridDim.x + blockIdx.x) * Config::kThreads + threadIdx.x;
  if (index >= args.results) return;
  Config::Sum sum = 0;
#pragma unroll 8
  for (int split = 0; split < args.splits; ++split) sum += args.partials[split * args.results + index];
  const i64 tokens = index / result.n;
  result.finish(tokens / result.m, tokens % result.m, index % result.n, sum);
}
