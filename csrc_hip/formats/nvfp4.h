// NVFP4: E2M1 codes, and one E4M3 scale for each 16. Both 16-bit formats hold their product exactly. The
// global scale is the epilogue's.
#pragma once
#include "formats/e2m1.h"
#include "formats/fp8.h"

struct Nvfp4 : FormatBase<4> {
  static constexpr bool kDecodesScale = true;
  static constexpr int kBlock = 16;

  static INLINE GroupBits load_group(const u8* scale, const u8* /*zero*/, bool /*has_zero*/, FloatType) {
    return {*scale};
  }
  static INLINE Group group(GroupBits bits, FloatType) { return {E4m3::value(bits.scale)}; }

  template <class To>
  static INLINE Vector decode(Codes<Nvfp4, To> codes, Group group) {
    if constexpr (arch::kHasFp4) {
      return of_pairs<To>([&](int i) { return e2m1::to_floats(codes[0], i) * group.scale; });
    } else {
      const Vector values = e2m1::decode<operand::F16>(codes[0]);
      return of_pairs<To>([&](int i) { return bit_cast<Half2>(u32(values[i])) * _Float16(group.scale); });
    }
  }

  template <class From>
  static INLINE float factor_for(float largest) {
    return scale_to_limit<Fp32>(largest, e2m1::kLargest * E4m3::kLargest, 1);
  }

  static INLINE u32 scale_for(float largest, float factor, u32 /*rounding*/) {
    constexpr float kSmallest = 0x1p-9f;
    return E4m3::code_of(__builtin_fmaxf(largest / e2m1::kLargest / factor, kSmallest));
  }

  static INLINE u32 encode(float value, float factor, u32 scale) {
    return e2m1::code_of(value / (E4m3::value(scale) * factor));
  }
};
