// A wave's 16 x 16 product, by the best matrix instruction of the architecture: 16 rows of b times 16 tokens.
//
// In one step a lane gives kLaneVectors vectors of token l % 16, and the same vectors of row `row(l)`. It
// gets kSums sums of that token, for neighbouring rows, so that it can store them at once.
#pragma once
#include "formats/float16.h"
#include "isa/mfma.h"
#include "isa/wave.h"
#include "isa/wmma.h"

constexpr int kTileSize = 16;

template <class Operand>
struct Tile {
  static constexpr bool kIsRdna3 = arch::kMatrix == arch::Matrix::kRdna3;
  static constexpr bool kIsWideFp8 = __is_same(Operand, operand::Fp8) && arch::kHasFp4;
  // Runs of 16 lanes that give different values of k. On RDNA3 both give the same.
  static constexpr int kRuns = kIsRdna3 ? 1 : kWaveSize / kTileSize;
  static constexpr int kLaneVectors = kIsRdna3 ? Operand::kBits / 8 : kIsWideFp8 ? 2 : 1;
  static constexpr int kVectorK = 8 * sizeof(Vector) / Operand::kBits;
  static constexpr int kStepK = kRuns * kLaneVectors * kVectorK;
  static constexpr int kSums = kTileSize * kTileSize / kWaveSize;
  // Whether the instruction flushes subnormal operands and sums, which the contract keeps.
  static constexpr bool kFlushes = arch::kMfmaFlushes && Operand::kBits == 16;

  using Sums = Vec<typename Operand::Sum, kSums>;

  struct Fragment {
    Vector vectors[kLaneVectors];
    u32 scale;  // FP4's E8M0 byte
  };

  // The place along K, in vectors, of this lane's vector `index` of a step.
  static INLINE int vector(int step, int index) {
    return (step * kLaneVectors + index) * kRuns + lane_index() / kTileSize % kRuns;
  }
  static INLINE int token() { return lane_index() % kTileSize; }
  // RDNA3 deals the result's rows to the wave's halves in turn. Giving it the rows in this order undoes that.
  static INLINE int row() { return kIsRdna3 ? token() % 2 * 8 + token() / 2 : token(); }
  static INLINE int lane_of_row(int row) { return kIsRdna3 ? row % 8 * 2 + row % kTileSize / 8 : row; }
  static INLINE int first_row_of_sums() { return lane_index() / kTileSize * kSums; }

  // With kWidens, an instruction that would flush gives way to the fp32 one, at a quarter of the rate.
  template <bool kWidens>
  static INLINE Sums add(const Fragment& rows, const Fragment& tokens, Sums sums) {
    const Vector w = rows.vectors[0], x = tokens.vectors[0];
    if constexpr (kIsRdna3) {
      return rdna3::wmma(Operand{}, rows.vectors, tokens.vectors, sums);
    } else if constexpr (!arch::kHasMfma) {
      return rdna4::wmma(Operand{}, w, x, sums);
    } else if constexpr (__is_same(Operand, operand::Fp4)) {
      return mfma_scale_16x16x128(w, rows.scale, x, tokens.scale, sums);
    } else if constexpr (kIsWideFp8) {
      return mfma_16x16x128(Operand{}, rows.vectors, tokens.vectors, sums);
    } else if constexpr (kFlushes && kWidens) {
#pragma unroll
      for (int i = 0; i < kPerVector; ++i)
        sums = mfma_16x16x4(element<Float16<Operand>>(w, i), element<Float16<Operand>>(x, i), sums);
      return sums;
    } else {
      return mfma_16x16(Operand{}, w, x, sums);
    }
  }
};
