// hopper/tma_output.cuh for swapped operands, where a warp has 16 rows of b for each token.
//
// stmatrix transposes the results of up to 32 tokens at a time into a box, which TMA stores. The warp's
// output buffer holds two boxes. The bias is null or a vector, and the epilogue has no tensors.
//
// A gated epilogue halves the box. With interleaved rows, neighbouring quads have the gates and the ups of
// the warp's 8 results. With halves, two warps have those of the same 16. They exchange half of them through
// the rest of their buffers, and store half of the tokens each.
#pragma once
#include "hopper/tma_output.cuh"

template <class Config>
class TransposedTmaOutput {
  using Format = typename Config::Result;
  using Warps = TeamWarps<Config>;
  static constexpr int kSums = Config::Epilogue::kSums, kSides = Warps::kSides;
  static constexpr bool kInterleaved = kSums > kSides;
  static constexpr int kFragments = Config::kColumns / 8, kAtOnce = kFragments < 4 ? kFragments : 4;
  static constexpr int kBoxTokens = 8 * kAtOnce / kSides, kTokenVectors = kInterleaved ? 1 : 2;
  static constexpr int kTokenBytes = kTokenVectors * kVectorBytes, kBoxBytes = kBoxTokens * kTokenBytes;
  static constexpr int kMatrices = 2 * kAtOnce / kSums;  // of 8 x 8 results, in a box
  static_assert(EpilogueFunction::kTensors == 0 && 2 * kBoxBytes <= kOutputBufferBytes / kSides, "see above");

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
  INLINE void store(Fragments fragment, u32 buffer, int& turn, const TensorMap& out) const {
    const u32 lane = lane_index();
    const u32 own = swizzled<kTokenBytes>(lane / 8 / kTokenVectors * 8 + lane % 8, lane / 8 % kTokenVectors);
    const int warp = warp_index();
#pragma unroll
    for (int piece = 0; piece < kFragments; piece += kAtOnce) {
      const int first = min(piece, kFragments - kAtOnce);  // the last piece overlaps the one before it
      if (tile.column + 8 * piece >= tile.columns) break;
      const auto biased = [&](int j) {
        Accumulator<float> acc = fragment(first + j);
#pragma unroll
        for (int e = 0; e < 4; ++e) acc.value[e] += Format::to_float(bias[e / 2]);
        return acc;
      };
      u32 matrices[kMatrices];
      finish(biased, matrices, buffer, warp);
      const u32 box = buffer + turn++ % 2 * kBoxBytes;
      if (lane == 0) wait_until_stores_are_read<1>();
      __syncwarp();
      if constexpr (kMatrices == 2) store_two_transposed_matrices(box + own, {matrices[0], matrices[1]});
#pragma unroll
      for (int i = 0; i + 4 <= kMatrices; i += 4) {
        store_matrices<true>(box + own + i * 8 * kVectorBytes,
                             {matrices[i], matrices[i + 1], matrices[i + 2], matrices[i + 3]});
      }
      const TensorMap::Corner at = {tile.row >> kInterleaved,
                                    tile.column + 8 * first + Warps::side(warp) * kBoxTokens, int(member)};
      if (Config::Scheduler::kGrouped && at.y + kBoxTokens > tile.columns) {
        __syncwarp();
        store_part_of_box<kBoxTokens, kTokenBytes>(box, epilogue.out, at, tile.columns,
                                                   tile.rows >> kInterleaved);
      } else {
        fence_for_copy_engine();
        __syncwarp();
        if (lane == 0) out.store(box, at);
      }
    }
  }

 private:
  // From the sums of kAtOnce fragments to this lane's part of the box's matrices.
  template <class Fragments>
  static INLINE void finish(Fragments fragment, u32 (&matrices)[kMatrices], u32 buffer, int warp) {
    if constexpr (kInterleaved) {
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) matrices[j] = from_neighbours(fragment(j));
    } else {
      Accumulator<float> sums[kAtOnce / kSides][kSides];
      if constexpr (kSides == 2) exchange(fragment, sums, buffer, warp);
#pragma unroll
      for (int j = 0; j < kAtOnce / kSides; ++j) {
        if constexpr (kSides == 1) sums[j][0] = fragment(j);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          matrices[2 * j + half] = pair([&](int s, int i) { return sums[j][s].value[2 * half + i]; });
      }
    }
  }

  // The results of a lane's two tokens. `sum(s, i)` is sum s of token i.
  template <class Sums>
  static INLINE u32 pair(Sums sum) {
    const auto result = [&](int i) {
      float values[kSums];
#pragma unroll
      for (int s = 0; s < kSums; ++s) values[s] = sum(s, i);
      return EpilogueFunction::of(values);
    };
    return Format::round(result(0), result(1));
  }

  // An even quad has gates, and makes the result of its upper row. An odd one makes that of its lower row.
  static INLINE u32 from_neighbours(Accumulator<float> acc) {
    const int quad = quad_index();
    const bool is_up = quad % 2;
    float sums[kSums][2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float upper = acc.value[i], lower = acc.value[2 + i];
      const float received = __shfl_xor_sync(~0u, is_up ? upper : lower, 4);
      sums[0][i] = is_up ? received : upper, sums[kSums - 1][i] = is_up ? lower : received;
    }
    const int maker = quad % 4 * 2 + quad / 4;  // of result `quad`
    return __shfl_sync(~0u, pair([&](int s, int i) { return sums[s][i]; }), 4 * maker + lane_index() % 4);
  }

  // The gates' warp keeps the first half of the fragments, and the ups' warp the others.
  template <class Fragments, int kKept>
  static INLINE void exchange(Fragments fragment, Accumulator<float> (&sums)[kKept][kSides], u32 buffer,
                              int warp) {
    constexpr int kFragmentBytes = kWarpSize * kVectorBytes;
    const bool is_up = Warps::side(warp);
    const u32 outbox = buffer + kOutputBufferBytes / 2 + lane_index() * kVectorBytes;
    const u32 inbox = outbox + (is_up ? -Warps::kSideBytes : Warps::kSideBytes);
#pragma unroll
    for (int j = 0; j < kKept; ++j) {
      sums[j][0] = fragment(j), sums[j][1] = fragment(j + kKept);
      store_shared(outbox + j * kFragmentBytes, bit_cast<uint4>(either(is_up, sums[j][0], sums[j][1])));
    }
    Warps::sync_sides(warp);
#pragma unroll
    for (int j = 0; j < kKept; ++j) {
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

  const BiasEpilogue& epilogue;
  const WarpTile& tile;
  u32 member, bias[2];
};
