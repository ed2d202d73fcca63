// Decodes some rows of a quantised matrix to a contiguous one of 16-bit floats: activations that arrive in a
// four-bit format, and weights on their way to the vendor's library.
//
// Config (kernels/expander.py): a Decoder (formats/decoder.cuh); kThreads in a block; and kPacked, whether
// the rows are in the packing "fragments". A decoder that leaves its scales to the accumulators takes its
// shortcut here, so the values are right only if the weight's scales are the usual ones.
#include "formats/all.cuh"
#include "weights/fragments.cuh"

template <class Config>
struct Expand {
  using Decoder = typename Config::Decoder;
  static constexpr bool kShortcut = Decoder::kGroup > 0 && !Decoder::kAppliesScales;
  static_assert(!kShortcut || (Decoder::kHasShortcut && Config::kPacked),
                "nothing else would apply the scales");

  struct Arguments {
    const char* data;
    i64 stride;  // in bytes, from row to row, or in a packing from group to group
    GroupedScale inner;
    Scale outer;
    char* out;
    float* factors;  // unless null, gets each row's outer scale times `gain`
    float gain;
    int first_row, rows, k;
  };

  static INLINE void store_factor(const Arguments& arguments, int row) {
    if (arguments.factors)
      arguments.factors[row] = arguments.outer.at(arguments.first_row + row) * arguments.gain;
  }

  static INLINE uint4& run_at(const Arguments& arguments, int row, int k) {
    return *reinterpret_cast<uint4*>(arguments.out + 2 * (i64(row) * arguments.k + k));
  }

  // A thread owns one vector.
  static INLINE void expand_vector(const Arguments& arguments, u64 index) {
    const u32 vectors = u32(arguments.k) / Decoder::kPerVector;
    const int row = index / vectors, vector = index % vectors, source = arguments.first_row + row;
    if (row >= arguments.rows) return;
    const uint4 codes = load_once(arguments.data + source * arguments.stride + vector * kVectorBytes);
    const auto runs =
        Decoder::decode(codes, Decoder::load_scales(arguments.inner, source, first_group<Decoder>(vector)));
#pragma unroll
    for (int i = 0; i < Decoder::kRuns; ++i)
      run_at(arguments, row, vector * Decoder::kPerVector + 8 * i) = runs.of[i];
    if (vector == 0) store_factor(arguments, row);
  }

  // A warp owns a line, which goes from mma's order to that of K through shared memory.
  static INLINE void expand_line(const Arguments& arguments, u64 index) {
    using Line = FragmentLine<Decoder>;
    constexpr int kRowVectors = kDecodedLine / 8, kPitch = (kRowVectors + 1) * kVectorBytes;
    __shared__ alignas(16) char tiles[Config::kThreads / kWarpSize][kWarpRows * kPitch];
    const u32 lines = (u32(arguments.k) + kDecodedLine - 1) / kDecodedLine;
    const int first = index / lines * kWarpRows, at = index % lines, lane = lane_index();
    if (first >= arguments.rows) return;
    Line line;
    line.load(arguments.data + (arguments.first_row + first) / kWarpRows * arguments.stride, at);
    const u32 tile = shared_address(tiles[threadIdx.x / kWarpSize]),
              own = tile + lane / 4 * kPitch + lane % 4 * 4;
#pragma unroll
    for (int i = 0; i < 32; ++i)
      store_shared(own + i % 2 * 8 * kPitch + i / 2 * kVectorBytes,
                   word_of(line.template step<kShortcut>(i / 4), i % 4));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWarpRows; i += kWarpSize / kRowVectors) {
      const int row = i + lane / kRowVectors, vector = lane % kRowVectors, k = at * kDecodedLine + 8 * vector;
      if (first + row < arguments.rows && k < arguments.k)
        run_at(arguments, first + row, k) = load_shared(tile + row * kPitch + vector * kVectorBytes);
    }
    if (at == 0 && lane < min(kWarpRows, arguments.rows - first)) store_factor(arguments, first + lane);
  }

  // It is launched with PDL only where the next kernel is a GEMM that waits for it.
  static INLINE void run(const Arguments& arguments) {
    if constexpr (kHasDependentLaunch) let_next_kernel_start(), wait_for_previous_kernel(false);
    const u64 thread = u64(blockIdx.x) * Config::kThreads + threadIdx.x;
    if constexpr (Config::kPacked) {
      expand_line(arguments, thread / kWarpSize);
    } else {
      expand_vector(arguments, thread);
    }
  }
};
