// MXFP4: four-bit floats (E2M1), in groups of 32 that share a power of two (E8M0). A vector is one group.
#pragma once
#include "formats/decoder.cuh"
#include "formats/encoder.cuh"

// The scale 2^(byte - 127). That makes 0 a subnormal, and 255 is NaN.
struct E8m0 {
  static constexpr u32 kNan = 255;

  static INLINE float to_float(u32 byte) {
    return __uint_as_float(byte << 23 | (byte == 0 || byte == kNan ? 1 << 22 : 0));
  }
};

// Decodes a word of eight codes at a time. A code's sign put at a 16-bit float's, and its other three bits
// across the end of the exponent, make the code's value times a power of two.
template <class Format>
struct FromMxfp4 {
  using To = Format;
  static constexpr int kPerVector = 32, kRuns = 4, kGroup = 32, kScaleBytes = 1;

  // fp16 has too little range for the scale. bf16 gets a quarter of the real value, as the largest would
  // overflow: that is the format's headroom, which the epilogue's gain undoes.
  static constexpr bool kAppliesScales = kIsSame<To, Bf16>, kHasShortcut = kAppliesScales, kCrossed = true;

  // Up to this scale byte, a group's largest magnitude being 48, one multiplication does the work of two.
  static constexpr u32 kLargestUsualScale = 130;

  static INLINE u32 load_scales(const Scale& scale, int row, int group) {
    return load_element<1>(scale.address(row, group));
  }
  static INLINE float factor(u32 scales) { return E8m0::to_float(scales); }

  template <int kCount>
  static INLINE bool are_usual(const u32 (&scales)[kCount]) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) largest = max(largest, scales[i]);
    return kHasShortcut && __all_sync(~0u, largest <= kLargestUsualScale);
  }
  static INLINE bool are_usual(u32 first, u32 second) {
    const auto above = [](u32 four) {
      return (four & 0x7f7f7f7f) + 0x01010101 * (255 - kLargestUsualScale) & four;
    };
    return kHasShortcut && __all_sync(~0u, !((above(first) | above(second)) & 0x80808080));
  }

  template <bool kUsual = false>
  static INLINE Runs<4> decode(uint4 v, u32 scales) {
    return {{in_order<kUsual>(v.x, scales), in_order<kUsual>(v.y, scales), in_order<kUsual>(v.z, scales),
             in_order<kUsual>(v.w, scales)}};
  }
  template <bool kUsual = false>
  static INLINE uint4 quick_run(uint4 v, int index, u32 scales) {
    return alternating<kUsual>(word_of(v, index), twice(scales));
  }
  template <bool kUsual = false>
  static INLINE uint4 gathered_run(uint4 words, int index, u32 scales) {
    return in_order<kUsual>(word_of(words, index), scales);
  }

  // The pairs of codes (0, 4), (1, 5), (2, 6) and (3, 7). The first and third get the scale in the low half
  // of `scales`, and the others that in the high half.
  template <bool kUsual>
  static INLINE uint4 alternating(u32 word, u32 scales) {
    if constexpr (kAppliesScales) {
      constexpr u32 kMask = twice(0x81c0);
      constexpr int kExponent = 124;  // the bits make 2^-126 of the value, and a quarter of it is wanted
      const u32 first = select_bits(twice(0x00ff), word, word << 6);
      const u32 second = select_bits(twice(0x01ff), word >> 6, word);
      uint4 v = {first << 6 & kMask, first << 2 & kMask, second << 4 & kMask, second & kMask};
      u32 factors = scales * 0x80 + twice(kExponent << 7);
      if (!kUsual) {
        v = multiply_pairs(To{}, v, power_of_two<To>(kExponent));
        factors = permute_bytes(__float_as_uint(factor(scales & 0xff)), __float_as_uint(factor(scales >> 16)),
                                0x7632);
      }
      const u32 low = both_from<0>(factors), high = both_from<1>(factors);
      return {multiply_pairs(To{}, v.x, low), multiply_pairs(To{}, v.y, high), multiply_pairs(To{}, v.z, low),
              multiply_pairs(To{}, v.w, high)};
    } else {
      const auto pair = [](u32 sign_first) {
        return sign_first & twice(0x8000) | sign_first >> 3 & twice(0x0e00);
      };
      const uint4 tiny = {pair(word << 12), pair(word << 8), pair(word << 4), pair(word)};
      return multiply_pairs(To{}, tiny, power_of_two<To>(To::kBias - 1));
    }
  }

  template <bool kUsual>
  static INLINE uint4 in_order(u32 word, u32 scale) {
    const u32 swapped = select_bits(0x0000f0f0, word >> 12, select_bits(0x0f0f0000, word << 12, word));
    const uint4 v = alternating<kUsual>(swapped, twice(scale));
    return {v.x, v.z, v.y, v.w};
  }
};

