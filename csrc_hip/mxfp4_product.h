// What the MXFP4 kernels share: their operands, and the product of 16 tokens, 16 rows and 128 values of k.
//
// Lane l has block l / 16 of row l % 16 of both. On gfx950 two MXFP4 operands meet as they are. Otherwise
// both become bf16, and each value in fp16 the sum of two.
//
// Config: Format (of a: Fp16, Bf16 or Mxfp4), kQuantizes.
#pragma once
#include "gemm.h"
#include "mfma.h"
#include "mxfp4.h"

constexpr bool kFp4Tokens = __is_same(Format, Mxfp4);
constexpr int kTokenVectors = kFp4Tokens ? 1 : 4;  // in a block, as it is stored
#ifdef __gfx950__
constexpr bool kNative = kFp4Tokens || kQuantizes;
#else
constexpr bool kNative = false;
#endif

// An operand's blocks, in the plain layout or in AITER's (docs/formats.md).
struct Blocks {
  Rows rows;
  const u8* scales;
  i64 scale_row_stride, scale_block_stride;
  int shuffled;

  INLINE const u16* at(int row, int block, int vectors = 1) const {
    return shuffled ? rows.at(row / 16, (block * 16 + row % 16) * kPerVector)
                    : rows.at(row, block * vectors * kPerVector);
  }

  // Padding may hold anything, so it is never read.
  INLINE u32 scale(u32 row, u32 block, bool inside) const {
    const u32 within = block / 8 * 256 + block % 4 * 64 + row % 16 * 4 + block % 8 / 4 * 2 + row % 32 / 16;
    const i64 offset =
        (shuffled ? row / 32 : row) * scale_row_stride + (shuffled ? within : block) * scale_block_stride;
    return inside ? scales[offset] : 0;
  }
};

#define MXFP4_PARAMETERS Result result, Blocks tokens, Blocks weights, int k, u32 rounding_carry

struct StoredTokens {
  Block16 vectors;  // the first kTokenVectors
  u32 scale;
};

template <int kParts>
struct Widened {
  Block16 part[kParts];
  bool tiny;  // it has a value under 2^-50 that is not zero
};

INLINE auto operand(const Fp4Block& block) {
  if constexpr (kNative) {
    return block;
  } else {
    const bool tiny = block.scale < 80 && __builtin_reduce_or(block.codes & 0x77777777);
    return Widened<1>{{decode(block)}, tiny};
  }
}

template <class From = Format>
INLINE auto operand(const StoredTokens& stored, u32 rounding_carry) {
  const Block16& values = stored.vectors;
  if constexpr (__is_same(From, Mxfp4)) {
    return operand(Fp4Block{values.of[0], stored.scale});
  } else if constexpr (kQuantizes) {
    return operand(encode<From>(values, rounding_carry));
  } else if constexpr (__is_same(From, Bf16)) {
    Pairs least = ~Pairs{};
#pragma unroll
    for (const Vector each : values.of) least = __builtin_elementwise_min(least, magnitudes(each) - 1);
    return Widened<1>{{values}, __builtin_reduce_min(least) < (127 - 50) << 7};
  } else {
    Widened<2> halves = {};
#pragma unroll
    for (int i = 0; i < kBlock; i += 2) {
      u32 leading[2], rest[2];
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float value = element<From>(values.of[i / 8], i % 8 + e);
        leading[e] = bit_cast<u32>(value) & 0xffff0000;
        rest[e] = bit_cast<u32>(__builtin_isfinite(value) ? value - bit_cast<float>(leading[e]) : 0);
      }
      halves.part[0].of[i / 8][i % 8 / 2] = permute(leading[0], leading[1], 0x07060302);
      halves.part[1].of[i / 8][i % 8 / 2] = permute(rest[0], rest[1], 0x07060302);
    }
    return halves;
  }
}

using Tile = Tile16x16<Bf16>;

// One for each wave.
struct Multiplier {
  bool met_tiny = false;

#ifdef __gfx950__
  INLINE void add(Tile& tile, const Fp4Block& a, const Fp4Block& b) {
    constexpr int kFp4 = 4;
    const auto padded = [](Vector v) { return bit_cast<Vec<int, 8>>(Vec<u32, 8>{v.x, v.y, v.z, v.w}); };
    tile.sums = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(padded(a.codes), padded(b.codes), tile.sums,
                                                                 kFp4, kFp4, 0, a.scale, 0, b.scale);
  }
#endif

  // gfx90a's 16-bit instruction flushes subnormals, the sums' too. There are none until an operand is tiny.
  template <int kParts>
  INLINE void add(Tile& tile, const Widened<kParts>& a, const Widened<1>& b) {
    if (kMfmaFlushes) met_tiny |= __builtin_amdgcn_ballot_w64(a.tiny || b.tiny) != 0;
    const auto add_all = [&](auto add_one) {
#pragma unroll
      for (int i = 0; i < 4 * kParts; ++i) add_one(a.part[i / 4].of[i % 4], b.part[0].of[i % 4]);
    };
    if (met_tiny) {
      add_all([&](Vector x, Vector y) { tile.add(x, y); });
    } else {
      add_all([&](Vector x, Vector y) { tile.add_normal(x, y); });
    }
  }
};
