// Which tile of the result comes when, and where a member of a batch lies.
#pragma once
#include "epilogue/matrix.cuh"

// Within each member of the batch, tiles go in bands of `band` tile rows, column by column. So those that are
// worked on at one time make a near square, and share their operands in L2.
struct TileOrder {
  u32 rows, columns, band;  // in tiles

  struct Place {
    int batch, row, column;
  };

  INLINE Place operator[](u32 index) const {
    const u32 batch = index / (rows * columns), in_batch = index % (rows * columns);
    const u32 first = in_batch / (band * columns) * band, in_band = in_batch - first * columns;
    const u32 height = min(band, rows - first);
    return {int(batch), int(first + in_band % height), int(in_band / height)};
  }
};

// Two batch dimensions, with strides in bytes.
struct Batch {
  struct Strides {
    i64 outer, inner;
  };
  Strides a, b, out, bias;
  u32 inner_size;

  INLINE Member member(u32 index) const { return {index / inner_size, index % inner_size}; }

  INLINE i64 offset(Strides of, u32 index) const {
    return index / inner_size * of.outer + index % inner_size * of.inner;
  }
};
