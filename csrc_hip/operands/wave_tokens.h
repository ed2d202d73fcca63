// The decode kernel's activations: one tile of tokens, which a wave loads from L2 straight into the matrix
// instruction's order.
//
// With kQuantizes they are bf16, and become MXFP4 in the lane, which holds a whole block for that
// instruction.
#pragma once
#include "isa/memory.h"
#include "operands/product.h"
#include "schedule/tokens.h"

template <bool kQuantizes>
class WaveTokens {
  using Format = A::Format;
  static constexpr int kWords = 4 * Format::kBits / Operand::kBits, kLoads = ceil_div(kWords, 4);
  using Words = Vec<u32, kWords / kLoads>;

 public:
  INLINE void start(const Stored& from, TokenRange range, int tile) {
    const int token = range.first + tile * kTileSize + Matrices::token();
    inside = token < range.end;
    const u32 own =
        A::row_offset(from, token - range.first) + A::k_offset(Matrices::vector(0, 0) * Matrices::kVectorK);
    offset = inside ? own : Buffer::kOutside;
    if constexpr (A::kSpan) first_group = A::locate_group(from, 0, token, group_k(0));
  }

  // With kWhole, `end` is a multiple of kDepth.
  template <bool kWhole>
  INLINE void load(const Stored& from, TokenRange range, int k, int end) {
    const Buffer buffer(from.codes.data + A::row_offset(from, range.first) + A::k_offset(k));
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < Matrices::kLaneVectors; ++i) {
        const int ahead = (step * Matrices::kLaneVectors + i) * Matrices::kRuns * Matrices::kVectorK;
        const bool is_past = !kWhole && Matrices::vector(step, i) * Matrices::kVectorK >= end - k;
        const u32 at = (is_past ? Buffer::kOutside : offset) + A::k_offset(ahead);
#pragma unroll
        for (int j = 0; j < kLoads; ++j)
          held[step][i][j] = buffer.load<kWords / kLoads>(at + j * sizeof(Words));
      }
      if constexpr (A::kSpan) {
        if (step % kGroupSteps) continue;
        const bool exists = inside && (kWhole || group_k(step) < end - k);
        groups[step / kGroupSteps] =
            exists ? A::load_group(from, first_group, k + step * Matrices::kStepK) : GroupBits{};
      }
    }
  }

  template <class Weights = B::Format, class Own = Format>
  INLINE Fragment read(const Stored& from, int step, u32 rounding) const {
    Fragment fragment = {};
    if constexpr (kQuantizes) {
      fragment.vectors[0] = Weights::encode_block(held[step][0], rounding, fragment.scale);
    } else {
      const GroupBits bits = A::kSpan ? groups[step / kGroupSteps] : GroupBits{};
      const Group group = kDecodesGroup<A> ? Format::group(bits, from.scale_type) : Group{};
      fragment.scale = bits.scale;
#pragma unroll
      for (int i = 0; i < Matrices::kLaneVectors; ++i)
        fragment.vectors[i] = Own::template decode<Operand>(held[step][i][0], group);
    }
    return fragment;
  }

  INLINE float scale(const Stored& from, int step) const {
    return kScalesSums<A> ? Format::group(groups[step / kGroupSteps], from.scale_type).scale : 1;
  }

  INLINE void show(TinyValues& tiny) const {
    if constexpr (kMayBeTiny<A>) {
      for (const auto& step : held) tiny.look_at(step[0][0]);
    }
  }

 private:
  static constexpr int kGroupSteps = max(1, kSpanOf<A> / Matrices::kStepK);

  static INLINE int group_k(int step) {
    return Matrices::vector(step, 0) * Matrices::kVectorK / kSpanOf<A> * kSpanOf<A>;
  }

  GroupAddress first_group;
  bool inside;
  u32 offset;
  Words held[kSteps][Matrices::kLaneVectors][kLoads];
  GroupBits groups[kSteps / kGroupSteps];
};
