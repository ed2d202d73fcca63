// CDNA's matrix instructions (MFMA). Each returns c + a @ b.T; simulator/matrix.h has the lanes' layouts.
#pragma once
#include "isa/arch.h"
#include "isa/types.h"

#define DEFINE_MFMA(name, Operand, Sums, Typed, builtin)                \
  template <class Bits>                                                 \
  INLINE Sums name(operand::Operand, Bits a, Bits b, Sums c) {          \
    return builtin(bit_cast<Typed>(a), bit_cast<Typed>(b), c, 0, 0, 0); \
  }
using Half4 = Vec<_Float16, 4>;
using Half8 = Vec<_Float16, 8>;
using Short4 = Vec<short, 4>;
using Bfloat8 = Vec<__bf16, 8>;
DEFINE_MFMA(mfma_4x4x4, F16, Float4, Half4, __builtin_amdgcn_mfma_f32_4x4x4f16)
DEFINE_MFMA(mfma_4x4x4, Bf16, Float4, Short4, __builtin_amdgcn_mfma_f32_4x4x4bf16_1k)
DEFINE_MFMA(mfma_16x16x16, F16, Float4, Half4, __builtin_amdgcn_mfma_f32_16x16x16f16)
DEFINE_MFMA(mfma_16x16x16, Bf16, Float4, Short4, __builtin_amdgcn_mfma_f32_16x16x16bf16_1k)
DEFINE_MFMA(mfma_16x16x16, I8, Int4, int, __builtin_amdgcn_mfma_i32_16x16x16i8)
DEFINE_MFMA(mfma_16x16x32, F16, Float4, Half8, __builtin_amdgcn_mfma_f32_16x16x32_f16)
DEFINE_MFMA(mfma_16x16x32, Bf16, Float4, Bfloat8, __builtin_amdgcn_mfma_f32_16x16x32_bf16)
DEFINE_MFMA(mfma_16x16x32, Fp8, Float4, long, __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8)
DEFINE_MFMA(mfma_16x16x32, I8, Int4, long, __builtin_amdgcn_mfma_i32_16x16x32_i8)
DEFINE_MFMA(mfma_16x16x64, I8, Int4, Int4, __builtin_amdgcn_mfma_i32_16x16x64_i8)
#undef DEFINE_MFMA

INLINE Float4 mfma_16x16x4(float a, float b, Float4 c) {
  return __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, c, 0, 0, 0);
}

// Where arch::kHasFp4: FP4 operands, with an E8M0 scale for each lane's 32 values.
INLINE Float4 mfma_scale_16x16x128(Vector a, u32 a_scale, Vector b, u32 b_scale, Float4 c) {
  constexpr int kFp4 = 4;  // the instruction's selector for the operands' format
  const auto padded = [](Vector v) { return bit_cast<Vec<int, 8>>(Vec<u32, 8>{v.x, v.y, v.z, v.w}); };
  return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(padded(a), padded(b), c, kFp4, kFp4, 0, a_scale, 0,
                                                          b_scale);
}

// The same instruction on E4M3, with scales of 1, at twice the rate of mfma_16x16x32.
INLINE Float4 mfma_16x16x128(operand::Fp8, const Vector (&a)[2], const Vector (&b)[2], Float4 c) {
  constexpr int kE4m3 = 0, kOne = 127;
  return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(joined<int>(a), joined<int>(b), c, kE4m3, kE4m3, 0,
                                                          kOne, 0, kOne);
}

// A whole vector from each lane, by the architecture's longest instruction. Any order of k will do, as long
// as a and b agree, so a shorter instruction takes the vector piece by piece.
template <class Operand, class Sums>
INLINE Sums mfma_16x16(Operand kind, Vector a, Vector b, Sums c) {
  if constexpr (Operand::kBits == 16 && arch::kMfmaK16 == 32) {
    return mfma_16x16x32(kind, a, b, c);
  } else if constexpr (Operand::kBits == 16) {
    return mfma_16x16x16(kind, a.hi, b.hi, mfma_16x16x16(kind, a.lo, b.lo, c));
  } else if constexpr (__is_same(Operand, operand::I8) && arch::kMfmaK8 == 64) {
    return mfma_16x16x64(kind, a, b, c);
  } else if constexpr (arch::kMfmaK8 >= 32) {
    return mfma_16x16x32(kind, a.hi, b.hi, mfma_16x16x32(kind, a.lo, b.lo, c));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) c = mfma_16x16x16(kind, u32(a[i]), u32(b[i]), c);
    return c;
  }
}
