// gfx950's scaled MFMA, and its FP4 conversions. With g = l / 16, lane l holds the scale of block g of row or
// column l % 16, and as its element e
//
//   FP4, low nibble first:   k = 32 g + e
//   FP8:                     k = 64 (e / 16) + 16 g + e % 16
#pragma once
#include "simulator/matrix.h"

namespace sim {

constexpr float kFp4Values[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.f, -0.5, -1, -1.5, -2, -3, -4, -6};

inline double e8m0(u32 byte) {
  return byte == 255 ? __builtin_nan("") : __builtin_bit_cast(double, u64(byte + 1023 - 127) << 52);
}

constexpr int kE4m3Selector = 0, kFp4Selector = 4;

template <bool kIsFp4>
struct ScaledMfma {
  Vec<u32, 8> a, b;
  Float4 d;
  u8 a_scale, b_scale;

  static float decode(const Vec<u32, 8>& codes, int e) {
    return kIsFp4 ? kFp4Values[codes[e / 8] >> e % 8 * 4 & 15] : Fp8::decode(codes[e / 4] >> e % 4 * 8);
  }

  static void execute() {
    alignas(16) float a[32][kWaveSize], b[32][kWaveSize];  // [k % 32][16 (k / 32) + row]
    for (int l = 0; l < kWaveSize; ++l) {
      const ScaledMfma& own = slot<ScaledMfma>(l);
      for (int e = 0; e < 32; ++e) {
        const int k = kIsFp4 ? l / 16 * 32 + e : e / 16 * 64 + l / 16 * 16 + e % 16,
                  place = k / 32 * 16 + l % 16;
        a[k % 32][place] = decode(own.a, e), b[k % 32][place] = decode(own.b, e);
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
  using Codes = sim::Vec<sim::u32, 8>;
  if (a_format != b_format || (a_format != sim::kFp4Selector && a_format != sim::kE4m3Selector))
    sim::fault("the scaled MFMA is modelled only for two FP4 operands, or two E4M3");
  const sim::u8 a_scale = a_scales >> 8 * a_byte, b_scale = b_scales >> 8 * b_byte;
  const void* site = CALL_SITE;
  const auto issue = [&]<bool kIsFp4>() {
    using Instruction = sim::ScaledMfma<kIsFp4>;
    return sim::meet(site, Instruction{Codes(a), Codes(b), c, a_scale, b_scale}, Instruction::execute).d;
  };
  return a_format == sim::kFp4Selector ? issue.operator()<true>() : issue.operator()<false>();
}

// The conversions take only the scale's exponent.
sim::Vec<float, 2> __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(unsigned codes, float scale, int byte) {
  const double factor = sim::e8m0(__builtin_bit_cast(sim::u32, scale) >> 23 & 0xff);
  const sim::u8 pair = codes >> 8 * byte;
  return {float(sim::kFp4Values[pair & 15] * factor), float(sim::kFp4Values[pair >> 4] * factor)};
}

sim::Vec<__bf16, 2> __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(unsigned codes, float scale, int byte) {
  const sim::Vec<float, 2> pair = __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(codes, scale, byte);
  return __builtin_bit_cast(sim::Vec<__bf16, 2>, __builtin_bit_cast(sim::Vec<sim::u16, 4>, pair).odd);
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
