// The matrix and dot instructions. With E elements to a lane's operand, lane l holds, as element e:
//
//   16 x 16, with g = l / 16:    A[l % 16][E g + e]   B[E g + e][l % 16]   D[4 g + e][l % 16]
//   32 x 32, with g = l / 32:    A[l % 32][E g + e]   B[E g + e][l % 32]   D[8 (e / 4) + 4 g + e % 4][l % 32]
//   4 x 4, in block l / 4:       A[l % 4][e]          B[e][l % 4]          D[e][l % 4]
#pragma once
#include "simulator/machine.h"

namespace sim {

constexpr bool kMfmaFlushes = arch::kMfmaFlushes;  // subnormals, in and out, unless the operands are fp32

inline float flushed(float value, float smallest_normal) {
  return __builtin_fabsf(value) < smallest_normal ? __builtin_copysignf(0, value) : value;
}

struct Fp32 {
  using Element = float;
  static constexpr float kSmallestNormal = 0x1p-126f;
  static float decode(float value) { return value; }
};

struct Fp16 {
  using Element = _Float16;
  static constexpr float kSmallestNormal = 0x1p-14f;
  static float decode(_Float16 value) { return value; }
};

struct Bf16 {
  using Element = u16;
  static constexpr float kSmallestNormal = 0x1p-126f;
  static float decode(u16 bits) { return __builtin_bit_cast(float, u32(bits) << 16); }
};

// E4M3: OCP's, or the MI300's fnuz, whose bias is one more and whose only NaN is the negative zero.
struct Fp8 {
  using Element = u8;
  static constexpr float kSmallestNormal = 0;
  static float decode(u8 bits) {
    const float fnuz = __builtin_bit_cast(_Float16, u16((bits & 0x80) << 8 | (bits & 0x7f) << 7)) * 0x1p7f;
    if (arch::kFp8 == arch::Fp8::kOcp) return (bits & 0x7f) == 0x7f ? __builtin_nanf("") : 2 * fnuz;
    return bits == 0x80 ? __builtin_nanf("") : fnuz;
  }
};

struct Int8 {
  using Element = signed char;
  static constexpr float kSmallestNormal = 0;
  static int decode(signed char value) { return value; }
};

template <int kSize, class Operand, class Format, class Sum = float>
struct Mfma {
  static constexpr int kQuads = kSize == 32 ? 4 : 1;  // of a lane's sums
  using Sums = Vec<Sum, 4 * kQuads>;
  using Element = typename Format::Element;
  static constexpr int kElements = sizeof(Operand) / sizeof(Element);
  static constexpr bool kFlushes = kMfmaFlushes && sizeof(Element) == 2;

  struct Elements {
    Element of[kElements];
  };
  Elements a, b;
  Sums d;

  static Sum decode(Element element) {
    return kFlushes ? flushed(Format::decode(element), Format::kSmallestNormal) : Format::decode(element);
  }

  static void execute() {
    // a[k][l] is element k of lane l, so four neighbours are the rows of A that one lane's D needs.
    alignas(16) Sum a[kElements][kWaveSize], b[kElements][kWaveSize];
    for (int l = 0; l < kWaveSize; ++l) {
      for (int e = 0; e < kElements; ++e) {
        a[e][l] = decode(slot<Mfma>(l).a.of[e]), b[e][l] = decode(slot<Mfma>(l).b.of[e]);
      }
    }
    for (int i = 0; i < kWaveSize * kQuads; ++i) {
      const int l = i / kQuads, quad = i % kQuads;
      auto& own = reinterpret_cast<Vec<Sum, 4>*>(&slot<Mfma>(l).d)[quad];
      Vec<Sum, 4> d = own;
      for (int g = 0; g < (kSize == 4 ? 1 : kWaveSize / kSize); ++g) {
        const int a_lanes = kSize * g + 8 * quad + l / kSize * 4,
                  b_lane = kSize == 4 ? l : kSize * g + l % kSize;
        for (int e = 0; e < kElements; ++e)
          d += *reinterpret_cast<Vec<Sum, 4>*>(&a[e][a_lanes]) * b[e][b_lane];
      }
      for (int e = 0; kFlushes && e < 4; ++e) d[e] = flushed(d[e], Fp32::kSmallestNormal);
      own = d;
    }
  }

  __attribute__((always_inline)) static Sums issue(const void* site, Operand a, Operand b, Sums c,
                                                   int modifiers) {
    if (modifiers) fault("MFMA's cbsz, abid and blgp are not modelled");
    return meet(site, Mfma{__builtin_bit_cast(Elements, a), __builtin_bit_cast(Elements, b), c}, execute).d;
  }
};

}  // namespace sim

#define DEFINE_MFMA(name, size, Operand, Format)                                                           \
  SIM_SUMS(size)                                                                                           \
  __builtin_amdgcn_mfma_f32_##name(Operand a, Operand b, SIM_SUMS(size) c, int cbsz, int abid, int blgp) { \
    return sim::Mfma<size, Operand, sim::Format>::issue(CALL_SITE, a, b, c, cbsz | abid | blgp);           \
  }

extern "C" {
SIM_FOR_EACH_MFMA(DEFINE_MFMA)

#define DEFINE_INTEGER_MFMA(name, Operand)                                                              \
  sim::Vec<int, 4> __builtin_amdgcn_mfma_i32_##name(Operand a, Operand b, sim::Vec<int, 4> c, int cbsz, \
                                                    int abid, int blgp) {                               \
    return sim::Mfma<16, Operand, sim::Int8, int>::issue(CALL_SITE, a, b, c, cbsz | abid | blgp);       \
  }
SIM_FOR_EACH_INTEGER_MFMA(DEFINE_INTEGER_MFMA)

sim::Vec<float, 2> __builtin_amdgcn_cvt_pk_f32_fp8(int codes, bool upper) {
  return {sim::Fp8::decode(codes >> 16 * upper), sim::Fp8::decode(codes >> (16 * upper + 8))};
}

sim::Vec<_Float16, 2> __builtin_amdgcn_cvt_pkrtz(float first, float second) {
  constexpr int kTowardsZero = 3;
  return __builtin_bit_cast(sim::Vec<_Float16, 8>,
                            __builtin_ia32_vcvtps2ph(sim::Float4{first, second}, kTowardsZero))
      .xy;
}

// Both flush subnormals.
float __builtin_amdgcn_exp2f(float x) { return sim::flushed(__builtin_exp2f(x), sim::Fp32::kSmallestNormal); }
float __builtin_amdgcn_rcpf(float x) {
  return sim::flushed(1 / sim::flushed(x, sim::Fp32::kSmallestNormal), sim::Fp32::kSmallestNormal);
}

float __builtin_amdgcn_fdot2(sim::Vec<_Float16, 2> a, sim::Vec<_Float16, 2> b, float sum, bool clamp) {
  if (clamp) sim::fault("v_dot2's clamp is not modelled");
  if (!arch::kDot2Flushes) return sum + float(a.x) * float(b.x) + float(a.y) * float(b.y);
  for (int e = 0; e < 2; ++e) {
    sum += sim::flushed(a[e], sim::Fp16::kSmallestNormal) * sim::flushed(b[e], sim::Fp16::kSmallestNormal);
  }
  return sim::flushed(sum, sim::Fp32::kSmallestNormal);
}

// The host has no instruction for this conversion, and no compiler library is linked.
__bf16 __truncsfbf2(float value) {
  const sim::u32 bits = __builtin_bit_cast(sim::u32, value);
  const sim::u32 rounded = value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_bit_cast(__bf16, sim::u16(rounded >> 16));
}
}
