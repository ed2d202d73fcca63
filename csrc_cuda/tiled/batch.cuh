// Where a member of a batch lies.
#pragma once
#include "epilogue/matrix.cuh"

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
