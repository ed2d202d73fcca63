// The epilogue for quantised operands. It applies the scales that do not change along K, and carries those
// that do to the kernel's main loop.
#pragma once
#include "epilogue/epilogue.cuh"
#include "formats/decoder.cuh"

struct Scales {
  Scale a, b;     // per token and per channel, or per tensor
  Scale inner_a;  // per group along K, for the main loop
  GroupedScale inner_b;
  float gain;          // undoes the decoders' headroom
  u32 rounding_carry;  // for a kernel that quantises a itself
};

struct ScaledEpilogue {
  static constexpr int kSums = 1, kSides = 1;

  BiasEpilogue rest;
  Scales scales;

  struct Fetched : BiasEpilogue::Fetched {
    float a, b;
  };

  INLINE int weight_row(int n) const { return n; }
  INLINE int side_rows() const { return 0; }

  INLINE Fetched fetch(int m, int n) const { return fetch(m, n, n); }
  INLINE Fetched fetch(int m, int n, int column) const {
    return {rest.fetch(m, n, column), scales.a.at(m), scales.b.at(n)};
  }

  INLINE bool has_outer_scales() const { return scales.a.data || scales.b.data || scales.gain != 1; }

  // Rounded at each step, or the bias would be fused into the last in some kernels and not in others.
  INLINE float scaled(float sum, float a, float b) const { return __fmul_rn(sum * a * b, scales.gain); }

  template <class Sum>
  INLINE void store(int m, int n, Sum sum, Fetched fetched) const {
    rest.store(m, n, scaled(sum, fetched.a, fetched.b), fetched);
  }

  // An int32 result is a partial sum, which stays exact.
  template <class Sum>
  INLINE void store(int m, int n, const Run<Sum> (&runs)[kSums], int count) const {
    if (kIsInteger<Sum> && rest.out.format == ElementFormat::kInt32) return rest.store(m, n, runs, count);
    const Run<float> results[] = {biased(m, n, runs[0], count)};
    rest.finish(m, n, results, count);
  }

  INLINE float biased(float sum, Fetched fetched) const {
    return rest.biased(scaled(sum, fetched.a, fetched.b), fetched);
  }

  template <class Sum>
  INLINE Run<float> biased(int m, int n, const Run<Sum>& run, int count) const {
    const float a = scales.a.at(m);
    Run<float> result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result.value[i] = scaled(run.value[i], a, scales.b.at(n + min(i, count - 1)));
    return rest.biased(m, n, result, count);
  }

  INLINE const BiasEpilogue& unscaled() const { return rest; }

  // With the scales of one of the matrices that b has in a grouped GEMM.
  INLINE ScaledEpilogue of_expert(int expert) const {
    ScaledEpilogue other = *this;
    other.scales.b.move_to(expert), other.scales.inner_b.move_to(expert),
        other.scales.inner_b.zeros.move_to(expert);
    return other;
  }

  INLINE ScaledEpilogue shifted(i64 out_bytes, i64 bias_bytes, Member member) const {
    return {rest.shifted(out_bytes, bias_bytes, member), scales};
  }
};
