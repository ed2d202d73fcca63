// Makes a decoder of a format's codes (formats/decoder.cuh), with the ways in which kernels read them:
//
//   kPerVector, kRuns      the values in a vector, and the runs that they become
//   load_scales(...)       the GroupScales of a vector that starts in a given group
//   decode(v, scales)      a vector's runs, in the order of K
//   quick_run(v, i, ...)   one of them, in whichever order is quickest to decode: that of K, or with kCrossed
//                          the pairs (0, 4), (1, 5), (2, 6), (3, 7). Then `Crossed` decodes the other
//                          operand.
//   alternating(...)       a word of four-bit codes, or two words of bytes, as a lane's registers for one
//                          step of mma: the first and third pair get the first of two scales
#pragma once
#include "formats/decoder.cuh"

// Widened by its bits alone, FP8's NaN becomes 480, which no other code gives. This looks for that among some
// pairs of one row, and makes another of its pairs NaN, which changes no sum.
template <class To, bool kNeeded>
struct NanWatch {
  u32 largest = 0;

  INLINE void see(u32 pair) {
    if constexpr (kNeeded) largest = larger_magnitudes(To{}, largest, pair);
  }

  INLINE u32 mended(u32 pair) const {
    if constexpr (!kNeeded) return pair;
    // 1.125 times a power of two, with which 448 stays finite and 480 does not.
    const u32 edge = power_of_two<To>(To::kBias - 8) | twice(1 << To::kMantissaBits - 3);
    return fma_pairs(To{}, multiply_pairs(To{}, largest, edge), 0, pair);
  }
};

template <class Codes>
struct Widening : Codes {
  using To = typename Codes::To;
  template <bool kUsual>
  using Watch = NanWatch<To, Codes::kLosesNan && !kUsual>;
  static constexpr int kPerVector = 8 * kVectorBytes / Codes::kBits, kRuns = kPerVector / 8;
  static constexpr bool kCrossed = Codes::kBits == 4;
  static constexpr bool kHasTwoGroups = Codes::kGroup > 0 && Codes::kGroup < kPerVector;  // in a vector

  template <class Tensors>
  static INLINE GroupScales load_scales(const Tensors& from, int row, int group) {
    GroupScales scales = {};
    if constexpr (Codes::kGroup > 0)
      scales.scale = load_element<Codes::kScaleBytes>(from.address(row, group));
    if constexpr (Codes::kHasZeros) scales.other = load_element<1>(from.zeros.address(row, group));
    if constexpr (kHasTwoGroups)
      scales.other = load_element<Codes::kScaleBytes>(from.address(row, group + 1));
    return scales;
  }

  // Whether the shortcut may stand in for the other way on all of these, in every lane of the warp.
  template <int kCount>
  static INLINE bool are_usual(const GroupScales (&scales)[kCount]) {
    if constexpr (!Codes::kHasShortcut || !Codes::kAppliesScales) return false;
    bool all = true;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      all &= Codes::is_usual(scales[i].scale) && (!kHasTwoGroups || Codes::is_usual(scales[i].other));
    return __all_sync(~0u, all);
  }

  template <bool kUsual>
  static INLINE uint4 finished(uint4 widened, const ScalePair& scales) {
    const typename Codes::template Factors<kUsual> factors(scales);
    return {factors.template apply<0>(widened.x), factors.template apply<1>(widened.y),
            factors.template apply<0>(widened.z), factors.template apply<1>(widened.w)};
  }

  template <bool kUsual>
  static INLINE uint4 alternating(u32 word, const ScalePair& scales) {
    return finished<kUsual>(Codes::widen(word), scales);
  }
  template <bool kUsual>
  static INLINE uint4 alternating(u32 first, u32 second, const ScalePair& scales) {
    return finished<kUsual>(
        {Codes::widen(first, 0), Codes::widen(first, 2), Codes::widen(second, 0), Codes::widen(second, 2)},
        scales);
  }

  template <bool kUsual = false>
  static INLINE Runs<kRuns> decode(uint4 v, GroupScales scales = {}) {
    if constexpr (kCrossed) {
      const auto run = [&](int i) { return in_order<kUsual>(word_of(v, i), of_word(scales, i)); };
      return {{run(0), run(1), run(2), run(3)}};
    } else {
      const ScalePair both = ScalePair::of(scales, scales);
      Runs<2> runs = {{alternating<kUsual>(v.x, v.y, both), alternating<kUsual>(v.z, v.w, both)}};
      Watch<kUsual> watch;
#pragma unroll
      for (int i = 0; i < 8; ++i) watch.see(word_of(runs.of[i / 4], i % 4));
      runs.of[1].w = watch.mended(runs.of[1].w);
      return runs;
    }
  }

  template <bool kUsual = false>
  static INLINE uint4 quick_run(uint4 v, int index, GroupScales scales) {
    if constexpr (kCrossed) {
      return alternating<kUsual>(word_of(v, index), of_word(scales, index));
    } else {
      return decode<kUsual>(v, scales).of[index];
    }
  }

 private:
  // A word of four-bit codes in the order of K. Its first half gets the first of the scales.
  template <bool kUsual>
  static INLINE uint4 in_order(u32 word, const ScalePair& scales) {
    const u32 swapped = select_bits(0x0000f0f0, word >> 12, select_bits(0x0f0f0000, word << 12, word));
    const uint4 v = alternating<kUsual>(swapped, scales);
    return {v.x, v.z, v.y, v.w};
  }

  static INLINE ScalePair of_word(GroupScales scales, int word) {
    if (kHasTwoGroups && word >= 2) scales.scale = scales.other;
    return ScalePair::of(scales, scales);
  }
};
