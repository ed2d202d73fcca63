// Scalar and vector types, and element formats.
#pragma once

#define INLINE __device__ __forceinline__

using u16 = unsigned short;
using u32 = unsigned int;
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

struct Fp16 {
  static INLINE float to_float(u16 bits) { return bit_cast<_Float16>(bits); }
  static INLINE u16 round(float value) { return bit_cast<u16>(_Float16(value)); }
};

struct Bf16 {
  static INLINE float to_float(u16 bits) { return bit_cast<float>(u32(bits) << 16); }
  static INLINE u16 round(float value) { return bit_cast<u16>(__bf16(value)); }
};

template <class Format>
INLINE float element(Vector vector, int index) {
  return Format::to_float(vector[index / 2] >> index % 2 * 16);
}
