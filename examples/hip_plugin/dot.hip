// One wave for each result: its lanes split K, and add up by exchanging halves.
extern "C" __global__ __launch_bounds__(64) void dot(const _Float16* a, const _Float16* b, _Float16* out,
                                                     int k) {
  const long row = blockIdx.x, token = blockIdx.y;
  const int lane = threadIdx.x;
  float sum = 0;
  for (int i = lane; i < k; i += 64) sum += float(a[token * k + i]) * float(b[row * k + i]);
  for (int distance = 32; distance; distance /= 2) {
    const int other = __builtin_amdgcn_ds_bpermute(4 * (lane ^ distance), __builtin_bit_cast(int, sum));
    sum += __builtin_bit_cast(float, other);
  }
  if (lane == 0) out[token * gridDim.x + row] = _Float16(sum);
}
