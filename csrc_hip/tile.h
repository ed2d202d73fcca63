// A wave's 16 x 16 sums for the tiled kernel: by MFMA in waves of 64, or RDNA3's WMMA in waves of 32.
//
// A step takes kVectors of each row of both operands. Lane l gives row l % 16, from vector `first_vector` on.
#pragma once
#include "wave.h"

#ifdef __gfx1100__
// Both halves of the wave give the same operands, and lane l gets rows 2 e + l / 16.
template <class Format>
struct WaveTile {
  static constexpr bool kIsInt8 = __is_same(Format, Int8);
  static constexpr int kVectors = kIsInt8 ? 1 : 2, kOwnVectors = kVectors, kSums = 8;

  Vec<typename Format::Sum, kSums> sums;

  static INLINE int first_vector(int /*lane*/) { return 0; }
  static INLINE int a_row(int lane, int e) { return 2 * e + lane / 16; }

  INLINE void add(const Vector (&a)[kOwnVectors], const Vector (&b)[kOwnVectors]) {
    if constexpr (kIsInt8) {
      using Bytes = Vec<int, 4>;
      sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, Bytes(a[0]), true, Bytes(b[0]), sums, false);
    } else if constexpr (__is_same(Format, Fp16)) {
      sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(joined<_Float16>(a), joined<_Float16>(b), sums);
    } else {
      sums = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(joined<short>(a), joined<short>(b), sums);
    }
  }

 private:
  template <class Element>
  static INLINE Vec<Element, 16> joined(const Vector* two) {
    return bit_cast<Vec<Element, 16>>(__builtin_shufflevector(two[0], two[1], 0, 1, 2, 3, 4, 5, 6, 7));
  }
};
#else
#include "mfma.h"

template <class Format>
struct WaveTile : Tile16x16<Format> {
  static constexpr int kVectors = 4, kOwnVectors = 1, kSums = 4;

  static INLINE int first_vector(int lane) { return lane / 16; }

  INLINE void add(const Vector (&a)[1], const Vector (&b)[1]) { Tile16x16<Format>::add(a[0], b[0]); }
};
#endif
