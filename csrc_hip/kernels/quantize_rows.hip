// Quantises each row of a with a scale of its own (per token), to the bytes of `gemmcore.quantize`. A wave
// takes a row, and reads it twice: for the largest magnitude, and to encode.
//
// Config: From, a 16-bit format; To, an 8-bit one with `scale_for` and `encode`.
#include "formats/float16.h"
#include "isa/memory.h"
#include "isa/wave.h"

using From = Config::From;
using To = Config::To;
using Codes = Vec<u32, 2>;  // of one vector

struct Arguments {
  const u16* a;
  i64 a_stride;
  Codes* codes;  // contiguous
  float* scales;
  int k;
};

extern "C" __global__ __launch_bounds__(kWaveSize) void quantize_rows(Arguments args) {
  const i64 row = blockIdx.x;
  const auto for_each_vector = [&](auto visit) {
#pragma unroll 4
    for (int at = lane_index() * kPerVector; at < args.k; at += kWaveSize * kPerVector)
      visit(load(args.a + row * args.a_stride + at, true), at);
  };

  int largest = 0;
  for_each_vector(
      [&](Vector values, int) { largest = max(largest, __builtin_reduce_max(magnitudes(values))); });
  const float scale = To::scale_for<From>(From::to_float(wave_max(largest)));
  if (lane_index() == 0) args.scales[row] = scale;

  for_each_vector([&](Vector values, int at) {
    Codes codes = {};
#pragma unroll
    for (int i = 0; i < kPerVector; ++i)
      codes[i / 4] |= To::encode(element<From>(values, i), scale) << i % 4 * 8;
    args.codes[(row * args.k + at) / kPerVector] = codes;
  });
}
