// FP8 E4M3 in both dialects, with fp32 scales.
//
//          bias   largest   NaN           0x80
//   OCP    7      448       0x7f, 0xff    -0
//   fnuz   8      240       0x80          NaN
#pragma once
#include "formats/float16.h"
#include "isa/arch.h"

template <arch::Fp8 kDialect>
struct Fp8 : FormatBase<8> {
  using Bits = u8;
  using Operand = operand::Fp8;
  static constexpr bool kIsFnuz = kDialect == arch::Fp8::kFnuz;
  static constexpr int kMantissaBits = 3, kBias = kIsFnuz ? 8 : 7;
  static constexpr float kLargest = kIsFnuz ? 240 : 448;

  template <class To>
  static INLINE Vector decode(Codes<Fp8, To> codes, Group = {}) {
    if constexpr (To::kBits == 8 && kDialect == arch::kFp8) {
      return codes;
    } else if constexpr (To::kBits == 8) {
      return as_fnuz(codes);
    } else if constexpr (kDialect == arch::kFp8) {
      return of_pairs<To>([&](int i) -> Float2 {
        return i % 2 ? __builtin_amdgcn_cvt_pk_f32_fp8(codes[i / 2], true)
                     : __builtin_amdgcn_cvt_pk_f32_fp8(codes[i / 2], false);
      });
    } else {
      constexpr u32 kNan = 0x7fff;  // in either 16-bit format
      Vector values = of_pairs<To>([&](int i) { return finite_pair(codes[i / 2], i % 2); });
      values.x = has_nan(codes) ? kNan : values.x;
      return values;
    }
  }

  static INLINE float value(u32 code) {
    return has_nan(Vec<u32, 1>(code)) ? __builtin_nanf("") : float(finite_pair(code, false).x);
  }

  template <class From>
  static INLINE float factor_for(float largest) {
    return scale_to_limit<From>(largest, kLargest, 1);
  }

  static INLINE u32 code_of(float value) {
    const u32 code = small_float_code<kBits, kMantissaBits, kBias>(value, kLargest);
    return kIsFnuz && code == kSign ? 0 : code;
  }
  static INLINE u32 encode(float value, float factor, u32 /*scale*/) { return code_of(value / factor); }

 private:
  static constexpr u32 kSign = 0x80, kOnes = 0x01010101, kSigns = kSign * kOnes, kMagnitudes = ~kSigns;

  static INLINE bool has_nan(auto codes) {
    const auto magnitudes = codes & kMagnitudes;
    return __builtin_reduce_or(kIsFnuz ? codes & ~(magnitudes + kMagnitudes) : magnitudes + kOnes) & kSigns;
  }

  // Two codes, moved into fp16's fields, and then given its bias.
  static INLINE Half2 finite_pair(u32 codes, bool upper) {
    constexpr short kFields = short(0xbf80);
    constexpr _Float16 kRebias = 1 << (15 - kBias);
    const auto raised =
        bit_cast<Vec<short, 2>>(permute(codes, 0, upper ? kRaiseUpperBytes : kRaiseLowerBytes));
    return bit_cast<Half2>(raised >> 1 & kFields) * kRebias;
  }

  // On fnuz hardware an OCP code means half as much, once -0 has become zero. One NaN stands for any.
  static INLINE Vector as_fnuz(Vector codes) {
    const Vector magnitudes = codes & kMagnitudes;
    Vector converted = (codes & (magnitudes + kMagnitudes)) | magnitudes;
    converted.x = has_nan(codes) ? kSign : converted.x;
    return converted;
  }
};

using E4m3 = Fp8<arch::Fp8::kOcp>;
using E4m3fnuz = Fp8<arch::Fp8::kFnuz>;

// For quantising to OCP's values on fnuz hardware: the same codes under twice the scale need no conversion.
struct E4m3AsFnuz : E4m3 {
  static INLINE u32 encode(float value, float factor, u32 scale) {
    const u32 code = E4m3::encode(value, factor, scale);
    return code == 0x80 ? 0 : code;
  }
  static INLINE float stored_factor(float factor) { return 2 * factor; }
};
