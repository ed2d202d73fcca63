// out = a @ b.T + bias for one row of a. The time is that of reading b once.
//
// A workgroup takes a few rows of b, and its threads split K, so each load of a wave is one contiguous KB. A
// thread reads its vector of the activations once for all the rows, and has all their loads in flight
// together. The accumulators meet through the wave, then in LDS. There are many small workgroups, which the
// hardware balances.
//
// Config: Format, kScaled, kWaves, kRows.
#include "isa/memory.h"
#include "kernels/dots.h"
#include "kernels/rows.h"

using Format = Config::Format;

constexpr int kWaves = Config::kWaves, kRows = Config::kRows;
constexpr int kThreads = kWaves * kWaveSize;
constexpr int kStep = kThreads * kPerVector;  // values of k in one load of every thread
constexpr int kLoadsInFlight = 8;             // of weights, at least
constexpr int kSteps = kRows < kLoadsInFlight ? kLoadsInFlight / kRows : 1;

extern "C" __global__ __launch_bounds__(kThreads) void gemv(RowArguments args) {
  const auto& [result, a, b, k] = args;
  const int n = args.rows();
  const int first_row = blockIdx.x * kRows, wave = wave_index(), wave_start = wave * kWaveSize * kPerVector;

  WaveDot<Format> dots[kRows] = {};
  for (int start = 0; start < k; start += kSteps * kStep) {
    Vector x[kSteps], weights[kSteps][kRows];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int at = start + step * kStep + threadIdx.x * kPerVector;
      x[step] = load(a.at(0, at), at < k);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        weights[step][r] = load_once(args.weights(first_row + r, at), at < k && first_row + r < n);
      }
    }
#pragma unroll
    for (int i = 0; i < kSteps * kRows; ++i) {
      const int step = i / kRows, r = i % kRows;
      if (start + step * kStep + wave_start < k) dots[r].add(x[step], weights[step][r]);
    }
  }

  __shared__ float partials[kWaves][kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float sum = dots[r].total();
    if (lane_index() == 0) partials[wave][r] = sum;
  }
  __syncthreads();
  if (const int r = threadIdx.x * kSumsPerResult; r < min(kRows, n - first_row)) {
    float sums[kSumsPerResult] = {};
#pragma unroll
    for (int i = 0; i < kWaves * kSumsPerResult; ++i)
      sums[i / kWaves] += partials[i % kWaves][r + i / kWaves];
    result.finish(0, 0, (first_row + r) / kSumsPerResult, sums);
  }
}
