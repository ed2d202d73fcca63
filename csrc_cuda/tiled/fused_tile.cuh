// An operand of the tiled kernel that is a function of some tensors. Each thread loads its vectors of those a
// stage ahead, and writes the rounded values to shared memory, where the stage then is a plain operand's.
#pragma once
#include "epilogue/matrix.cuh"
#include "tiled/operand_tile.cuh"

template <class Function, class Format, int kRows, int kDepthBytes, int kThreads>
class FusedTile : public TileFragments<kRows, kDepthBytes, 2, false> {
  using Layout = SwizzledLines<kRows, kDepthBytes>;
  static constexpr int kTensors = Function::kTensors;
  static constexpr int kRowsPerLoad = kThreads / Layout::kVectors, kLoads = kRows / kRowsPerLoad;

 public:
  static constexpr int kCopies = 0;

  INLINE FusedTile(const Lines&, i64, int first_row, int rows, int k_begin, int k_end)
      : row(first_row + own_row()), rows(rows), k(k_begin + own_vector() * 8), k_end(k_end) {}

  // Once the previous kernel has finished.
  template <class All>
  INLINE void start(const All& all, int first, Member member) {
#pragma unroll
    for (int t = 0; t < kTensors; ++t) tensors[t] = all.tensor(first + t, member);
    load();
  }

  INLINE void copy(u32, int, int) {}

  // Past K the function's value at zero must not reach the accumulators.
  INLINE void finish_stage(u32 stage) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      Run<float> run;
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        float values[kTensors];
#pragma unroll
        for (int t = 0; t < kTensors; ++t) values[t] = Matrix::widened<Format>(held[i][t]).value[e];
        run.value[e] = k + e < k_end ? Function::of(values) : 0;
      }
      store_shared(stage + Layout::offset(own_row() + i * kRowsPerLoad, own_vector()),
                   Matrix::rounded<Format>(run));
    }
    k += kDepthBytes / 2;
    load();
  }

 private:
  static INLINE int own_row() { return threadIdx.x / Layout::kVectors; }
  static INLINE int own_vector() { return threadIdx.x % Layout::kVectors; }

  INLINE void load() {
#pragma unroll
    for (int i = 0; i < kLoads * kTensors; ++i) {
      const int line = min(row + i / kTensors * kRowsPerLoad, rows - 1);
      held[i / kTensors][i % kTensors] = tensors[i % kTensors].template load_vector<u16>(line, k, k_end - k);
    }
  }

  Matrix tensors[kTensors];
  int row, rows, k, k_end;
  uint4 held[kLoads][kTensors];
};
