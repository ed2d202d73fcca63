// MXFP4 and MXFP8: E2M1 or E4M3 codes, and one E8M0 scale, a power of two, for each 32.
#pragma once
#include "formats/e2m1.h"
#include "formats/fp8.h"

// kLargestExponent is that of the largest code.
template <int kCodeBits, int kLargestExponent>
struct Microscaled : FormatBase<kCodeBits> {
  static constexpr int kBlock = 32;
  static constexpr u32 kNanScale = 255;

  static INLINE GroupBits load_group(const u8* scale, const u8* /*zero*/, bool /*has_zero*/, FloatType) {
    return {*scale};
  }

  // 2^(byte - 127), of which the first is a subnormal; or NaN.
  static INLINE Group group(GroupBits bits, FloatType) {
    const bool special = bits.scale == 0 || bits.scale == kNanScale;
    return {
        bit_cast<float>(bits.scale << kFloatMantissaBits | (special ? 1 << (kFloatMantissaBits - 1) : 0))};
  }

  // `rounding` is added to the fp32 bits of the largest magnitude, and carries into the exponent where the
  // rule wants the next scale.
  static INLINE u32 scale_for(float largest, float /*factor*/, u32 rounding) {
    const u32 bits = bit_cast<u32>(largest);
    if (bits >= kFloatExponentMask) return kNanScale;
    return max((bits + rounding) >> kFloatMantissaBits, kLargestExponent) - kLargestExponent;
  }

  // Under a scale of NaN it is zero.
  static INLINE float divided(float value, u32 scale) {
    return scale == kNanScale ? 0 : value * bit_cast<float>((2 * kFloatBias - scale) << kFloatMantissaBits);
  }
};

struct Mxfp8 : Microscaled<8, 8> {
  template <class To>
  static INLINE Vector decode(Codes<Mxfp8, To> codes, Group) {
    return E4m3::decode<To>(codes);
  }
  static INLINE u32 encode(float value, float /*factor*/, u32 scale) {
    return E4m3::code_of(divided(value, scale));
  }
};

struct Mxfp4 : Microscaled<4, 2> {
  template <class To>
  static INLINE Vector decode(Codes<Mxfp4, To> codes, Group) {
    if constexpr (To::kBits == 4) {
      return codes;
    } else {
      return e2m1::decode<To>(codes[0]);
    }
  }

  static INLINE u32 encode(float value, float /*factor*/, u32 scale) {
    return e2m1::code_of(divided(value, scale));
  }

  // Where arch::kHasFp4: the codes and the scale of one block of bf16.
  static INLINE Vector encode_block(const Vector (&values)[4], u32 rounding, u32& scale) {
    // From it on, subnormals round to zero, so it does not matter what the conversion makes of them.
    constexpr u32 kSmallestHardwareScale = 8;
    int largest = 0;
#pragma unroll
    for (const Vector each : values) largest = max(largest, largest_bits(each));
    scale = scale_for(Bf16::to_float(largest), 1, rounding);
    Vector codes = {};
    if (scale != kNanScale && (scale >= kSmallestHardwareScale || !largest)) {
      const float divisor = bit_cast<float>(max(scale, kSmallestHardwareScale) << kFloatMantissaBits);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto pair = [&](int j) { return bit_cast<Vec<__bf16, 2>>(u32(values[i][j])); };
        u32 word = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(0, pair(0), divisor, 0);
        word = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(word, pair(1), divisor, 1);
        word = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(word, pair(2), divisor, 2);
        codes[i] = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(word, pair(3), divisor, 3);
      }
    } else {
#pragma nounroll
      for (int e = 0; e < kPerVector; ++e) {
#pragma unroll
        for (int i = 0; i < 4; ++i) codes[i] |= encode(element<Bf16>(values[i], e), 1, scale) << e * kBits;
      }
    }
    return codes;
  }
};
