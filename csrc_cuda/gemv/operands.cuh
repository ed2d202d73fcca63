// What both ways of multiplying in the GEMV kernel share.
#pragma once
#include "ptx/types.cuh"

struct GemvOperands {
  const char *a, *b;
  i64 b_stride;  // in bytes, from line to line. A line is a row, or in a packing a group of rows.
  int n, k;

  INLINE const char* line(int index) const { return b + index * b_stride; }
};

// Over the lanes that differ only in these bits.
INLINE float sum_over_lanes(float value, int bits) {
#pragma unroll
  for (int bit = 1; bit <= bits; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
}
