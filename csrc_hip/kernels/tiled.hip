// out = a @ b.T + bias for many tokens, in any formats, sizes and layouts.
//
// The workgroups are persistent, and take one piece of work after another: a tile of kTokens by kRows over
// one split of K. The waves split the tile along M and N. While a stage is multiplied from LDS, the next is
// on its way to registers. With several splits the accumulators go to `partials`, and finish.hip adds those
// in order.
//
// Config: those of operands/product.h; Tokens, a policy of schedule/tokens.h; kScaled; kTokens and kRows;
// kWavesDown and kWavesAcross; kAligned and kWhole, for operands/aligned.h; Out, for epilogue/runs.h;
// kRowsPerScale, which is 1 unless each so many of a tile's rows share their scales along K.
#include "epilogue/wave_tiles.h"
#include "operands/aligned.h"
#include "operands/shuffled.h"
#include "operands/strided.h"
#include "schedule/bands.h"
#include "schedule/ready.h"

constexpr int kTokens = Config::kTokens, kRows = Config::kRows, kColumns = kRows / kSumsPerResult;
constexpr int kWavesAcross = Config::kWavesAcross, kWaves = Config::kWavesDown * kWavesAcross;
constexpr int kThreads = kWaves * kWaveSize;
constexpr int kTokenTiles = kTokens / kTileSize / Config::kWavesDown,
              kRowTiles = kRows / kTileSize / kWavesAcross;

using Tiles = Sums[kTokenTiles][kRowTiles];
using Rows = WeightRows<kRowTiles * kTileSize>;

template <class Side, int kCount, bool kIsWeights, class Function, class Which>
using StagedOperand =
    Conditional<Config::kAligned, AlignedOperand<Side, kCount, kWaves, kIsWeights, Config::kWhole>,
                StridedOperand<Side, kCount, kThreads, kIsWeights, Function, Which>>;
using Tokens = StagedOperand<A, kTokens, false, FunctionA, TileRows<>>;
using Weights = Conditional<B::kShuffled && !B::kSpan && !Matrices::kIsRdna3, ShuffledOperand<kRowTiles>,
                            StagedOperand<B, kRows, true, FunctionB, Rows>>;
using Finisher = Conditional<__is_same(Config::Out, AnyResult), ElementFinisher<kRowTiles, kThreads>,
                             RunFinisher<kTokens, kRows, kThreads, Config::Out>>;

struct Arguments {
  Result<Config::kScaled> result;
  Tokens::Argument a;
  Weights::Argument b;
  Config::Tokens tokens;
  Ready ready;
  Sum* partials;  // [splits, members, m, rows of b], or null for one split
  u32 members, tiles_across, band, splits, workgroups;
  int k;
  int always_widens;  // or one token's tiny value would change the instructions for its neighbours
};

__shared__ union {
  struct {
    Tokens::Lds tokens;
    Weights::Lds weights;
  } stages;
  Finisher finisher;
} lds;

// Splits are whole stages, and differ by at most one.
INLINE int split_start(const Arguments& args, u32 split) {
  const u32 stages = ceil_div(args.k, kDepth);
  return int(split * (stages / args.splits) + min(split, stages % args.splits)) * kDepth;
}

INLINE auto row_scales(const Weights& weights, Corner corner, int tile, int k) {
  if constexpr (Config::kRowsPerScale > 1) {
    return weights.stage.scale<float>(
        corner.row + tile * kTileSize / Config::kRowsPerScale * Config::kRowsPerScale, k);
  } else {
    return weights.stage.scale<RowScales>(corner.row + tile * kTileSize + Matrices::first_row_of_sums(), k);
  }
}

template <bool kWidens>
INLINE void multiply_stage(Tiles& tiles, const Tokens& tokens, const Weights& weights, Corner corner) {
  constexpr bool kIsRare = kWidens && __is_same(Operand, operand::Bf16);  // unrolled, it would spill
#pragma unroll(kIsRare ? 1 : kSteps)
  for (int step = 0; step < kSteps; step += kSpanSteps) {
    const int k = step * Matrices::kStepK;
    Fragment x[kTokenTiles][kSpanSteps], rows[kSpanSteps];
#pragma unroll
    for (int i = 0; i < kTokenTiles * kSpanSteps; ++i)
      x[i / kSpanSteps][i % kSpanSteps] = tokens.read(corner.token, i / kSpanSteps, step + i % kSpanSteps);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
      for (int i = 0; i < kSpanSteps; ++i) rows[i] = weights.read(corner.row, r, step + i);
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
        const float of_token = tokens.stage.scale<float>(corner.token + t * kTileSize + Matrices::token(), k);
        add_span<kWidens>(tiles[t][r], rows, x[t], of_token * row_scales(weights, corner, r, k));
      }
    }
  }
}

