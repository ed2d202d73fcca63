// int8 and int4, widened to a 16-bit float: exactly, or as (q - z) * s with one rounding.
//
// A code put into the last mantissa bits of 2^kMantissaBits makes that power plus the code.
#pragma once
#include "formats/encoder.cuh"
#include "formats/fp8.cuh"

template <class To>
constexpr u32 kIntegerBase = 0x10001u * (To::kBias + To::kMantissaBits << To::kMantissaBits);

template <class Format>
struct Int8Values : Ungrouped {
  using To = Format;
  static constexpr int kBits = 8;

  static INLINE u32 widen(u32 word, u32 i) { return of_halves(permute_bytes(word, 0, signed_bytes(i))); }

  // bf16 has room for seven bits. The sign, which weighs -128, goes into what is subtracted.
  static INLINE u32 of_halves(u32 bytes) {
    return subtract_pairs(To{}, masked_or(bytes, twice(0x7f), kIntegerBase<To>),
                          masked_or(bytes, twice(0x80), kIntegerBase<To>));
  }
  static INLINE u32 widen_zeros(u32 zeros) { return of_halves(zeros); }

  template <bool kUsual>
  using Factors = NoFactors;
};

// These still have kIntegerBase added, and so have the zero points.
template <class Format>
struct Int4Values : Ungrouped {
  using To = Format;
  static constexpr int kBits = 4;

  static INLINE uint4 widen(u32 word) {
    const auto pair = [&](int i) { return masked_or(word >> 4 * i, twice(0xf), kIntegerBase<To>); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
  static INLINE u32 widen_zeros(u32 zeros) { return zeros + kIntegerBase<To>; }
};

struct Fp32 {
  static constexpr int kBytes = 4;
};

// Groups with a scale of the type `Stored`, and maybe a zero point.
template <class Values, int kSize, class Stored, bool kZeros>
struct IntegerGroups : Values {
  using To = typename Values::To;
  static constexpr int kGroup = kSize, kScaleBytes = Stored::kBytes;
  static constexpr bool kHasZeros = kZeros, kAppliesScales = true;
  // An fp16 scale is the sum of two bf16 values, and four bits times the smaller one is exact.
  static constexpr bool kIsSplit = kIsSame<Stored, Fp16> && kIsSame<To, Bf16> && Values::kBits == 4;

  template <bool kUsual>
  struct Factors {
    u32 zeros, scales, remainders;
    float wide[2];

    INLINE Factors(const ScalePair& pair)
        : zeros(Values::widen_zeros(kZeros ? pair.zeros : twice(8))), scales(pair.halves) {
      if constexpr (kIsSame<Stored, Fp32>) {
        wide[0] = __uint_as_float(pair.wide[0]), wide[1] = __uint_as_float(pair.wide[1]);
      } else {
        wide[0] = Stored::to_float(scales), wide[1] = Stored::to_float(scales >> 16);
      }
      if constexpr (kIsSplit) {
        scales = To::round(wide[0], wide[1]);
        remainders = To::round(wide[0] - To::to_float(scales), wide[1] - To::to_float(scales >> 16));
      }
    }

    template <int kHalf>
    INLINE u32 apply(u32 pair) const {
      if constexpr (kZeros || Values::kBits == 4) pair = subtract_pairs(To{}, pair, both_from<kHalf>(zeros));
      if constexpr (kIsSame<Stored, To>) return multiply_pairs(To{}, pair, both_from<kHalf>(scales));
      if constexpr (kIsSplit) {
        const u32 small = multiply_pairs(To{}, pair, both_from<kHalf>(remainders));
        return fma_pairs(To{}, pair, both_from<kHalf>(scales), small);
      }
      return To::round(To::to_float(pair) * wide[kHalf], To::to_float(pair >> 16) * wide[kHalf]);
    }
  };
};

template <class To>
using FromInt8 = Widening<Int8Values<To>>;
template <class To, int kBits, int kGroup, class Stored, bool kZeros>
using FromIntegerGroups =
    Widening<IntegerGroups<Either<kBits == 4, Int4Values<To>, Int8Values<To>>, kGroup, Stored, kZeros>>;

struct Int8Codes {
  static constexpr float kLimit = 127.5, kScaleOfZeros = 0x1p-23f;

  static INLINE u64 codes(const Run<float>& run, float scale) {
    const auto four = [&, reciprocal = 1 / scale](int first) {
      const auto whole = [&](int i) { return __float2int_rn(run.value[first + i] * reciprocal); };
      u32 word;
      asm("{ .reg .b32 h; cvt.pack.sat.s8.s32.b32 h, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, h; }"
          : "=r"(word)
          : "r"(whole(0)), "r"(whole(1)), "r"(whole(2)), "r"(whole(3)));
      return word;
    };
    return four(0) | u64(four(4)) << 32;
  }
};

using ToInt8 = ByteEncoder<Int8Codes>;

// gemmcore/formats/_grouped.py has the arithmetic.
template <int kBits, class Stored, bool kZeros>
struct ToIntegerGroups {
  static constexpr int kHalf = 1 << kBits - 1, kMiddle = kBits == 4 ? kHalf : 0, kLowest = kMiddle - kHalf;
  static constexpr float kSteps = 2 * kHalf - 1;
  float scale;
  int zero = kMiddle;

  INLINE ToIntegerGroups(Extremes extremes, ElementFormat, const Destination&) {
    const float high = __uint_as_float(extremes.positive), depth = __uint_as_float(extremes.negative);
    scale = rounded_up(kZeros ? high / kSteps + depth / kSteps
                              : fmaxf(high / (kHalf - 0.5f), depth / (kHalf + 0.5f)));
    if (extremes.magnitude() >= kInfinityBits || isinf(scale)) {
      scale = __uint_as_float(kNanBits);
    } else if (kZeros) {
      zero = kLowest + min(__float2int_rn(depth / scale), int(kSteps));
    }
  }

  INLINE void store_scale(const Destination& to, i64 region) const {
    if constexpr (kIsSame<Stored, Fp32>) {
      static_cast<float*>(to.scales)[region] = scale;
    } else {
      static_cast<u16*>(to.scales)[region] = Stored::round(scale);
    }
    if (kZeros) static_cast<char*>(to.others)[region] = zero;
  }

  INLINE void store(const Destination& to, i64 index, Run<float> run, int count) const {
    run = divided(run, scale, kSteps);
    u64 codes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int steps = scale == scale ? __float2int_rn(run.value[i]) : 0;
      codes |= u64(min(max(steps + zero, kLowest), kLowest + int(kSteps)) & (1 << kBits) - 1) << kBits * i;
    }
    store_codes<kBits>(to.data, index, codes, count);
  }

 private:
  static INLINE float rounded_up(float step) {
    if constexpr (!kIsSame<Stored, Fp32>) {
      const u16 nearest = Stored::round(step);
      step = Stored::to_float(nearest + (Stored::to_float(nearest) < step));
    }
    return step > 0 ? step : 1;
  }
};
