// From floats to the quantised formats, with the bytes of gemmcore/_codec.py.
//
// An encoder is made from the bits of the largest magnitude among the values that share a scale.
#pragma once
#include "epilogue/epilogue.cuh"

constexpr u32 kInfinityBits = 0x7f800000;

// Rounds a magnitude to the nearest of a small float's, ties to even. Adding a large power of two pushes the
// unwanted bits off the end.
template <int kMantissaBits, int kBias>
struct SmallFloat {
  static INLINE float rounded(float magnitude) {
    const u32 exponent = max(__float_as_uint(magnitude) & kInfinityBits, 128u - kBias << 23);
    const float large = __uint_as_float(exponent + (23 - kMantissaBits << 23));
    return __fadd_rn(__fadd_rn(magnitude, large), -large);
  }
  static INLINE u32 code(float magnitude) {
    return __float_as_uint(rounded(magnitude) * __uint_as_float(kBias << 23)) >> 23 - kMantissaBits;
  }
};

struct Destination {
  char* data;
  void* scales;
  u32 rounding_carry;  // for MXFP4
};

// What FP8 and int8 share. The scale is rounded to the input's format, as torchao rounds it.
template <class Format>
struct ByteEncoder {
  float scale;

  INLINE ByteEncoder(u32 largest_bits, ElementFormat input, const Destination&) {
    const float exact = __uint_as_float(largest_bits) / Format::kRange;
    const float narrow = input == ElementFormat::kFp16   ? Fp16::to_float(Fp16::round(exact))
                         : input == ElementFormat::kBf16 ? Bf16::to_float(Bf16::round(exact))
                                                         : exact;
    scale = largest_bits < kInfinityBits ? Format::usable(narrow, exact) : __uint_as_float(0x7fc00000);
  }

  INLINE void store_scale(const Destination& to, i64 region) const {
    static_cast<float*>(to.scales)[region] = scale;
  }

  INLINE void store(const Destination& to, i64 index, const Run<float>& run, int count) const {
    u64 bytes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes |= u64(scale == scale ? Format::code(run.value[i], scale) : 0) << 8 * i;
    if (count >= 8 && index % 8 == 0) {
      *reinterpret_cast<u64*>(to.data + index) = bytes;
    } else {
      for (int i = 0; i < min(count, 8); ++i) to.data[index + i] = bytes >> 8 * i;
    }
  }
};

template <bool kFnuz>
struct ToE4m3 {
  static constexpr float kRange = kFnuz ? 240 : 448;

  static INLINE float usable(float narrow, float exact) {
    return narrow > 0 ? narrow : exact > 0 ? exact : 1;
  }
  static INLINE u32 code(float value, float scale) {
    const u32 magnitude = SmallFloat<3, 7 + kFnuz>::code(fminf(fabsf(value) / scale, kRange));
    return kFnuz && !magnitude ? 0 : magnitude | __float_as_uint(value) >> 31 << 7;
  }
};

struct ToInt8 {
  static constexpr float kRange = 127.5;

  static INLINE float usable(float narrow, float) { return fmaxf(narrow, 0x1p-23f); }
  static INLINE u32 code(float value, float scale) { return Int8::round(value * (1 / scale)); }
};

// With kAsBf16 it stores no codes and no scales, but what `FromMxfp4<Bf16>` would make of them.
template <bool kAsBf16>
struct MxEncoder {
  using E2m1 = SmallFloat<1, 1>;
  u32 scale;

  INLINE MxEncoder(u32 largest_bits, ElementFormat, const Destination& to)
      : scale(largest_bits < kInfinityBits ? max(largest_bits + to.rounding_carry >> 23, 2u) - 2 : 255) {}

  INLINE void store_scale(const Destination& to, i64 region) const {
    if (!kAsBf16) static_cast<char*>(to.scales)[region] = scale;
  }

  INLINE float magnitude(float value) const {
    return fminf(fabsf(value) * __uint_as_float(254 - scale << 23), 6);
  }

  INLINE uint4 as_bf16(const Run<float>& run) const {
    const auto value = [&](int i) {
      return copysignf(E2m1::rounded(magnitude(run.value[i])), run.value[i]) / 4 * E8m0::to_float(scale);
    };
    const auto pair = [&](int i) { return Bf16::round(value(i), value(i + 1)); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  INLINE void store(const Destination& to, i64 index, const Run<float>& run, int /*count*/) const {
    if constexpr (kAsBf16) {
      *reinterpret_cast<uint4*>(to.data + 2 * index) = as_bf16(run);
    } else {
      u32 word = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        word |= (E2m1::code(magnitude(run.value[i])) | __float_as_uint(run.value[i]) >> 31 << 3) << 4 * i;
      *reinterpret_cast<u32*>(to.data + index / 2) = scale == 255 ? 0 : word;
    }
  }
};

// As bits, among which NaN is the largest.
INLINE u32 largest_magnitude(const Run<float>& run, u32 largest = 0) {
  for (const float value : run.value) largest = max(largest, __float_as_uint(value) & 0x7fffffff);
  return largest;
}
