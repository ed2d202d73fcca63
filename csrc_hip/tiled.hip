// out = a @ b.T + bias for any sizes and layouts.
//
// The workgroups stay, and take one piece of work after another: a tile (tile_order.h) of one member of the
// batch, over one share of K. The waves split the tile along M and N. While a stage is multiplied from LDS,
// the next is on its way to registers (tiled_operand.h). With several shares the sums go to `partials`, and
// sum_shards.hip adds those in order.
//
// With streamed input, a tile waits for the flags of its rows.
//
// Config: Format, kTokens, kRows, kShuffled.
#include "tile.h"
#include "tile_order.h"
#include "tiled_operand.h"

using Tile = WaveTile<Format>;
using Sum = Format::Sum;

constexpr int kWaves = kThreads / kWaveSize, kWavesDown = kWaves == 8 && kTokens >= 64 ? 4 : 2;
constexpr int kWavesAcross = kWaves / kWavesDown;
constexpr int kTokenTiles = kTokens / 16 / kWavesDown, kRowTiles = kRows / 16 / kWavesAcross;

template <class Function>
struct Operand {
  Matrix tensors[Function::kIsGiven ? Function::kTensors : 1];
};

struct alignas(8) Work {
  u32 pieces, members, shares;
  u32 band, first_tile_row, workgroups;
};

struct Ready {
  const int* flags;  // null for none
  u64 timeout;       // in ticks of 10 ns
  int chunk_rows;

  // By every thread.
  INLINE void wait_for(int first_row, int end_row) const {
    if (!flags) return;
    for (int chunk = first_row / chunk_rows; wave_index() == 0 && chunk <= (end_row - 1) / chunk_rows;
         ++chunk) {
      for (const u64 start = __builtin_readsteadycounter();
           !__builtin_amdgcn_readfirstlane(__atomic_load_n(flags + chunk, __ATOMIC_RELAXED));) {
        if (__builtin_readsteadycounter() - start > timeout) __builtin_trap();
        __builtin_amdgcn_s_sleep(32);
      }
    }
    __syncthreads();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
  }
};

// `partials` is [shares, members, m, n], or null for one share.
extern "C" __global__ __launch_bounds__(kThreads) void tiled(Result result, Operand<FunctionA> a,
                                                             Operand<FunctionB> b, Ready ready, Work work,
                                                             int k, Sum* partials) {
  __shared__ Vector lds[(kTokens + !kShuffled * kRows) * kStageVectors];
  const int wave = wave_index(), lane = lane_index();
  const int wave_token = wave / kWavesAcross * kTokenTiles * 16,
            wave_row = wave % kWavesAcross * kRowTiles * 16;

  for (u32 piece = die_by_die(blockIdx.x, work.workgroups); piece < work.pieces; piece += work.workgroups) {
    const int m = afresh(result, piece).m, n = afresh(result, piece).n;
    const u32 down = (m + kTokens - 1) / kTokens, across = (n + kRows - 1) / kRows,
              stages = (k + kDepth - 1) / kDepth;
    const int member = piece / (down * across) % work.members, share = piece / (down * across) / work.members;
    const TilePlace place = tile_at(piece % (down * across), down, across, work.band);
    const int first_token = (place.down + work.first_tile_row) % down * kTokens,
              first_row = place.across * kRows;
    const auto edge = [&](u32 index) {
      return int(index * (stages / work.shares) + min(index, stages % work.shares)) * kDepth;
    };
    const int k_begin = edge(share), k_end = min(k, edge(share + 1));
    afresh(ready, piece).wait_for(first_token, min(m, first_token + kTokens));

    StagedOperand<kTokens, FunctionA> tokens(lds, afresh(a, piece).tensors,
                                             {member, first_token, m, k_begin, k_end});
    auto weights = [&] {
      const Matrix* tensors = afresh(b, piece).tensors;
      const Part part = {member, first_row + kShuffled * wave_row, n, k_begin, k_end};
      if constexpr (kShuffled) {
        return ShuffledOperand<kRowTiles>(*tensors, part);
      } else {
        return StagedOperand<kRows, FunctionB>(lds + tokens.kLdsVectors, tensors, part);
      }
    }();

    Tile tiles[kTokenTiles * kRowTiles] = {};
    for (int at = k_begin - kDepth; at < k_end; at += kDepth) {
      if (at >= k_begin) {
        __syncthreads();  // the stage before has been read
        tokens.commit(at), weights.commit(at);
        __syncthreads();
      }
      if (at + kDepth < k_end) tokens.load(at + kDepth), weights.load(at + kDepth);
      if (at < k_begin) continue;
#pragma unroll
      for (int step = 0; step < kStageVectors; step += Tile::kVectors) {
        Vector x[kTokenTiles][Tile::kOwnVectors], y[Tile::kOwnVectors];
#pragma unroll
        for (int i = 0; i < kTokenTiles * Tile::kOwnVectors; ++i) {
          const int t = i / Tile::kOwnVectors, v = i % Tile::kOwnVectors;
          x[t][v] = tokens.read(wave_token, t, step, Tile::first_vector(lane) + v);
        }
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
          for (int v = 0; v < Tile::kOwnVectors; ++v)
            y[v] = weights.read(wave_row, r, step, Tile::first_vector(lane) + v);
#pragma unroll
          for (int t = 0; t < kTokenTiles; ++t) tiles[t * kRowTiles + r].add(x[t], y);
        }
      }
    }

    // One copy of the epilogue's code, with each tile moved to it in turn.
#pragma nounroll
    for (int i = 0; i < kTokenTiles * kRowTiles; ++i) {
      Tile tile = tiles[0];
#pragma unroll
      for (int j = 1; j < kTokenTiles * kRowTiles; ++j) tile.sums = i == j ? tiles[j].sums : tile.sums;
      const int row = first_row + wave_row + i % kRowTiles * 16 + lane % 16;
#pragma nounroll
      for (int e = 0; e < Tile::kSums; ++e) {
        const int token = first_token + wave_token + i / kRowTiles * 16 + Tile::a_row(lane, e);
        if (token >= m || row >= n) continue;
        if (partials) {
          partials[((i64(share) * work.members + member) * m + token) * n + row] = tile.sums[e];
        } else {
          afresh(result, piece + i).finish(member, token, row, tile.sums[e]);
        }
      }
    }
  }
}
