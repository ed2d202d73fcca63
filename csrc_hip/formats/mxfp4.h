// MXFP4: E2M1 codes, two to a byte, and one E8M0 scale for each 32. The bytes are those of
// `gemmcore.quantize`.
#pragma once
#include "formats/float16.h"
#include "isa/mfma.h"

struct Mxfp4 {
  using Operand = operand::Bf16;
  using Sum = float;
  using Scales = u32;  // the one byte
  static constexpr int kBits = 4;
  static constexpr bool kHasScaledMfma = arch::kHasFp4;

  // From the plain layout, or from AITER's (docs/formats.md), whose padding may hold anything.
  static INLINE Scales load_scales(const auto& operand, u32 row, u32 block, bool inside) {
    const u32 within = block / 8 * 256 + block % 4 * 64 + row % 16 * 4 + block % 8 / 4 * 2 + row % 32 / 16;
    const i64 offset = (operand.shuffled ? row / 32 : row) * operand.scale_row_stride +
                       (operand.shuffled ? within : block) * operand.scale_group_stride;
    return inside ? static_cast<const u8*>(operand.scales)[offset] : 0;
  }

  // A quarter of each value, as the largest would overflow. The block's eight magnitudes make a table of high
  // bytes and one of low bytes, in which a permute looks up four codes.
  template <class Self>
  static INLINE Decoded<1> decode(const Block<Self>& block) {
    constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    const Vector codes = block.vectors[0];
    const float factor = scale_value(block.scales);
    const auto two = [&](int i) {
      const auto bits = [&](int code) { return bit_cast<u32>(kMagnitudes[code] / kHeadroom * factor); };
      return permute(bits(i), bits(i + 1), kZipUpperBytes);
    };
    const u32 low[] = {permute(two(0), two(2), kLowerHalves), permute(two(4), two(6), kLowerHalves)};
    const u32 high[] = {permute(two(0), two(2), kUpperHalves), permute(two(4), two(6), kUpperHalves)};
    Decoded<1> values;
    values.tiny = block.scales < kSmallestPlainScale && __builtin_reduce_or(codes & 0x77777777);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 word = codes[i / 2], four = permute(word, word >> 4, i % 2 ? kZipUpperBytes : kZipLowerBytes);
      const u32 lows = permute(low[0], low[1], four & 0x07070707);
      const u32 highs = permute(high[0], high[1], four & 0x07070707) | (four << 4 & 0x80808080);
      values.terms[0][i / 2][i % 2 * 2] = permute(lows, highs, kZipLowerBytes);
      values.terms[0][i / 2][i % 2 * 2 + 1] = permute(lows, highs, kZipUpperBytes);
    }
    return values;
  }

  template <class Self>
  static INLINE Float4 scaled_mfma(const Block<Self>& a, const Block<Self>& b, Float4 sums) {
    return mfma_scale_16x16x128(a.vectors[0], a.scales, b.vectors[0], b.scales, sums);
  }

  // From a 16-bit format. `rounding` is added to the fp32 bits of the largest magnitude, and carries into the
  // exponent where the rule wants the next scale.
  template <class From, class Self = Mxfp4>
  static INLINE Block<Self> encode(const Block<From>& values, u32 rounding) {
    Magnitudes most = {};
#pragma unroll
    for (const Vector each : values.vectors) most = __builtin_elementwise_max(most, magnitudes(each));
    const u32 largest = bit_cast<u32>(From::to_float(__builtin_reduce_max(most)));
    if (largest >= kFloatExponentMask) return {{}, kNanScale};
    const u32 scale = max((largest + rounding) >> kFloatMantissaBits, kLargestExponent) - kLargestExponent;
    if constexpr (arch::kHasFp4 && __is_same(From, Bf16)) {
      if (scale >= kSmallestHardwareScale || !largest) return {{codes_by_hardware(values, scale)}, scale};
    }
    return {{codes_by_arithmetic(values, scale)}, scale};
  }

 private:
  static constexpr int kHeadroom = 4, kLargestExponent = 2;
  static constexpr float kLargest = 6;
  static constexpr u32 kNanScale = 255;
  // Under it the least magnitude, 2^-3 with the headroom, is tiny.
  static constexpr u32 kSmallestPlainScale = kFloatBias + kTinyExponent + 3;
  // From it on, subnormals round to zero, so it does not matter what the conversion makes of them.
  static constexpr u32 kSmallestHardwareScale = 8;

  // 2^(byte - 127), of which the first is a subnormal; or NaN.
  static INLINE float scale_value(u32 byte) {
    const bool special = byte == 0 || byte == kNanScale;
    return bit_cast<float>(byte << kFloatMantissaBits | (special ? 1 << (kFloatMantissaBits - 1) : 0));
  }

  static INLINE Vector codes_by_hardware(const Block<Bf16>& values, u32 scale) {
    const float divisor = bit_cast<float>(max(scale, kSmallestHardwareScale) << kFloatMantissaBits);
    Vector codes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int j) { return bit_cast<Vec<__bf16, 2>>(u32(values.vectors[i][j])); };
      u32 word = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(0, pair(0), divisor, 0);
      word = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(word, pair(1), divisor, 1);
      word = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(word, pair(2), divisor, 2);
      codes[i] = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(word, pair(3), divisor, 3);
    }
    return codes;
  }

  template <class From>
  static INLINE Vector codes_by_arithmetic(const Block<From>& values, u32 scale) {
    const float inverse = bit_cast<float>((2 * kFloatBias - scale) << kFloatMantissaBits);
    Vector codes = {};
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      const float value = element<From>(values.vectors[i / 8], i % 8);
      const u32 code = small_float_code<1, 1>(__builtin_fminf(__builtin_fabsf(value) * inverse, kLargest));
      codes[i / 8] |= (code | bit_cast<u32>(value) >> 31 << 3) << i % 8 * kBits;
    }
    return codes;
  }
};
