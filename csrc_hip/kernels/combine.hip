// A mixture of experts' last launch: each token's results, times their routing weights, are added in fp32 in
// the order of its ids. A thread takes eight columns of a token.
//
// Config: Format, of the results; kThreads.
#include "formats/float16.h"

using Format = Config::Format;

struct Arguments {
  const Vector* results;  // [pairs, columns], sorted by expert
  const int* places;      // for each pair; -1 where it adds nothing
  const void* weights;
  u16* out;
  i64 out_stride;
  FloatType weight_type;
  int top_k, vectors;  // in a row
};

extern "C" __global__ __launch_bounds__(Config::kThreads) void combine(Arguments args) {
  const i64 token = blockIdx.x;
  const int vector = blockIdx.y * Config::kThreads + threadIdx.x;
  if (vector >= args.vectors) return;
  float sums[kPerVector] = {};
  for (i64 pair = token * args.top_k; pair < (token + 1) * args.top_k; ++pair) {
    const i64 place = args.places[pair];
    if (place < 0) continue;
    const float weight = to_float(load_float_bits(args.weights, pair, args.weight_type), args.weight_type);
    const Vector values = args.results[place * args.vectors + vector];
#pragma unroll
    for (int i = 0; i < kPerVector; ++i)
      sums[i] = __builtin_fmaf(weight, element<Format>(values, i), sums[i]);
  }
  Vec<u16, kPerVector> rounded;
#pragma unroll
  for (int i = 0; i < kPerVector; ++i) rounded[i] = Format::round(sums[i]);
  reinterpret_cast<Vector*>(args.out + token * args.out_stride)[vector] = Vector(rounded);
}