// The packing "fragments" of docs/formats.md. A piece is 16 rows by 128 values of K: eight steps of mma or
// wgmma. Each word of codes is one lane's registers for one step, and the piece's scales follow its codes.
template <class Format>
struct Mxfp4Fragments {
  using Decoder = FromMxfp4<Format>;
  static constexpr int kRows = 16, kDepth = 128, kCodeBytes = 1024, kBytes = kCodeBytes + 64;

  // Within a piece: a lane's vector for four of the steps, and the eight bytes of scales for its two rows.
  static INLINE int codes_offset(int lane, int half) { return (half * kWarpSize + lane) * kVectorBytes; }
  static INLINE int scales_offset(int lane) { return kCodeBytes + lane / 4 * 8; }

  // `codes` is the vector of half step / 4.
  template <bool kUsual>
  static INLINE uint4 decode(uint4 codes, uint2 scales, int step) {
    const u32 both_rows = permute_bytes(step < 4 ? scales.x : scales.y, 0, step & 2 ? 0x4342 : 0x4140);
    return Decoder::template alternating<kUsual>(word_of(codes, step % 4), both_rows);
  }

  // For the lane's upper (0) or lower (1) row, where the decoder does not apply the scales.
  static INLINE float factor(uint2 scales, int row, int group) {
    return Decoder::factor(permute_bytes(group < 2 ? scales.x : scales.y, 0, 0x4440 + group % 2 * 2 + row));
  }

  // The packing's second tensor comes in place of the scales. Its first byte is not zero if all of the
  // weight's scales are usual. It is read at each launch, as a graph or a plan outlives a reload. A weight
  // may lack it.
  static INLINE u32 load_usual_flag(const Scale& flags) {
    return flags.data ? load_element<1>(flags.data) : 0;
  }
};

// A group's scale, and the magnitudes of its codes.
struct Mxfp4Group {
  using E2m1 = SmallFloat<1, 1>;
  static constexpr u32 kLargestExponent = 2;
  static constexpr float kLargest = 6, kHeadroom = 4;
  u32 scale;

  INLINE Mxfp4Group(u32 largest_bits, ElementFormat, const Destination& to)
      : scale(largest_bits < kInfinityBits
                  ? max(largest_bits + to.rounding_carry >> 23, kLargestExponent) - kLargestExponent
                  : E8m0::kNan) {}

  INLINE float magnitude(float value) const {
    return fminf(fabsf(value) * __uint_as_float(254 - scale << 23), kLargest);
  }
};

struct ToMxfp4 : Mxfp4Group {
  using Mxfp4Group::Mxfp4Group;

  INLINE void store_scale(const Destination& to, i64 region) const {
    static_cast<char*>(to.scales)[region] = scale;
  }

  INLINE void store(const Destination& to, i64 index, const Run<float>& run, int /*count*/) const {
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      word |= (E2m1::code(magnitude(run.value[i])) | __float_as_uint(run.value[i]) >> 31 << 3) << 4 * i;
    *reinterpret_cast<u32*>(to.data + index / 2) = scale == E8m0::kNan ? 0 : word;
  }
};

// For activations: no codes and no scales, but what `FromMxfp4<Bf16>` would make of them.
struct ToMxfp4AsBf16 : Mxfp4Group {
  using Mxfp4Group::Mxfp4Group;

  INLINE uint4 as_bf16(const Run<float>& run) const {
    const auto value = [&](int i) {
      return copysignf(E2m1::rounded(magnitude(run.value[i])), run.value[i]) / kHeadroom *
             E8m0::to_float(scale);
    };
    const auto pair = [&](int i) { return Bf16::round(value(i), value(i + 1)); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  INLINE void store_scale(const Destination&, i64 /*region*/) const {}

  INLINE void store(const Destination& to, i64 index, const Run<float>& run, int /*count*/) const {
    *reinterpret_cast<uint4*>(to.data + Bf16::kBytes * index) = as_bf16(run);
  }
};
