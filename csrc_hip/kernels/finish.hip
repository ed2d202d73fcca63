// Finishes results from sums in memory: those of split-K, which it adds in order, or the vendor's library's.
//
// A thread keeps a run of columns, and takes kTokens tokens of one member. Without kRun > 1 (epilogue/runs.h)
// the run is one column.
//
// Config: Sum (float or int), Out, kScaled, kRun, kTokens, kThreads.
#include "epilogue/runs.h"

using Sum = Config::Sum;
constexpr int kRun = Config::kRun, kTokens = Config::kTokens;
using Sums = Vec<Sum, kRun>;

struct Arguments {
  Result<Config::kScaled> result;
  const Sum* partials;  // [splits, members, tokens, rows of b]
  int splits, members, first_token, tokens;
  u32 blocks_across;
};

INLINE void add_run(Sums (&sums)[kSumsPerResult], const Sum* of_token, int column, int columns) {
  if constexpr (EpilogueFunction::kInterleaved && kRun > 1) {
    const auto both = *reinterpret_cast<const Vec<Sum, 2 * kRun>*>(of_token + 2 * column);
    sums[0] += both.even, sums[kSumsPerResult - 1] += both.odd;
  } else {
#pragma unroll
    for (int s = 0; s < kSumsPerResult; ++s)
      sums[s] += *reinterpret_cast<const Sums*>(of_token + row_of(column, s, columns));
  }
}

template <class Out>
INLINE void finish_tokens(const Arguments& args, int member, int first, int column) {
  const auto& result = args.result;
  RunTerms<kRun> terms;
#pragma unroll
  for (int i = 0; kRun > 1 && i < kSumsPerResult * kRun; ++i) {
    const RowTerms own = result.row_terms<Sum>(member, 0, row_of(column + i % kRun, i / kRun, result.n));
    terms.scales[i / kRun][i % kRun] = own.scale, terms.biases[i / kRun][i % kRun] = own.bias;
  }
  for (int index = first; index < min(first + kTokens, args.tokens); ++index) {
    Sums sums[kSumsPerResult] = {};
    for (i64 split = 0; split < args.splits; ++split) {
      const i64 before = ((split * args.members + member) * args.tokens + index) * result.n * kSumsPerResult;
      add_run(sums, args.partials + before, column, result.n);
    }
    const int token = args.first_token + index;
    if constexpr (__is_same(Out, AnyResult)) {
      Sum own[kSumsPerResult];
#pragma unroll
      for (int s = 0; s < kSumsPerResult; ++s) own[s] = sums[s][0];
      result.finish(member, token, column, own);
    } else {
      finish_run<Out>(result, result.out, member, token, column, sums, result.token_scale(member, token),
                      terms);
    }
  }
}

extern "C" __global__ __launch_bounds__(Config::kThreads) void finish(Arguments args) {
  const i64 block = i64(blockIdx.y) * gridDim.x + blockIdx.x, down = block / args.blocks_across;
  const int column = (block % args.blocks_across * Config::kThreads + threadIdx.x) * kRun;
  const u32 per_member = ceil_div(args.tokens, kTokens);
  if (column < args.result.n && down < i64(per_member) * args.members)
    finish_tokens<Config::Out>(args, down / per_member, down % per_member * kTokens, column);
}
