// How an accumulator becomes a result: scale, add the bias, apply EpilogueFunction, round once, store.
// Every kernel ends in it, and a plugin's may too.
#pragma once
#include "epilogue/matrix.h"

// An operand's fp32 scales: one for each row, or with strides of 0 for the tensor; null for none.
struct Scale {
  const float* data;
  i64 member_stride, row_stride;

  INLINE float at(int member, int row) const {
    return data ? data[member * member_stride + row * row_stride] : 1;
  }
};

// Without kScaled the scales and the gain are not read, and an integer accumulator gives an int32 result.
template <bool kScaled = true>
struct Result {
  Matrix out;
  Matrix inputs[1 + EpilogueFunction::kTensors];  // the bias, whose data is null for none, and the function's
  Scale a_scale, b_scale;
  float gain;  // undoes what decoding divides by
  int m, n;

  // `token` indexes M, and `row`, a row of b, indexes N.
  INLINE void finish(int member, int token, int row, float sum) const {
#pragma clang fp contract(off)
    if (kScaled) sum = sum * gain * a_scale.at(member, token) * b_scale.at(member, row);
    float values[1 + EpilogueFunction::kTensors] = {inputs[0].data ? sum + inputs[0].read(member, token, row)
                                                                   : sum};
#pragma unroll
    for (int i = 1; i <= EpilogueFunction::kTensors; ++i) values[i] = inputs[i].read(member, token, row);
    out.write(member, token, row, EpilogueFunction::of(values));
  }

  // An int32 result wraps.
  INLINE void finish(int member, int token, int row, int sum) const {
    if (kScaled) return finish(member, token, row, float(sum));
    const auto at = [&](const Matrix& of) -> u32& {
      return static_cast<u32*>(of.data)[of.index(member, token, row)];
    };
    at(out) = sum + (inputs[0].data ? at(inputs[0]) : 0);
  }
};
