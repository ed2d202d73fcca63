// The epilogue for quantised operands. It applies the scales that do not change along K, and carries those
// that do to the kernel's main loop.
#pragma once
#include "epilogue/epilogue.cuh"
#include "formats/decoder.cuh"

struct Scales {
  Scale a, b;              // per token and per channel, or per tensor
  Scale inner_a, inner_b;  // per group along K, for a decoder to load
  float gain;              // undoes the decoders' headroom
  u32 rounding_carry;      // for a kernel that quantises a itself
};

struct ScaledEpilogue {
  static constexpr bool kScales = true;

  BiasEpilogue rest;
  Scales scales;

  struct Fetched {
    BiasEpilogue::Fetched rest;
    float a, b;
  };

  INLINE Fetched fetch(int m, int n) const { return {rest.fetch(m, n), scales.a.at(m), scales.b.at(n)}; }

  // Rounded at each step, or the bias would be fused into the last in some kernels and not in others.
  INLINE float scaled(float sum, float a, float b) const { return __fmul_rn(sum * a * b, scales.gain); }

  template <class Sum>
  INLINE void store(int m, int n, Sum sum, Fetched fetched) const {
    rest.store(m, n, scaled(sum, fetched.a, fetched.b), fetched.rest);
  }

  // An int32 result is a partial sum, which stays exact.
  template <class Sum>
  INLINE void store(int m, int n, const Run<Sum>& run, int count) const {
    if (kIsInteger<Sum> && rest.out.format == ElementFormat::kInt32) return rest.store(m, n, run, count);
    const float a = scales.a.at(m);
    Run<float> result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result.value[i] = scaled(run.value[i], a, scales.b.at(n + min(i, count - 1)));
    rest.store(m, n, result, count);
  }

  INLINE const BiasEpilogue& unscaled() const { return rest; }

  INLINE ScaledEpilogue shifted(i64 out_bytes, i64 bias_bytes, Member member) const {
    return {rest.shifted(out_bytes, bias_bytes, member), scales};
  }
};
