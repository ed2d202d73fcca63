// Operands whose rows are contiguous and aligned, as every kernel but the tiled one takes them.
#pragma once
#include "epilogue/result.h"

// The stride and k count 16-bit words, so FP8 goes in pairs.
struct Rows {
  const u16* data;
  i64 stride;

  INLINE const u16* at(int row, int k) const { return data + row * stride + k; }
};

// The first arguments of gemv, skinny and split_k.
struct RowArguments {
  Result<Config::kScaled> result;
  Rows a, b;
  int k;
};
