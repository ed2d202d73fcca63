// out = a @ b.T + bias for few tokens, in any formats. The time is that of reading b once.
//
// A workgroup takes kTokenTiles * 16 tokens, 32 rows of b and one split of K. Its waves take turns along the
// split, kDepth values at a time. While a wave multiplies one turn, the weights of its next are on their way.
//
// The waves' accumulators are added in LDS, in order. Several splits are how a small N fills the chip: each
// writes its sums to `partials`, and the last to arrive adds them in order. So the bits never vary.
//
// Config: those of operands/product.h; Tokens, a policy of schedule/tokens.h; kScaled; kTokenTiles; kWaves;
// kQuantizes, for operands/wave_tokens.h; kLength, which is K, or 0 if that is an argument.
#include "epilogue/runs.h"
#include "operands/wave_tokens.h"
#include "operands/wave_weights.h"
#include "schedule/arrivals.h"

constexpr int kTokenTiles = Config::kTokenTiles, kTokens = kTokenTiles * kTileSize;
constexpr int kWaves = Config::kWaves, kThreads = kWaves * kWaveSize;
constexpr int kColumns = kRows / kSumsPerResult;
constexpr bool kWhole = Config::kLength && Config::kLength % kDepth == 0;

struct Arguments {
  Result<Config::kScaled> result;
  Stored a, b;
  Config::Tokens tokens;
  Sum* partials;  // [splits, m, rows of b]
  u64* arrivals;  // for each tile
  u64 tag;
  u32 splits;
  int split_length, k;
  u32 rounding;       // of kQuantizes
  int always_widens;  // or one token's tiny value would change the instructions for its neighbours
};

using Tokens = WaveTokens<Config::kQuantizes>[kTokenTiles];
using Tiles = Sums[kTokenTiles][kRowTiles];

union Corner {
  WaveWeights::Corner weights;
  alignas(Sums) Sum sums[kTileSize][kRows + Matrices::kSums];  // of one tile of tokens, padded for the banks
};
__shared__ Corner corners[kWaves];

template <bool kWidens>
INLINE void multiply_turn(Tiles& tiles, const Tokens& tokens, const WaveWeights& weights,
                          const Arguments& args) {
#pragma unroll
  for (int step = 0; step < kSteps; step += kSpanSteps) {
    Fragment rows[kRowTiles][kSpanSteps];
#pragma unroll
    for (int i = 0; i < kRowTiles * kSpanSteps; ++i)
      rows[i / kSpanSteps][i % kSpanSteps] = weights.read(i / kSpanSteps, step + i % kSpanSteps);
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      Fragment x[kSpanSteps];
#pragma unroll
      for (int i = 0; i < kSpanSteps; ++i) x[i] = tokens[t].read(args.a, step + i, args.rounding);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r)
        add_span<kWidens>(tiles[t][r], rows[r], x,
                          tokens[t].scale(args.a, step) * weights.scales(r, step * Matrices::kStepK));
    }
  }
}

INLINE void multiply_split(Tiles& tiles, const Arguments& args, TokenRange range, int first_column) {
  const int wave = wave_index(), begin = blockIdx.y * args.split_length + wave * kDepth;
  const int end = min(Config::kLength ? Config::kLength : args.k, (blockIdx.y + 1) * args.split_length);
  WaveWeights weights(corners[wave].weights, args.b, {range.member, first_column, args.result.n});
  Tokens tokens;
#pragma unroll
  for (int t = 0; t < kTokenTiles; ++t) tokens[t].start(args.a, range, t);

  bool widens = args.always_widens;
  weights.load<kWhole>(begin, end);
#pragma nounroll
  for (int k = begin; k < end; k += kWaves * kDepth) {
    // Loads land in order, so the tokens go first: the wait for them leaves the next weights in flight.
#pragma unroll
    for (auto& each : tokens) each.load<kWhole>(args.a, range, k, end);
    TinyValues tiny;
    weights.show(tiny);
    weights.commit(k, end);
    weights.load<kWhole>(k + kWaves * kDepth, end);
    __builtin_amdgcn_sched_barrier(0);
    if constexpr (kMayBeTiny<A>) {
#pragma unroll
      for (const auto& each : tokens) each.show(tiny);
      // After a tiny bf16 value the sums may be subnormal. Sums of fp16 products never are.
      widens = tiny.in_wave() || args.always_widens || (widens && __is_same(Operand, operand::Bf16));
    }
    if (kMayBeTiny<A> && widens) {
      multiply_turn<true>(tiles, tokens, weights, args);
    } else {
      multiply_turn<false>(tiles, tokens, weights, args);
    }
  }
}

