// What every kernel is given, and how a sum becomes a result: scale, add the bias, apply EpilogueFunction,
// round once, store.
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
  i64 member_stride, row_stride, column_stride;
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

// One for each row, or with a stride of 0 for the tensor; null for none.
struct Scale {
  const float* data;
  i64 member_stride, stride;

  INLINE float at(int member, int row) const {
    return data ? data[member * member_stride + row * stride] : 1;
  }
};

struct Result {
  Matrix out;
  Matrix inputs[1 + EpilogueFunction::kTensors];  // the bias, whose data is null for none, and the function's
  Scale a_scale, b_scale;
  float gain;  // undoes what decoding divides by
  int m, n;

  INLINE void finish(int member, int token, int row, float sum) const {
#pragma clang fp contract(off)
    if (kScaled) sum = sum * gain * a_scale.at(member, token) * b_scale.at(member, row);
    float values[1 + EpilogueFunction::kTensors] = {inputs[0].data ? sum + inputs[0].read(member, token, row)
                                                                   : sum};
#pragma unroll
    for (int i = 1; i <= EpilogueFunction::kTensors; ++i) values[i] = inputs[i].read(member, token, row);
    out.write(member, token, row, EpilogueFunction::of(values));
  }

  // Unless it is scaled, to an int32 result, which wraps.
  INLINE void finish(int member, int token, int row, int sum) const {
    if (kScaled) return finish(member, token, row, float(sum));
    const auto at = [&](const Matrix& of) -> u32& {
      return static_cast<u32*>(of.data)[of.index(member, token, row)];
    };
    at(out) = sum + (inputs[0].data ? at(inputs[0]) : 0);
  }
};

// A parameter, read again in each turn of a loop. Or the compiler would hold all its fields, and what follows
// from them, in more registers than there are. `turn` is below 2^31.
template <class Parameter>
INLINE const Parameter& afresh(const Parameter& parameter, u32 turn) {
  return (&parameter)[turn >> 31];
}

// The first parameters of the kernels for contiguous rows.
#define GEMM_PARAMETERS Result result, Rows a, Rows b, int k
