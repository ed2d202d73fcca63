// A block of MXFP4 in one lane, to and from floats. The bytes are those of gemmcore/_codec.py.
#pragma once
#include "formats.h"

constexpr int kBlock = 32;  // values of k

struct Fp4Block {
  Vector codes;
  u32 scale;
};

// 32 values in a 16-bit format.
struct Block16 {
  Vector of[4];
};

// 2^(byte - 127). That makes 0 a subnormal, and 255 is NaN.
INLINE float scale_value(u32 byte) {
  return bit_cast<float>(byte << 23 | (byte == 0 || byte == 255 ? 1 << 22 : 0));
}

// To bf16, exactly: a quarter of each value, as the largest would overflow. The block's eight magnitudes make
// a table of high bytes and one of low bytes, in which a permute looks up four codes.
INLINE Block16 decode(const Fp4Block& block) {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const float factor = scale_value(block.scale);
  const auto two = [&](int i) {
    const auto bits = [&](int code) { return bit_cast<u32>(kMagnitudes[code] / 4 * factor); };
    return permute(bits(i), bits(i + 1), 0x07030602);
  };
  const u32 low[] = {permute(two(0), two(2), 0x05040100), permute(two(4), two(6), 0x05040100)};
  const u32 high[] = {permute(two(0), two(2), 0x07060302), permute(two(4), two(6), 0x07060302)};
  Block16 values;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const u32 word = block.codes[i / 2], four = permute(word, word >> 4, i % 2 ? 0x07030602 : 0x05010400);
    const u32 lows = permute(low[0], low[1], four & 0x07070707);
    const u32 highs = permute(high[0], high[1], four & 0x07070707) | (four << 4 & 0x80808080);
    values.of[i / 2][i % 2 * 2] = permute(lows, highs, 0x05010400);
    values.of[i / 2][i % 2 * 2 + 1] = permute(lows, highs, 0x07030602);
  }
  return values;
}

using Pairs = Vec<u16, 8>;

INLINE Pairs magnitudes(Vector values) { return bit_cast<Pairs>(values & 0x7fff7fff); }

// `rounding_carry` is added to the bits of the largest magnitude, and reaches the exponent where the rule
// wants the next scale.
template <class Format>
INLINE Fp4Block encode(const Block16& values, u32 rounding_carry) {
  Pairs most = {};  // as bits, among which NaN is the largest
#pragma unroll
  for (const Vector each : values.of) most = __builtin_elementwise_max(most, magnitudes(each));
  const u32 largest = bit_cast<u32>(Format::to_float(__builtin_reduce_max(most)));
  const bool finite = largest < 0x7f800000;
  Fp4Block block = {{}, finite ? max((largest + rounding_carry) >> 23, 2) - 2u : 255};
  if (!finite) return block;
#ifdef __gfx950__
  // Where subnormals round to zero anyway, so that it does not matter what the instruction makes of them.
  if (__is_same(Format, Bf16) && (block.scale >= 8 || !largest)) {
    const float scale = bit_cast<float>(max(block.scale, 8) << 23);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int j) { return bit_cast<Vec<__bf16, 2>>(u32(values.of[i][j])); };
      u32 word = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(0, pair(0), scale, 0);
      word = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(word, pair(1), scale, 1);
      word = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(word, pair(2), scale, 2);
      block.codes[i] = __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(word, pair(3), scale, 3);
    }
    return block;
  }
#endif
  const float inverse = bit_cast<float>((254 - block.scale) << 23);
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    const float value = element<Format>(values.of[i / 8], i % 8);
    const u32 code = small_float_code<1, 1>(__builtin_fminf(__builtin_fabsf(value) * inverse, 6));
    block.codes[i / 8] |= (code | bit_cast<u32>(value) >> 31 << 3) << i % 8 * 4;
  }
  return block;
}
