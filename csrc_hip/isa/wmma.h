// RDNA's matrix instructions (WMMA), in waves of 32. Each returns c + a @ b.T for 16 values of k.
// simulator/wmma.h has the lanes' layouts.
#pragma once
#include "isa/types.h"

using Float8 = Vec<float, 8>;
using Int8Sums = Vec<int, 8>;
constexpr bool kSignedBytes = true, kSaturates = false;

// RDNA3: a lane gives all 16 values, as one or two vectors.
namespace rdna3 {

INLINE Float8 wmma(operand::F16, const Vector (&a)[2], const Vector (&b)[2], Float8 c) {
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(joined<_Float16>(a), joined<_Float16>(b), c);
}

INLINE Float8 wmma(operand::Bf16, const Vector (&a)[2], const Vector (&b)[2], Float8 c) {
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(joined<short>(a), joined<short>(b), c);
}

INLINE Int8Sums wmma(operand::I8, const Vector (&a)[1], const Vector (&b)[1], Int8Sums c) {
  return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(kSignedBytes, Int4(a[0]), kSignedBytes, Int4(b[0]), c,
                                                    kSaturates);
}

}  // namespace rdna3

// RDNA4: a lane gives eight values. So a vector of bytes takes two instructions.
namespace rdna4 {

INLINE Float8 wmma(operand::F16, Vector a, Vector b, Float8 c) {
  using Values = Vec<_Float16, 8>;
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(Values(a), Values(b), c);
}

INLINE Float8 wmma(operand::Bf16, Vector a, Vector b, Float8 c) {
  using Values = Vec<short, 8>;
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(Values(a), Values(b), c);
}

INLINE Float8 wmma(operand::Fp8, Vector a, Vector b, Float8 c) {
  c = __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(Int4(a).lo, Int4(b).lo, c);
  return __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(Int4(a).hi, Int4(b).hi, c);
}

INLINE Int8Sums wmma(operand::I8, Vector a, Vector b, Int8Sums c) {
  const auto half = [&](Vec<int, 2> x, Vec<int, 2> y) {
    c = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(kSignedBytes, x, kSignedBytes, y, c, kSaturates);
  };
  half(Int4(a).lo, Int4(b).lo), half(Int4(a).hi, Int4(b).hi);
  return c;
}

}  // namespace rdna4