// Deals a workgroup's results for some tokens to its threads.
INLINE void for_each_result(const Arguments& args, int first_token, int token_end, int first_column,
                            auto visit) {
#pragma nounroll
  for (u32 i = threadIdx.x; i < (token_end - first_token) * kColumns; i += kThreads) {
    if (first_column + i % kColumns < args.result.n)
      visit(first_token + i / kColumns, first_column + i % kColumns);
  }
}

INLINE Sum& partial(const Arguments& args, u32 split, int token, int column, int sum) {
  return args
      .partials[((i64(split) * args.result.m + token) * kSumsPerResult + sum) * args.result.n + column];
}

// The first tile of tokens. The others then move up, so that there is one copy of the epilogue's code.
INLINE void finish_first_tile(Tiles& tiles, const Arguments& args, TokenRange range, int first_column) {
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
    Sum* own = &corners[wave_index()].sums[Matrices::token()][r * kTileSize + Matrices::first_row_of_sums()];
    *reinterpret_cast<Sums*>(own) = tiles[0][r];
#pragma unroll
    for (int t = 1; t < kTokenTiles; ++t) tiles[t - 1][r] = tiles[t][r];
  }
  __syncthreads();
  for_each_result(args, range.first, min(range.end, range.first + kTileSize), first_column,
                  [&](int token, int column) {
                    Sum sums[kSumsPerResult] = {};
#pragma unroll
                    for (int s = 0; s < kSumsPerResult; ++s) {
#pragma unroll
                      for (const Corner& each : corners)
                        sums[s] += each.sums[token - range.first][s * kColumns + column - first_column];
                      if (args.splits > 1) partial(args, blockIdx.y, token, column, s) = sums[s];
                    }
                    if (args.splits == 1) args.result.finish(range.member, token, column, sums);
                  });
}

// The grid's x counts the slots of tokens and then the columns, so that neighbours share their weights in L2.
extern "C" __global__ __launch_bounds__(kThreads) void decode(Arguments given) {
  const u32 slots = given.tokens.slots;
  const TokenRange range = given.tokens.at<kTokens>(blockIdx.x % slots);
  const int first_column = blockIdx.x / slots * kColumns;
  if (range.is_empty()) return;
  if (Config::Tokens::kIsGrouped && range.member == TokenRange::kNoWeights)
    return clear<AnyResult, kColumns, kThreads>(given.result, range.first, range.end, first_column);

  Tiles tiles = {};
  multiply_split(tiles, given, range, first_column);
#pragma nounroll
  for (TokenRange left = range; !left.is_empty(); left.first += kTileSize)
    finish_first_tile(tiles, afresh(given, left.first), left, first_column);

  const Arguments& args = afresh(given, first_column);
  if (args.splits == 1 || !arrives_last(args.arrivals + blockIdx.x, args.tag, args.splits)) return;
  for_each_result(args, range.first, range.end, first_column, [&](int token, int column) {
    Sum sums[kSumsPerResult] = {};
#pragma unroll 4
    for (u32 split = 0; split < args.splits; ++split) {
#pragma unroll
      for (int s = 0; s < kSumsPerResult; ++s) sums[s] += partial(args, split, token, column, s);
    }
    args.result.finish(range.member, token, column, sums);
  });
}
