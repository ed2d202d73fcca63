// Decodes activations that arrive in a format with scales of its own (MXFP4) to the 16-bit type that the GEMM
// kernels multiply. A thread owns one vector.
//
// Config (kernels/quantizer.py): a Decoder (formats/decoder.cuh) that applies its scales.
#include "formats/all.cuh"
#include "ptx/sync.cuh"

template <class Config>
struct Expand {
  using Decoder = typename Config::Decoder;
  static_assert(Decoder::kAppliesScales, "nothing else would apply them");

  struct Arguments {
    const char* data;
    i64 row_stride;  // in bytes
    Scale scale;
    Runs<Decoder::kRuns>* out;
    i64 vectors, row_vectors;
  };

  static INLINE void run(const Arguments& arguments) {
    // The next kernel is our GEMM, which may start at once.
    if constexpr (kHasDependentLaunch) let_next_kernel_start(), wait_for_previous_kernel(false);
    const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= arguments.vectors) return;
    const int row = index / arguments.row_vectors, vector = index % arguments.row_vectors;
    const uint4 codes = load_global(arguments.data + row * arguments.row_stride + vector * kVectorBytes);
    const u32 scales = Decoder::load_scales(arguments.scale, row, first_group<Decoder>(vector));
    arguments.out[index] = Decoder::decode(codes, scales);
  }
};
