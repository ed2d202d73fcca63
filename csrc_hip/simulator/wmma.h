// RDNA's matrix instructions in waves of 32. With g = l / 16, lane l holds row or column l % 16 of A and B,
// and column l % 16 of D. Its element e is at
//
//                   k of A and B                row of D
//   RDNA3           e, in both halves           2 e + g
//   RDNA4, 16 bits  8 (e / 4) + 4 g + e % 4     8 g + e
//   RDNA4, 8 bits   8 g + e                     8 g + e
#pragma once
#include "simulator/rdna3_sum.h"

namespace sim {

template <class Operand, class Format, class Sum>
struct Wmma {
  using Element = typename Format::Element;
  using Sums = Vec<Sum, 8>;
  static constexpr int kElements = sizeof(Operand) / sizeof(Element);
  static constexpr bool kIsRdna3 = kElements == 16;

  struct Elements {
    Element of[kElements];
  } a, b;
  Sums d;

  // a[k] has the rows in the order of D's elements: eight for each half of the wave.
  using Matrix = Sum[16][16];

  static void gather(Matrix& a, Matrix& b) {
    for (int l = 0; l < kWaveSize; ++l) {
      const Wmma& own = slot<Wmma>(l);
      if (kIsRdna3 && __builtin_memcmp(&own, &slot<Wmma>(l % 16), 2 * sizeof(Elements)))
        fault("lanes %d and %d give WMMA different operands", l % 16, l);
      const int g = l / 16, i = l % 16, row = kIsRdna3 ? i % 2 * 8 + i / 2 : i;
      for (int e = 0; e < kElements; ++e) {
        const int k = kIsRdna3 ? e : sizeof(Element) == 2 ? e / 4 * 8 + 4 * g + e % 4 : 8 * g + e;
        a[k][row] = Format::decode(own.a.of[e]), b[k][i] = Format::decode(own.b.of[e]);
      }
    }
  }

  static void add_as_rdna3(const Matrix& a, const Matrix& b) {
    for (int k = 0; k < 16; k += 2) {
      rdna3::Factors rows[4][2];
      for (int i = 0; i < 8; ++i) {
        const Float4 four = *reinterpret_cast<const Float4*>(&a[k + i % 2][i / 2 * 4]);
        rows[i / 2][i % 2] = rdna3::factors<Format>(__builtin_convertvector(four, rdna3::Doubles));
      }
      for (int column = 0; column < 16; ++column) {
        const rdna3::Factors two[] = {rdna3::factors<Format>(b[k][column]),
                                      rdna3::factors<Format>(b[k + 1][column])};
        for (int quad = 0; quad < 4; ++quad) {
          Float4& d = reinterpret_cast<Float4*>(&slot<Wmma>(quad / 2 * 16 + column).d)[quad % 2];
          d = rdna3::add_two(d, rows[quad], two);
        }
      }
    }
  }

  static void execute() {
    alignas(32) Matrix a, b;
    gather(a, b);
    if constexpr (kIsRdna3 && __is_same(Sum, float)) {
      add_as_rdna3(a, b);
    } else {
      for (int l = 0; l < kWaveSize; ++l) {
        for (int k = 0; k < 16; ++k)
          slot<Wmma>(l).d += *reinterpret_cast<Sums*>(&a[k][l / 16 * 8]) * b[k][l % 16];
      }
    }
  }

  __attribute__((always_inline)) static Sums issue(const void* site, Operand a, Operand b, Sums c) {
    return meet(site, Wmma{__builtin_bit_cast(Elements, a), __builtin_bit_cast(Elements, b), c}, execute).d;
  }
};

}  // namespace sim

#define DEFINE_WMMA(name, Operand, Format)                                                     \
  sim::Float8 __builtin_amdgcn_wmma_f32_16x16x16_##name(Operand a, Operand b, sim::Float8 c) { \
    return sim::Wmma<Operand, sim::Format, float>::issue(CALL_SITE, a, b, c);                  \
  }

#define DEFINE_INTEGER_WMMA(name, Operand)                                                               \
  sim::Int8Sums __builtin_amdgcn_wmma_i32_16x16x16_##name(bool a_signed, Operand a, bool b_signed,       \
                                                          Operand b, sim::Int8Sums c, bool clamp) {      \
    if (!a_signed || !b_signed || clamp) sim::fault("WMMA is modelled only for signed bytes that wrap"); \
    return sim::Wmma<Operand, sim::Int8, int>::issue(CALL_SITE, a, b, c);                                \
  }

extern "C" {
SIM_FOR_EACH_WMMA(DEFINE_WMMA)
SIM_FOR_EACH_INTEGER_WMMA(DEFINE_INTEGER_WMMA)
}
