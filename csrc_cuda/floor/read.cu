// Reads a buffer once and does nothing with it: the floor that benchmarks set beside a memory-bound GEMM.
#include "ptx/types.cuh"

template <class Config>
struct Read {
  struct Arguments {
    const uint4* data;
    i64 vectors;
    u32* sink;
  };

  static constexpr int kInFlight = Config::kInFlight;  // loads per thread before the first is used

  static INLINE void run(const Arguments& arguments) {
    const i64 first = i64(blockIdx.x) * blockDim.x * kInFlight + threadIdx.x;
    uint4 loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * blockDim.x < arguments.vectors)
        loaded[i] = __ldcs(arguments.data + first + i * blockDim.x);
    }
    u32 mixed = 0;
#pragma unroll
    for (const uint4& v : loaded) mixed ^= v.x ^ v.y ^ v.z ^ v.w;
    if (mixed == 1) *arguments.sink = mixed;  // almost never, but the loads cannot be dropped
  }
};
