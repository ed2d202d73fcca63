// The operations of gemmcore/_expression.py in fp32, for CUDA and HIP alike. Arithmetic is rounded at each
// step, as torch's is. The other functions are within the bounds of gemmcore/testing/_fusion.py.
#define ELEMENTWISE __device__ __forceinline__ float

namespace ew {

#ifdef __CUDACC__
ELEMENTWISE constant(unsigned bits) { return __uint_as_float(bits); }
ELEMENTWISE add(float x, float y) { return __fadd_rn(x, y); }
ELEMENTWISE mul(float x, float y) { return __fmul_rn(x, y); }
ELEMENTWISE power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
ELEMENTWISE reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
ELEMENTWISE constant(unsigned bits) { return __builtin_bit_cast(float, bits); }
ELEMENTWISE add(float x, float y) {
#pragma clang fp contract(off)
  return x + y;
}
ELEMENTWISE mul(float x, float y) {
#pragma clang fp contract(off)
  return x * y;
}
ELEMENTWISE power_of_two(float x) { return __builtin_amdgcn_exp2f(x); }
ELEMENTWISE reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
#endif

ELEMENTWISE neg(float x) { return -x; }
ELEMENTWISE sub(float x, float y) { return add(x, -y); }
ELEMENTWISE div(float x, float y) { return x / y; }
ELEMENTWISE min(float x, float y) { return x < y || x != x ? x : y; }
ELEMENTWISE max(float x, float y) { return x > y || x != x ? x : y; }

ELEMENTWISE exp(float x) { return power_of_two(x * 1.44269504f); }
ELEMENTWISE sigmoid(float x) { return reciprocal(1 + exp(-x)); }
ELEMENTWISE silu(float x) { return mul(x, sigmoid(x)); }

// Near zero, where the other form would cancel, its Taylor series.
ELEMENTWISE tanh(float x) {
  const float s = x * x, series = 1 + s * (-1 / 3.f + s * (2 / 15.f + s * (-17 / 315.f + s * (62 / 2835.f))));
  return s < 0.09f ? x * series : 1 - 2 * sigmoid(-2 * x);
}

// By formula 7.1.26 of Abramowitz and Stegun's handbook.
ELEMENTWISE gelu(float x) {
  const float t = reciprocal(1 + 0.3275911f * 0.70710678f * (x < 0 ? -x : x));
  const float series =
      0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
  const float tail = 0.5f * t * series * exp(-0.5f * x * x);
  return mul(x, x < 0 ? tail : 1 - tail);
}

ELEMENTWISE gelu_tanh(float x) { return mul(x, sigmoid(1.59576912f * (x + 0.044715f * x * x * x))); }

}  // namespace ew
