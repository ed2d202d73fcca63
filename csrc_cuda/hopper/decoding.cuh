// The Hopper kernel's Math policy (hopper/math.cuh) for weight-only quantisation: W4A16 and W8A16.
//
// The weights (hopper/weights.cuh) are wgmma's rows, which it can take from registers. A warp decodes half a
// line while the tensor cores multiply the half before.
#pragma once
#include "formats/all.cuh"
#include "hopper/weights.cuh"

// Where the decoder does not apply a group's scales, its partial sums are scaled and promoted.
template <class Config, class Weights>
struct DecodingMath {
  using Decoder = typename Weights::Decoder;
  static constexpr int kRows = Config::kRows, kColumns = Config::kColumns;
  static constexpr int kBlock = Decoder::kAppliesScales ? 0 : Decoder::kGroup;
  using Rows = typename Weights::template Operand<kRows>;
  using Columns = HopperOperand<kColumns, 2, 2 * kLineBytes, false, false>;
  using Accumulators = Accumulator<float>[kColumns / 8];
  static constexpr bool kPromotes = kBlock > 0, kHasShortcut = Weights::kHasShortcut;
  using Shortcut = DecodingMath<Config, typename Weights::Shortcut>;

  static INLINE u32 load_usual_flag(const ScaledEpilogue& epilogue) {
    return Weights::load_usual_flag(epilogue.scales.inner_b);
  }

  INLINE DecodingMath(const ScaledEpilogue& epilogue, const WarpTile& tile)
      : weights(epilogue.scales.inner_b, tile) {}

  template <class Done>
  INLINE void multiply(Accumulators& acc, u32 rows, u32 columns, int line, Done done) {
    weights.read(rows, line);
    Accumulators partial;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Runs<4> a = weights.decode(half);
      const u64 b = Columns::descriptor(columns + half * Columns::kBoxBytes);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const int k = 64 * half + 16 * step, block = kBlock ? kBlock : kDecodedLine;
        if (step == 0 || k % block == 0) wgmma_fence();
        wgmma(typename Decoder::To{}, kBlock ? partial : acc, a.of[step], b + step * Columns::kDescriptorStep,
              k % block > 0 || (!kBlock && line > 0));
        if (kBlock && (k + 16) % block == 0) {
          wgmma_commit();
          promote(acc, 0, partial, weights.factor(0, k / block), weights.factor(1, k / block));
        } else if (step == 3) {
          wgmma_commit();
          wgmma_wait<1>();
        }
      }
      if (half == 0) done();
    }
  }

  INLINE void finish(Accumulators& acc) { pin(acc); }

 private:
  Weights weights;
};

// First rounds the bf16 activations, where they lie, to the values of Config::Encoder's format, whose groups
// have 32. Every CTA does that again, so it pays only where K is short. A team must be one warpgroup.
template <class Config, class Weights>
struct QuantizingMath : DecodingMath<Config, Weights> {
  using Math = DecodingMath<Config, Weights>;
  using Encoder = typename Config::Encoder;
  using Shortcut = QuantizingMath<Config, typename Weights::Shortcut>;

  INLINE QuantizingMath(const ScaledEpilogue& epilogue, const WarpTile& tile)
      : Math(epilogue, tile), rule{nullptr, nullptr, epilogue.scales.rounding_carry} {}

  // The swizzle keeps a group's four vectors together, so a quad has one.
  template <class Done>
  INLINE void multiply(typename Math::Accumulators& acc, u32 rows, u32 columns, int line, Done done) {
    constexpr int kStep = kWarpgroupThreads * kVectorBytes, kCount = Math::Columns::kBytes / kStep;
    const u32 own = columns + threadIdx.x % kWarpgroupThreads * kVectorBytes;
    uint4 vectors[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) vectors[i] = load_shared(own + i * kStep);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Run<float> run = Matrix::widened<Bf16>(vectors[i]);
      u32 largest = largest_magnitude(run);
      for (int lanes = 1; lanes < 4; lanes *= 2) largest = max(largest, __shfl_xor_sync(~0u, largest, lanes));
      store_shared(own + i * kStep, Encoder(largest, ElementFormat::kBf16, rule).as_bf16(run));
    }
    fence_for_copy_engine();  // wgmma reads as TMA does
    sync_threads<kWarpgroupThreads>(8 + threadIdx.x / kWarpgroupThreads);
    Math::multiply(acc, rows, columns, line, done);
  }

 private:
  Destination rule;
};
