// Quantises aligned rows of 16-bit floats, as activations are, in one pass: the values wait in registers
// while their largest magnitude is found.
//
// The grid's x is the row. A block takes a whole row; or where groups along K have scales of their own, the
// y-th piece of one. For a layer of experts it also gathers the rows, or with `Unchanged` does only that.
//
// Config (kernels/quantizer.py):
//   Input      Bf16 or Fp16
//   Encoder    formats/encoder.cuh. It must need only the largest magnitude.
//   kThreads   in a block
//   kRuns      of 8 values, for each thread
//   kGroup     the values that share a scale, or 0 for the row
#include "epilogue/matrix.cuh"
#include "formats/all.cuh"
#include "quantize/team.cuh"

template <class Format>
struct Unchanged {
  INLINE Unchanged(Extremes, ElementFormat, const Destination&) {}

  INLINE void store_scale(const Destination&, i64 /*region*/) const {}
  INLINE void store(const Destination& to, i64 index, const Run<float>& run, int /*count*/) const {
    *reinterpret_cast<uint4*>(to.data + Format::kBytes * index) = Matrix::rounded<Format>(run);
  }
};

template <class Config>
struct QuantizeRows {
  using Input = typename Config::Input;
  using Encoder = typename Config::Encoder;
  static constexpr int kThreads = Config::kThreads, kRuns = Config::kRuns, kGroup = Config::kGroup;

  struct Arguments {
    const char* x;
    i64 row_stride;      // in bytes
    const int* sources;  // unless null, the row of x for each row of the result, or -1 for none
    Destination to;
    int k;
  };

  // It is launched with PDL only where the next kernel is a GEMM that waits for it. After a gather, that GEMM
  // reads the groups' ends at once, so it must not start before the sort has ended.
  static INLINE void run(const Arguments& arguments) {
    if constexpr (kHasDependentLaunch) {
      if (!arguments.sources) let_next_kernel_start();
      wait_for_previous_kernel(arguments.sources);
    }
    const Destination& to = arguments.to;
    const i64 row = blockIdx.x,
              source = arguments.sources ? int(load_element<4>(arguments.sources + row)) : row;
    if (source < 0) return;
    const auto k_of = [](int run) { return 8 * int((blockIdx.y * kRuns + run) * kThreads + threadIdx.x); };
    uint4 held[kRuns] = {};
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (k_of(i) < arguments.k)
        held[i] = load_global(arguments.x + source * arguments.row_stride + 2 * k_of(i));
    }
    const auto store = [&](const Encoder& encoder, int i) {
      encoder.store(to, row * arguments.k + k_of(i), Matrix::widened<Input>(held[i]), 8);
    };

    if constexpr (kGroup > 0) {
      const u32 groups = (u32(arguments.k) + kGroup - 1) / kGroup;
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const u32 largest = largest_of_lanes(largest_of_vector<Input>(held[i]), kGroup / 8);
        if (k_of(i) >= arguments.k) continue;
        const Encoder encoder({largest}, kHalfFormat<Input>, to);
        if (threadIdx.x % (kGroup / 8) == 0) encoder.store_scale(to, row * groups + u32(k_of(i)) / kGroup);
        store(encoder, i);
      }
    } else {
      u32 largest = 0;
#pragma unroll
      for (int i = 0; i < kRuns; ++i) largest = max(largest, largest_of_vector<Input>(held[i]));
      const Encoder encoder({largest_of_team<kThreads>(largest, kThreads)}, kHalfFormat<Input>, to);
      if (threadIdx.x == 0) encoder.store_scale(to, row);
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        if (k_of(i) < arguments.k) store(encoder, i);
      }
    }
  }
};
