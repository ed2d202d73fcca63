// What every kernel is given, and how a sum becomes a result: scale, add the bias, round once, store.
//
// Config: kScaled.
#pragma once
#include "formats.h"

// Rows of k values, with a stride in elements.
struct Rows {
  const u16* data;
  i64 stride;

  INLINE const u16* at(int row, int k) const { return data + row * stride + k; }
};

// The format is chosen at run time, which saves a compilation for each combination.
struct Matrix {
  enum Format : int { kFp16, kBf16, kFp32 };

  void* data;
  i64 row_stride, column_stride;
  Format format;

  INLINE float read(int row, int column) const {
    const i64 index = row * row_stride + column * column_stride;
    if (format == kFp32) return static_cast<const float*>(data)[index];
    const u16 bits = static_cast<const u16*>(data)[index];
    return format == kFp16 ? Fp16::to_float(bits) : Bf16::to_float(bits);
  }

  INLINE void write(int row, int column, float value) const {
    const i64 index = row * row_stride + column * column_stride;
    if (format == kFp32) {
      static_cast<float*>(data)[index] = value;
    } else {
      static_cast<u16*>(data)[index] = format == kFp16 ? Fp16::round(value) : Bf16::round(value);
    }
  }
};

// One for each row, or with a stride of 0 for the tensor; null for none.
struct Scale {
  const float* data;
  i64 stride;

  INLINE float at(int row) const { return data ? data[row * stride] : 1; }
};

struct Gemm {
  Rows a, b;
  Matrix out, bias;  // the bias's data is null for none
  Scale a_scale, b_scale;
  float gain;  // undoes what decoding divides by
  int m, n, k;

  INLINE void finish(int token, int row, float sum) const {
#pragma clang fp contract(off)
    if (kScaled) sum = sum * gain * a_scale.at(token) * b_scale.at(row);
    out.write(token, row, bias.data ? sum + bias.read(token, row) : sum);
  }
};

// One parameter for each field, so that a code object's metadata lists them all, and the compiler module can
// check each against what gemm.py packs.
#define MATRIX_PARAMETERS(name) void *name, i64 name##_row, i64 name##_column, Matrix::Format name##_format
#define MATRIX_FROM_PARAMETERS(name) {name, name##_row, name##_column, name##_format}
#define GEMM_PARAMETERS                                                                                      \
  const u16 *a, i64 a_stride, const u16 *b, i64 b_stride, MATRIX_PARAMETERS(out), MATRIX_PARAMETERS(bias),   \
      const float *a_scale, i64 a_scale_stride, const float *b_scale, i64 b_scale_stride, float gain, int m, \
      int n, int k
#define GEMM_FROM_PARAMETERS                                                                 \
  Gemm {                                                                                     \
    {a, a_stride}, {b, b_stride}, MATRIX_FROM_PARAMETERS(out), MATRIX_FROM_PARAMETERS(bias), \
        {a_scale, a_scale_stride}, {b_scale, b_scale_stride}, gain, m, n, k                  \
  }
