// For act-order weights, whose columns are stored in another order: puts the activations in that order too.
//
// A thread gathers eight values of one row, which L1 holds after the first of them have been asked for.
//
// Config (kernels/activations.py): kThreads in a block.
#include "ptx/sync.cuh"

template <class Config>
struct Reorder {
  struct Arguments {
    const char* x;
    i64 row_stride;  // in bytes
    const int* order;
    i64 order_stride, expert_stride;  // in elements
    const int* ends;                  // of each expert's rows, in a grouped GEMM
    char* out;
    int experts, rows;
    int block_rows;  // which share one order
    int k;
    int prepared;  // so the order may be read before the previous kernel has ended
  };

  // It is launched with PDL only where the next kernel is a GEMM that waits for it.
  static INLINE void run(const Arguments& arguments) {
    if constexpr (kHasDependentLaunch) let_next_kernel_start();
    const int k = 8 * (blockIdx.y * Config::kThreads + threadIdx.x),
              first = blockIdx.x * arguments.block_rows;
    if constexpr (kHasDependentLaunch) {
      if (!arguments.prepared) wait_for_previous_kernel(false);
    }
    int expert = 0;
    for (int at = 0; at < arguments.experts - 1; at += Config::kThreads) {
      const int own = at + threadIdx.x;
      expert += __syncthreads_count(own < arguments.experts - 1 &&
                                    int(load_element<4>(arguments.ends + own)) <= first);
    }
    const int* const order = arguments.order + expert * arguments.expert_stride;
    u32 columns[8] = {};
#pragma unroll
    for (int i = 0; i < 8 && k < arguments.k; ++i)
      columns[i] = min(load_element<4>(order + (k + i) * arguments.order_stride), arguments.k - 1u);
    if constexpr (kHasDependentLaunch) wait_for_previous_kernel(false);
    if (k >= arguments.k) return;
#pragma unroll 2
    for (i64 row = first; row < min(first + arguments.block_rows, arguments.rows); ++row) {
      u32 values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = load_element<2>(arguments.x + row * arguments.row_stride + 2 * columns[i]);
      const auto pair = [&](int i) { return values[i] | values[i + 1] << 16; };
      *reinterpret_cast<uint4*>(arguments.out + 2 * (row * arguments.k + k)) = {pair(0), pair(2), pair(4),
                                                                                pair(6)};
    }
  }
};
