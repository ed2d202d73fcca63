// Quantises activations, to the bytes of `gemmcore.quantize`. A workgroup takes a row, and a lane eight
// values at a time. Where a row or the tensor has one scale, a first pass finds the largest magnitude.
//
// The policy To has
//   encode(value, factor, scale)          a code
//   factor_for<From>(largest)             the fp32 scale, if kHasFactor
//   stored_factor(factor)                 what is written for it
//   scale_for(largest, factor, rounding)  the byte for each kBlock values, if it has those
//
// Config: From, a 16-bit format; To; kHasFactor; kThreads.
#include "formats/float16.h"
#include "isa/memory.h"
#include "isa/wave.h"

using From = Config::From;
constexpr int kThreads = Config::kThreads, kStep = kThreads * kPerVector;
constexpr int kGroup = 128;  // values of k under one fp32 scale, by groups

// What shares an fp32 scale. A large tensor takes two launches: kMaxima, and then kTensorOfMaxima.
enum class Kind : int { kRow, kGroup, kStatic, kTensor, kMaxima, kTensorOfMaxima };

struct Arguments {
  const u16* a;
  i64 a_stride;
  u8 *codes, *scales;  // contiguous, as the factors are
  float* factors;
  const float* given;  // the static scale
  int* maxima;         // for each row, the bits of its largest magnitude
  int m, k;
  Kind kind;
  u32 rounding;
};

// In every thread: the bits of the largest magnitude that the kind asks for.
INLINE int largest_for(const Arguments& args, i64 row) {
  __shared__ int of_waves[kThreads / kWaveSize];
  int largest = 0;
  if (args.kind == Kind::kTensorOfMaxima) {
    for (int i = threadIdx.x; i < args.m; i += kThreads) largest = max(largest, args.maxima[i]);
  } else {
    const bool all = args.kind == Kind::kTensor;
    for (i64 i = all ? 0 : row; i < (all ? args.m : row + 1); ++i) {
#pragma unroll 4
      for (int at = threadIdx.x * kPerVector; at < args.k; at += kStep)
        largest = max(largest, largest_bits(load(args.a + i * args.a_stride + at, true)));
    }
  }
  largest = wave_max(largest);
  if (lane_index() == 0) of_waves[threadIdx.x / kWaveSize] = largest;
  __syncthreads();
  for (const int each : of_waves) largest = max(largest, each);
  return largest;
}

template <class To>
INLINE void encode_row(const Arguments& args, i64 row, float factor) {
  for (int start = wave_index() * kWaveSize * kPerVector; start < args.k; start += kStep) {
    const int at = start + lane_index() * kPerVector;
    const Vector values = load(args.a + row * args.a_stride + at, at < args.k);
    u32 scale = 0;
    if constexpr (To::kBlock) {
      const float largest = From::to_float(wave_max<To::kBlock / kPerVector>(largest_bits(values)));
      scale = To::scale_for(largest, factor, args.rounding);
      if (at < args.k && at % To::kBlock == 0) args.scales[(row * args.k + at) / To::kBlock] = scale;
    } else if (args.kind == Kind::kGroup) {
      factor =
          To::template factor_for<From>(From::to_float(wave_max<kGroup / kPerVector>(largest_bits(values))));
      if (at < args.k && at % kGroup == 0)
        args.factors[row * ceil_div(args.k, kGroup) + at / kGroup] = To::stored_factor(factor);
    }
    Codes<To, operand::Bf16> codes = {};
#pragma unroll
    for (int i = 0; i < kPerVector; ++i)
      codes[i * To::kBits / 32] |= To::encode(element<From>(values, i), factor, scale) << i * To::kBits % 32;
    if (at < args.k) reinterpret_cast<decltype(codes)*>(args.codes)[(row * args.k + at) / kPerVector] = codes;
  }
}

template <class To>
INLINE void quantize_row(const Arguments& args, i64 row) {
  float factor = 1;
  if constexpr (Config::kHasFactor) {
    if (args.kind != Kind::kGroup) {
      const int largest = largest_for(args, row);
      if (args.kind == Kind::kMaxima) {
        if (threadIdx.x == 0) args.maxima[row] = largest;
        return;
      }
      factor = To::template factor_for<From>(From::to_float(largest));
      if (args.kind == Kind::kStatic && !__builtin_isnan(factor)) factor = *args.given;
      const bool is_own = args.kind == Kind::kRow || args.kind == Kind::kStatic;
      if (threadIdx.x == 0 && (is_own || row == 0)) args.factors[row] = To::stored_factor(factor);
    }
  }
  encode_row<To>(args, row, factor);
}

extern "C" __global__ __launch_bounds__(kThreads) void quantize(Arguments args) {
  quantize_row<Config::To>(args, blockIdx.x);
}
