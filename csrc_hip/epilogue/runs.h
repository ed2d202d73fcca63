// The fast way to finish results, with the bits of `Result::finish`: a lane takes a run of neighbouring
// columns, and stores them at once.
//
// It needs the rows of the result and of the function's tensors to be contiguous, aligned and in the format
// Out, and a bias that all tokens share.
#pragma once
#include "epilogue/result.h"

// Stands for Out where those do not hold.
struct AnyResult {};

// The RowTerms of a run's columns.
template <int kCount>
struct RunTerms {
  Vec<float, kCount> scales[kSumsPerResult], biases[kSumsPerResult];
};

template <class Out, int kCount>
INLINE auto rounded(Vec<float, kCount> values) {
  using Run = Vec<typename Out::Bits, kCount>;
  if constexpr (__is_same(Out, Bf16)) {
    Vec<u32, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) pairs[i] = Bf16::round(Float2{values[2 * i], values[2 * i + 1]});
    return Run(pairs);
  } else {
    Run run;
#pragma unroll
    for (int e = 0; e < kCount; ++e) run[e] = Out::round(values[e]);
    return run;
  }
}

// `out` is a copy of the result's, which stays in registers from one run to the next.
template <class Out, int kCount, class Sums>
INLINE void finish_run(const auto& result, const Matrix& out, int member, int token, int column,
                       const Sums (&sums)[kSumsPerResult], float token_scale, const RunTerms<kCount>& terms) {
  using Element = typename Out::Bits;
  using Run = Vec<Element, kCount>;
  using Floats = Vec<float, kCount>;
  constexpr int kTensors = EpilogueFunction::kTensors;
  Run run;
  if constexpr (__is_same(Out, Int32)) {
    run = Run(sums[0]) + Run(terms.biases[0]);
  } else {
    Floats totals[kSumsPerResult], finished;
    Run inputs[1 + kTensors];
#pragma unroll
    for (int s = 0; s < kSumsPerResult; ++s)
      totals[s] = result.scaled(__builtin_convertvector(sums[s], Floats), token_scale, terms.scales[s],
                                terms.biases[s]);
#pragma unroll
    for (int i = 1; i <= kTensors; ++i)
      inputs[i] = result.inputs[i].template run<Run, Element>(member, token, column);
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      float values[kSumsPerResult + kTensors];
#pragma unroll
      for (int s = 0; s < kSumsPerResult; ++s) values[s] = totals[s][e];
#pragma unroll
      for (int i = 0; i < kTensors; ++i) values[kSumsPerResult + i] = Out::to_float(inputs[1 + i][e]);
      finished[e] = EpilogueFunction::of(values);
    }
    run = rounded<Out, kCount>(finished);
  }
  out.run<Run, Element>(member, token, column) = run;
}

// Zeros for some tokens and columns, by all the threads of a workgroup. `first_column` starts a run.
template <class Out, int kColumns, int kThreads>
INLINE void clear(const auto& result, int first_token, int token_end, int first_column) {
  constexpr bool kIsAny = __is_same(Out, AnyResult);
  constexpr int kRun = kIsAny ? 1 : 4;
#pragma nounroll
  for (u32 i = threadIdx.x * kRun; i < (token_end - first_token) * kColumns; i += kThreads * kRun) {
    const int token = first_token + i / kColumns, column = first_column + i % kColumns;
    if (column >= result.n) continue;
    if constexpr (kIsAny) {
      result.out.write(0, token, column, 0);
    } else {
      result.out.template run<Vec<typename Out::Bits, kRun>, typename Out::Bits>(0, token, column) = 0;
    }
  }
}
