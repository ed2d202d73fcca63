// The gated epilogue (SwiGLU and its kind): each result is a function of two sums, its gate and its up. Those
// come from the even and odd rows of b, or from its two halves.
//
// Every epilogue tells a kernel how to bring its sums together:
//
//   kSums          for each result
//   weight_row(v)  A kernel that stores single sums numbers them v, and gives those of one result to
//                  neighbouring lanes. This is the row of b that makes sum v.
//   kSides         A kernel that stores runs cuts its tile into so many sides along N. The second side's rows
//   side_rows()    are this much further on in b. Its scheduler knows only of the first side.
#pragma once
#include "epilogue/scaled.cuh"

template <class Ungated, bool kInterleaved>
struct GatedEpilogue : Ungated {
  static constexpr int kSums = 2, kSides = kInterleaved ? 1 : 2;
  using Fetched = typename Ungated::Fetched;

  i64 columns;  // of the result

  INLINE int side_rows() const { return kInterleaved ? 0 : columns; }
  INLINE int weight_row(int v) const { return kInterleaved ? v : u32(v) / 2 + u32(v) % 2 * side_rows(); }

  INLINE Fetched fetch(int m, int v) const { return Ungated::fetch(m, weight_row(v), u32(v) / 2); }

  // By both lanes together.
  template <class Sum>
  INLINE void store(int m, int v, Sum sum, Fetched fetched) const {
    const float own = Ungated::biased(sum, fetched);
    const float sums[] = {own, __shfl_xor_sync(3u << threadIdx.x % kWarpSize / 2 * 2, own, 1)};
    if (v % 2 == 0) Ungated::unscaled().finish(m, u32(v) / 2, sums, fetched);
  }

  // The same run of each side, or two that follow each other. `count` rows of b are left from row n on.
  template <class Sum>
  INLINE void store(int m, int n, const Run<Sum> (&runs)[kSums], int count) const {
    const bool has_second = !kInterleaved || count > 8;
    const Run<float> biased[] = {Ungated::biased(m, n, runs[0], count),
                                 Ungated::biased(m, kInterleaved ? n + 8 * has_second : n + side_rows(),
                                                 runs[1], count - 8 * (kInterleaved && has_second))};
    if constexpr (kInterleaved) {
      Run<float> apart[kSums];
#pragma unroll
      for (int i = 0; i < 16; ++i) apart[i % 2].value[i / 2] = biased[i / 8].value[i % 8];
      Ungated::unscaled().finish(m, u32(n) / 2, apart, u32(count) / 2);
    } else {
      Ungated::unscaled().finish(m, n, biased, count);
    }
  }

  INLINE GatedEpilogue<BiasEpilogue, kInterleaved> unscaled() const { return {Ungated::unscaled(), columns}; }
  INLINE GatedEpilogue of_expert(int expert) const { return {Ungated::of_expert(expert), columns}; }
  INLINE GatedEpilogue shifted(i64 out_bytes, i64 bias_bytes, Member member) const {
    return {Ungated::shifted(out_bytes, bias_bytes, member), columns};
  }
};
