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

  static INLINE void run(const Arguments& arguments) {
    if constexpr (kHasDependentLaunch) wait_for_previous_kernel();
    const i64 token = blockIdx.x;
    const int vector = blockIdx.y * Config::kThreads + threadIdx.x;
    if (vector >= arguments.vectors) return;
    int rows[kTopK];
    float weights[kTopK];
    uint4 loaded[kTopK];
#pragma unroll
    for (int i = 0; i < kTopK; ++i)
      rows[i] = load_element<4>(arguments.rows + token * kTopK + i),
      weights[i] = arguments.routing.weight(token * kTopK + i);
#pragma unroll
    for (int i = 0; i < kTopK; ++i) {
      if (rows[i] >= 0) loaded[i] = load_once(arguments.products + i64(rows[i]) * arguments.vectors + vector);
    }
    Run<float> total = {};
#pragma unroll
    for (int i = 0; i < 8 * kTopK; ++i) {
      if (rows[i / 8] >= 0)
        total.value[i % 8] += weights[i / 8] * Matrix::widened<Format>(loaded[i / 8]).value[i % 8];
    }
    arguments.out[token * arguments.out_stride + vector] = Matrix::rounded<Format>(total);
  }
};
