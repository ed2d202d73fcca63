// out = a @ b.T + bias for any sizes and layouts.
//
// The workgroups are persistent, and take one piece of work after another: a tile (tile_order.h) over one
// split of K. The waves split the tile along M and N. While a stage is multiplied from LDS, the next is on
// its way to registers (tiled_operand.h). With several splits the accumulators go to `partials`, and
// sum_splits.hip adds those in order.
//
// Config: Format, kScaled, kThreads, kTokens, kRows, kShuffled.
#include "epilogue/result.h"
#include "isa/memory.h"
#include "kernels/accumulators.h"
#include "kernels/ready.h"
#include "kernels/tile_order.h"
#include "kernels/tiled_operand.h"

constexpr int kTokens = Config::kTokens, kRows = Config::kRows;
constexpr bool kShuffled = Config::kShuffled;
constexpr int kWaves = kThreads / kWaveSize, kWavesDown = kWaves == 8 && kTokens >= 64 ? 4 : 2;
constexpr int kWavesAcross = kWaves / kWavesDown;
constexpr int kTokenTiles = kTokens / kTileSize / kWavesDown, kRowTiles = kRows / kTileSize / kWavesAcross;

using Tile = WaveTile<Format>;
using Tiles = Tile[kTokenTiles * kRowTiles];
using Order = BatchedOrder<kTokens, kRows>;

struct Arguments {
  Result<Config::kScaled> result;
  Matrix a[kTensorsOf<FunctionA>], b[kTensorsOf<FunctionB>];
  Ready ready;
  Format::Sum* partials;  // [splits, members, m, n], or null for one split
  Order order;
  u32 pieces, splits, workgroups;
  int k;
};

// Where a wave's part starts within the workgroup's tile.
struct Corner {
  int token, row;
};

// Splits are whole stages, and differ by at most one.
INLINE int split_start(const Arguments& args, u32 split) {
  const u32 stages = (args.k + kDepth - 1) / kDepth;
  return int(split * (stages / args.splits) + min(split, stages % args.splits)) * kDepth;
}

INLINE void multiply_stage(Tiles& tiles, const auto& tokens, const auto& weights, Corner corner) {
  const int first = Tile::first_vector(lane_index());
#pragma unroll
  for (int step = 0; step < kStageVectors; step += Tile::kStepVectors) {
    Vector x[kTokenTiles][Tile::kLaneVectors], y[Tile::kLaneVectors];
#pragma unroll
    for (int i = 0; i < kTokenTiles * Tile::kLaneVectors; ++i) {
      const int t = i / Tile::kLaneVectors, v = i % Tile::kLaneVectors;
      x[t][v] = tokens.read(corner.token, t, step, first + v);
    }
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
      for (int v = 0; v < Tile::kLaneVectors; ++v) y[v] = weights.read(corner.row, r, step, first + v);
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) tiles[t * kRowTiles + r].add(x[t], y);
    }
  }
}

INLINE void multiply_split(Tiles& tiles, const Arguments& args, TilePlace place, Corner corner, u32 split) {
  __shared__ Vector lds[(kTokens + !kShuffled * kRows) * kStageVectors];
  const int k_begin = split_start(args, split), k_end = min(args.k, split_start(args, split + 1));
  StagedOperand<kTokens, FunctionA> tokens(
      lds, args.a, {place.member, place.first_token, place.token_end, k_begin, k_end});
  auto weights = [&] {
    const Part part = {place.member, place.first_row + kShuffled * corner.row, args.result.n, k_begin, k_end};
    if constexpr (kShuffled) {
      return ShuffledOperand<kRowTiles>(args.b[0], part);
    } else {
      return StagedOperand<kRows, FunctionB>(lds + tokens.kLdsVectors, args.b, part);
    }
  }();

  for (int at = k_begin - kDepth; at < k_end; at += kDepth) {
    if (at >= k_begin) {
      __syncthreads();  // the stage before has been read
      tokens.commit(at), weights.commit(at);
      __syncthreads();
    }
    if (at + kDepth < k_end) tokens.load(at + kDepth), weights.load(at + kDepth);
    if (at >= k_begin) multiply_stage(tiles, tokens, weights, corner);
  }
}

// There is one copy of the epilogue's code, and each tile is moved to it in turn.
INLINE void finish_split(const Tiles& tiles, const Arguments& args, TilePlace place, Corner corner,
                         u32 split) {
  const int lane = lane_index(), m = args.result.m, n = args.result.n;
#pragma nounroll
  for (int i = 0; i < kTokenTiles * kRowTiles; ++i) {
    Tile tile = tiles[0];
#pragma unroll
    for (int j = 1; j < kTokenTiles * kRowTiles; ++j) tile.sums = i == j ? tiles[j].sums : tile.sums;
    const int row = place.first_row + corner.row + i % kRowTiles * kTileSize + Tile::row(lane);
#pragma nounroll
    for (int e = 0; e < Tile::kSums; ++e) {
      const int token = place.first_token + corner.token + i / kRowTiles * kTileSize + Tile::token(lane, e);
      if (token >= place.token_end || row >= n) continue;
      if (args.partials) {
        args.partials[((i64(split) * args.order.members + place.member) * m + token) * n + row] =
            tile.sums[e];
      } else {
        afresh(args, split + i).result.finish(place.member, token, row, tile.sums[e]);
      }
    }
  }
}

extern "C" __global__ __launch_bounds__(kThreads) void tiled(Arguments given) {
  const int wave = wave_index();
  const Corner corner = {wave / kWavesAcross * kTokenTiles * kTileSize,
                         wave % kWavesAcross * kRowTiles * kTileSize};
  for (u32 piece = die_by_die(blockIdx.x, given.workgroups); piece < given.pieces;
       piece += given.workgroups) {
    const Arguments& args = afresh(given, piece);
    const u32 split = piece / args.order.count();
    const TilePlace place = args.order.at(piece % args.order.count());
    args.ready.wait_for(place.first_token, min(place.token_end, place.first_token + kTokens));
    Tiles tiles = {};
    multiply_split(tiles, args, place, corner, split);
    finish_split(tiles, args, place, corner, split);
  }
}
