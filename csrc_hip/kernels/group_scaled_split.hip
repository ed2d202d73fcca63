// out = a @ b.T + bias for group-scaled weights and few tokens, in one launch unless workgroups split K.
//
// A workgroup takes 16 tokens, kRowTiles * 16 rows of b, and one split of K: the grid is row groups by splits
// by token groups. Its waves take turns along the split, 256 values at a time, and load straight into MFMA's
// order. From shuffled weights each such load is one contiguous KB. Each wave quantises the activations that
// it loads, if that is asked for. The accumulators meet as in epilogue/wave_sums.h.
//
// Config: those of group_scaled.h, kRowTiles.
#include "epilogue/wave_sums.h"
#include "kernels/group_scaled.h"

constexpr int kRowTiles = Config::kRowTiles;
constexpr int kSteps = 2;  // loaded together, each one product
constexpr int kTurnBlocks = kSteps * kStepBlocks;

struct Arguments : GroupScaledArguments {
  float* partials;  // [splits, m, n], or null for one split
  int split_length, waves;
  int batch_invariant;
};

template <class Format, auto kLoad>
INLINE Block<Format> load_block(const GroupScaledOperand& from, int row, int block, bool inside) {
  Block<Format> loaded;
#pragma unroll
  for (int i = 0; i < loaded.kVectors; ++i) loaded.vectors[i] = kLoad(from.at<Format>(row, block, i), inside);
  loaded.scales = Format::load_scales(from, row, block, inside);
  return loaded;
}

extern "C" __global__ __launch_bounds__(kMaxWaves* kWaveSize) void group_scaled_split(Arguments args) {
  __shared__ WaveSums sums[kMaxWaves];
  const int lane = lane_index(), m = args.result.m, n = args.result.n;
  const int first_row = blockIdx.x * kRowTiles * kTileSize, first_token = blockIdx.z * kTileSize;
  const int token = first_token + lane % kTileSize;
  const int begin = blockIdx.y * args.split_length / kBlock;
  const int end = min(args.k / kBlock, begin + args.split_length / kBlock);

  Tile tiles[kRowTiles] = {};
  // Or one token's tiny value would change the instructions for its neighbours.
  Multiplier multiplier = {.met_tiny = arch::kMfmaFlushes && args.batch_invariant};
  for (int start = begin + wave_index() * kTurnBlocks; start < end; start += args.waves * kTurnBlocks) {
    const auto block_of = [&](int step) { return start + step * kStepBlocks + lane / kTileSize; };
    Block<Weights> weights[kSteps][kRowTiles];
    Block<Activations> x[kSteps];
#pragma unroll
    for (int i = 0; i < kSteps * kRowTiles; ++i) {
      const int step = i % kSteps, r = i / kSteps;
      const int row = first_row + kTileSize * r + lane % kTileSize, block = block_of(step);
      weights[step][r] = load_block<Weights, load_once>(args.b, row, block, row < n && block < end);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      x[step] =
          load_block<Activations, load>(args.a, token, block_of(step), token < m && block_of(step) < end);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto tokens = activations_to_operand(x[step], args.rounding);
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) multiplier.add(tiles[r], tokens, to_operand(weights[step][r]));
    }
  }
  finish_tiles<kRowTiles>(tiles, sums, args.waves, args.result, args.partials, first_token, first_row);
}
