// What a format is to the quantiser: an encoder, which gives the same bytes as the format's own in torch.
//
//   Encoder(extremes, input, to)   chooses the scale, from the extremes of the values that share it, and from
//                                  the type that those are stored in
//   store_scale(to, region)        by one of the threads that share it
//   store(to, index, run, count)   the first `count` of eight values, which start at that index of the
//   matrix.
//                                  Neighbouring runs are stored by neighbouring lanes, together.
#pragma once
#include "ptx/memory.cuh"

constexpr u32 kInfinityBits = 0x7f800000, kNanBits = 0x7fc00000, kSignBit = 0x80000000;
constexpr float kSmallestNormal = 0x1p-126f;

// The contiguous tensors that an encoder fills, and its options.
struct Destination {
  char* data;
  void* scales;
  void* others;               // the zero points, or the global scales; null for none
  const float* static_scale;  // stands in for the one that the extremes would give; null for none
  u32 rounding_carry;         // for scales that are powers of two: added to the largest magnitude's bits
};

// The largest magnitudes on either side of zero. They are bits, among which NaN is the largest.
struct Extremes {
  u32 positive = 0, negative = 0;

  INLINE u32 magnitude() const { return max(positive, negative); }

  INLINE void add(Extremes other) {
    positive = max(positive, other.positive), negative = max(negative, other.negative);
  }

  INLINE void add(const Run<float>& run) {
    for (const float value : run.value) {
      const int bits = __float_as_int(value);
      add(Extremes{u32(max(bits, 0)), u32(max(int(bits ^ kSignBit), 0))});
    }
  }
};

// As bits, among which NaN is the largest.
INLINE u32 largest_magnitude(const Run<float>& run) {
  u32 largest = 0;
  for (const float value : run.value) largest = max(largest, __float_as_uint(value) & ~kSignBit);
  return largest;
}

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

// IEEE quotients by one divisor, each in three instructions: a product with the reciprocal, mended by its
// remainder (Markstein). Those beyond `limit` may come out as anything else beyond it.
INLINE Run<float> divided(Run<float> run, float divisor, float limit) {
  constexpr float kSmallest = 0x1p-64f, kLargest = 0x1p64f;  // between which no step leaves fp32's range
  if (!(divisor > kSmallest && divisor < kLargest)) {
    for (float& value : run.value) value /= divisor;
    return run;
  }
  const float reciprocal = 1 / divisor, largest = 2 * limit * divisor;
  for (float& value : run.value) {
    value = fminf(fmaxf(value, -largest), largest);
    const float first = __fmul_rn(value, reciprocal);
    value = fmaf(-fmaf(first, divisor, -value), reciprocal, first);  // which keeps the sign of a zero
  }
  return run;
}

// Stores eight codes of that many bits, or the first `count`.
template <int kBits>
INLINE void store_codes(char* data, i64 index, u64 codes, int count) {
  char* const to = data + index * kBits / 8;
  if (count >= 8 && index % 8 == 0) {
    *reinterpret_cast<Either<kBits == 8, u64, u32>*>(to) = codes;
  } else {
    for (int i = 0; i < min(count, 8) * kBits / 8; ++i) to[i] = codes >> 8 * i;
  }
}

// The fp32 scale that takes the largest magnitude to `limit`. It is rounded to the input's type, as torchao
// rounds it; but never to a subnormal, which would keep too few bits.
INLINE float scale_for(u32 largest_bits, float limit, float of_zeros, ElementFormat input,
                       const Destination& to) {
  constexpr float kSmallestNormalFp16 = 0x1p-14f;
  if (largest_bits >= kInfinityBits) return __uint_as_float(kNanBits);
  if (to.static_scale) return __uint_as_float(load_element<4>(to.static_scale));
  if (largest_bits == 0) return of_zeros;
  const float exact = fmaxf(__uint_as_float(largest_bits) / limit, kSmallestNormal);
  if (input == ElementFormat::kBf16) return Bf16::to_float(Bf16::round(exact));
  if (input == ElementFormat::kFp16 && exact >= kSmallestNormalFp16)
    return Fp16::to_float(Fp16::round(exact));
  return exact;
}

// One byte for each value and an fp32 scale. `Codes` has the largest code's value kLimit, the scale of a
// group of zeros kScaleOfZeros, and `codes(run, scale)`.
template <class Codes>
struct ByteEncoder {
  float scale;

  INLINE ByteEncoder(Extremes extremes, ElementFormat input, const Destination& to)
      : scale(scale_for(extremes.magnitude(), Codes::kLimit, Codes::kScaleOfZeros, input, to)) {}

  INLINE void store_scale(const Destination& to, i64 region) const {
    static_cast<float*>(to.scales)[region] = scale;
  }

  INLINE u64 stored(const Run<float>& run) const { return scale == scale ? Codes::codes(run, scale) : 0; }

  INLINE void store(const Destination& to, i64 index, const Run<float>& run, int count) const {
    store_codes<8>(to.data, index, stored(run), count);
  }
};

// For activations: no codes, but the bf16 values that the format's decoder would make of them.
template <class Encoder>
struct AsBf16 : Encoder {
  using Encoder::Encoder;

  INLINE void store_scale(const Destination& to, i64 region) const { Encoder::store_factor(to, region); }

  INLINE uint4 stored(const Run<float>& run) const {
    const Run<float> values = Encoder::decoded(run);
    const auto pair = [&](int i) { return Bf16::round(values.value[i], values.value[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  INLINE void store(const Destination& to, i64 index, const Run<float>& run, int /*count*/) const {
    *reinterpret_cast<uint4*>(to.data + Bf16::kBytes * index) = stored(run);
  }
};
