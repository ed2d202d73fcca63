// gfx950's FP4 instructions. In the scaled product, lane l holds k = 32 (l / 16) + e of row or column l % 16,
// low nibble first, and that block's scale.
#pragma once
#include "simulator/matrix.h"

namespace sim {

constexpr float kFp4Values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.f, -0.5, -1, -1.5, -2, -3, -4, -6};

inline double e8m0(u32 byte) {
  return byte == 255 ? __builtin_nan("") : __builtin_bit_cast(double, u64(byte + 1023 - 127) << 52);
}

struct ScaledMfma {
  Vec<u32, 4> a, b;
  Float4 d;
  u8 a_scale, b_scale;

  static void execute() {
    alignas(16) float a[32][kWaveSize], b[32][kWaveSize];
    for (int l = 0; l < kWaveSize; ++l) {
      const ScaledMfma& own = slot<ScaledMfma>(l);
      for (int e = 0; e < 32; ++e) {
        a[e][l] = kFp4Values[own.a[e / 8] >> e % 8 * 4 & 15],
        b[e][l] = kFp4Values[own.b[e / 8] >> e % 8 * 4 & 15];
      }
    }
    for (int l = 0; l < kWaveSize; ++l) {
      Float4& d = slot<ScaledMfma>(l).d;
      for (int g = 0; g < 4; ++g) {
        const int a_lanes = 16 * g + l / 16 * 4, b_lane = 16 * g + l % 16;
        Float4 block = {};
        for (int e = 0; e < 32; ++e) block += *reinterpret_cast<Float4*>(&a[e][a_lanes]) * b[e][b_lane];
        for (int e = 0; e < 4; ++e) {
          d[e] +=
              block[e] * e8m0(slot<ScaledMfma>(a_lanes + e).a_scale) * e8m0(slot<ScaledMfma>(b_lane).b_scale);
        }
      }
    }
  }
};

// The nearest, or of two the even one.
inline u32 fp4_code(double value) {
  if (value != value) fault("converting NaN to FP4 is not modelled");
  u32 code = 0;
  for (; code < 7; ++code) {
    const double middle = (kFp4Values[code] + kFp4Values[code + 1]) / 2;
    if (__builtin_fabs(value) < middle || (__builtin_fabs(value) == middle && code % 2 == 0)) break;
  }
  return code | !!__builtin_signbit(value) << 3;
}

}  // namespace sim

extern "C" {
sim::Float4 __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(sim::Vec<int, 8> a, sim::Vec<int, 8> b,
                                                             sim::Float4 c, int a_format, int b_format,
                                                             int a_byte, int a_scales, int b_byte,
                                                             int b_scales) {
  using Codes = sim::Vec<sim::u32, 4>;
  if (a_format != 4 || b_format != 4) sim::fault("the scaled MFMA is modelled only for FP4");
  const sim::ScaledMfma own = {Codes(a.lo), Codes(b.lo), c, sim::u8(a_scales >> 8 * a_byte),
                               sim::u8(b_scales >> 8 * b_byte)};
  return sim::meet(CALL_SITE, own, sim::ScaledMfma::execute).d;
}

unsigned __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(unsigned old, sim::Vec<__bf16, 2> pair, float scale,
                                                   int byte) {
  const double divisor = sim::e8m0(__builtin_bit_cast(sim::u32, scale) >> 23 & 0xff);
  const sim::u32 bits = __builtin_bit_cast(sim::u32, pair);
  const sim::u32 codes = sim::fp4_code(sim::Bf16::decode(bits) / divisor) |
                         sim::fp4_code(sim::Bf16::decode(bits >> 16) / divisor) << 4;
  return (old & ~(0xffu << 8 * byte)) | codes << 8 * byte;
}
}
