// What the decode kernel and the tiled one share: how two operands in any formats meet.
//
// Both are decoded, exactly, to one Operand of the matrix instructions. Scales that vary along K are applied
// to fp32 sums: the products of each span go into sums of their own, which are then scaled and added.
//
// Config: A and B, each a Side; Operand; kDepth, the values of k that are loaded at a time.
#pragma once
#include "isa/tile.h"
#include "operands/stored.h"

using A = Config::A;
using B = Config::B;
using Operand = Config::Operand;
using Matrices = Tile<Operand>;
using Fragment = Matrices::Fragment;

constexpr int kDepth = Config::kDepth, kSteps = kDepth / Matrices::kStepK;

// The FP4 instruction applies its scales itself.
constexpr bool kInstructionScales = __is_same(Operand, operand::Fp4);
template <class Side>
constexpr bool kScalesSums = Side::kSpan && !Side::Format::kDecodesScale && !kInstructionScales;
template <class Side>
constexpr bool kDecodesGroup =
    Side::kSpan && (Side::Format::kDecodesScale || (Side::Format::kDecodesZero && Operand::kBits == 16));
constexpr bool kHasSpans = kScalesSums<A> || kScalesSums<B>;

// The values of k for which a side has one scale in hand.
template <class Side>
constexpr int kSpanOf = Side::kSpan ? min(Side::kSpan, kDepth) : kDepth;
constexpr int kSpanK = !kHasSpans
                           ? Matrices::kStepK
                           : min(kScalesSums<A> ? kSpanOf<A> : kDepth, kScalesSums<B> ? kSpanOf<B> : kDepth);
constexpr int kSpanSteps = kSpanK / Matrices::kStepK;

using Sum = Conditional<kHasSpans, float, Operand::Sum>;
using Sums = Vec<Sum, Matrices::kSums>;
using RowScales = Vec<float, Matrices::kSums>;  // of a lane's sums

// A scale as kernels keep it: a float's bits, or the byte that the FP4 instruction takes.
template <class Side>
INLINE u32 kept_scale(GroupBits bits, const Stored& from) {
  return kInstructionScales ? bits.scale : bit_cast<u32>(Side::Format::group(bits, from.scale_type).scale);
}

// Adds one span. `scale`, one float or RowScales, is the product of both operands' scales.
template <bool kWidens>
INLINE void add_span(Sums& sums, const Fragment (&rows)[kSpanSteps], const Fragment (&tokens)[kSpanSteps],
                     auto scale) {
  if constexpr (kHasSpans) {
    Matrices::Sums span = {};
#pragma unroll
    for (int i = 0; i < kSpanSteps; ++i) span = Matrices::add<kWidens>(rows[i], tokens[i], span);
    const RowScales scales = scale;
    sums = Sums(__builtin_elementwise_fma(__builtin_convertvector(span, RowScales), scales, RowScales(sums)));
  } else {
    sums = Sums(Matrices::add<kWidens>(rows[0], tokens[0], Matrices::Sums(sums)));
  }
}

// Where Matrices::kFlushes, finds the 16-bit values that are too small for the fast instruction. Codes are
// never that small.
template <class Side>
constexpr bool kMayBeTiny = Matrices::kFlushes && Side::Format::kBits == 16;

struct TinyValues {
  using Halves = Vec<u16, 2>;
  Halves least = ~Halves{};  // twice the magnitude less one, so that zero wraps to the largest

  INLINE void look_at(auto values) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      least = __builtin_elementwise_min(least, bit_cast<Halves>(u32(values[i])) * 2 - 1);
  }
  INLINE bool in_wave() const {
    return ballot(__builtin_reduce_min(least) < 2 * Float16<Operand>::kSmallestPlain - 1);
  }
};
