// The formats that tensor cores multiply as they are stored: fp16, bf16 and int8.
#pragma once
#include "formats/decoder.cuh"

template <class Format>
struct Stored : Ungrouped {
  using To = Format;
  static constexpr int kPerVector = kVectorBytes / Format::kBytes, kRuns = 1;
  static constexpr bool kCrossed = false;

  static INLINE GroupScales load_scales(const Scale&, int /*row*/, int /*group*/) { return {}; }

  static INLINE Runs<1> decode(uint4 v, GroupScales = {}) { return {{v}}; }
  template <bool kUsual>
  static INLINE uint4 quick_run(uint4 v, int /*index*/, GroupScales) {
    return v;
  }
};

// 16-bit activations in the order of a decoder with kCrossed. Where that gives bf16 and they are fp16, each
// value becomes the sum of two, in two runs.
template <class Format, class Multiplied>
struct Crossed : Ungrouped {
  using To = Multiplied;
  static constexpr int kPerVector = 8, kRuns = kIsSame<Format, To> ? 1 : 2;
  static_assert(kRuns == 1 || kIsSame<To, Bf16>, "fp16 cannot hold bf16's range");

  static INLINE Runs<kRuns> decode(uint4 v) {
    v = {permute_bytes(v.x, v.z, 0x5410), permute_bytes(v.x, v.z, 0x7632), permute_bytes(v.y, v.w, 0x5410),
         permute_bytes(v.y, v.w, 0x7632)};
    if constexpr (kRuns == 1) {
      return {{v}};
    } else {
      const uint2 x = split(v.x), y = split(v.y), z = split(v.z), w = split(v.w);
      return {{{x.x, y.x, z.x, w.x}, {x.y, y.y, z.y, w.y}}};
    }
  }

 private:
  static INLINE uint2 split(u32 pair) {
    constexpr float kLargestFp16 = 65504;  // an infinity has no remainder
    const float low = Fp16::to_float(pair), high = Fp16::to_float(pair >> 16);
    const u32 leading = Bf16::round(low, high);
    const auto rest = [](float value, u16 part) {
      return fabsf(value) <= kLargestFp16 ? value - Bf16::to_float(part) : 0;
    };
    return {leading, Bf16::round(rest(low, leading), rest(high, leading >> 16))};
  }
};
