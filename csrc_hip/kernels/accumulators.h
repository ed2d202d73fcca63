// A wave's accumulators, each fed by the best instruction of the architecture that keeps the contract.
//
// v_dot2 does not, nor a 16-bit MFMA where arch::kMfmaFlushes: they flush subnormal operands, which real fp16
// weights have. There the operands are widened to fp32 first.
#pragma once
#include "formats/float16.h"
#include "isa/mfma.h"
#include "isa/wave.h"
#include "isa/wmma.h"

constexpr int kTileSize = 16;

// 16 tokens times 16 rows of b, by MFMA. Of each four vectors along K, lane l gives vector l / 16 of row l %
// 16 of both.
template <class Format>
struct MfmaTile {
  static constexpr int kStepVectors = 4, kLaneVectors = 1, kSums = 4;

  Vec<typename Format::Sum, kSums> sums;

  static INLINE int first_vector(int lane) { return lane / kTileSize; }
  // Where sum e of a lane belongs.
  static INLINE int token(int lane, int e) { return lane / 16 * 4 + e; }
  static INLINE int row(int lane) { return lane % kTileSize; }

  INLINE void add(Vector a, Vector b) {
    if constexpr (arch::kMfmaFlushes && Format::kBits == 16) {
#pragma unroll
      for (int i = 0; i < kPerVector; ++i)
        sums = mfma_16x16x4(element<Format>(a, i), element<Format>(b, i), sums);
    } else {
      add_normal(a, b);
    }
  }

  INLINE void add(const Vector (&a)[kLaneVectors], const Vector (&b)[kLaneVectors]) { add(a[0], b[0]); }

  // Where no operand and no sum is subnormal.
  INLINE void add_normal(Vector a, Vector b) {
    sums = mfma_16x16(typename Format::Operand{}, Format::decode(a), Format::decode(b), sums);
  }
};

// The same by RDNA3's WMMA. Both halves of the wave give the same operands: 16 values of row l % 16.
template <class Format>
struct WmmaTile {
  static constexpr int kStepVectors = Format::kBits / 8, kLaneVectors = kStepVectors, kSums = 8;

  Vec<typename Format::Sum, kSums> sums;

  static INLINE int first_vector(int /*lane*/) { return 0; }
  static INLINE int token(int lane, int e) { return 2 * e + lane / kTileSize; }
  static INLINE int row(int lane) { return lane % kTileSize; }

  INLINE void add(const Vector (&a)[kLaneVectors], const Vector (&b)[kLaneVectors]) {
    Vector x[kLaneVectors], y[kLaneVectors];
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i) x[i] = Format::decode(a[i]), y[i] = Format::decode(b[i]);
    sums = wmma_16x16x16(typename Format::Operand{}, x, y, sums);
  }
};

// Whichever of the two the architecture has.
template <class Format>
using WaveTile = Conditional<arch::kHasMfma, MfmaTile<Format>, WmmaTile<Format>>;

// One dot product whose terms are spread over the wave, in three ways. `total` is in every lane.
template <class Format>
struct FmaDot {
  float sum;

  INLINE void add(Vector a, Vector b) {
#pragma unroll
    for (int i = 0; i < kPerVector; ++i)
      sum = __builtin_fmaf(element<Format>(a, i), element<Format>(b, i), sum);
  }
  INLINE float total() const { return wave_sum(sum); }
};

// The 4x4x4 instruction multiplies each of a quad's four a with each of its four b. A lane's own product is
// on the diagonal, in element lane % 4; the other three mean nothing.
template <class Format>
struct QuadDot {
  Float4 sums;

  INLINE void add(Vector a, Vector b) {
    sums = mfma_4x4x4(typename Format::Operand{}, a.lo, b.lo, sums);
    sums = mfma_4x4x4(typename Format::Operand{}, a.hi, b.hi, sums);
  }
  INLINE float total() const { return wave_sum(sums[lane_index() % 4]); }
};

// 8-bit formats have no such instruction, so theirs is the diagonal of a whole tile.
template <class Format>
struct DiagonalDot : MfmaTile<Format> {
  INLINE float total() const {
    const int lane = lane_index();
    return wave_sum(lane % kTileSize / 4 == lane / kTileSize ? this->sums[lane % 4] : 0);
  }
};

template <class Format>
using WaveDot = Conditional<Format::kBits == 8, DiagonalDot<Format>,
                            Conditional<arch::kMfmaFlushes, FmaDot<Format>, QuadDot<Format>>>;
