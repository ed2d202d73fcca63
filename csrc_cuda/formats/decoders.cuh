// From what is stored to what the tensor cores multiply, exactly, and in registers.
//
// A decoder turns a stored vector of kPerVector values into kRuns vectors of the format `To`.
#pragma once
#include "ptx/types.cuh"

template <int kCount>
struct Runs {
  uint4 of[kCount];
};

// Bits of `chosen` where the mask has ones, and of `other` elsewhere.
INLINE u32 select_bits(u32 mask, u32 chosen, u32 other) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(bits) : "r"(chosen), "r"(other), "r"(mask));
  return bits;
}

// Each nibble of the selector names one of the eight bytes; plus 8, that byte's sign eight times over.
INLINE u32 permute_bytes(u32 low, u32 high, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

constexpr INLINE u32 twice(u32 half) { return half * 0x10001; }

// Costs nothing as an operand of a multiplication.
template <int kHalf>
INLINE u32 both_from(u32 pair) {
  asm("{ .reg .b16 h<2>; mov.b32 {h0, h1}, %0; mov.b32 %0, {h%1, h%1}; }" : "+r"(pair) : "n"(kHalf));
  return pair;
}

template <class Format>
constexpr INLINE u32 power_of_two(int exponent) {
  return twice(Format::kBias + exponent << Format::kMantissaBits);
}

INLINE u32 multiply_pairs(Fp16, u32 x, u32 y) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}
INLINE u32 multiply_pairs(Bf16, u32 x, u32 y) {
  if constexpr (__CUDA_ARCH__ >= 900) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(twice(0x8000)));
  }
  return x;
}
template <class Format>
INLINE uint4 multiply_pairs(Format f, uint4 v, u32 y) {
  return {multiply_pairs(f, v.x, y), multiply_pairs(f, v.y, y), multiply_pairs(f, v.z, y),
          multiply_pairs(f, v.w, y)};
}

template <class Format>
struct Stored {
  using To = Format;
  static constexpr int kPerVector = kVectorBytes / Format::kBytes, kRuns = 1;
  static constexpr bool kIsMx = false;
  static INLINE Runs<1> decode(uint4 v) { return {{v}}; }
};

// Without the instruction of sm_89, the bits are moved to where `To` has its own, and a multiplication mends
// the exponent's bias and the subnormals. A NaN makes its whole vector NaN, which changes no sum.
template <class Format, bool kByInstruction = false>
struct FromE4m3 {
  using To = Format;
  static constexpr int kPerVector = 16, kRuns = 2;
  static constexpr bool kIsMx = false;

  static INLINE Runs<2> decode(uint4 v) {
    const auto carries = [](u32 word) { return (word & 0x7f7f7f7f) + 0x01010101; };
    const bool has_nan = (carries(v.x) | carries(v.y) | carries(v.z) | carries(v.w)) & 0x80808080;
    const u32 factor = has_nan ? twice(0x7fff) : power_of_two<To>(To::kBias - 7);
    const auto pair = [&](u32 word, int half) {
      if constexpr (kByInstruction) {
        static_assert(To::kBias == Fp16::kBias, "the instruction gives fp16");
        u32 halves;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(word >> 16 * half)));
        return halves;
      } else {
        constexpr int kShift = To::kMantissaBits - 3;
        const u32 extended = permute_bytes(word, 0, half ? 0xb3a2 : 0x9180);
        return multiply_pairs(To{}, extended << kShift & twice(0x8000 | 0x7f << kShift), factor);
      }
    };
    return {{{pair(v.x, 0), pair(v.x, 1), pair(v.y, 0), pair(v.y, 1)},
             {pair(v.z, 0), pair(v.z, 1), pair(v.w, 0), pair(v.w, 1)}}};
  }
};

