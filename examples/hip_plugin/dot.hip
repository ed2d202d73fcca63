// One wave for each result: its lanes split K, and add up by exchanging halves. `Result` is gemmcore's
// epilogue, which adds the bias, applies the fused function, rounds once and stores.
struct Arguments {
  Result<> result;
  const _Float16 *a, *b;
  int k;
};

extern "C" __global__ __launch_bounds__(64) void dot(Arguments args) {
  const long row = blockIdx.x, token = blockIdx.y;
  const int lane = threadIdx.x, k = args.k;
  float sum = 0;
  for (int i = lane; i < k; i += 64) sum += float(args.a[token * k + i]) * float(args.b[row * k + i]);
  for (int distance = 32; distance; distance /= 2) {
    const int other = __builtin_amdgcn_ds_bpermute(4 * (lane ^ distance), __builtin_bit_cast(int, sum));
    sum += __builtin_bit_cast(float, other);
  }
  if (lane == 0) args.result.finish(0, token, row, sum);
}
