// RDNA3's matrix instructions (WMMA), in waves of 32. Each returns c + a @ b.T for 16 values of k, which a
// lane gives as one or two vectors. simulator/wmma.h has the lanes' layouts.
#pragma once
#include "isa/types.h"

using Float8 = Vec<float, 8>;
using Int8Sums = Vec<int, 8>;

template <class Element>
INLINE Vec<Element, 16> joined(const Vector (&two)[2]) {
  return bit_cast<Vec<Element, 16>>(__builtin_shufflevector(two[0], two[1], 0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE Float8 wmma_16x16x16(operand::F16, const Vector (&a)[2], const Vector (&b)[2], Float8 c) {
  return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(joined<_Float16>(a), joined<_Float16>(b), c);
}

INLINE Float8 wmma_16x16x16(operand::Bf16, const Vector (&a)[2], const Vector (&b)[2], Float8 c) {
  return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(joined<short>(a), joined<short>(b), c);
}

INLINE Int8Sums wmma_16x16x16(operand::I8, const Vector (&a)[1], const Vector (&b)[1], Int8Sums c) {
  constexpr bool kSigned = true, kSaturates = false;
  return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(kSigned, Int4(a[0]), kSigned, Int4(b[0]), c, kSaturates);
}
