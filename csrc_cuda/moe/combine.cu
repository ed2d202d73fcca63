// The last step of a layer of experts: adds up each token's rows, times their routing weights, in fp32 and in
// the order of its slots. The grid's x is the token, and a thread owns eight of its values.
//
// Config (kernels/moe/grouped.py): kThreads in a block, kTopK, and Format, that of the rows and of the
// result.
#include "epilogue/matrix.cuh"
#include "moe/routing.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct Combine {
  using Format = typename Config::Format;
  static constexpr int kTopK = Config::kTopK;

  struct Arguments {
    Routing routing;
    const int* rows;  // of each pair, or -1
    const uint4* products;
    uint4* out;
    i64 out_stride;  // in vectors
    int vectors;     // in a row
  };

  // It starts only once the second GEMM has waited, so the sort's rows can be read before its own wait.
  static INLINE void run(const Arguments& arguments) {
    const i64 token = blockIdx.x;
    const int vector = blockIdx.y * Config::kThreads + threadIdx.x;
    const i64 pair = token * kTopK + min(lane_index(), kTopK - 1);  // a lane loads one for its warp
    const int row = load_current(arguments.rows + pair);
    if constexpr (kHasDependentLaunch) wait_for_previous_kernel();
    const bool is_within = vector < arguments.vectors;
    uint4 loaded[kTopK] = {};
#pragma unroll
    for (int i = 0; i < kTopK; ++i) {
      const i64 own = __shfl_sync(~0u, row, i);
      if (own >= 0 && is_within) loaded[i] = load_once(arguments.products + own * arguments.vectors + vector);
    }
    const float own_weight = row >= 0 ? arguments.routing.weight(pair) : 0;
    Run<float> total = {};
#pragma unroll
    for (int i = 0; i < kTopK; ++i) {
      const float weight = __shfl_sync(~0u, own_weight, i);
#pragma unroll
      for (int e = 0; e < 8; ++e) total.value[e] += weight * Matrix::widened<Format>(loaded[i]).value[e];
    }
    if (is_within) arguments.out[token * arguments.out_stride + vector] = Matrix::rounded<Format>(total);
  }
};
