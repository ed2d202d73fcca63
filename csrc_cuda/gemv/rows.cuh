// One token by rows of 16-bit or FP8 weights. That is too little work to need the tensor cores.
#pragma once
#include "formats/decoders.cuh"
#include "formats/scales.cuh"

struct GemvOperands {
  const char *a, *b;
  i64 b_stride;  // in bytes, from line to line: a row, or a group of repacked ones
  int n, k;

  INLINE const char* line(int index) const { return b + index * b_stride; }
};

// Over the lanes that differ only in these bits.
INLINE float sum_over_lanes(float value, int bits) {
#pragma unroll
  for (int bit = 1; bit <= bits; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
}

// In a round, each thread takes kLoads vectors of each row. A is a format, and B a decoder.
template <class A, class B, int kWarpCount, int kRowCount, int kLoads>
struct RowSums {
  static constexpr int kWarps = kWarpCount, kRows = kRowCount, kLineRows = 1, kThreads = kWarps * kWarpSize;

  static INLINE void add(float (&sums)[kRows], const uint4 (&x)[B::kRuns], const uint4 (&weights)[kRows]) {
#pragma unroll
    for (int i = 0; i < B::kRuns * kRows; ++i) {
      const int run = i / kRows, r = i % kRows;
      const Run<float> left = Matrix::widened<A>(x[run]);
      const Run<float> right = Matrix::widened<typename B::To>(B::decode(weights[r]).of[run]);
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[r] = fmaf(left.value[e], right.value[e], sums[r]);
    }
  }

  // Rows past the last read that one again, into sums that nobody stores.
  template <class Epilogue>
  static INLINE void add_up(const GemvOperands& operands, const Epilogue&, int first_row, float* of_warp) {
    const int vectors = u32(operands.k) / B::kPerVector;
    const uint4 *a = reinterpret_cast<const uint4*>(operands.a), *rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      rows[r] = reinterpret_cast<const uint4*>(operands.line(min(first_row + r, operands.n - 1)));
    float sums[kRows] = {};
#pragma unroll 1
    for (int at = threadIdx.x; at < vectors; at += kLoads * kThreads) {
      uint4 weights[kLoads][kRows] = {}, x[kLoads][B::kRuns] = {};
#pragma unroll
      for (int i = 0; i < kLoads * kRows; ++i) {
        const int load = i % kLoads, r = i / kLoads, own = at + load * kThreads;
        if (load == 0 || own < vectors) weights[load][r] = load_once(rows[r] + own);
      }
#pragma unroll
      for (int i = 0; i < kLoads * B::kRuns; ++i) {
        const int load = i / B::kRuns, run = i % B::kRuns, own = at + load * kThreads;
        if (load == 0 || own < vectors) x[load][run] = load_global(a + own * B::kRuns + run);
      }
#pragma unroll
      for (int load = 0; load < kLoads; ++load) add(sums, x[load], weights[load]);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float sum = sum_over_lanes(sums[r], kWarpSize - 1);
      if (threadIdx.x % kWarpSize == 0) of_warp[r] = sum;
    }
  }
};
