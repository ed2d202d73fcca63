// fp16 and bf16, and the results' other formats. Each converts to and from its accumulator's type.
#pragma once
#include "formats/format.h"
#include "isa/arch.h"

// Value `index` of a vector in a 16-bit format.
template <class Format>
INLINE float element(Vector vector, int index) {
  return Format::to_float(vector[index / 2] >> index % 2 * 16);
}

// The bits of the largest magnitude, which order as the values do, with NaN the largest.
INLINE int largest_bits(Vector values) {
  return __builtin_reduce_max(bit_cast<Vec<u16, kPerVector>>(values & 0x7fff7fff));
}

struct Float16Base : FormatBase<16> {
  using Bits = u16;

  template <class Operand>
  static INLINE Vector decode(Vector values, Group = {}) {
    return values;
  }
};

struct Bf16 : Float16Base {
  using Operand = operand::Bf16;
  static constexpr float kSmallestNormal = 0x1p-126f;
  // The bits of 2^-50. Products of values from there on, and sums of those, are never subnormal.
  static constexpr u16 kSmallestPlain = (kFloatBias - 50) << 7;

  static INLINE float to_float(u16 bits) { return bit_cast<float>(u32(bits) << 16); }
  static INLINE u16 round(float value) {
    if (arch::kHasFp4) return bit_cast<u16>(__bf16(value));  // which came with an instruction for this
    constexpr u32 kNan = 0x7fc00000, kUnderHalf = 0x7fff;
    const u32 bits = bit_cast<u32>(value);
    return (__builtin_isnan(value) ? kNan : bits + kUnderHalf + (bits >> 16 & 1)) >> 16;
  }
  // The same for two values at once, in their 16-bit halves. A NaN must have a bit in its upper half, as any
  // that arithmetic gives has.
  static INLINE u32 round(Float2 values) {
    using Halves = Vec<u16, 2>;
    using Signed = Vec<short, 2>;
    if (arch::kHasFp4) return bit_cast<u32>(__builtin_convertvector(values, Vec<__bf16, 2>));
    const Vec<u32, 2> bits = bit_cast<Vec<u32, 2>>(values);
    const Halves kept = bit_cast<Halves>(permute(bits.x, bits.y, kUpperHalves));
    const Halves rest = bit_cast<Halves>(permute(bits.x, bits.y, kLowerHalves)) | (kept & 1);
    const Halves carry = __builtin_elementwise_sub_sat(rest, Halves(1)) >> 15;  // if it is over a half
    // Neither of the largest NaNs may wrap around.
    const Halves raised = Halves(__builtin_elementwise_add_sat(Signed(kept), Signed(carry)));
    return bit_cast<u32>(__builtin_elementwise_max(raised, kept));
  }
  // Two values that the format holds exactly, as one word.
  static INLINE u32 pair(Float2 values) {
    const Vec<u32, 2> bits = bit_cast<Vec<u32, 2>>(values);
    return permute(bits.x, bits.y, kUpperHalves);
  }
  static INLINE u32 pair(Half2 values) { return pair(__builtin_convertvector(values, Float2)); }
};

struct Fp16 : Float16Base {
  using Operand = operand::F16;
  static constexpr float kSmallestNormal = 0x1p-14f;
  static constexpr u16 kSmallestPlain = 1 << 10;  // the smallest normal number

  static INLINE float to_float(u16 bits) { return bit_cast<_Float16>(bits); }
  static INLINE u16 round(float value) { return bit_cast<u16>(_Float16(value)); }
  static INLINE u32 pair(Float2 values) {
    return bit_cast<u32>(__builtin_amdgcn_cvt_pkrtz(values.x, values.y));
  }
  static INLINE u32 pair(Half2 values) { return bit_cast<u32>(values); }
};

template <class Operand>
using Float16 = Conditional<__is_same(Operand, operand::F16), Fp16, Bf16>;

// A vector of a 16-bit operand, from a function that gives its pairs 0 to 3.
template <class Operand>
INLINE Vector of_pairs(auto pair) {
  using To = Float16<Operand>;
  return {To::pair(pair(0)), To::pair(pair(1)), To::pair(pair(2)), To::pair(pair(3))};
}

struct Fp32 {
  using Bits = float;
  static constexpr float kSmallestNormal = 0x1p-126f;

  static INLINE float to_float(float value) { return value; }
  static INLINE float round(float value) { return value; }
};

struct Int32 {
  using Bits = u32;
};

INLINE float to_float(u32 bits, FloatType type) {
  const float narrow = type == FloatType::kFp16 ? Fp16::to_float(bits) : Bf16::to_float(bits);
  return type == FloatType::kFp32 ? bit_cast<float>(bits) : narrow;
}

INLINE u32 load_float_bits(const void* from, i64 index, FloatType type) {
  if (type == FloatType::kFp32) return static_cast<const u32*>(from)[index];
  return static_cast<const u16*>(from)[index];
}
