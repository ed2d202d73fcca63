// From an fp32 sum to an element of the result: add the bias, round once, store.
#pragma once
#include "formats.cuh"

// Chosen at run time: it costs a few instructions per result, and saves a compilation per combination.
enum class FloatFormat : int { kFp16, kBf16, kFp32 };

struct FloatMatrix {
  void* data;
  i64 row_stride, column_stride;  // in elements
  FloatFormat format;

  template <class Element>
  INLINE Element& at(int row, int column) const {
    return static_cast<Element*>(data)[row * row_stride + column * column_stride];
  }
};

struct BiasEpilogue {
  FloatMatrix out;
  FloatMatrix bias;  // null for none

  // Still in its stored format, so that nothing waits for the load until `store`.
  struct Fetched {
    u32 bias = 0;
  };

  INLINE Fetched fetch(int m, int n) const {
    if (!bias.data) return {};
    return {bias.format == FloatFormat::kFp32 ? bias.at<volatile u32>(m, n) : bias.at<volatile u16>(m, n)};
  }

  INLINE void store(int m, int n, float sum, Fetched fetched) const {
    sum += bias.format == FloatFormat::kFp32   ? __uint_as_float(fetched.bias)
           : bias.format == FloatFormat::kFp16 ? Fp16::to_float(fetched.bias)
                                               : Bf16::to_float(fetched.bias);
    if (out.format == FloatFormat::kFp32) {
      out.at<float>(m, n) = sum;
    } else {
      out.at<u16>(m, n) = out.format == FloatFormat::kFp16 ? Fp16::round(sum) : Bf16::round(sum);
    }
  }
};
