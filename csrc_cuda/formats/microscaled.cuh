// MXFP4 and MXFP8: E2M1 or E4M3 codes, in groups of 32 that share a power of two (E8M0).
#pragma once
#include "formats/e2m1.cuh"
#include "formats/fp8.cuh"

// The scale 2^(byte - 127). That makes 0 a subnormal, and 255 is NaN.
struct E8m0 {
  static constexpr u32 kBias = 127, kNan = 255;

  static INLINE float to_float(u32 byte) {
    return __uint_as_float(byte << 23 | (byte == 0 || byte == kNan ? 1 << 22 : 0));
  }
};

// The shortcut multiplies a code's bits by one power of two, which gives the real value times 2^kShift. That
// is exact for the scale bytes from kLowest to kHighest, and for lower ones where the codes are zero:
// USUAL_SCALES in backends/cuda/packings.py. The other way leaves the scales to the accumulators.
template <class Bits, int kShift, u32 kLowest, u32 kHighest>
struct Microscaled : Bits {
  using To = typename Bits::To;
  static constexpr int kGroup = 32, kScaleBytes = 1;
  static constexpr bool kHasShortcut = true;
  static constexpr float kShortcutGain = kShift > 0 ? 1.f / (1 << kShift) : 1;

  static INLINE float factor(u32 scale) { return E8m0::to_float(scale); }
  static INLINE bool is_usual(u32 scale) { return scale - kLowest <= kHighest - kLowest; }

  template <bool kUsual>
  struct Factors {
    u32 both = power_of_two<To>(Bits::kRebias);

    INLINE Factors(const ScalePair& scales) {
      if constexpr (!kUsual) return;
      constexpr int kOffset = Bits::kRebias + kShift + To::kBias - int(E8m0::kBias);
      // Small integers compare as fp16 subnormals do.
      const u32 bytes =
          kOffset < 0 ? larger_magnitudes(Fp16{}, twice(kLowest), scales.halves) : scales.halves;
      both = (bytes + twice(u32(kOffset))) * (1 << To::kMantissaBits);
    }

    template <int kHalf>
    INLINE u32 apply(u32 pair) const {
      return multiply_pairs(To{}, pair, kUsual ? both_from<kHalf>(both) : both);
    }
  };
};

// bf16 holds a quarter of every MXFP4 value, so it needs no accumulators for any scale. That quarter is the
// format's headroom, which the epilogue's gain undoes.
struct Mxfp4InBf16 : Microscaled<E2m1Bits<Bf16>, -2, 0, 130> {
  static constexpr bool kAppliesScales = true;

  struct TwoSteps {
    u32 both;

    INLINE TwoSteps(const ScalePair& scales)
        : both(permute_bytes(__float_as_uint(factor(scales.halves & 0xff)),
                             __float_as_uint(factor(scales.halves >> 16)), 0x7632)) {}

    template <int kHalf>
    INLINE u32 apply(u32 pair) const {
      const u32 quarter = multiply_pairs(To{}, pair, power_of_two<To>(kRebias - 2));
      return multiply_pairs(To{}, quarter, both_from<kHalf>(both));
    }
  };

  template <bool kUsual>
  using Factors = Either<kUsual, Microscaled::Factors<true>, TwoSteps>;
};

template <class To>
using FromMxfp4 = Widening<Either<kIsSame<To, Bf16>, Mxfp4InBf16, Microscaled<E2m1Bits<Fp16>, 0, 104, 128>>>;
template <class To>
using FromMxfp8 = Widening<Either<kIsSame<To, Bf16>, Microscaled<E4m3Bits<Bf16>, 0, 3, 134>,
                                  Microscaled<E4m3Bits<Fp16>, 7, 105, 127>>>;

// kLargestExponent is that of the largest code, and kHeadroom what activations in bf16 are divided by.
template <class Codes, int kBits, u32 kLargestExponent, int kHeadroom>
struct MicroscaledEncoder {
  u32 scale;

  INLINE MicroscaledEncoder(Extremes extremes, ElementFormat, const Destination& to)
      : scale(extremes.magnitude() < kInfinityBits
                  ? max(extremes.magnitude() + to.rounding_carry >> 23, kLargestExponent) - kLargestExponent
                  : E8m0::kNan) {}

  INLINE void store_scale(const Destination& to, i64 region) const {
    static_cast<char*>(to.scales)[region] = scale;
  }
  INLINE void store_factor(const Destination&, i64 /*region*/) const {}

  INLINE void store(const Destination& to, i64 index, Run<float> run, int /*count*/) const {
    for (float& value : run.value) value *= reciprocal();
    store_codes<kBits>(to.data, index, scale == E8m0::kNan ? 0 : Codes::codes(run), 8);
  }

  INLINE Run<float> decoded(Run<float> run) const {
    for (float& value : run.value)
      value = nearest_value<Codes>(value * reciprocal()) / kHeadroom * E8m0::to_float(scale);
    return run;
  }

 private:
  INLINE float reciprocal() const { return __uint_as_float(2 * E8m0::kBias - scale << 23); }
};

using ToMxfp4 = MicroscaledEncoder<E2m1Codes, 4, 2, 4>;
using ToMxfp8 = MicroscaledEncoder<E4m3Codes<false>, 8, 8, 1>;
