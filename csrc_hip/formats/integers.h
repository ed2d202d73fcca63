// int8 and int4. A value is (q - z) * s, and both 16-bit formats hold q - z exactly.
#pragma once
#include "formats/float16.h"
#include "isa/arch.h"

// Code is the type of a zero point, and kMiddle stands in where there are none.
template <int kCodeBits, class Code, int kMiddle>
struct Integers : FormatBase<kCodeBits> {
  static constexpr bool kDecodesZero = true;

  static INLINE GroupBits load_group(const u8* scale, const u8* zero, bool has_zero, FloatType type) {
    return {load_float_bits(scale, 0, type), has_zero ? *zero : u32(kMiddle)};
  }
  static INLINE Group group(GroupBits bits, FloatType type) {
    return {to_float(bits.scale, type), float(Code(bits.zero))};
  }
};

struct Int8 : Integers<8, signed char, 0> {
  using Bits = u8;
  using Operand = operand::I8;

  template <class To>
  static INLINE Vector decode(Codes<Int8, To> codes, Group group = {}) {
    if constexpr (To::kBits == 8) {
      return codes;
    } else {
      const auto code = [&](int i) { return float(static_cast<signed char>(codes[i / 4] >> i % 4 * 8)); };
      return of_pairs<To>([&](int i) { return Float2{code(2 * i), code(2 * i + 1)} - group.zero; });
    }
  }

  template <class From>
  static INLINE float factor_for(float largest) {
    constexpr float kHalfWidth = 127.5, kOfZeros = 0x1p-23f;
    return scale_to_limit<From>(largest, kHalfWidth, kOfZeros);
  }

  static INLINE u32 encode(float value, float factor, u32 /*scale*/) {
    const float nearest = __builtin_rintf(value * (1 / factor));
    return __builtin_isnan(nearest) ? 0 : u8(int(__builtin_fminf(__builtin_fmaxf(nearest, -128), 127)));
  }
};

struct Int4Codes : Integers<4, u8, 8> {
  template <class To>
  static INLINE Vector decode(Codes<Int4Codes, To> codes, Group group) {
    constexpr u32 kNibbles = 0x0f0f0f0f;
    if constexpr (arch::kFp8 != arch::Fp8::kNone) {
      // Read as E4M3, the bytes 0 to 15 are evenly spaced, and one instruction converts two.
      constexpr float kPerStep = arch::kFp8 == arch::Fp8::kOcp ? 0x1p9f : 0x1p10f;
      const Vec<u32, 2> bytes = spread_nibbles(codes[0]) & kNibbles;
      return of_pairs<To>([&](int i) {
        const Float2 steps = i % 2 ? __builtin_amdgcn_cvt_pk_f32_fp8(bytes[i / 2], true)
                                   : __builtin_amdgcn_cvt_pk_f32_fp8(bytes[i / 2], false);
        return steps * kPerStep - group.zero;
      });
    } else {
      const u32 even = codes[0] & kNibbles, odd = codes[0] >> 4 & kNibbles;
      return of_pairs<To>(
          [&](int i) { return Float2{float(u8(even >> 8 * i)), float(u8(odd >> 8 * i))} - group.zero; });
    }
  }
};
