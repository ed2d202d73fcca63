// FP8 E4M3 in both dialects, with per-tensor or per-row scales, which are the epilogue's.
//
//          bias   largest   NaN           0x80
//   OCP    7      448       0x7f, 0xff    -0
//   fnuz   8      240       0x80          NaN
#pragma once
#include "formats/float16.h"
#include "isa/arch.h"

template <arch::Fp8 kDialect>
struct Fp8 : PlainFormat<u8, operand::Fp8> {
  static constexpr bool kIsFnuz = kDialect == arch::Fp8::kFnuz;
  static constexpr int kMantissaBits = 3, kBias = kIsFnuz ? 8 : 7;
  static constexpr float kLargest = kIsFnuz ? 240 : 448;

  // On fnuz hardware an OCP code means half as much, once its NaNs have become 0x80 and its -0 zero.
  static INLINE Vector decode(Vector codes) {
    if constexpr (kDialect == arch::kFp8) {
      return codes;
    } else {
      static_assert(kDialect == arch::Fp8::kOcp && arch::kFp8 == arch::Fp8::kFnuz, "no such conversion");
      constexpr u32 kSigns = 0x80808080, kMagnitudes = ~kSigns, kOnes = 0x01010101;
      const Vector magnitudes = codes & kMagnitudes, nans = (magnitudes + kOnes) & kSigns;
      return (codes & ((magnitudes + kMagnitudes) | kMagnitudes) & ~(nans - (nans >> 7))) | nans;
    }
  }

  // The scale of values in the 16-bit format From, by their largest magnitude. It is rounded to From, as
  // torchao rounds it, except where it would be a subnormal there and lose its precision.
  template <class From>
  static INLINE float scale_for(float largest) {
    constexpr float kSmallestScale = 0x1p-126f;
    if (!__builtin_isfinite(largest)) return __builtin_nanf("");
    if (largest == 0) return 1;
    const float exact = largest / kLargest;
    return exact >= From::kSmallestNormal ? From::to_float(From::round(exact))
                                          : __builtin_fmaxf(exact, kSmallestScale);
  }

  // The code of value / scale, saturating. Under a scale of NaN it is 0.
  static INLINE u32 encode(float value, float scale) {
    const float magnitude = __builtin_fminf(__builtin_fabsf(value) / scale, kLargest);
    const u32 code = small_float_code<kMantissaBits, kBias>(magnitude),
              sign = bit_cast<u32>(value) >> 31 << 7;
    return __builtin_isnan(scale) || (kIsFnuz && !code) ? 0 : code | sign;
  }
};

using E4m3 = Fp8<arch::Fp8::kOcp>;
using E4m3fnuz = Fp8<arch::Fp8::kFnuz>;
