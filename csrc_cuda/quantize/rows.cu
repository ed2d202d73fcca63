// Quantises aligned rows of 16-bit floats, as activations are, in one pass: the values wait in registers
// while their largest magnitude is found.
//
// The grid's x is the row. A block takes a whole row; or where groups along K have scales of their own, the
// y-th piece of one. For a layer of experts it stores each row in several places, or with `Unchanged` does
// only that.
//
// Config (kernels/quantizer.py):
//   Input      Bf16 or Fp16
//   Encoder    formats/encoder.cuh. It must need only the largest magnitude.
//   kThreads   in a block
//   kRuns      of 8 values, for each thread
//   kGroup     the values that share a scale, or 0 for the row
//   kScatters  whether each row has several places, at most 32. The encoder must then have `stored(run)`.
#include "epilogue/matrix.cuh"
#include "formats/all.cuh"
#include "quantize/team.cuh"

template <class Format>
struct Unchanged {
  INLINE Unchanged(Extremes, ElementFormat, const Destination&) {}

  INLINE void store_scale(const Destination&, i64 /*region*/) const {}
  INLINE uint4 stored(const Run<float>& run) const { return Matrix::rounded<Format>(run); }
};

template <class Config>
struct QuantizeRows {
  using Input = typename Config::Input;
  using Encoder = typename Config::Encoder;
  static constexpr int kThreads = Config::kThreads, kRuns = Config::kRuns, kGroup = Config::kGroup;
  static constexpr bool kScatters = Config::kScatters;

  struct Arguments {
    const char* x;
    i64 row_stride;     // in bytes
    const int* places;  // the rows of the result for each row of x, or -1 for none
    Destination to;
    int k;
    u32 copies, blocks;  // so many blocks take the same row of x, and each makes so many copies
  };

  // It is launched with PDL only where the next kernel is a GEMM that waits for it. After a scatter, that
  // GEMM reads the groups' ends at once, so it must not start before the sort has ended.
  static INLINE void run(const Arguments& arguments) {
    const Destination& to = arguments.to;
    const i64 row = kScatters ? blockIdx.x / arguments.blocks : blockIdx.x;
    const auto k_of = [](int run) { return 8 * int((blockIdx.y * kRuns + run) * kThreads + threadIdx.x); };
    const char* const from = arguments.x + row * arguments.row_stride;
    if constexpr (kHasDependentLaunch) {
      if (!kScatters) let_next_kernel_start();
      if (kScatters && k_of(0) < arguments.k) prefetch_to_l2(from + 2 * k_of(0));
      wait_for_previous_kernel(kScatters);
    }
    uint4 held[kRuns] = {};
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (k_of(i) < arguments.k) held[i] = load_global(from + 2 * k_of(i));
    }
    int place = -1;
    if (kScatters && lane_index() < arguments.copies)
      place = load_element<4>(arguments.places + blockIdx.x * arguments.copies + lane_index());

    // By whole warps. The run that starts a group, or a row, stores its scale.
    const auto store = [&](const Encoder& encoder, int i) {
      const u32 k = k_of(i), group = kGroup ? kGroup : 1u << 31;
      const u32 groups = (arguments.k + group - 1) / group, scale = k / group;
      const bool is_within = k < arguments.k, has_scale = is_within && k % group == 0;
      const Run<float> run = Matrix::widened<Input>(held[i]);
      if constexpr (kScatters) {
        const auto stored = encoder.stored(run);
        for (int copy = 0; copy < arguments.copies; ++copy) {
          const i64 own = __shfl_sync(~0u, place, copy);
          if (own >= 0 && has_scale) encoder.store_scale(to, own * groups + scale);
          if (own >= 0 && is_within)
            reinterpret_cast<decltype(encoder.stored(run))*>(to.data)[(own * arguments.k + k) / 8] = stored;
        }
      } else {
        if (has_scale) encoder.store_scale(to, row * groups + scale);
        if (is_within) encoder.store(to, row * arguments.k + k, run, 8);
      }
    };
    const auto warp_has = [&](int i) { return k_of(i) - 8 * lane_index() < arguments.k; };

    if constexpr (kGroup > 0) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        if (!warp_has(i)) break;
        const u32 largest = largest_of_lanes(largest_of_vector<Input>(held[i]), kGroup / 8);
        store(Encoder({largest}, kHalfFormat<Input>, to), i);
      }
    } else {
      u32 largest = 0;
#pragma unroll
      for (int i = 0; i < kRuns; ++i) largest = max(largest, largest_of_vector<Input>(held[i]));
      const Encoder encoder({largest_of_team<kThreads>(largest, kThreads)}, kHalfFormat<Input>, to);
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        if (warp_has(i)) store(encoder, i);
      }
    }
  }
};
