// What a format is to the quantiser: an encoder, which gives the same bytes as the format's own in torch.
//
//   Encoder(largest, input, to)    chooses the scale, from the bits of the largest magnitude among the values
//                                  that share it, and from the type that those are stored in
//   store_scale(to, region)        by one of the threads that share it
//   store(to, index, run, count)   the first `count` of eight values, which start at that index of the matrix
#pragma once
#include "ptx/types.cuh"

constexpr u32 kInfinityBits = 0x7f800000, kNanBits = 0x7fc00000;

// The contiguous tensors that an encoder fills.
struct Destination {
  char* data;
  void* scales;
  u32 rounding_carry;  // for scales that are powers of two: added to the largest magnitude's bits
};

// As bits, among which NaN is the largest.
INLINE u32 largest_magnitude(const Run<float>& run, u32 largest = 0) {
  for (const float value : run.value) largest = max(largest, __float_as_uint(value) & 0x7fffffff);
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

// One byte for each value and an fp32 scale. `Codes` has the largest code's value kLimit, the scale of a
// group of zeros kScaleOfZeros, and `code(value, scale)`.
template <class Codes>
struct ByteEncoder {
  float scale;

  INLINE ByteEncoder(u32 largest_bits, ElementFormat input, const Destination&)
      : scale(largest_bits >= kInfinityBits ? __uint_as_float(kNanBits)
              : largest_bits == 0 ? Codes::kScaleOfZeros
                                  : rounded(__uint_as_float(largest_bits) / Codes::kLimit, input)) {}

  INLINE void store_scale(const Destination& to, i64 region) const {
    static_cast<float*>(to.scales)[region] = scale;
  }

  INLINE void store(const Destination& to, i64 index, const Run<float>& run, int count) const {
    u64 bytes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes |= u64(scale == scale ? Codes::code(run.value[i], scale) : 0) << 8 * i;
    if (count >= 8 && index % 8 == 0) {
      *reinterpret_cast<u64*>(to.data + index) = bytes;
    } else {
      for (int i = 0; i < min(count, 8); ++i) to.data[index + i] = bytes >> 8 * i;
    }
  }

 private:
  // To the input's type, as torchao rounds it; but never to a subnormal, which would keep too few bits.
  static INLINE float rounded(float exact, ElementFormat input) {
    constexpr float kSmallestNormalFp16 = 0x1p-14f, kSmallestNormal = 0x1p-126f;
    exact = fmaxf(exact, kSmallestNormal);
    if (input == ElementFormat::kBf16) return Bf16::to_float(Bf16::round(exact));
    if (input == ElementFormat::kFp16 && exact >= kSmallestNormalFp16)
      return Fp16::to_float(Fp16::round(exact));
    return exact;
  }
};
