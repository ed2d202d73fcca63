// out = a @ b.T + bias for MXFP4 weights and few tokens, in one launch unless workgroups split K.
//
// A workgroup takes 16 tokens, kRowTiles * 16 rows of b, and one shard of K: the grid is row groups by shards
// by token groups. Its waves split the shard into steps of 256 values, and load straight into MFMA's order.
// From shuffled weights each such load is one contiguous KB. Each wave quantises the activations that it
// loads, if that is asked for. The sums meet as in wave_sums.h.
//
// Config: those of mxfp4_product.h, kRowTiles.
#include "mxfp4_product.h"
#include "wave_sums.h"

constexpr int kHalves = 2;  // of a step, each one product

extern "C" __global__ __launch_bounds__(kMaxWaves* kWaveSize) void mxfp4_split(MXFP4_PARAMETERS, int waves,
                                                                               int invariant, float* partials,
                                                                               int shard) {
  __shared__ WaveSums sums[kMaxWaves];
  const int m = result.m, n = result.n;
  const int lane = lane_index(), first_row = blockIdx.x * kRowTiles * 16, first_token = blockIdx.z * 16;
  const int token = first_token + lane % 16;
  const int begin = blockIdx.y * shard / kBlock, end = min(k / kBlock, begin + shard / kBlock);

  Tile tiles[kRowTiles] = {};
  // Or one row's tiny value would change the instructions for its neighbours.
  Multiplier multiplier = {.met_tiny = kMfmaFlushes && invariant};
  for (int start = begin + wave_index() * 4 * kHalves; start < end; start += waves * 4 * kHalves) {
    Fp4Block loaded[kHalves][kRowTiles];
    StoredTokens x[kHalves];
#pragma unroll
    for (int i = 0; i < kHalves * kRowTiles; ++i) {
      const int h = i % kHalves, r = i / kHalves;
      const int row = first_row + 16 * r + lane % 16, block = start + 4 * h + lane / 16;
      const bool inside = row < n && block < end;
      loaded[h][r] = {load_once(weights.at(row, block), inside), weights.scale(row, block, inside)};
    }
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      const int block = start + 4 * h + lane / 16;
      const bool inside = token < m && block < end;
#pragma unroll
      for (int i = 0; i < kTokenVectors; ++i)
        x[h].vectors.of[i] = load(tokens.at(token, block, kTokenVectors) + i * kPerVector, inside);
      x[h].scale = tokens.scale(token, block, kFp4Tokens && inside);
    }
#pragma unroll
    for (int h = 0; h < kHalves; ++h) {
      const auto activations = operand(x[h], rounding_carry);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) multiplier.add(tiles[r], activations, operand(loaded[h][r]));
    }
  }
  finish_tiles<kRowTiles>(tiles, sums, waves, result, partials, first_token, first_row);
}