// MXFP4, a word of eight codes at a time. A code's sign put at a 16-bit float's, and its other three bits
// across the end of the exponent, make the code's value times a power of two.
//
// `crossed` gives the pairs of codes (0, 4), (1, 5), (2, 6) and (3, 7), which is quicker than `in_order`.
template <class Format>
struct FromMxfp4 {
  using To = Format;
  static constexpr int kPerVector = 32, kRuns = 4;
  static constexpr bool kIsMx = true;

  // fp16 has too little range for the scale, which is left for the sums. bf16 gets a quarter of the real
  // value, as the largest would overflow.
  static constexpr bool kAppliesScale = To::kBias == Bf16::kBias;

  // Up to this scale byte, a block's largest magnitude being 48, one multiplication does the work of two.
  static constexpr u32 kLargestUsualScale = 130;

  // Eight scales in each lane of a warp.
  static INLINE bool are_usual(u32 first, u32 second) {
    const auto above = [](u32 four) {
      return (four & 0x7f7f7f7f) + 0x01010101 * (255 - kLargestUsualScale) & four;
    };
    return kAppliesScale && __all_sync(~0u, !((above(first) | above(second)) & 0x80808080));
  }

  template <bool kUsual = false>
  static INLINE uint4 crossed(u32 word, u32 scale) {
    return alternating<kUsual>(word, twice(scale));
  }

  // The first and third pairs get the scale in the low half of `scales`, and the others that in the high
  // half.
  template <bool kUsual>
  static INLINE uint4 alternating(u32 word, u32 scales) {
    if constexpr (kAppliesScale) {
      constexpr u32 kMask = twice(0x81c0);
      const u32 first = select_bits(twice(0x00ff), word, word << 6);
      const u32 second = select_bits(twice(0x01ff), word >> 6, word);
      uint4 v = {first << 6 & kMask, first << 2 & kMask, second << 4 & kMask, second & kMask};
      u32 factors = scales * 0x80 + twice(124 << 7);
      if (!kUsual) {
        v = multiply_pairs(To{}, v, power_of_two<To>(124));
        factors = permute_bytes(__float_as_uint(E8m0::to_float(scales & 0xff)),
                                __float_as_uint(E8m0::to_float(scales >> 16)), 0x7632);
      }
      const u32 low = both_from<0>(factors), high = both_from<1>(factors);
      return {multiply_pairs(To{}, v.x, low), multiply_pairs(To{}, v.y, high), multiply_pairs(To{}, v.z, low),
              multiply_pairs(To{}, v.w, high)};
    } else {
      const auto pair = [](u32 sign_first) {
        return sign_first & twice(0x8000) | sign_first >> 3 & twice(0x0e00);
      };
      const uint4 tiny = {pair(word << 12), pair(word << 8), pair(word << 4), pair(word)};
      return multiply_pairs(To{}, tiny, power_of_two<To>(14));
    }
  }

  template <bool kUsual = false>
  static INLINE uint4 in_order(u32 word, u32 scale) {
    const u32 swapped = select_bits(0x0000f0f0, word >> 12, select_bits(0x0f0f0000, word << 12, word));
    const uint4 v = crossed<kUsual>(swapped, scale);
    return {v.x, v.z, v.y, v.w};
  }

  static INLINE Runs<4> decode(uint4 v, u32 scale) {
    return {{in_order(v.x, scale), in_order(v.y, scale), in_order(v.z, scale), in_order(v.w, scale)}};
  }
};

// Activations to meet `FromMxfp4<Bf16>::crossed`. Each value in fp16 is the sum of two in bf16.
template <class Format>
struct Crossed {
  using To = Bf16;
  static constexpr int kPerVector = 8, kRuns = Format::kBias == Bf16::kBias ? 1 : 2;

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
    const float low = Fp16::to_float(pair), high = Fp16::to_float(pair >> 16);
    const u32 leading = Bf16::round(low, high);
    const auto rest = [](float value, u16 part) {
      return fabsf(value) <= 65504 ? value - Bf16::to_float(part) : 0;
    };
    return {leading, Bf16::round(rest(low, leading), rest(high, leading >> 16))};
  }
};