INLINE bool has_tiny_values(const Tokens& tokens, const Weights& weights, Corner corner) {
  TinyValues tiny;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) tiny.look_at(tokens.read(corner.token, t, step).vectors[0]);
#pragma unroll
    for (int r = 0; kMayBeTiny<B> && r < kRowTiles; ++r)
      tiny.look_at(weights.read(corner.row, r, step).vectors[0]);
  }
  return tiny.in_wave();
}

// Where the fast instruction flushes, a wave leaves it for good at the first stage with a tiny value. Real
// fp16 operands have those in nearly every stage.
INLINE void multiply_split(Tiles& tiles, const Arguments& args, TokenRange range, Rows rows, Corner corner,
                           u32 split) {
  constexpr bool kMayWiden = kMayBeTiny<A>, kMustWiden = kMayWiden && __is_same(Operand, operand::F16);
  const int end = min(args.k, split_start(args, split + 1));
  int k = split_start(args, split);
  Tokens tokens(lds.stages.tokens, args.a, TileRows<>{range.member, range.first, range.end}, k, corner.token);
  Weights weights(lds.stages.weights, args.b, rows, k, corner.row);
  const auto advance = [&] {
    __syncthreads();  // the stage before has been read
    tokens.commit(k, end), weights.commit(k, end);
    __syncthreads();
    tokens.load(k + kDepth, end), weights.load(k + kDepth, end);
    __builtin_amdgcn_sched_barrier(0);
  };

  tokens.load(k, end), weights.load(k, end);
#pragma nounroll
  for (; k < end; k += kDepth) {
    advance();
    if (kMayWiden && !kMustWiden && (has_tiny_values(tokens, weights, corner) || args.always_widens)) break;
    multiply_stage<kMustWiden>(tiles, tokens, weights, corner);
  }
#pragma nounroll
  while (kMayWiden && !kMustWiden && k < end) {
    multiply_stage<true>(tiles, tokens, weights, corner);
    if ((k += kDepth) < end) advance();
  }
}

extern "C" __global__ __launch_bounds__(kThreads)
    __attribute__((amdgpu_waves_per_eu(2))) void tiled(Arguments given) {
  const int wave = wave_index();
  const Corner corner = {wave / kWavesAcross * kTokenTiles * kTileSize,
                         wave % kWavesAcross * kRowTiles * kTileSize};
  const u32 count = given.tokens.slots * given.tiles_across;
#pragma nounroll
  for (u32 piece = die_by_die(blockIdx.x, given.workgroups); piece < count * given.splits;
       piece += given.workgroups) {
    const Arguments& args = afresh(given, piece);
    const u32 split = piece / count;
    const TileIndex tile = in_bands(piece % count, {args.tokens.slots, args.tiles_across}, args.band);
    const TokenRange range = args.tokens.at<kTokens>(tile.down);
    const Rows rows = {range.member, int(tile.across * kColumns), args.result.n};
    if constexpr (Config::Tokens::kIsGrouped) {
      if (range.is_empty()) continue;
      if (range.member == TokenRange::kNoWeights) {
        clear<Config::Out, kColumns, kThreads>(args.result, range.first, range.end, rows.first);
        continue;
      }
    } else {
      args.ready.wait_for(range.first, range.end);
    }
    Tiles tiles = {};
    multiply_split(tiles, args, range, rows, corner, split);
    __syncthreads();  // the last stage has been read

    const Arguments& after = afresh(given, split);
    const i64 before =
        (i64(split) * after.members + range.member) * after.result.m * after.result.n * kSumsPerResult;
    lds.finisher.finish(tiles, after.result, range, rows, corner,
                        after.partials ? after.partials + before : nullptr);
  }
}
