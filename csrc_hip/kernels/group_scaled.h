// What the kernels for group-scaled weights share: their operands, and the product of 16 tokens, 16 rows of b
// and 128 values of k. They know a format only by its policy (formats/format.h).
//
// Lane l has block l / 16 of row l % 16 of both operands. Two blocks of a format that has a scaled MFMA meet
// as they are. Otherwise both are decoded to bf16.
//
// Config: Activations and Weights, the policies of a and b as they are stored; kQuantizes, whether a is
// quantised to the weights' format on the way.
#pragma once
#include "isa/memory.h"
#include "kernels/accumulators.h"
#include "kernels/rows.h"

using Activations = Config::Activations;
using Weights = Config::Weights;
using Tile = MfmaTile<Bf16>;

constexpr int kStepBlocks = kWaveSize / kTileSize;  // along K, in one product
constexpr bool kScaledMfma =
    Weights::kHasScaledMfma && (Config::kQuantizes || __is_same(Activations, Weights));

// Codes and scales, plain or shuffled (docs/formats.md). A 16-bit operand has no scales.
struct GroupScaledOperand {
  Rows codes;
  const void* scales;
  i64 scale_row_stride, scale_group_stride;
  int shuffled;

  // Vector `index` of a block. Shuffled, each vector along K is followed by that of the next 15 rows.
  template <class Format>
  INLINE const u16* at(int row, int block, int index) const {
    const int first = block * Block<Format>::kVectors;
    if (__is_same(Format, Weights) && shuffled)
      return codes.at(row / kTileSize, ((first + index) * kTileSize + row % kTileSize) * kPerVector);
    return codes.at(row, first * kPerVector) + index * kPerVector;
  }
};

struct GroupScaledArguments {
  Result<> result;
  GroupScaledOperand a, b;
  int k;
  u32 rounding;  // for the policy's `encode`
};

// A block as the matrix instruction takes it.
template <class Format>
INLINE auto to_operand(const Block<Format>& block) {
  if constexpr (kScaledMfma) {
    return block;
  } else {
    return Format::decode(block);
  }
}

template <class To = Weights>
INLINE auto activations_to_operand(const Block<Activations>& block, u32 rounding) {
  if constexpr (Config::kQuantizes) {
    return to_operand(To::encode(block, rounding));
  } else {
    return to_operand(block);
  }
}

// Adds products to a wave's tiles.
//
// Where arch::kMfmaFlushes, the 16-bit instruction flushes subnormal sums too. There are none until an
// operand is tiny, and from then on the wave uses the slower fp32 instruction.
struct Multiplier {
  bool met_tiny = false;

  template <class Format>
  INLINE void add(Tile& tile, const Block<Format>& a, const Block<Format>& b) {
    tile.sums = Format::scaled_mfma(a, b, tile.sums);
  }

  template <int kTerms>
  INLINE void add(Tile& tile, const Decoded<kTerms>& a, const Decoded<1>& b) {
    constexpr int kVectors = Decoded<1>::kVectors;
    if (arch::kMfmaFlushes) met_tiny |= __builtin_amdgcn_ballot_w64(a.tiny || b.tiny) != 0;
    const auto add_all = [&](auto add_one) {
#pragma unroll
      for (int i = 0; i < kVectors * kTerms; ++i)
        add_one(a.terms[i / kVectors][i % kVectors], b.terms[0][i % kVectors]);
    };
    if (met_tiny) {
      add_all([&](Vector x, Vector y) { tile.add(x, y); });
    } else {
      add_all([&](Vector x, Vector y) { tile.add_normal(x, y); });
    }
  }
};
