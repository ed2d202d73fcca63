// FP8 (E4M3), widened to a 16-bit float. Its scales are fp32: see BlockScaled for those that change along K.
#pragma once
#include "formats/decoder.cuh"
#include "formats/encoder.cuh"

// sm_89 has an instruction that gives fp16. Without it, the bits are moved to where `To` has its own, and a
// multiplication mends the exponent's bias and the subnormals. Then a NaN makes its whole vector NaN, which
// changes no sum.
template <class Format, bool kHasInstruction = false>
struct FromE4m3 : DecoderDefaults<FromE4m3<Format, kHasInstruction>> {
  using To = Format;
  static constexpr int kPerVector = 16, kRuns = 2;

  template <bool kUsual = false>
  static INLINE Runs<2> decode(uint4 v, u32 /*scales*/ = 0) {
    const auto carries = [](u32 word) { return (word & 0x7f7f7f7f) + 0x01010101; };
    const bool has_nan = (carries(v.x) | carries(v.y) | carries(v.z) | carries(v.w)) & 0x80808080;
    const u32 rebias = has_nan ? twice(0x7fff) : power_of_two<To>(To::kBias - E4m3::kBias);
    const auto pair = [&](u32 word, int half) {
      if constexpr (kHasInstruction && kIsSame<To, Fp16>) {
        u32 halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(word >> 16 * half)));
        return halves;
      } else {
        constexpr int kShift = To::kMantissaBits - E4m3::kMantissaBits;
        const u32 extended = permute_bytes(word, 0, half ? 0xb3a2 : 0x9180);
        return multiply_pairs(To{}, extended << kShift & twice(0x8000 | 0x7f << kShift), rebias);
      }
    };
    return {{{pair(v.x, 0), pair(v.x, 1), pair(v.y, 0), pair(v.y, 1)},
             {pair(v.z, 0), pair(v.z, 1), pair(v.w, 0), pair(v.w, 1)}}};
  }
};

// The FNUZ dialect has a bias larger by one, and no negative zero.
template <bool kFnuz>
struct E4m3Codes {
  static constexpr float kLimit = kFnuz ? 240 : 448, kScaleOfZeros = 1;

  static INLINE u32 code(float value, float scale) {
    using Magnitude = SmallFloat<E4m3::kMantissaBits, E4m3::kBias + kFnuz>;
    const u32 magnitude = Magnitude::code(fminf(fabsf(value) / scale, kLimit));
    return kFnuz && !magnitude ? 0 : magnitude | __float_as_uint(value) >> 31 << 7;
  }
};

using ToE4m3 = ByteEncoder<E4m3Codes<false>>;
using ToE4m3Fnuz = ByteEncoder<E4m3Codes<true>>;
