// The Hopper kernel's policy for narrow weights and 16-bit activations (see hopper/math.cuh).
//
// The weights (hopper/weights.cuh) are wgmma's rows, which it can take from registers. A warp decodes half a
// line while the tensor cores multiply the half before.
#pragma once
#include "formats/encoders.cuh"
#include "hopper/weights.cuh"

// With kBlock, the sums of that many values of k are scaled and added to the totals.
template <class Weights, int kBlock, int kRows, int kColumns>
struct DecodingMath {
  using Rows = typename Weights::template Operand<kRows>;
  using Columns = HopperOperand<kColumns, 2, 2 * kLineBytes, false, false>;
  using Sums = Accumulator<float>[kColumns / 8];
  static constexpr bool kPromotes = kBlock > 0, kHasShortcut = Weights::kHasShortcut && !kPromotes;
  using Shortcut = DecodingMath<typename Weights::Shortcut, kBlock, kRows, kColumns>;

  INLINE DecodingMath(const ScaledEpilogue& epilogue, const WarpTile& tile)
      : weights(epilogue.scales.inner_b, tile) {}

  template <class Done>
  INLINE void multiply(Sums& sums, u32 rows, u32 columns, int line, Done done) {
    weights.read(rows, line);
    Sums partial;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Runs<4> a = weights.decode(half);
      const u64 b = Columns::descriptor(columns + half * Columns::kBoxBytes);
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const int k = 64 * half + 16 * step, block = kBlock ? kBlock : 128;
        if (step == 0 || k % block == 0) wgmma_fence();
        wgmma(typename Weights::To{}, kBlock ? partial : sums, a.of[step],
              b + step * Columns::kDescriptorStep, k % block > 0 || (!kBlock && line > 0));
        if (kBlock && (k + 16) % block == 0) {
          wgmma_commit();
          promote(sums, 0, partial, weights.factor(0, k / block), weights.factor(1, k / block));
        } else if (step == 3) {
          wgmma_commit();
          wgmma_wait<1>();
        }
      }
      if (half == 0) done();
    }
  }

  INLINE void finish(Sums& sums) { pin(sums); }

 private:
  Weights weights;
};

// First rounds the bf16 activations to MXFP4's values, where they lie. Every block does that again, so it
// pays only where K is short. A team must be one warpgroup.
template <class Math>
struct QuantizingMath : Math {
  using Shortcut = QuantizingMath<typename Math::Shortcut>;

  INLINE QuantizingMath(const ScaledEpilogue& epilogue, const WarpTile& tile)
      : Math(epilogue, tile), rule{nullptr, nullptr, epilogue.scales.rounding_carry} {}

  // The swizzle keeps a block's four vectors together, so a quad has one.
  template <class Done>
  INLINE void multiply(typename Math::Sums& sums, u32 rows, u32 columns, int line, Done done) {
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
      store_shared(own + i * kStep, MxEncoder<true>(largest, ElementFormat::kBf16, rule).as_bf16(run));
    }
    fence_for_copy_engine();  // wgmma reads as that does
    sync_threads<kWarpgroupThreads>(8 + threadIdx.x / kWarpgroupThreads);
    Math::multiply(sums, rows, columns, line, done);
  }

 private:
  Destination rule;
};
