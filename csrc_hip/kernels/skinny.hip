// out = a @ b.T + bias for at most 4 rows of a (tokens). The time is that of reading b once.
//
// One persistent workgroup stays on each CU and keeps the activations in LDS. In each round a wave takes
// kRows rows of b, and its lanes split K, so each load is one contiguous KB and the sums never leave the
// wave.
//
// K is cut into chunks, and LDS holds the first `staged` values of each token's chunk. That gives three
// regimes:
//   fits       one chunk, all staged, once
//   overflows  one chunk, staged once as far as it goes; the rest comes from memory in every round
//   chunked    several chunks, each all staged, in every round
//
// Config: Format, kScaled, kWaves, kTokens (no fewer than m), kRows, kLdsBytes.
#include "isa/memory.h"
#include "kernels/dots.h"
#include "kernels/rows.h"

using Format = Config::Format;

constexpr int kWaves = Config::kWaves, kTokens = Config::kTokens, kRows = Config::kRows;
constexpr int kStep = kWaveSize * kPerVector;  // values of k in one load of a wave; divides `staged`
// Loaded together: as many as the 128 registers of a lane leave room for. Their length divides `chunk`.
constexpr int kSteps = kRows < 4 ? 4 : 4 / kTokens;

__shared__ Vector lds[Config::kLdsBytes / sizeof(Vector)];

struct Arguments : RowArguments {
  // Only `active_waves` of each workgroup take rows, so that the last round is as full as the others.
  int workgroups, active_waves;
  int chunk, staged;
};

struct Activations {
  Rows a;
  int tokens, length, staged;
  int start = 0;  // of the chunk that is in LDS

  INLINE u16* in_lds(int token, int k) const {
    return reinterpret_cast<u16*>(lds) + token * staged + (k - start);
  }

  // By every thread.
  INLINE void stage(int chunk_start, int wave) {
    constexpr int kPerLane = arch::kLdsLoadBytes / sizeof(u16), kPerWave = kWaveSize * kPerLane;
    __syncthreads();  // the previous chunk has been read
    start = chunk_start;
    const int end = min(length, start + staged);
    for (int token = 0; token < tokens; ++token) {
      for (int k = start + wave * kPerWave; k < end; k += kWaves * kPerWave) {
        const int at = k + lane_index() * kPerLane;
        if (at < end) load_to_lds(in_lds(token, k), a.at(token, at));
      }
    }
    wait_for_loads();
    __syncthreads();
  }

  // This lane's vector of each token, for the step that starts at k. Tokens past the last repeat it.
  INLINE void read(Vector (&x)[kTokens], int k) const {
    const int at = k + lane_index() * kPerVector;
    if (k - start < staged) {
#pragma unroll
      for (int t = 0; t < kTokens; ++t) x[t] = load(in_lds(min(t, tokens - 1), at), at < length);
    } else {
#pragma unroll
      for (int t = 0; t < kTokens; ++t) x[t] = load(a.at(min(t, tokens - 1), at), at < length);
    }
  }
};

using Dots = WaveDot<Format>[kTokens][kRows];

// One round, for the `rows` of b from `first_row` on. A wave that has none still helps to stage.
INLINE void multiply(Dots& dots, const Arguments& args, Activations& activations, int wave, int first_row,
                     int rows, bool is_first_round) {
  const int k = args.k;
  int next_chunk = is_first_round || args.chunk < k ? 0 : k;
  for (int start = 0; start < k; start += kSteps * kStep) {
    Vector weights[kSteps][kRows];
#pragma unroll
    for (int i = 0; i < kSteps * kRows; ++i) {
      const int r = i % kRows, at = start + i / kRows * kStep + lane_index() * kPerVector;
      weights[i / kRows][r] = load_once(args.weights(first_row + r, at), at < k && r < rows);
    }
    if (start == next_chunk) {  // while those loads are in flight
      activations.stage(start, wave);
      next_chunk += args.chunk;
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (rows <= 0 || start + step * kStep >= k) continue;
      Vector x[kTokens];
      activations.read(x, start + step * kStep);
#pragma unroll
      for (int i = 0; i < kTokens * kRows; ++i)
        dots[i / kRows][i % kRows].add(x[i / kRows], weights[step][i % kRows]);
    }
  }
}

// The totals are shifted in at lane 0, so that lane i finishes result i.
INLINE void finish(const Dots& dots, const Arguments& args, int first_row, int rows) {
  constexpr int kColumns = kRows / kSumsPerResult;
  const int token = lane_index() / kColumns, row = lane_index() % kColumns * kSumsPerResult;
  float own[kSumsPerResult] = {};
#pragma unroll
  for (int i = kTokens * kRows - 1; i >= 0; --i) {
    float& sum = own[i % kSumsPerResult];
    sum = dpp<kRowShiftRight + 1>(sum, dots[i / kRows][i % kRows].total());
  }
  if (token < args.result.m && row < rows)
    afresh(args, first_row).result.finish(0, token, (first_row + row) / kSumsPerResult, own);
}

extern "C" __global__ __launch_bounds__(kWaves* kWaveSize) void skinny(Arguments args) {
  const int wave = wave_index(), n = args.rows();
  Activations activations{args.a, args.result.m, args.k, args.staged};
  for (int round = 0; round < n; round += args.active_waves * args.workgroups * kRows) {
    const int first_row = round + (wave * args.workgroups + blockIdx.x) * kRows;
    const int rows = wave < args.active_waves ? n - first_row : 0;
    Dots dots = {};
    multiply(dots, args, activations, wave, first_row, rows, round == 0);
    if (rows > 0) finish(dots, args, first_row, rows);
  }
}
