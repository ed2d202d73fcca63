// How a warp of the Hopper kernel gets rid of its 16 x kColumns sums, with no barrier and no help.
#pragma once
#include "output_tile.cuh"
#include "tensor_copy.cuh"

constexpr int kOutputBufferBytes = 2048;

// Any result and bias, through an output tile in one buffer. With kSwapped, the sums' rows are the result's
// columns.
template <bool kSwapped, class Sum, int kFragments>
INLINE void store_by_warp(const Accumulator<Sum> (&sums)[kFragments], u32 buffer,
                          const BiasEpilogue& epilogue, int first_row, int first_column, int rows,
                          int columns) {
  constexpr int kAtOnce = kFragments % 4 ? 2 : 4, kWidth = 8 * kAtOnce;
  using Tile = OutputTile<Sum, 1, kSwapped ? kWidth : 16, kSwapped ? 16 : kWidth, kSwapped>;
  const Tile tile{buffer};
#pragma unroll 1
  for (int first = 0; first < kFragments && first_column + 8 * first < columns; first += kAtOnce) {
#pragma unroll
    for (int j = 0; j < kFragments; j += kAtOnce) {
      if (j != first) continue;  // registers cannot be indexed
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) tile.write(0, i % 2 * 8, i / 2 * 8, sums[j + i / 2], i % 2);
    }
    __syncwarp();
    Run<Sum> totals[Tile::kRuns / kWarpSize] = {};
#pragma unroll
    for (int i = 0; i < Tile::kRuns / kWarpSize; ++i)
      tile.add_to(totals[i], i * kWarpSize + lane_index(), load_shared);
#pragma unroll
    for (int i = 0; i < Tile::kRuns / kWarpSize; ++i) {
      const int run = i * kWarpSize + lane_index();
      const int m = Tile::run_row(run) + (kSwapped ? first_column + 8 * first : first_row);
      const int n = Tile::run_column(run) + (kSwapped ? first_row : first_column + 8 * first);
      const int left = (kSwapped ? rows : columns) - n;
      if (m < (kSwapped ? columns : rows) && left > 0) epilogue.store(m, n, totals[i], left);
    }
    __syncwarp();
  }
}

// A result in the operands' 16-bit format, through the copy engine, which writes it while the warp multiplies
// its next tile. Each of kBuffers takes 64 columns. The bias is null or a vector in that format, and
// `columns` is even.
template <class Format, int kBuffers, int kFragments>
INLINE void store_by_copy_engine(const Accumulator<float> (&sums)[kFragments], u32 buffers, int& turn,
                                 const TensorMap& out, const u16* bias, TensorMap::Corner corner,
                                 int columns) {
  const int lane = lane_index();
#pragma unroll
  for (int piece = 0; piece < kFragments; piece += 8) {
    const int first = min(piece, kFragments - 8);  // a last piece overlaps the one before it
    const TensorMap::Corner at = {corner.x + 8 * first, corner.y, corner.z};
    u32 pairs[8] = {};
    if (bias) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int column = at.x + 8 * j + Accumulator<float>::column(lane, 0);
        if (column < columns) pairs[j] = load_element<4>(bias + column);
      }
    }
    const auto packed = [&](int j, int half) {
      const float* value = sums[first + j].value + 2 * half;
      return Format::round(value[0] + Format::to_float(pairs[j]),
                           value[1] + Format::to_float(pairs[j] >> 16));
    };
    const u32 buffer = buffers + turn++ % kBuffers * kOutputBufferBytes;
    if (lane == 0) wait_until_stores_are_read<kBuffers - 1>();
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 8; j += 2) {
      const u32 to = buffer + lane % 16 * 128 + ((j + lane / 16) ^ lane % 8) * kVectorBytes;
      store_matrices(to, {packed(j, 0), packed(j, 1), packed(j + 1, 0), packed(j + 1, 1)});
    }
    fence_for_copy_engine();
    __syncwarp();
    if (lane == 0) out.store(buffer, at);
  }
}
