// E2M1, the four-bit codes of MXFP4 and NVFP4: a sign, and the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
#pragma once
#include "formats/float16.h"
#include "isa/arch.h"

namespace e2m1 {

constexpr float kLargest = 6;

INLINE u32 code_of(float value) { return small_float_code<4, 1, 1>(value, kLargest); }

// Where arch::kHasFp4: the two codes in one byte of a word. The instructions take the byte as a constant.
#define E2M1_OF_BYTE(convert, codes, byte) \
  (byte == 0   ? convert(codes, 1, 0)      \
   : byte == 1 ? convert(codes, 1, 1)      \
   : byte == 2 ? convert(codes, 1, 2)      \
               : convert(codes, 1, 3))
INLINE Float2 to_floats(u32 codes, int byte) {
  return E2M1_OF_BYTE(__builtin_amdgcn_cvt_scalef32_pk_f32_fp4, codes, byte);
}
INLINE u32 to_bf16s(u32 codes, int byte) {
  return bit_cast<u32>(E2M1_OF_BYTE(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4, codes, byte));
}
#undef E2M1_OF_BYTE

// For the magnitude in the lowest bits of each byte, that byte of the table.
INLINE u32 look_up(u64 table, u32 bytes) { return permute(u32(table), table >> 32, bytes & 0x07070707); }

// Eight codes as a 16-bit operand. Without an instruction for it, the eight magnitudes make a table of high
// bytes and one of low bytes, in which a permute looks up four codes.
template <class Operand>
INLINE Vector decode(u32 codes) {
  constexpr bool kIsBf16 = __is_same(Operand, operand::Bf16);
  constexpr u32 kSigns = 0x80808080;
  if constexpr (arch::kHasFp4 && kIsBf16) {
    return {to_bf16s(codes, 0), to_bf16s(codes, 1), to_bf16s(codes, 2), to_bf16s(codes, 3)};
  } else if constexpr (arch::kHasFp4) {
    return of_pairs<Operand>([&](int i) { return to_floats(codes, i); });
  } else if constexpr (kIsBf16) {
    constexpr u64 kHigh = 0x404040403f3f3f00, kLow = 0xc0804000c0800000;
    const Vec<u32, 2> bytes = spread_nibbles(codes);
    Vector values;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 highs = look_up(kHigh, bytes[i]) | (bytes[i] << 4 & kSigns), lows = look_up(kLow, bytes[i]);
      values[2 * i] = permute(lows, highs, kZipLowerBytes);
      values[2 * i + 1] = permute(lows, highs, kZipUpperBytes);
    }
    return values;
  } else {  // fp16's low bytes are all zero
    constexpr u64 kHigh = 0x464442403e3c3800;
    constexpr u32 kRaiseFirstBytes = 0x040c000c, kNextBytes = 0x01000100;
    const u32 even = look_up(kHigh, codes) | (codes << 4 & kSigns);
    const u32 odd = look_up(kHigh, codes >> 4) | (codes & kSigns);
    const auto pair = [&](u32 i) { return permute(even, odd, kRaiseFirstBytes + i * kNextBytes); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
}

}  // namespace e2m1
