// fp16 and bf16. Beyond a policy (format.h), each converts to and from fp32.
#pragma once
#include "formats/format.h"

// Value `index` of a vector in a 16-bit format.
template <class Format>
INLINE float element(Vector vector, int index) {
  return Format::to_float(vector[index / 2] >> index % 2 * 16);
}

// Magnitudes as bits, which order as their values do, with NaN the largest.
using Magnitudes = Vec<u16, kPerVector>;
INLINE Magnitudes magnitudes(Vector values) { return bit_cast<Magnitudes>(values & 0x7fff7fff); }

struct Bf16 : PlainFormat<u16, operand::Bf16> {
  static constexpr int kMantissaBits = 7;
  static constexpr float kSmallestNormal = 0x1p-126f;

  static INLINE float to_float(u16 bits) { return bit_cast<float>(u32(bits) << 16); }
  static INLINE u16 round(float value) { return bit_cast<u16>(__bf16(value)); }

  using PlainFormat::decode;
  template <class Self>
  static INLINE Decoded<1> decode(const Block<Self>& block) {
    Decoded<1> values;
    Magnitudes least = ~Magnitudes{};  // less one, so that zero wraps to the largest
#pragma unroll
    for (int i = 0; i < values.kVectors; ++i) {
      values.terms[0][i] = block.vectors[i];
      least = __builtin_elementwise_min(least, magnitudes(block.vectors[i]) - 1);
    }
    values.tiny = __builtin_reduce_min(least) < (kFloatBias + kTinyExponent) << kMantissaBits;
    return values;
  }
};

struct Fp16 : PlainFormat<u16, operand::F16> {
  static constexpr float kSmallestNormal = 0x1p-14f;

  static INLINE float to_float(u16 bits) { return bit_cast<_Float16>(bits); }
  static INLINE u16 round(float value) { return bit_cast<u16>(_Float16(value)); }

  // Each value is its leading eight bits plus the rest. None is tiny.
  using PlainFormat::decode;
  template <class Self>
  static INLINE Decoded<2> decode(const Block<Self>& block) {
    Decoded<2> values = {};
#pragma unroll
    for (int i = 0; i < kBlock; i += 2) {
      const int vector = i / kPerVector, index = i % kPerVector;
      u32 leading[2], rest[2];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float value = element<Fp16>(block.vectors[vector], index + e);
        leading[e] = bit_cast<u32>(value) & 0xffff0000;
        rest[e] = bit_cast<u32>(__builtin_isfinite(value) ? value - bit_cast<float>(leading[e]) : 0);
      }
      values.terms[0][vector][index / 2] = permute(leading[0], leading[1], kUpperHalves);
      values.terms[1][vector][index / 2] = permute(rest[0], rest[1], kUpperHalves);
    }
    return values;
  }
};
