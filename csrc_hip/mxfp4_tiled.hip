// out = a @ b.T + bias for MXFP4 weights and many tokens, in one launch.
//
// A workgroup takes 64 tokens by 128 rows of b (tile_order.h), and goes along K in stages of 128 values. Both
// operands go straight to LDS, as they are stored, into two buffers: one fills while the other is multiplied.
// The scales go to registers, a stage ahead. A wave converts what it reads, so the waves split the tile along
// whichever operand costs more to convert.
//
// Rows and blocks past an edge are loaded as the last ones, which keeps every lane busy.
//
// Config: those of mxfp4_product.h, kWavesDown.
#include "mxfp4_product.h"
#include "tile_order.h"

constexpr int kWaves = 4, kWavesAcross = kWaves / kWavesDown;
constexpr int kTokens = 64, kRows = 128;
constexpr int kTokenTiles = kTokens / 16 / kWavesDown, kRowTiles = kRows / 16 / kWavesAcross;

// kCount rows of a stage, with kVectors to each block. MXFP4 lies in the order of the lanes. Wider rows stay
// whole, for the sake of the loads, with vector i of block g in place (4 i + g) ^ row % 16.
template <int kCount, int kVectors>
struct Stage {
  Vector vectors[kCount * 4 * kVectors];

  INLINE void fill(const Blocks& from, int first_row, int rows, int first_block, int blocks) {
    constexpr int kLanesPerVector = sizeof(Vector) / LDS_LOAD_BYTES, kPerLoad = kWaveSize / kLanesPerVector;
    const int wave = wave_index(), lane = lane_index();
#pragma unroll 4
    for (int load = 0; load < kCount * 4 * kVectors / kPerLoad / kWaves; ++load) {
      const u32 first = (load * kWaves + wave) * kPerLoad, index = first + lane / kLanesPerVector;
      const u32 row = kVectors == 1 ? index / 64 * 16 + index % 16 : index / 16;
      const u32 place = kVectors == 1 ? index / 16 % 4 : (index ^ row) % 16;
      const u16* block =
          from.at(min(first_row + row, rows - 1), min(first_block + place % 4, blocks - 1), kVectors);
      load_to_lds(vectors + first,
                  block + place / 4 * kPerVector + lane % kLanesPerVector * LDS_LOAD_BYTES / 2);
    }
  }

  INLINE Vector read(int tile, int i) const {
    const int lane = lane_index(), row = lane % 16;
    return vectors[tile * 64 * kVectors + (kVectors == 1 ? lane : row * 16 + ((4 * i + lane / 16) ^ row))];
  }
};

struct Buffer {
  Stage<kTokens, kTokenVectors> tokens;
  Stage<kRows, 1> weights;
};

// Two variables, so that the compiler knows that a read of one need not wait for the loads to the other.
__shared__ Buffer even, odd;

extern "C" __global__ __launch_bounds__(kWaves* kWaveSize) void mxfp4_tiled(MXFP4_PARAMETERS) {
  const int m = result.m, n = result.n;
  const u32 down = (m + kTokens - 1) / kTokens, across = (n + kRows - 1) / kRows;
  const TilePlace place = tile_at(die_by_die(blockIdx.x, down * across), down, across);
  const int wave = wave_index(), lane = lane_index(), blocks = k / kBlock;
  const int token_tile = wave / kWavesAcross * kTokenTiles, row_tile = wave % kWavesAcross * kRowTiles;
  const int first_token = place.down * kTokens + 16 * token_tile,
            first_row = place.across * kRows + 16 * row_tile;

  struct Scales {
    u32 of_tokens[kTokenTiles], of_rows[kRowTiles];
  } even_scales, odd_scales;
  const auto fetch = [&](Buffer& to, Scales& next, int start) {
    to.tokens.fill(tokens, place.down * kTokens, m, start, blocks);
    to.weights.fill(weights, place.across * kRows, n, start, blocks);
    const int block = min(start + lane / 16, blocks - 1);
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t)
      next.of_tokens[t] = tokens.scale(min(first_token + 16 * t + lane % 16, m - 1), block, kFp4Tokens);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r)
      next.of_rows[r] = weights.scale(min(first_row + 16 * r + lane % 16, n - 1), block, true);
  };

  Tile tiles[kTokenTiles][kRowTiles] = {};
  Multiplier multiplier;
  const auto take = [&](const Buffer& current, const Scales& scales, Buffer& other, Scales& next, int start) {
    wait_for_loads();
    __syncthreads();  // and `other` has been read
    if (start + 4 < blocks) fetch(other, next, start + 4);
    const u32 kept = start + lane / 16 < blocks ? ~0u : 0;
    decltype(operand(StoredTokens{}, 0)) activations[kTokenTiles];
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      StoredTokens x = {{}, scales.of_tokens[t] & kept};
#pragma unroll
      for (int i = 0; i < kTokenVectors; ++i) x.vectors.of[i] = current.tokens.read(token_tile + t, i) & kept;
      activations[t] = operand(x, rounding_carry);
    }
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const auto row =
          operand(Fp4Block{current.weights.read(row_tile + r, 0) & kept, scales.of_rows[r] & kept});
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) multiplier.add(tiles[t][r], activations[t], row);
    }
  };

  fetch(even, even_scales, 0);
  for (int start = 0; start < blocks; start += 8) {
    take(even, even_scales, odd, odd_scales, start);
    if (start + 4 >= blocks) break;
    take(odd, odd_scales, even, even_scales, start + 4);
  }

#pragma unroll
  for (int i = 0; i < kTokenTiles * kRowTiles; ++i) {
    const int t = i / kRowTiles, r = i % kRowTiles, row = first_row + 16 * r + Tile::b_row(lane);
#pragma nounroll
    for (int e = 0; e < 4; ++e) {
      const int token = first_token + 16 * t + Tile::a_row(lane, e);
      if (token < m && row < n) result.finish(0, token, row, tiles[t][r].sums[e]);
    }
  }
}
