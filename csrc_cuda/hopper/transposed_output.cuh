// hopper/tma_output.cuh for swapped operands, where a warp has 16 outputs (N) of each token.
//
// stmatrix transposes them into a buffer of 64 tokens by 32 bytes, which TMA stores. The bias is null or a
// vector, and the epilogue has no tensors.
#pragma once
#include "hopper/output.cuh"
#include "ptx/tma.cuh"

template <class Config>
class TransposedTmaOutput {
  using Format = typename Config::Result;
  static constexpr int kBuffers = Config::kOutputBuffers, kFragments = Config::kColumns / 8;
  static constexpr int kTokenBytes = kWarpRows * Format::kBytes;
  static_assert(EpilogueFunction::kTensors == 0 && kFragments >= 8, "see above");

 public:
  INLINE TransposedTmaOutput(const BiasEpilogue& epilogue, const WarpTile& tile, u32 member)
      : tile(tile), member(member) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      bias[half] = epilogue.bias.data ? load_element<2>(epilogue.bias.data + 2 * tile.lane_row(half)) : 0;
  }

  INLINE void fetch_tensors() {}

  template <class Fragments>
  INLINE void store(Fragments fragment, u32 buffers, int& turn, const TensorMap& out) const {
    // With TMA's 32-byte swizzle, a token's two vectors change places in every other 128 bytes.
    const u32 lane = lane_index(), token = lane / 16 * 8 + lane % 8;
    const u32 own = token * kTokenBytes + (lane / 8 % 2 ^ token / 4 % 2) * kVectorBytes;
#pragma unroll
    for (int piece = 0; 8 * piece < kFragments; ++piece) {
      const int first = 8 * piece < kFragments - 8 ? 8 * piece : kFragments - 8;  // the last one overlaps
      const u32 buffer = buffers + turn++ % kBuffers * kOutputBufferBytes;
      if (lane == 0) wait_until_stores_are_read<kBuffers - 1>();
      __syncwarp();
#pragma unroll
      for (int j = 0; j < 8; j += 2) {
        const Accumulator<float> left = fragment(first + j), right = fragment(first + j + 1);
        store_matrices<true>(buffer + own + 8 * j * kTokenBytes,
                             {pair(left, 0), pair(left, 1), pair(right, 0), pair(right, 1)});
      }
      fence_for_copy_engine();
      __syncwarp();
      if (lane == 0) out.store(buffer, {tile.row, tile.column + 8 * first, int(member)});
    }
  }

 private:
  INLINE u32 pair(const Accumulator<float>& acc, int half) const {
    const auto result = [&](int e) {
      const float values[] = {acc.value[2 * half + e] + Format::to_float(bias[half])};
      return EpilogueFunction::of(values);
    };
    return Format::round(result(0), result(1));
  }

  const WarpTile& tile;
  u32 member, bias[2];
};
