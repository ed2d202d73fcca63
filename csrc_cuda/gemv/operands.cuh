// What the GEMV kernel's ways of multiplying share. Each has:
//
//   kLineRows                                          the rows of b in one of `GemvOperands`' lines
//   prefetch(epilogue)                                 brings what it will load first into L2
//   add_up(operands, epilogue, token, row, of_warp)    a warp's sums of that token, from that row on
//
// Rows are numbered as the epilogue wants them: see `weight_row` in epilogue/gated.cuh.
#pragma once
#include "ptx/sync.cuh"

struct GemvOperands {
  const char *a, *b;
  i64 a_stride, b_stride;  // in bytes, from line to line. A line is a row, or in a packing a group of rows.
  int n, k;

  INLINE const char* token(int index) const { return a + index * a_stride; }
  INLINE const char* line(int index) const { return b + index * b_stride; }

  // Rows past the last read that one again, into sums that nobody stores.
  template <class Epilogue>
  INLINE int weight_row(const Epilogue& epilogue, int row) const {
    return epilogue.weight_row(min(row, n - 1));
  }
};

// What is fetched into L2 while the previous kernel ends (PDL).
struct EarlyLoads {
  int blocks;  // which may start by then
  u32 bytes;   // of each of their lines of b

  template <class Sums, class Epilogue>
  INLINE void fetch(const GemvOperands& operands, const Epilogue& epilogue, int row) const {
    const u32 stored = epilogue.weight_row(row);
    if (blockIdx.x >= blocks || row >= operands.n || stored % Sums::kLineRows) return;
    Sums::prefetch(epilogue);
    prefetch_bulk_to_l2(operands.line(stored / Sums::kLineRows), bytes, evict_first_policy());
  }
};

// Over the lanes that differ only in these bits.
INLINE float sum_over_lanes(float value, int bits) {
#pragma unroll
  for (int bit = 1; bit <= bits; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
}
