// NVFP4: E2M1 codes, in groups of 16 that share an E4M3 scale. The epilogue applies the global scale.
#pragma once
#include "formats/e2m1.cuh"
#include "formats/fp8.cuh"

// A code times its scale is exact in both 16-bit types. One multiplication also mends the exponent's bias, if
// the product is divided by 2^kHeadroom, so that the largest scale's factor stays finite.
template <class Format>
struct Nvfp4Codes : E2m1Bits<Format> {
  using To = Format;
  static constexpr int kGroup = 16, kScaleBytes = 1, kHeadroom = kIsSame<To, Bf16> ? 8 : 7;
  static constexpr int kExponent = E2m1Bits<To>::kRebias - kHeadroom;
  static constexpr bool kAppliesScales = true, kHasShortcut = true;

  // Positive and normal. Where the codes are zero, a smaller one does no harm either.
  static INLINE bool is_usual(u32 scale) { return scale >= 0x08 && scale <= 0x7e; }

  template <bool kUsual>
  struct Factors {
    u32 both;

    INLINE Factors(const ScalePair& scales) {
      if constexpr (kUsual) {
        constexpr int kShift = To::kMantissaBits - E4m3::kMantissaBits;
        both = scales.halves * (1 << kShift) + power_of_two<To>(kExponent - E4m3::kBias);
      } else {
        using Scales = FromE4m3<To>;
        const u32 bits = Scales::widen(permute_bytes(scales.halves, 0, 0x20), 0);
        const u32 values = typename Scales::template Factors<false>(scales).template apply<0>(bits);
        typename Scales::template Watch<false> watch;
        watch.see(values);
        both = multiply_pairs(To{}, watch.mended(values), power_of_two<To>(kExponent));
      }
    }

    template <int kHalf>
    INLINE u32 apply(u32 pair) const {
      return multiply_pairs(To{}, pair, both_from<kHalf>(both));
    }
  };
};

template <class To>
using FromNvfp4 = Widening<Nvfp4Codes<To>>;

// The region is what shares a global scale. Two lanes have a group.
struct ToNvfp4 {
  using Scales = E4m3Codes<false>;
  static constexpr float kSmallestScale = 0x1p-9f;
  float global;

  INLINE ToNvfp4(Extremes extremes, ElementFormat, const Destination& to)
      : global(scale_for(extremes.magnitude(), E2m1Codes::kLimit * Scales::kLimit, 1, ElementFormat::kFp32,
                         to)) {}

  INLINE void store_scale(const Destination& to, i64 region) const {
    static_cast<float*>(to.others)[region] = global;
  }
  INLINE void store_factor(const Destination& to, i64 region) const { store_scale(to, region); }

  INLINE void store(const Destination& to, i64 index, const Run<float>& run, int /*count*/) const {
    const float scale = scale_of(run);
    if (index % 16 == 0) static_cast<char*>(to.scales)[index / 16] = Scales::Magnitude::code(scale);
    store_codes<4>(to.data, index, global == global ? E2m1Codes::codes(over(run, scale)) : 0, 8);
  }

  INLINE Run<float> decoded(Run<float> run) const {
    const float scale = scale_of(run);
    run = over(run, scale);
    for (float& value : run.value)
      value = nearest_value<E2m1Codes>(value) * scale / (1 << Nvfp4Codes<Bf16>::kHeadroom);
    return run;
  }

 private:
  INLINE float scale_of(const Run<float>& run) const {
    const u32 own = largest_magnitude(run), pair = 3u << threadIdx.x % kWarpSize / 2 * 2;
    const float wanted =
        __uint_as_float(max(own, __shfl_xor_sync(pair, own, 1))) / E2m1Codes::kLimit / global;
    return nearest_value<Scales>(fmaxf(wanted, kSmallestScale));
  }

  INLINE Run<float> over(const Run<float>& run, float scale) const {
    return divided(run, scale * global, E2m1Codes::kLimit);
  }
};
