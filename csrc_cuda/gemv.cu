// out = a @ b.T + bias for one row of a. The time is that of reading b once.
//
// Each of many small blocks takes kRows rows of b, and its threads share K. There is nothing to set up, so
// the first loads leave within a block's first instructions, and the hardware hands blocks to whichever
// multiprocessor memory serves fastest. One token is too little work to need the tensor cores: the products
// are in fp32, and meet through shuffles and shared memory in a fixed order.
//
// Policies: A is the activations' format, B (decoders.cuh) decodes the weights, and Epilogue stores.
#include "decoders.cuh"
#include "scales.cuh"
#include "sync.cuh"

template <class A, class B, class Epilogue, int kWarps, int kRows, int kLoads>
struct Gemv {
  struct Arguments {
    const uint4* a;
    const char* b;
    i64 b_stride;      // in bytes
    int n, vectors;    // of b in a row
    int early_blocks;  // which may start before the previous kernel has ended
    Epilogue epilogue;
  };

  static constexpr int kThreads = kWarps * kWarpSize, kStep = kLoads * kThreads;

  static INLINE void add(float (&sums)[kRows], const uint4 (&x)[B::kRuns], const uint4 (&weights)[kRows]) {
#pragma unroll
    for (int i = 0; i < B::kRuns * kRows; ++i) {
      const int run = i / kRows, r = i % kRows;
      const Run<float> left = Matrix::widened<A>(x[run]);
      const Run<float> right = Matrix::widened<typename B::To>(B::decode(weights[r]).of[run]);
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[r] = fmaf(left.value[e], right.value[e], sums[r]);
    }
  }

  static INLINE void run(const Arguments& arguments) {
    __shared__ float of_warps[kWarps][kRows];
    const int first_row = blockIdx.x * kRows, own_row = first_row + threadIdx.x, vectors = arguments.vectors;
    const bool finishes = threadIdx.x < kRows && own_row < arguments.n;
    if (finishes && blockIdx.x < arguments.early_blocks) {
      prefetch_bulk_to_l2(arguments.b + own_row * arguments.b_stride, min(vectors, kStep) * kVectorBytes,
                          evict_first_policy());
    }
    const uint4* rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r)
      rows[r] = reinterpret_cast<const uint4*>(arguments.b +
                                               min(first_row + r, arguments.n - 1) * arguments.b_stride);
    wait_for_previous_kernel();

    typename Epilogue::Fetched fetched;
    if (finishes) fetched = arguments.epilogue.fetch(0, own_row);
    float sums[kRows] = {};
#pragma unroll 1
    for (int at = threadIdx.x; at < vectors; at += kStep) {
      uint4 weights[kLoads][kRows] = {}, x[kLoads][B::kRuns] = {};
#pragma unroll
      for (int i = 0; i < kLoads * kRows; ++i) {
        const int r = i / kLoads, own = at + i % kLoads * kThreads;
        if (i % kLoads == 0 || own < vectors) weights[i % kLoads][r] = load_once(rows[r] + own);
      }
#pragma unroll
      for (int i = 0; i < kLoads * B::kRuns; ++i) {
        const int load = i / B::kRuns, run = i % B::kRuns, own = at + load * kThreads;
        if (load == 0 || own < vectors) x[load][run] = load_global(arguments.a + own * B::kRuns + run);
      }
#pragma unroll
      for (int load = 0; load < kLoads; ++load) add(sums, x[load], weights[load]);
    }

#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int distance = kWarpSize / 2; distance; distance /= 2)
        sums[r] += __shfl_xor_sync(~0u, sums[r], distance);
      if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize][r] = sums[r];
    }
    __syncthreads();
    if (!finishes) return;
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) total += of_warps[warp][threadIdx.x];
    arguments.epilogue.store(0, own_row, total, fetched);
  }
};
