// How a warp of the tiled kernel for quantised weights multiplies one line, and its accumulators.
//
// A span is two steps of mma, for which one ldmatrix brings 8 tokens. Where the decoder does not apply a
// scale, the partial sums of each block of K are scaled and promoted to the accumulators.
#pragma once
#include "formats/all.cuh"
#include "ptx/mma.cuh"
#include "tiled_quant/ring.cuh"
#include "weights/fragments.cuh"
#include "weights/plain.cuh"

template <class Config, class Weights>
class LineMath {
  using To = typename Weights::Decoder::To;
  using Partial = Accumulator<typename To::Sum>;
  static constexpr int kGroups = Config::kGroups, kFragments = Config::kTokens / 8;
  static constexpr int kTokenBytes = kDecodedLine * To::kBytes, kSpanBytes = 64,
                       kSpans = kTokenBytes / kSpanBytes;
  static constexpr int kBlock = Config::kBlockScales ? kScaleBlock : Config::kWidens ? 0 : Weights::kBlock;
  static constexpr int kSteps = Config::kWidens ? 4 : 2;

 public:
  using Sum = Either<kBlock != 0, float, typename To::Sum>;

  INLINE LineMath(const GroupedScale& scales, const WarpTile (&groups)[kGroups])
      : weights([&](int g) { return Weights(scales, groups[g]); }) {
    memset(acc, 0, sizeof acc);
  }

  INLINE void multiply(const RingStage& stage, int line) {
#pragma unroll
    for (int g = 0; g < kGroups; ++g)
      weights[g].read(stage.weights + g * kWarpRows * Weights::kRowBytes, line);
    const u32 own = swizzled<kTokenBytes>(lane_index() % 8, lane_index() / 8);
    Partial partial[kGroups][kFragments] = {};
#pragma unroll
    for (int i = 0; i < 2 * kGroups && Config::kBlockScales; ++i)
      block_scales[i / 2][i % 2] = load_shared_float(stage.row_scales + 4 * (8 * i + quad_index()));
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      Runs<kSteps> rows[kGroups];
#pragma unroll
      for (int g = 0; g < kGroups; ++g) rows[g] = steps_of(weights[g], span);
#pragma unroll
      for (int j = 0; j < kFragments; ++j) {
        const auto tokens = Tokens::decode(
            load_matrices<false>(stage.tokens + (own ^ span * kSpanBytes) + 8 * j * kTokenBytes));
#pragma unroll
        for (int i = 0; i < kSteps * kGroups; ++i) {
          const int step = i / kGroups, g = i % kGroups;
          const uint4 pair = tokens.of[step / 2];
          const uint2 columns = step % 2 ? uint2{pair.z, pair.w} : uint2{pair.x, pair.y};
          if constexpr (kBlock > 0) {
            mma(typename Tokens::To{}, partial[g][j], rows[g].of[step], columns);
          } else {
            mma(typename Tokens::To{}, acc[g][j], rows[g].of[step], columns);
          }
        }
        if (kBlock == kRunLength || (kBlock == kDecodedLine && span == kSpans - 1))
          promote(partial, j, kBlock == kRunLength ? span : 0, stage.token_scales);
      }
    }
  }

  INLINE Accumulator<Sum> result(int g, int j) const {
    Accumulator<Sum> sums = acc[g][j];
#pragma unroll
    for (int e = 0; e < 4 && Weights::kGain != 1; ++e) sums.value[e] *= Weights::kGain;
    return sums;
  }

 private:
  using Tokens = Either<Config::kWidens, FromE4m3<Fp16>, Stored<To>>;

  // Both operands are widened in the same order, which need not be the instruction's.
  static INLINE Runs<kSteps> steps_of(Weights& weights, int span) {
    if constexpr (To::kBytes == 2) {
      return weights.run(span);
    } else {
      const uint4 first = weights.run(2 * span).of[0], second = weights.run(2 * span + 1).of[0];
      if constexpr (Config::kWidens) {
        const Runs<2> upper = Tokens::decode({first.x, first.z, second.x, second.z});
        const Runs<2> lower = Tokens::decode({first.y, first.w, second.y, second.w});
        const VectorFragment<16> halves[] = {VectorFragment<16>::from({upper.of[0], lower.of[0]}),
                                             VectorFragment<16>::from({upper.of[1], lower.of[1]})};
        return {{halves[0].first, halves[0].second, halves[1].first, halves[1].second}};
      } else {
        return {{first, second}};
      }
    }
  }

  INLINE void promote(Partial (&partial)[kGroups][kFragments], int j, int block, u32 token_scales) {
    const float2 tokens = Config::kScaledTokens
                              ? load_shared_floats(token_scales + 32 * j + lane_index() % 4 * 8)
                              : float2{1, 1};
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float row = Config::kBlockScales ? block_scales[g][e / 2] : weights[g].factor(e / 2, block);
        acc[g][j].value[e] += partial[g][j].value[e] * (row * (e % 2 ? tokens.y : tokens.x));
      }
      partial[g][j] = {};
    }
  }

  Several<Weights, kGroups> weights;
  float block_scales[kGroups][2];
  Accumulator<Sum> acc[kGroups][kFragments];
};
