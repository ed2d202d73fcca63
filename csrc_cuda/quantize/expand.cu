// Activations that arrive in MXFP4, as the bf16 that the kernels multiply. A thread takes one block.
#include "formats/decoders.cuh"
#include "formats/scales.cuh"
#include "ptx/sync.cuh"

struct Expand {
  struct Arguments {
    const char* data;
    i64 row_stride;
    Scale scale;
    Runs<4>* out;
    i64 blocks, row_blocks;
  };

  static INLINE void run(const Arguments& arguments) {
    // The next kernel is our product.
    if constexpr (kHasDependentLaunch) let_next_kernel_start(), wait_for_previous_kernel(false);
    const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= arguments.blocks) return;
    const int row = index / arguments.row_blocks, block = index % arguments.row_blocks;
    const uint4 codes = load_global(arguments.data + row * arguments.row_stride + block * kVectorBytes);
    arguments.out[index] = FromMxfp4<Bf16>::decode(codes, arguments.scale.byte_at(row, block));
  }
};
