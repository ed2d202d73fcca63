// The Hopper kernel's policy for narrow weights and 16-bit activations (see hopper_math.cuh).
//
// The weights (hopper_weights.cuh) are wgmma's rows, which it can take from registers. A warp decodes half a
// line while the tensor cores multiply the half before.
#pragma once
#include "hopper_weights.cuh"

// With kBlock, the sums of that many values of k are scaled and added to the totals.
template <class Weights, int kBlock, int kRows, int kColumns>
struct DecodingMath {
  using Rows = typename Weights::template Operand<kRows>;
  using Columns = HopperOperand<kColumns, 2, 2 * kLineBytes, false, false>;
  using Sums = Accumulator<float>[kColumns / 8];
  static constexpr bool kPromotes = kBlock > 0;

  INLINE DecodingMath(const ScaledEpilogue& epilogue, const WarpTile& tile)
      : weights(epilogue.scales.inner_b, tile) {}

  INLINE void multiply(Sums& sums, u32 rows, u32 columns, int line) {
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
    }
  }

 private:
  Weights weights;
};
