// Scalar and vector types, and the bit operations on them.
#pragma once

#define INLINE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

template <class Element, int kCount>
using Vec = Element __attribute__((ext_vector_type(kCount)));
using Float2 = Vec<float, 2>;
using Half2 = Vec<_Float16, 2>;
using Float4 = Vec<float, 4>;
using Int4 = Vec<int, 4>;

// 16 bytes: the widest load of one lane.
using Vector = Vec<u32, 4>;
constexpr int kPerVector = sizeof(Vector) / sizeof(u16);  // 16-bit values

// What a matrix instruction takes its operands' bits for. FP8 is in the architecture's own dialect.
namespace operand {
template <int kWidth, class Total = float>
struct Kind {
  static constexpr int kBits = kWidth;
  using Sum = Total;
};
struct F16 : Kind<16> {};
struct Bf16 : Kind<16> {};
struct Fp8 : Kind<8> {};
struct I8 : Kind<8, int> {};
struct Fp4 : Kind<4> {};
}  // namespace operand

// std::conditional_t, as there is no standard library.
template <bool kFirst, class First, class Second>
using Conditional = __type_pack_element<!kFirst, First, Second>;

template <class To, class From>
INLINE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

// Two vectors as one operand.
template <class Element>
INLINE auto joined(const Vector (&two)[2]) {
  using Joined = Vec<Element, 2 * sizeof(Vector) / sizeof(Element)>;
  return bit_cast<Joined>(__builtin_shufflevector(two[0], two[1], 0, 1, 2, 3, 4, 5, 6, 7));
}

constexpr __forceinline__ int min(int x, int y) { return x < y ? x : y; }
constexpr __forceinline__ int max(int x, int y) { return x < y ? y : x; }
constexpr __forceinline__ int ceil_div(int x, int y) { return (x + y - 1) / y; }

// v_perm_b32: each byte of the selector names one of the eight bytes of `low` and `high`.
INLINE u32 permute(u32 low, u32 high, u32 selector) { return __builtin_amdgcn_perm(high, low, selector); }

// Selectors: the lower or the upper 16 bits of each word, side by side; their lower or upper bytes, in turn.
constexpr u32 kLowerHalves = 0x05040100, kUpperHalves = 0x07060302;
constexpr u32 kZipLowerBytes = 0x05010400, kZipUpperBytes = 0x07030602;
// The first or the last two bytes of a word, each as the upper byte of a 16-bit value.
constexpr u32 kRaiseLowerBytes = 0x010c000c, kRaiseUpperBytes = 0x030c020c;
