// Scalar and vector types, and element formats.
#pragma once

#define INLINE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

template <class Element, int kCount>
using Vec = Element __attribute__((ext_vector_type(kCount)));

// Eight 16-bit values: the widest load of one lane.
using Vector = Vec<u32, 4>;
constexpr int kPerVector = 8;

template <class To, class From>
INLINE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

constexpr INLINE int min(int x, int y) { return x < y ? x : y; }
constexpr INLINE int max(int x, int y) { return x < y ? y : x; }

// Each byte of the selector names one of the eight.
INLINE u32 permute(u32 low, u32 high, u32 selector) { return __builtin_amdgcn_perm(high, low, selector); }

template <class Element, class Total = float>
struct Stored {
  using Bits = Element;
  using Sum = Total;
  static constexpr int kBytes = sizeof(Bits);
};

struct Fp16 : Stored<u16> {
  static INLINE float to_float(u16 bits) { return bit_cast<_Float16>(bits); }
  static INLINE u16 round(float value) { return bit_cast<u16>(_Float16(value)); }
};

struct Bf16 : Stored<u16> {
  static INLINE float to_float(u16 bits) { return bit_cast<float>(u32(bits) << 16); }
  static INLINE u16 round(float value) { return bit_cast<u16>(__bf16(value)); }
};

template <class Format>
INLINE float element(Vector vector, int index) {
  return Format::to_float(vector[index / 2] >> index % 2 * 16);
}

// The kernels for few tokens count FP8 in pairs, and so move it as they do the 16-bit formats.
struct E4m3 : Stored<u8> {};
struct E4m3fnuz : Stored<u8> {};
struct Int8 : Stored<u8, int> {};
struct Mxfp4 : Stored<u8> {};

// The nearest magnitude of a small float, ties to even. Adding a large power of two pushes the unwanted bits
// off the end.
template <int kMantissaBits, int kBias>
INLINE u32 small_float_code(float magnitude) {
#pragma clang fp contract(off)
  const u32 exponent = max(bit_cast<u32>(magnitude) & 0x7f800000, (128 - kBias) << 23);
  const float large = bit_cast<float>(exponent + ((23 - kMantissaBits) << 23));
  return bit_cast<u32>((magnitude + large - large) * bit_cast<float>(kBias << 23)) >> (23 - kMantissaBits);
}
