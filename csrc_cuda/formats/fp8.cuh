// FP8 (E4M3), widened to a 16-bit float. Its scales are fp32: see BlockScaled for those that change along K.
#pragma once
#include "formats/encoder.cuh"
#include "formats/widening.cuh"

// The selector that puts bytes i and i + 1 in the two halves of a word, each with its sign above it.
constexpr INLINE u32 signed_bytes(u32 i) { return 0x9180 + 0x1111 * i; }

// The bits are moved to where `To` has its own. That makes the value times 2^-kRebias, subnormals included.
template <class Format>
struct E4m3Bits : Ungrouped {
  using To = Format;
  static constexpr int kBits = 8, kRebias = To::kBias - E4m3::kBias;
  static constexpr bool kLosesNan = true;

  static INLINE u32 widen(u32 word, u32 i) {
    constexpr int kShift = To::kMantissaBits - E4m3::kMantissaBits;
    return permute_bytes(word, 0, signed_bytes(i)) << kShift & twice(0x8000 | 0x7f << kShift);
  }

  template <bool kUsual>
  struct Factors {
    INLINE Factors(const ScalePair&) {}

    template <int kHalf>
    INLINE u32 apply(u32 pair) const {
      return multiply_pairs(To{}, pair, power_of_two<To>(kRebias));
    }
  };
};

// For codes that `widen` leaves finished.
struct NoFactors {
  INLINE NoFactors(const ScalePair&) {}

  template <int kHalf>
  INLINE u32 apply(u32 pair) const {
    return pair;
  }
};

// sm_89 has an instruction that gives fp16. bf16 comes by way of fp32, which keeps a NaN too.
template <class Format>
struct E4m3Conversion : Ungrouped {
  using To = Format;
  static constexpr int kBits = 8;

  static INLINE u32 widen(u32 word, u32 i) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(word >> 8 * i)));
    if (kIsSame<To, Fp16>) return pair;
    return permute_bytes(__float_as_uint(Fp16::to_float(pair)), __float_as_uint(Fp16::to_float(pair >> 16)),
                         0x7632);
  }

  template <bool kUsual>
  using Factors = NoFactors;
};

constexpr bool kHasFp8Conversions = __CUDA_ARCH__ >= 890;

template <class To>
using FromE4m3 = Widening<Either<kHasFp8Conversions, E4m3Conversion<To>, E4m3Bits<To>>>;

// The FNUZ dialect has a bias larger by one, and no negative zero.
template <bool kFnuz>
struct E4m3Codes {
  using Magnitude = SmallFloat<E4m3::kMantissaBits, E4m3::kBias + kFnuz>;
  static constexpr float kLimit = kFnuz ? 240 : 448, kScaleOfZeros = 1;

  // The nearest, saturating.
  static INLINE u64 codes(const Run<float>& run) {
    u64 bytes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (kHasFp8Conversions && !kFnuz) {
        if (i % 2) continue;
        u16 pair;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
            : "=h"(pair)
            : "f"(run.value[i + 1]), "f"(run.value[i]));
        bytes |= u64(pair) << 8 * i;
      } else {
        const u32 magnitude = Magnitude::code(fminf(fabsf(run.value[i]), kLimit));
        bytes |= u64(kFnuz && !magnitude ? 0 : magnitude | __float_as_uint(run.value[i]) >> 31 << 7) << 8 * i;
      }
    }
    return bytes;
  }

  static INLINE u64 codes(const Run<float>& run, float scale) { return codes(divided(run, scale, kLimit)); }
};

using ToE4m3 = ByteEncoder<E4m3Codes<false>>;
using ToE4m3Fnuz = ByteEncoder<E4m3Codes<true>>;
