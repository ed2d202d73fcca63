// A tensor of [members, rows, columns] with any strides.
#pragma once
#include "formats/float16.h"

struct Matrix {
  // For `read` and `write`. It is chosen at run time, which saves a compilation for each combination.
  enum Format : int { kFp16, kBf16, kFp32 };

  void* data;
  i64 member_stride, row_stride, column_stride;  // in elements
  Format format;

  INLINE i64 index(int member, int row, i64 column) const {
    return member * member_stride + row * row_stride + column * column_stride;
  }

  INLINE float read(int member, int row, int column) const {
    if (format == kFp32) return static_cast<const float*>(data)[index(member, row, column)];
    const u16 bits = static_cast<const u16*>(data)[index(member, row, column)];
    return format == kFp16 ? Fp16::to_float(bits) : Bf16::to_float(bits);
  }

  INLINE void write(int member, int row, int column, float value) const {
    if (format == kFp32) {
      static_cast<float*>(data)[index(member, row, column)] = value;
    } else {
      static_cast<u16*>(data)[index(member, row, column)] =
          format == kFp16 ? Fp16::round(value) : Bf16::round(value);
    }
  }
};
