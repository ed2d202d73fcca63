// On the device a format is a policy: a type that says how its codes become an operand of the matrix
// instructions, and what a group of values along K shares. Kernels keep their own prefetching, and are
// generic over that. Every policy has
//
//   kBits                          of a code
//   decode<Operand>(codes, group)  one vector of the operand, exactly. A NaN may move within the vector.
//
// Scales for a whole row are the epilogue's. A format with scales along K also has
//
//   load_group(scale, zero, ...)   the stored bits, on which it does no arithmetic, so that nothing waits
//   group(bits, type)              their values
//   kDecodesScale                  whether `decode` applies the scale. If not, kernels apply it to the fp32
//                                  sum of the group's products, so that no weight is ever rounded.
//   kDecodesZero                   whether `decode` needs the zero point
//
// kernels/quantize.hip says what a format needs for activations to be quantised to it.
#pragma once
#include "isa/types.h"

// Where a tensor's type is chosen at run time, which saves a compilation for each.
enum class FloatType : int { kFp16, kBf16, kFp32 };

struct GroupBits {
  u32 scale, zero;
};

struct Group {
  float scale, zero;
};

// The codes of one vector of an operand.
template <class Format, class Operand>
using Codes = Vec<u32, 4 * Format::kBits / Operand::kBits>;

// What a policy has unless it says otherwise.
template <int kCodeBits>
struct FormatBase {
  static constexpr int kBits = kCodeBits;
  static constexpr bool kDecodesScale = false, kDecodesZero = false;
  static constexpr int kBlock = 0;  // values under a one-byte scale

  static INLINE GroupBits load_group(const u8* scale, const u8* /*zero*/, bool /*has_zero*/, FloatType) {
    return {*reinterpret_cast<const u32*>(scale)};
  }
  static INLINE Group group(GroupBits bits, FloatType) { return {bit_cast<float>(bits.scale)}; }
  static INLINE float stored_factor(float factor) { return factor; }
};

// Eight nibbles, each in a byte of its own, and in their order. The upper half of each byte means nothing.
INLINE Vec<u32, 2> spread_nibbles(u32 word) {
  return {permute(word, word >> 4, kZipLowerBytes), permute(word, word >> 4, kZipUpperBytes)};
}

// fp32's fields, in which the encoders work.
constexpr int kFloatMantissaBits = 23, kFloatBias = 127;
constexpr u32 kFloatExponentMask = 0x7f800000;

// The code of a small float's nearest value, saturating, with ties to even; 0 for NaN. Adding a large power
// of two pushes the unwanted bits off the end.
template <int kBits, int kMantissaBits, int kBias>
INLINE u32 small_float_code(float value, float largest) {
#pragma clang fp contract(off)
  constexpr int kDropped = kFloatMantissaBits - kMantissaBits;
  constexpr u32 kSmallestNormal = (kFloatBias + 1 - kBias) << kFloatMantissaBits;
  const float magnitude = __builtin_fminf(__builtin_fabsf(value), largest);
  const u32 exponent = max(bit_cast<u32>(magnitude) & kFloatExponentMask, kSmallestNormal);
  const float large = bit_cast<float>(exponent + (kDropped << kFloatMantissaBits));
  const float rebias = bit_cast<float>(kBias << kFloatMantissaBits);
  const u32 code = bit_cast<u32>((magnitude + large - large) * rebias) >> kDropped;
  return __builtin_isnan(value) ? 0 : code | bit_cast<u32>(value) >> 31 << (kBits - 1);
}

// The fp32 scale that gives the largest magnitude the code `limit`. It is rounded to From, the values' type,
// as torchao rounds it, except where it would be a subnormal there and lose its precision.
template <class From>
INLINE float scale_to_limit(float largest, float limit, float of_zeros) {
  constexpr float kSmallestScale = 0x1p-126f;
  if (!__builtin_isfinite(largest)) return __builtin_nanf("");
  if (largest == 0) return of_zeros;
  const float exact = largest / limit;
  return exact >= From::kSmallestNormal ? From::to_float(From::round(exact))
                                        : __builtin_fmaxf(exact, kSmallestScale);
}
