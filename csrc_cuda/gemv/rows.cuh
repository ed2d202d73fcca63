// One token by plain rows of weights, with fp32 FMAs: that is too little work for the tensor cores.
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
  static constexpr int kThreads = Config::kParts * kWarpSize, kTokenVectors = B::kPerVector / A::kPerVector;
  static constexpr bool kPromotes = A::kGroup > 0 || (B::kGroup > 0 && !B::kAppliesScales);

  template <class Epilogue>
  static INLINE void prefetch(const Epilogue&) {}

  struct Loaded {
    uint4 tokens[kTokenVectors];
    GroupScales token_scales;
    uint4 weights[kRows];
    GroupScales scales[kRows];
  };

  static INLINE void add(float (&sums)[kRows], const Loaded& own) {
    float partial[kRows] = {};
#pragma unroll
    for (int i = 0; i < B::kRuns * kRows; ++i) {
      const int run = i / kRows, r = i % kRows;
      const Run<float> left =
          Matrix::widened<typename A::To>(A::decode(own.tokens[run / A::kRuns]).of[run % A::kRuns]);
      const Run<float> right =
          Matrix::widened<typename B::To>(B::decode(own.weights[r], own.scales[r]).of[run]);
      float& sum = kPromotes ? partial[r] : sums[r];
#pragma unroll
      for (int e = 0; e < 8; ++e) sum = fmaf(left.value[e], right.value[e], sum);
      if (kPromotes && run == B::kRuns - 1)
        sums[r] = fmaf(sum, A::factor(own.token_scales.scale) * B::factor(own.scales[r].scale), sums[r]);
    }
  }

  template <class Epilogue>
  static INLINE void add_up(const GemvOperands& operands, const Epilogue& epilogue, int token, int first_row,
                            float* of_warp) {
    const int vectors = u32(operands.k) / B::kPerVector;
    const uint4 *a = reinterpret_cast<const uint4*>(operands.token(token)), *rows[kRows];
    const auto row = [&](int r) { return operands.weight_row(epilogue, first_row + r); };
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r] = reinterpret_cast<const uint4*>(operands.line(row(r)));
    float sums[kRows] = {};
    const auto is_past = [&](int load, int own) { return load > 0 && own >= vectors; };
#pragma unroll 1
    for (int at = threadIdx.x % kThreads; at < vectors; at += kLoads * kThreads) {
      Loaded loaded[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads * kRows; ++i) {
        const int load = i % kLoads, r = i / kLoads, own = at + load * kThreads;
        if (is_past(load, own)) continue;
        loaded[load].weights[r] = load_once(rows[r] + own);
        if constexpr (B::kGroup > 0)
          loaded[load].scales[r] = B::load_scales(epilogue.scales.inner_b, row(r), first_group<B>(own));
      }
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const int own = at + load * kThreads;
        if (is_past(load, own)) continue;
#pragma unroll
        for (int i = 0; i < kTokenVectors; ++i)
          loaded[load].tokens[i] = load_global(a + own * kTokenVectors + i);
        if constexpr (A::kGroup > 0)
          loaded[load].token_scales = A::load_scales(epilogue.scales.inner_a, token, first_group<A>(own));
      }
#pragma unroll
      for (const Loaded& each : loaded) add(sums, each);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float sum = sum_over_lanes(sums[r], kWarpSize - 1);
      if (lane_index() == 0) of_warp[r] = sum;
    }
  }
};
