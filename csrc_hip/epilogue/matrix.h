// A tensor of [members, rows, columns] with any strides.
#pragma once
#include "formats/float16.h"

struct Matrix {
  void* data;
  i64 member_stride, row_stride, column_stride;  // in elements
  FloatType format;                              // for `read` and `write`

  INLINE i64 index(int member, int row, i64 column) const {
    return member * member_stride + row * row_stride + column * column_stride;
  }

  INLINE float read(int member, int row, int column) const {
    return to_float(load_float_bits(data, index(member, row, column), format), format);
  }

  INLINE void write(int member, int row, int column, float value) const {
    if (format == FloatType::kFp32) {
      static_cast<float*>(data)[index(member, row, column)] = value;
    } else {
      static_cast<u16*>(data)[index(member, row, column)] =
          format == FloatType::kFp16 ? Fp16::round(value) : Bf16::round(value);
    }
  }

  // Neighbouring elements of a row that is contiguous and aligned.
  template <class Run, class Element>
  INLINE Run& run(int member, int row, int column) const {
    return *reinterpret_cast<Run*>(static_cast<Element*>(data) + index(member, row, 0) + column);
  }
};
