// Products of vectors, summed in fp32, by the best instruction of each architecture that keeps the contract.
//
// v_dot2 and gfx90a's 16-bit MFMA do not: they flush subnormal operands, which real fp16 weights have. So
// gfx90a widens to fp32 first.
#pragma once
#include "wave.h"

using Float4 = Vec<float, 4>;

#ifdef __gfx90a__
constexpr bool kMfmaFlushes = true;
#else
constexpr bool kMfmaFlushes = false;
#endif

#define DEFINE_MFMA(name, Format, Operand, builtin)                     \
  template <class Bits>                                                 \
  INLINE Float4 name(Format, Bits a, Bits b, Float4 c) {                \
    using Typed = Vec<Operand, sizeof(Bits) / sizeof(Operand)>;         \
    return builtin(bit_cast<Typed>(a), bit_cast<Typed>(b), c, 0, 0, 0); \
  }
DEFINE_MFMA(mfma_4x4x4, Fp16, _Float16, __builtin_amdgcn_mfma_f32_4x4x4f16)
DEFINE_MFMA(mfma_4x4x4, Bf16, short, __builtin_amdgcn_mfma_f32_4x4x4bf16_1k)
DEFINE_MFMA(mfma_16x16x16, Fp16, _Float16, __builtin_amdgcn_mfma_f32_16x16x16f16)
DEFINE_MFMA(mfma_16x16x16, Bf16, short, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k)
DEFINE_MFMA(mfma_16x16x32, Fp16, _Float16, __builtin_amdgcn_mfma_f32_16x16x32_f16)
DEFINE_MFMA(mfma_16x16x32, Bf16, __bf16, __builtin_amdgcn_mfma_f32_16x16x32_bf16)
#undef DEFINE_MFMA

template <class Format>
INLINE Float4 mfma_16x16(Format format, Vector a, Vector b, Float4 c) {
#ifdef __gfx950__
  return mfma_16x16x32(format, a, b, c);
#else
  return mfma_16x16x16(format, a.hi, b.hi, mfma_16x16x16(format, a.lo, b.lo, c));
#endif
}

INLINE Vec<int, 4> mfma_16x16(Int8, Vector a, Vector b, Vec<int, 4> c) {
#ifdef __gfx90a__
#pragma unroll
  for (int i = 0; i < 4; ++i) c = __builtin_amdgcn_mfma_i32_16x16x16i8(a[i], b[i], c, 0, 0, 0);
  return c;
#else
  c = __builtin_amdgcn_mfma_i32_16x16x32_i8(bit_cast<long>(a.lo), bit_cast<long>(b.lo), c, 0, 0, 0);
  return __builtin_amdgcn_mfma_i32_16x16x32_i8(bit_cast<long>(a.hi), bit_cast<long>(b.hi), c, 0, 0, 0);
#endif
}

#ifndef __gfx90a__
// In the hardware's own FP8: fnuz on gfx942.
INLINE Float4 mfma_16x16(E4m3fnuz, Vector a, Vector b, Float4 c) {
  c = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(bit_cast<long>(a.lo), bit_cast<long>(b.lo), c, 0, 0, 0);
  return __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(bit_cast<long>(a.hi), bit_cast<long>(b.hi), c, 0, 0, 0);
}

// Read as fnuz, a code means half as much. But there 0x80 is the one NaN, and 0x7f and 0xff are numbers.
INLINE Float4 mfma_16x16(E4m3, Vector a, Vector b, Float4 c) {
#ifdef __gfx942__
  const auto as_fnuz = [](Vector codes) {
    const Vector magnitudes = codes & 0x7f7f7f7f, nans = (magnitudes + 0x01010101) & 0x80808080;
    return (codes & ((magnitudes + 0x7f7f7f7f) | 0x7f7f7f7f) & ~(nans - (nans >> 7))) | nans;
  };
  a = as_fnuz(a), b = as_fnuz(b);
#endif
  return mfma_16x16(E4m3fnuz{}, a, b, c);
}
#endif

// A dot product whose terms are spread over the wave.
//
// The 4x4x4 instruction multiplies each of a quad's four a with each of its four b. A lane's own product is
// on the diagonal, in element lane % 4; the other three mean nothing.
template <class Format>
struct WaveDot {
#ifdef __gfx90a__
  float sum;

  INLINE void add(Vector a, Vector b) {
#pragma unroll
    for (int i = 0; i < kPerVector; ++i)
      sum = __builtin_fmaf(element<Format>(a, i), element<Format>(b, i), sum);
  }
  INLINE float total() const { return wave_sum(sum); }
#else
  Float4 sums;

  INLINE void add(Vector a, Vector b) {
    sums = mfma_4x4x4(Format{}, a.lo, b.lo, sums);
    sums = mfma_4x4x4(Format{}, a.hi, b.hi, sums);
  }
  INLINE float total() const { return wave_sum(sums[lane_index() % 4]); }
#endif
};

// 16 rows of a times 16 rows of b. For each 32 values of k, lane l gives vector l / 16 of row l % 16 of both.
// Any order of k will do, as long as the two agree, so narrower instructions take a vector piece by piece.
template <class Format>
struct Tile16x16 {
  Vec<typename Format::Sum, 4> sums;

  static INLINE int a_row(int lane, int e) { return lane / 16 * 4 + e; }
  static INLINE int b_row(int lane) { return lane % 16; }

  INLINE void add(Vector a, Vector b) {
    if constexpr (kMfmaFlushes && Format::kBytes == 2) {
#pragma unroll
      for (int i = 0; i < kPerVector; ++i) {
        sums =
            __builtin_amdgcn_mfma_f32_16x16x4f32(element<Format>(a, i), element<Format>(b, i), sums, 0, 0, 0);
      }
    } else {
      add_normal(a, b);
    }
  }

  // Where no operand and no sum is subnormal.
  INLINE void add_normal(Vector a, Vector b) { sums = mfma_16x16(Format{}, a, b, sums); }
};

// The diagonal of a tile.
template <class Format>
  requires(__is_same(Format, E4m3) || __is_same(Format, E4m3fnuz))
struct WaveDot<Format> : Tile16x16<Format> {
  INLINE float total() const {
    const int lane = lane_index();
    return wave_sum(lane % 16 / 4 == lane / 16 ? this->sums[lane % 4] : 0);
  }
};
