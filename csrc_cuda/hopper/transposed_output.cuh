// hopper/tma_output.cuh for swapped operands, where a warp has 16 outputs (N) of each token.
//
// stmatrix transposes them into a box of 64 tokens by 32 bytes, which TMA stores. The bias is null or a
// vector, and the epilogue has no tensors. If it is gated, by halves, two warps have the gates and the ups of
// the same results. They exchange half of those through their second buffers, and store 32 tokens each.
#pragma once
#include "hopper/tma_output.cuh"

template <class Config>
class TransposedTmaOutput {
  using Format = typename Config::Result;
  using Warps = TeamWarps<Config>;
  static constexpr int kBuffers = Config::kOutputBuffers, kFragments = Config::kColumns / 8;
  static constexpr int kSides = Warps::kSides, kBoxFragments = 8 / kSides, kBoxTokens = 8 * kBoxFragments;
  static constexpr int kTokenBytes = kWarpRows * Format::kBytes;
  static_assert(EpilogueFunction::kTensors == 0 && kFragments >= 8 && Config::Epilogue::kSums == kSides,
                "see above");

 public:
  INLINE TransposedTmaOutput(const BiasEpilogue& epilogue, const char* bias_vector, const WarpTile& tile,
                             u32 member)
      : epilogue(epilogue), tile(tile), member(member) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
      bias[half] = bias_vector ? load_element<2>(bias_vector + 2 * tile.lane_row(half)) : 0;
  }

  INLINE void fetch_tensors() {}

  template <class Fragments>
  INLINE void store(Fragments fragment, u32 buffers, int& turn, const TensorMap& out) const {
    const u32 lane = lane_index(), own = swizzled<kTokenBytes>(lane / 16 * 8 + lane % 8, lane / 8 % 2);
    const int warp = threadIdx.x / kWarpSize, side = Warps::side(warp);
    const auto biased = [&](int j) {
      Accumulator<float> acc = fragment(j);
#pragma unroll
      for (int e = 0; e < 4; ++e) acc.value[e] += Format::to_float(bias[e / 2]);
      return acc;
    };
#pragma unroll
    for (int piece = 0; 8 * piece < kFragments; ++piece) {
      const int first = 8 * piece < kFragments - 8 ? 8 * piece : kFragments - 8;  // the last one overlaps
      if (tile.column + 8 * first >= tile.columns) break;
      const u32 box = buffers + turn++ % kBuffers * kBoxTokens * kTokenBytes;
      if (lane == 0) wait_until_stores_are_read<kBuffers - 1>();
      __syncwarp();
      Accumulator<float> sums[kBoxFragments][kSides];
      if constexpr (kSides == 2) exchange([&](int j) { return biased(first + j); }, sums, buffers, warp);
#pragma unroll
      for (int j = 0; j < kBoxFragments; j += 2) {
        if constexpr (kSides == 1) sums[j][0] = biased(first + j), sums[j + 1][0] = biased(first + j + 1);
        store_matrices<true>(box + own + 8 * j * kTokenBytes, {pair(sums[j], 0), pair(sums[j], 1),
                                                               pair(sums[j + 1], 0), pair(sums[j + 1], 1)});
      }
      fence_for_copy_engine();
      __syncwarp();
      const TensorMap::Corner at = {tile.row, tile.column + 8 * first + side * kBoxTokens, int(member)};
      if (Config::Scheduler::kGrouped && at.y + kBoxTokens > tile.columns) {
        store_part_of_box<kBoxTokens, kTokenBytes>(box, epilogue.out, at, tile.columns, tile.rows);
      } else if (lane == 0) {
        out.store(box, at);
      }
    }
  }

 private:
  // Of eight fragments, the gates' warp keeps the first four and the ups' warp the others.
  template <class Fragments>
  static INLINE void exchange(Fragments fragment, Accumulator<float> (&sums)[kBoxFragments][kSides],
                              u32 buffers, int warp) {
    constexpr int kFragmentBytes = kWarpSize * kVectorBytes;
    const bool is_up = Warps::side(warp);
    const u32 outbox = buffers + kOutputBufferBytes + lane_index() * kVectorBytes;
    const u32 inbox = outbox + (is_up ? -Warps::kSideBytes : Warps::kSideBytes);
#pragma unroll
    for (int j = 0; j < kBoxFragments; ++j) {
      sums[j][0] = fragment(j), sums[j][1] = fragment(j + kBoxFragments);
      store_shared(outbox + j * kFragmentBytes, bit_cast<uint4>(either(is_up, sums[j][0], sums[j][1])));
    }
    Warps::sync_sides(warp);
#pragma unroll
    for (int j = 0; j < kBoxFragments; ++j) {
      const auto received = bit_cast<Accumulator<float>>(load_shared(inbox + j * kFragmentBytes));
      sums[j][0] = either(is_up, received, sums[j][0]), sums[j][1] = either(is_up, sums[j][1], received);
    }
    Warps::sync_sides(warp);
  }

  static INLINE Accumulator<float> either(bool takes_first, Accumulator<float> first,
                                          Accumulator<float> second) {
#pragma unroll
    for (int e = 0; e < 4; ++e) second.value[e] = takes_first ? first.value[e] : second.value[e];
    return second;
  }

  static INLINE u32 pair(const Accumulator<float> (&sums)[kSides], int half) {
    const auto result = [&](int e) {
      float values[kSides];
#pragma unroll
      for (int s = 0; s < kSides; ++s) values[s] = sums[s].value[2 * half + e];
      return EpilogueFunction::of(values);
    };
    return Format::round(result(0), result(1));
  }

  const BiasEpilogue& epilogue;
  const WarpTile& tile;
  u32 member, bias[2];
};
