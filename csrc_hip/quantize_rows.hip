// Quantises each row of a to FP8, with a scale of its own and the bytes of gemmcore/_codec.py. A wave takes a
// row, and reads it twice: for the largest magnitude, and to encode.
//
// Config: Format (Fp16 or Bf16), kFnuz.
#include "wave.h"

constexpr float kRange = kFnuz ? 240 : 448;

extern "C" __global__ __launch_bounds__(kWaveSize) void quantize_rows(const u16* a, i64 a_stride,
                                                                      Vec<u32, 2>* data, float* scales,
                                                                      int k) {
  const i64 row = blockIdx.x;
  const auto for_each_vector = [&](auto visit) {
#pragma unroll 4
    for (int at = lane_index() * kPerVector; at < k; at += kWaveSize * kPerVector)
      visit(load(a + row * a_stride + at, true), at);
  };

  int largest = 0;  // as bits, among which NaN is the largest
  for_each_vector([&](Vector values, int) {
    largest = max(largest, __builtin_reduce_max(bit_cast<Vec<u16, 8>>(values & 0x7fff7fff)));
  });
  for (int lanes = 1; lanes < kWaveSize; lanes *= 2)
    largest = max(largest, __builtin_amdgcn_ds_bpermute(4 * (lane_index() ^ lanes), largest));

  // The scale is rounded to the input's format, as torchao rounds it.
  const float exact = Format::to_float(largest) / kRange, narrow = Format::to_float(Format::round(exact));
  const bool finite = __builtin_isfinite(exact);
  const float scale = !finite ? __builtin_nanf("") : narrow > 0 ? narrow : exact > 0 ? exact : 1;
  if (lane_index() == 0) scales[row] = scale;

  for_each_vector([&](Vector values, int at) {
    Vec<u32, 2> codes = {};
#pragma unroll
    for (int i = 0; i < kPerVector; ++i) {
      const float value = element<Format>(values, i);
      const u32 code =
          small_float_code<3, 7 + kFnuz>(__builtin_fminf(__builtin_fabsf(value) / scale, kRange));
      if (finite && (code || !kFnuz)) codes[i / 4] |= (code | bit_cast<u32>(value) >> 31 << 7) << i % 4 * 8;
    }
    data[(row * k + at) / kPerVector] = codes;
  });
}
