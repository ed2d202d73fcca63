// For gemv and skinny, on CDNA: one dot product whose terms are spread over the wave, by the best instruction
// that keeps the contract. `total` is in every lane.
//
// v_dot2 does not keep it everywhere, nor a 16-bit MFMA where arch::kMfmaFlushes: they flush subnormal
// operands, which real fp16 weights have. There the operands are widened to fp32 first.
#pragma once
#include "formats/float16.h"
#include "isa/mfma.h"
#include "isa/wave.h"

template <class Format>
struct FmaDot {
  float sum;

  INLINE void add(Vector a, Vector b) {
#pragma unroll
    for (int i = 0; i < kPerVector; ++i)
      sum = __builtin_fmaf(element<Format>(a, i), element<Format>(b, i), sum);
  }
  INLINE float total() const { return wave_sum(sum); }
};

// The 4x4x4 instruction multiplies each of a quad's four a with each of its four b. A lane's own product is
// on the diagonal, in element lane % 4; the other three mean nothing.
template <class Format>
struct QuadDot {
  Float4 sums;

  INLINE void add(Vector a, Vector b) {
    sums = mfma_4x4x4(typename Format::Operand{}, a.lo, b.lo, sums);
    sums = mfma_4x4x4(typename Format::Operand{}, a.hi, b.hi, sums);
  }
  INLINE float total() const { return wave_sum(sums[lane_index() % 4]); }
};

// FP8 has no such instruction, so its sum is the diagonal of a whole 16 x 16 tile.
template <class Format>
struct DiagonalDot {
  using Operand = operand::Fp8;
  Float4 sums;

  INLINE void add(Vector a, Vector b) {
    sums =
        mfma_16x16(Operand{}, Format::template decode<Operand>(a), Format::template decode<Operand>(b), sums);
  }
  INLINE float total() const {
    const int lane = lane_index();
    return wave_sum(lane % 16 / 4 == lane / 16 ? sums[lane % 4] : 0);
  }
};

template <class Format>
using WaveDot = Conditional<Format::kBits == 8, DiagonalDot<Format>,
                            Conditional<arch::kMfmaFlushes, FmaDot<Format>, QuadDot<Format>>>;
