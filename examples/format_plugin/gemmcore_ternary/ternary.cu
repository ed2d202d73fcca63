// out = a @ b.T + bias for ternary weights. It is written to be read, not to be the fastest.
//
// A block owns 32 rows of b for one token, a row to each lane. Its warps take turns at the groups along K,
// and their sums meet in shared memory in a fixed order. A group's 64 codes are one 16-byte vector.
#include <gemmcore/epilogue/scaled.cuh>

template <class Config>
struct Ternary {
  static constexpr int kWarps = Config::kWarps, kGroup = 64;

  struct Arguments {
    const u16* a;
    i64 a_stride;
    struct {
      const char* codes;
      const u16* scales;
      i64 warp_stride, lane_stride, group_stride;  // of the codes: they say which layout those have
      i64 scale_row_stride, scale_group_stride;
    } b;
    typename Config::Epilogue epilogue;
    int n, groups;
  };

  static INLINE float add_group(float sum, const u16* a, uint4 codes, float scale) {
    const u32 words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int run = 0; run < kGroup / 8; ++run) {
      const Run<float> x = Matrix::widened<typename Config::A>(load_global(a + 8 * run));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int code = words[run / 2] >> 2 * (run % 2 * 8 + i) & 3;
        sum = fmaf(x.value[i], (code - 1) * scale, sum);
      }
    }
    return sum;
  }

  static INLINE void run(const Arguments& arguments) {
    __shared__ float of_warps[kWarps][kWarpSize];
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const int token = blockIdx.y, row = blockIdx.x * kWarpSize + lane;
    const auto& b = arguments.b;
    const char* const codes = b.codes + blockIdx.x * b.warp_stride + lane * b.lane_stride;
    float sum = 0;
    for (int group = warp; row < arguments.n && group < arguments.groups; group += kWarps) {
      const float scale = Bf16::to_float(b.scales[row * b.scale_row_stride + group * b.scale_group_stride]);
      sum = add_group(sum, arguments.a + token * arguments.a_stride + group * kGroup,
                      load_global(codes + group * b.group_stride), scale);
    }
    of_warps[warp][lane] = sum;
    __syncthreads();
    if (warp > 0 || row >= arguments.n) return;
    for (int other = 1; other < kWarps; ++other) sum += of_warps[other][lane];
    arguments.epilogue.store(token, row, sum, arguments.epilogue.fetch(token, row));
  }
};
