// The scales of quantised operands, and the epilogue that applies those which do not change along K.
#pragma once
#include "epilogue/epilogue.cuh"
#include "ptx/memory.cuh"

constexpr int kScaleBlock = 128, kMxBlock = 32;  // values of k

struct Scale {
  const char* data;              // null for none
  i64 row_stride, block_stride;  // in bytes
  int row_shift;                 // 7 where 128 rows share a scale

  INLINE const char* address(int row, int block) const {
    return data + (row >> row_shift) * row_stride + block * block_stride;
  }
  INLINE float at(int row, int block = 0) const {
    return data ? __uint_as_float(load_element<4>(address(row, block))) : 1;
  }
  INLINE u32 byte_at(int row, int block) const { return load_element<1>(address(row, block)); }
};

struct Scales {
  Scale a, b;              // one for each row, or for the tensor
  Scale inner_a, inner_b;  // one for each block of K: the kernel's own loop applies these
  float gain;              // undoes what decoders divide by
  int all_usual;           // known to hold of b's MXFP4 scales: see formats/decoders.cuh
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
