// On the device a format is a policy: a type that says how a group's scales are loaded, and how vectors are
// decoded with them. Kernels keep their own prefetching, and are generic over that.
//
// Every policy has
//   kBits                      of a value
//   Operand, Sum               what matrix instructions take its decoded values for, and sum them in
//
// The dense kernels (gemv, skinny, split_k, tiled) apply scales in the epilogue, and need
//   Bits                       the unsigned type of one value
//   decode(Vector)             the vector as an Operand
//
// The group-scaled kernels give each lane a Block of 32 values at a time, of either operand, and need
//   Scales                     what a lane holds of the scales for one block
//   load_scales(operand, row, block, inside)    from an operand's `scales`; it reads nothing unless `inside`
//   decode(Block)              its values as Decoded, exactly
//   kHasScaledMfma             whether two such blocks meet undecoded, in `scaled_mfma(a, b, sums)`
//   encode(Block, rounding)    only if activations are quantised to it
//
// `decode` may divide by a power of two, which the format's row in backends/rocm/formats.py gives as its
// gain.
#pragma once
#include "isa/types.h"

constexpr int kBlock = 32;  // values of k

template <class Format>
struct Block {
  static constexpr int kVectors = kBlock * Format::kBits / 8 / sizeof(Vector);

  Vector vectors[kVectors];
  typename Format::Scales scales;
};

// A block in bf16. Values with more bits than that are the sum of several terms.
template <int kTerms>
struct Decoded {
  static constexpr int kVectors = kBlock / kPerVector;

  Vector terms[kTerms][kVectors];
  bool tiny;  // it has a value under 2^kTinyExponent that is not zero
};

// Products of larger values than this, and sums of those, are never subnormal.
constexpr int kTinyExponent = -50;

// The base of a format that has no scales along K, and that matrix instructions take as it is.
template <class Element, class Instruction, class Total = float>
struct PlainFormat {
  using Bits = Element;
  using Operand = Instruction;
  using Sum = Total;
  struct Scales {};
  static constexpr int kBits = 8 * sizeof(Bits);
  static constexpr bool kHasScaledMfma = false;

  static INLINE Scales load_scales(const auto& /*operand*/, u32 /*row*/, u32 /*block*/, bool /*inside*/) {
    return {};
  }
  static INLINE Vector decode(Vector values) { return values; }
};

// fp32's fields, in which the encoders work.
constexpr int kFloatMantissaBits = 23, kFloatBias = 127;
constexpr u32 kFloatExponentMask = 0x7f800000;

// The code of a small float's nearest magnitude, ties to even. Adding a large power of two pushes the
// unwanted bits off the end.
template <int kMantissaBits, int kBias>
INLINE u32 small_float_code(float magnitude) {
#pragma clang fp contract(off)
  constexpr int kDropped = kFloatMantissaBits - kMantissaBits;
  constexpr u32 kSmallestNormal = (kFloatBias + 1 - kBias) << kFloatMantissaBits;
  const u32 exponent = max(bit_cast<u32>(magnitude) & kFloatExponentMask, kSmallestNormal);
  const float large = bit_cast<float>(exponent + (kDropped << kFloatMantissaBits));
  const float rebias = bit_cast<float>(kBias << kFloatMantissaBits);
  return bit_cast<u32>((magnitude + large - large) * rebias) >> kDropped;
}
