// The four-bit floats (E2M1) of MXFP4 and NVFP4.
#pragma once
#include "formats/encoder.cuh"
#include "formats/widening.cuh"

// A code's sign put at a 16-bit float's, and its other three bits across the end of the exponent, make the
// code's value times 2^-kRebias.
template <class Format>
struct E2m1Bits : Ungrouped {
  using To = Format;
  static constexpr int kBits = 4, kRebias = To::kBias - 1;

  static INLINE uint4 widen(u32 word) {
    if constexpr (kIsSame<To, Bf16>) {
      constexpr u32 kMask = twice(0x81c0);
      const u32 first = select_bits(twice(0x00ff), word, word << 6);
      const u32 second = select_bits(twice(0x01ff), word >> 6, word);
      return {first << 6 & kMask, first << 2 & kMask, second << 4 & kMask, second & kMask};
    } else {
      const auto pair = [](u32 sign_first) {
        return select_bits(twice(0x8000), sign_first, sign_first >> 3) & twice(0x8e00);
      };
      return {pair(word << 12), pair(word << 8), pair(word << 4), pair(word)};
    }
  }
};

struct E2m1Codes {
  using Magnitude = SmallFloat<1, 1>;
  static constexpr float kLimit = 6;

  // The nearest, saturating.
  static INLINE u64 codes(const Run<float>& run) {
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 magnitude = Magnitude::code(fminf(fabsf(run.value[i]), kLimit));
      word |= (magnitude | __float_as_uint(run.value[i]) >> 31 << 3) << 4 * i;
    }
    return word;
  }
};

// The value of the nearest of those codes, or of FP8's.
template <class Codes>
INLINE float nearest_value(float value) {
  return copysignf(Codes::Magnitude::rounded(fminf(fabsf(value), Codes::kLimit)), value);
}
