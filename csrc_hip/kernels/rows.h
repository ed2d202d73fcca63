// Operands whose rows are contiguous and aligned, as gemv and skinny take them.
#pragma once
#include "epilogue/result.h"

// The stride and k count 16-bit words, so FP8 goes in pairs.
struct Rows {
  const u16* data;
  i64 stride;

  INLINE const u16* at(int row, int k) const { return data + row * stride + k; }
};

// The first arguments of both. They count the rows of b so that the sums of one result are neighbours.
struct RowArguments {
  Result<Config::kScaled> result;
  Rows a, b;
  int k;

  INLINE int rows() const { return result.n * kSumsPerResult; }
  INLINE const u16* weights(u32 row, int k) const {
    return b.at(row_of(row / kSumsPerResult, row % kSumsPerResult, result.n), k);
  }
};
