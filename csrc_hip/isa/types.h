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
using Float4 = Vec<float, 4>;
using Int4 = Vec<int, 4>;

// 16 bytes: the widest load of one lane. Addresses within a row count 16-bit words, whatever the format.
using Vector = Vec<u32, 4>;
constexpr int kPerVector = sizeof(Vector) / sizeof(u16);

// What a matrix instruction takes its operands' bits for. FP8 is in the architecture's own dialect.
namespace operand {
struct F16 {};
struct Bf16 {};
struct Fp8 {};
struct I8 {};
}  // namespace operand

// std::conditional_t, as there is no standard library.
template <bool kFirst, class First, class Second>
using Conditional = __type_pack_element<!kFirst, First, Second>;

template <class To, class From>
INLINE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}

constexpr INLINE int min(int x, int y) { return x < y ? x : y; }
constexpr INLINE int max(int x, int y) { return x < y ? y : x; }

// v_perm_b32: each byte of the selector names one of the eight bytes of `low` and `high`.
INLINE u32 permute(u32 low, u32 high, u32 selector) { return __builtin_amdgcn_perm(high, low, selector); }

// Selectors: the lower or the upper 16 bits of each word, side by side; their lower or upper bytes, in turn.
constexpr u32 kLowerHalves = 0x05040100, kUpperHalves = 0x07060302;
constexpr u32 kZipLowerBytes = 0x05010400, kZipUpperBytes = 0x07030602;
