// RDNA3's matrix instructions in waves of 32, in the layout that AMD documents. Lane l holds, as element e:
//
//   A[l % 16][e]   B[e][l % 16]   D[2 e + l / 16][l % 16]
#pragma once
#include "simulator/matrix.h"

namespace sim {

template <class Format, class Sum>
struct Wmma {
  struct Elements {
    typename Format::Element of[16];
  } a, b;
  Vec<Sum, 8> d;

  static void execute() {
    Sum a[16][16], b[16][16];
    for (int l = 0; l < 16; ++l) {
      if (__builtin_memcmp(&slot<Wmma>(l), &slot<Wmma>(l + 16), 2 * sizeof(Elements)))
        fault("lanes %d and %d give WMMA different operands", l, l + 16);
      for (int e = 0; e < 16; ++e) {
        a[e][l % 2 * 8 + l / 2] = Format::decode(slot<Wmma>(l).a.of[e]),
                             b[e][l] = Format::decode(slot<Wmma>(l).b.of[e]);
      }
    }
    for (int l = 0; l < 32; ++l) {
      for (int k = 0; k < 16; ++k) {
        for (int e = 0; e < 8; ++e) slot<Wmma>(l).d[e] += a[k][l / 16 * 8 + e] * b[k][l % 16];
      }
    }
  }

  template <class Operand>
  __attribute__((always_inline)) static Vec<Sum, 8> issue(const void* site, Operand a, Operand b,
                                                          Vec<Sum, 8> c) {
    return meet(site, Wmma{__builtin_bit_cast(Elements, a), __builtin_bit_cast(Elements, b), c}, execute).d;
  }
};

}  // namespace sim

extern "C" {
sim::Float8 __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(sim::Vec<_Float16, 16> a, sim::Vec<_Float16, 16> b,
                                                       sim::Float8 c) {
  return sim::Wmma<sim::Fp16, float>::issue(CALL_SITE, a, b, c);
}
sim::Float8 __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(sim::Vec<short, 16> a, sim::Vec<short, 16> b,
                                                        sim::Float8 c) {
  return sim::Wmma<sim::Bf16, float>::issue(CALL_SITE, a, b, c);
}
sim::Vec<int, 8> __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(bool a_signed, sim::Vec<int, 4> a, bool b_signed,
                                                            sim::Vec<int, 4> b, sim::Vec<int, 8> c,
                                                            bool clamp) {
  if (!a_signed || !b_signed || clamp) sim::fault("WMMA is modelled only for signed bytes that wrap");
  return sim::Wmma<sim::Int8, int>::issue(CALL_SITE, a, b, c);
}
}
