// Operations on the bytes of a register, and on a pair of 16-bit floats in one.
#pragma once
#include "ptx/types.cuh"

// Bits of `chosen` where the mask has ones, and of `other` elsewhere.
INLINE u32 select_bits(u32 mask, u32 chosen, u32 other) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(bits) : "r"(chosen), "r"(other), "r"(mask));
  return bits;
}

// (bits & mask) | ones, in one instruction even where both are constants.
INLINE u32 masked_or(u32 bits, u32 mask, u32 ones) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(ones));
  return bits;
}

// Each nibble of the selector names one of the eight bytes; plus 8, that byte's sign eight times over.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// The index must be a constant once loops are unrolled: registers cannot be indexed.
INLINE u32 word_of(uint4 vector, int index) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
  return words[index];
}

// A pair with the same 16 bits in both halves.
constexpr INLINE u32 twice(u32 half) { return half * 0x10001; }

// One half of a pair in both halves. It costs nothing as an operand of a multiplication.
template <int kHalf>
INLINE u32 both_from(u32 pair) {
  asm("{ .reg .b16 h<2>; mov.b32 {h0, h1}, %0; mov.b32 %0, {h%1, h%1}; }" : "+r"(pair) : "n"(kHalf));
  return pair;
}

// A pair of 2^exponent.
template <class Format>
constexpr INLINE u32 power_of_two(int exponent) {
  return twice(Format::kBias + exponent << Format::kMantissaBits);
}

INLINE u32 fma_pairs(Fp16, u32 x, u32 y, u32 z) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}
INLINE u32 fma_pairs(Bf16, u32 x, u32 y, u32 z) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  return x;
}

INLINE u32 multiply_pairs(Fp16, u32 x, u32 y) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}
INLINE u32 multiply_pairs(Bf16, u32 x, u32 y) {
  // Adding -0 changes no value and no sign.
  if constexpr (__CUDA_ARCH__ < 900) return fma_pairs(Bf16{}, x, y, twice(0x8000));
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

INLINE u32 subtract_pairs(Fp16, u32 x, u32 y) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}
INLINE u32 subtract_pairs(Bf16, u32 x, u32 y) {
  if constexpr (__CUDA_ARCH__ < 900) return fma_pairs(Bf16{}, y, power_of_two<Bf16>(0) | twice(0x8000), x);
  asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

// The larger of `largest` and x's magnitude, in each half. NaN wins.
INLINE u32 larger_magnitudes(Fp16, u32 largest, u32 x) {
  asm("{ .reg .b32 m; abs.f16x2 m, %1; max.NaN.f16x2 %0, %0, m; }" : "+r"(largest) : "r"(x));
  return largest;
}
INLINE u32 larger_magnitudes(Bf16, u32 largest, u32 x) {
  asm("{ .reg .b32 m; abs.bf16x2 m, %1; max.NaN.bf16x2 %0, %0, m; }" : "+r"(largest) : "r"(x));
  return largest;
}
