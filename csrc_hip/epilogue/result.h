// How accumulators become a result: scale, add the bias, apply EpilogueFunction, round once, store.
// Every kernel ends in it, and a plugin's may too.
#pragma once
#include "epilogue/matrix.h"

// The sums that make one result: two for a gated function, the gate's and then the other's.
constexpr int kSumsPerResult = EpilogueFunction::kSums;

// The row of b for one of a column's sums, where the result has so many columns.
INLINE int row_of(int column, int sum, int columns) {
  return EpilogueFunction::kInterleaved ? 2 * column + sum : column + sum * columns;
}

// An operand's fp32 scales: one for each row, or with strides of 0 for the tensor; null for none.
struct Scale {
  const float* data;
  i64 member_stride, row_stride;

  INLINE float at(int member, int row) const {
    return data ? data[member * member_stride + row * row_stride] : 1;
  }
};

// What a row of b adds to its sums. For an int32 result, `bias` holds an integer's bits.
struct RowTerms {
  float scale, bias;
};

// Without kScaled the scales and the gain are not read, and an integer accumulator gives an int32 result.
template <bool kScaled = true>
struct Result {
  static constexpr int kTensors = EpilogueFunction::kTensors;
  template <class Sum>
  static constexpr bool kIsInteger = __is_same(Sum, int) && !kScaled;

  Matrix out;
  Matrix inputs[1 + kTensors];  // the bias, whose data is null for none, and the function's
  Scale a_scale, b_scale;
  float gain;  // undoes what decoding divides by
  int m, n;    // of the result

  INLINE float token_scale(int member, int token) const {
    return kScaled ? gain * a_scale.at(member, token) : 1;
  }

  template <class Sum>
  INLINE RowTerms row_terms(int member, int token, int row) const {
    const Matrix& bias = inputs[0];
    if (kIsInteger<Sum>)
      return {1, bias.data ? static_cast<float*>(bias.data)[bias.index(member, token, row)] : 0};
    return {kScaled ? b_scale.at(member, row) : 1, bias.data ? bias.read(member, token, row) : -0.f};
  }

  // For a float or a vector of them.
  template <class Floats>
  static INLINE Floats scaled(Floats sum, float token_scale, Floats row_scale, Floats bias) {
#pragma clang fp contract(off)
    return (kScaled ? sum * token_scale * row_scale : sum) + bias;
  }

  // `token` indexes M, and `column` the result's N. An int32 result wraps.
  template <class Sum>
  INLINE void finish(int member, int token, int column, const Sum (&sums)[kSumsPerResult]) const {
    if constexpr (kIsInteger<Sum>) {
      const u32 bias = bit_cast<u32>(row_terms<Sum>(member, token, column).bias);
      static_cast<u32*>(out.data)[out.index(member, token, column)] = sums[0] + bias;
    } else {
      float values[kSumsPerResult + kTensors];
      const float of_token = token_scale(member, token);
#pragma unroll
      for (int s = 0; s < kSumsPerResult; ++s) {
        const RowTerms terms = row_terms<Sum>(member, token, row_of(column, s, n));
        values[s] = scaled(float(sums[s]), of_token, terms.scale, terms.bias);
      }
#pragma unroll
      for (int i = 0; i < kTensors; ++i)
        values[kSumsPerResult + i] = inputs[1 + i].read(member, token, column);
      out.write(member, token, column, EpilogueFunction::of(values));
    }
  }

  template <class Sum>
    requires(kSumsPerResult == 1 && (__is_same(Sum, float) || __is_same(Sum, int)))
  INLINE void finish(int member, int token, int column, Sum sum) const {
    const Sum sums[] = {sum};
    finish(member, token, column, sums);
  }
};
