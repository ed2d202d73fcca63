// One token by rows of 16-bit or 8-bit weights, with fp32 FMAs: that is too little work for the tensor cores.
#pragma once
#include "epilogue/matrix.cuh"
#include "formats/decoder.cuh"
#include "gemv/operands.cuh"

// In a round, each thread takes kLoads vectors of each row.
template <class Config>
struct RowSums {
  using A = typename Config::A;
  using B = typename Config::B;
  static constexpr int kRows = Config::kRows, kLoads = Config::kLoads, kLineRows = 1;
  static constexpr int kThreads = Config::kWarps * kWarpSize;
  static_assert(B::kGroup == 0, "it loads no scales");

  template <class Epilogue>
  static INLINE void prefetch(const Epilogue&) {}

  static INLINE void add(float (&sums)[kRows], const uint4 (&x)[B::kRuns], const uint4 (&weights)[kRows]) {
#pragma unroll
    for (int i = 0; i < B::kRuns * kRows; ++i) {
      const int run = i / kRows, r = i % kRows;
      const Run<float> left = Matrix::widened<A>(x[run]);
      const Run<float> right = Matrix::widened<typename B::To>(B::decode(weights[r], 0).of[run]);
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
