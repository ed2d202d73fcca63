// out = a @ b.T + bias for group-scaled weights and many tokens, in one launch.
//
// A workgroup takes kTokens by kRows of b (tile_order.h), and goes along K in stages of 128 values. Both
// operands go straight to LDS, as they are stored, into two buffers: one fills while the other is multiplied.
// The scales go to registers, a stage ahead. A wave decodes what it reads, so the waves split the tile along
// whichever operand costs more to decode.
//
// Rows and blocks past an edge are loaded as the last ones, which keeps every lane busy.
//
// Config: those of group_scaled.h, kTokens, kRows, kWaves, kWavesDown, kBand.
#include "kernels/group_scaled.h"
#include "kernels/tile_order.h"

constexpr int kTokens = Config::kTokens, kRows = Config::kRows, kWaves = Config::kWaves;
constexpr int kWavesAcross = kWaves / Config::kWavesDown;
constexpr int kTokenTiles = kTokens / kTileSize / Config::kWavesDown;
constexpr int kRowTiles = kRows / kTileSize / kWavesAcross;

// kCount rows of a stage. Blocks of one vector lie in the order of the lanes. Wider rows stay whole, for the
// sake of the loads, with vector i of block g in place (4 i + g) ^ row % kRowVectors.
template <int kCount, class Format>
struct Stage {
  static constexpr int kVectors = Block<Format>::kVectors, kRowVectors = kStepBlocks * kVectors;

  Vector vectors[kCount * kRowVectors];

  INLINE void fill(const GroupScaledOperand& from, int first_row, int rows, int first_block, int blocks) {
    constexpr int kLanesPerVector = sizeof(Vector) / arch::kLdsLoadBytes;
    constexpr int kPerLoad = kWaveSize / kLanesPerVector;
    const int wave = wave_index(), lane = lane_index();
#pragma unroll 4
    for (int load = 0; load < kCount * kRowVectors / kPerLoad / kWaves; ++load) {
      const u32 first = (load * kWaves + wave) * kPerLoad, index = first + lane / kLanesPerVector;
      const u32 row = kVectors == 1 ? index / kWaveSize * kTileSize + index % kTileSize : index / kRowVectors;
      const u32 place = kVectors == 1 ? index / kTileSize % kStepBlocks : (index ^ row) % kRowVectors;
      const int block = min(first_block + place % kStepBlocks, blocks - 1);
      const u16* vector = from.at<Format>(min(first_row + row, rows - 1), block, place / kStepBlocks);
      load_to_lds(vectors + first, vector + lane % kLanesPerVector * arch::kLdsLoadBytes / sizeof(u16));
    }
  }

  // This lane's block of a tile; zeros unless it is `inside` K.
  INLINE Block<Format> read(int tile, typename Format::Scales scales, bool inside) const {
    const int lane = lane_index(), row = lane % kTileSize;
    Block<Format> block = {{}, inside ? scales : decltype(scales){}};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int place = (kStepBlocks * i + lane / kTileSize) ^ row % kRowVectors;
      const int index = kVectors == 1 ? lane : row * kRowVectors + place;
      block.vectors[i] = vectors[tile * kTileSize * kRowVectors + index] & (inside ? ~0u : 0);
    }
    return block;
  }
};

struct Buffer {
  Stage<kTokens, Activations> tokens;
  Stage<kRows, Weights> weights;
};

// Two variables, so that the compiler knows that a read of one need not wait for the loads to the other.
__shared__ Buffer even, odd;

// A lane's scales for one stage.
struct StageScales {
  Activations::Scales of_tokens[kTokenTiles];
  Weights::Scales of_rows[kRowTiles];
};

// One wave's part of a workgroup's tile. A stage is named by its first block.
struct Wave {
  const GroupScaledArguments& args;
  TilePlace place;
  int blocks = args.k / kBlock;
  int token_tile = wave_index() / kWavesAcross * kTokenTiles,
      row_tile = wave_index() % kWavesAcross * kRowTiles;
  int first_token = place.first_token + kTileSize * token_tile;
  int first_row = place.first_row + kTileSize * row_tile;
  Multiplier multiplier = {};

  using Tiles = Tile[kTokenTiles][kRowTiles];

  INLINE void fetch(Buffer& to, StageScales& scales, int start) const {
    const int lane = lane_index(), n = args.result.n, block = min(start + lane / kTileSize, blocks - 1);
    to.tokens.fill(args.a, place.first_token, place.token_end, start, blocks);
    to.weights.fill(args.b, place.first_row, n, start, blocks);
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      const int token = min(first_token + kTileSize * t + lane % kTileSize, place.token_end - 1);
      scales.of_tokens[t] = Activations::load_scales(args.a, token, block, true);
    }
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const int row = min(first_row + kTileSize * r + lane % kTileSize, n - 1);
      scales.of_rows[r] = Weights::load_scales(args.b, row, block, true);
    }
  }

  INLINE void multiply(Tiles& tiles, const Buffer& from, const StageScales& scales, int start) {
    const bool inside = start + lane_index() / kTileSize < blocks;
    decltype(activations_to_operand({}, 0)) tokens[kTokenTiles];
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      const auto block = from.tokens.read(token_tile + t, scales.of_tokens[t], inside);
      tokens[t] = activations_to_operand(block, args.rounding);
    }
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const auto row = to_operand(from.weights.read(row_tile + r, scales.of_rows[r], inside));
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) multiplier.add(tiles[t][r], tokens[t], row);
    }
  }

  INLINE void finish(const Tiles& tiles) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kTokenTiles * kRowTiles; ++i) {
      const int t = i / kRowTiles, r = i % kRowTiles, row = first_row + kTileSize * r + Tile::row(lane);
#pragma nounroll
      for (int e = 0; e < Tile::kSums; ++e) {
        const int token = first_token + kTileSize * t + Tile::token(lane, e);
        if (token < place.token_end && row < args.result.n)
          args.result.finish(place.member, token, row, tiles[t][r].sums[e]);
      }
    }
  }
};

extern "C" __global__ __launch_bounds__(kWaves* kWaveSize) void group_scaled_tiled(
    GroupScaledArguments args) {
  const DenseOrder<kTokens, kRows> order = {args.result.m, args.result.n, Config::kBand, 0};
  Wave wave = {args, order.at(die_by_die(blockIdx.x, order.count()))};
  Wave::Tiles tiles = {};
  StageScales even_scales, odd_scales;
  const auto take = [&](int start, const Buffer& current, const auto& scales, Buffer& other, auto& next) {
    wait_for_loads();
    __syncthreads();  // and `other` has been read
    if (start + kStepBlocks < wave.blocks) wave.fetch(other, next, start + kStepBlocks);
    wave.multiply(tiles, current, scales, start);
  };

  wave.fetch(even, even_scales, 0);
  for (int start = 0; start < wave.blocks; start += 2 * kStepBlocks) {
    take(start, even, even_scales, odd, odd_scales);
    if (start + kStepBlocks >= wave.blocks) break;
    take(start + kStepBlocks, odd, odd_scales, even, even_scales);
  }
  wave.finish(tiles);
}
