// The tiled kernel's stage of one operand in LDS: 128 bytes of each row, already decoded, and its scales.
//
// An operand of that kernel has `load`, which starts on the next stage, `commit`, which makes that the
// current one, `read`, which gives a lane's fragment of 16 rows, and `stage`.
#pragma once
#include "operands/product.h"

constexpr int kStageVectors = 8;
static_assert(kDepth == kStageVectors * Matrices::kVectorK);

template <class Side, int kRows, bool kIsWeights>
struct Stage {
  static constexpr bool kKeepsScales = kScalesSums<Side> || (kInstructionScales && Side::kSpan);
  static constexpr int kGroups = kKeepsScales ? kDepth / kSpanOf<Side> : 0;

  Vector vectors[kRows * kStageVectors];
  alignas(RowScales) u32 scales[kGroups][kRows + kTileSize];  // the padding spreads the groups over the banks

  // Swizzled, so that the eight lanes that read together meet different banks.
  static INLINE u32 place(u32 row, u32 vector) {
    return row * kStageVectors + (vector ^ u32(kIsWeights ? Matrices::lane_of_row(row) : row) % 8);
  }

  // `first_row` is a multiple of 16.
  INLINE Fragment read(int first_row, int step) const {
    const int row = kIsWeights ? Matrices::row() : Matrices::token();
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < Matrices::kLaneVectors; ++i)
      fragment.vectors[i] = vectors[first_row * kStageVectors + place(row, Matrices::vector(step, i))];
    if constexpr (kInstructionScales) fragment.scale = scales[Matrices::vector(step, 0)][first_row + row];
    return fragment;
  }

  // For the span at `k`: the scale of one row, or with RowScales those of several.
  template <class Scales>
  INLINE auto scale(int row, int k) const {
    if constexpr (kScalesSums<Side>) {
      return *reinterpret_cast<const Scales*>(&scales[k / kSpanOf<Side>][row]);
    } else {
      return 1.f;
    }
  }
};
