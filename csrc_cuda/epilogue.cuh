// From a sum to an element of the result: add the bias, round once, store.
#pragma once
#include "formats.cuh"

// Chosen at run time: it costs a few instructions per result, and saves a compilation per combination.
enum class ElementFormat : int { kFp16, kBf16, kFp32, kInt32 };

template <class Sum>
constexpr bool kIsInteger = Sum(1) / 2 == 0;

struct Matrix {
  char* data;
  i64 row_stride, column_stride;  // in elements
  ElementFormat format;

  INLINE bool is_wide() const { return format >= ElementFormat::kFp32; }

  template <class Element>
  INLINE Element& at(int row, int column) const {
    return reinterpret_cast<Element*>(data)[row * row_stride + column * column_stride];
  }

  // Integer sums go only with int32, and float sums only with the float formats.
  template <class Sum>
  INLINE Sum decode(u32 bits) const {
    if (kIsInteger<Sum> || is_wide()) return bit_cast<Sum>(bits);
    return format == ElementFormat::kFp16 ? Fp16::to_float(bits) : Bf16::to_float(bits);
  }
};

// Eight neighbours in a row of the result.
template <class Sum>
struct alignas(16) Run {
  Sum value[8];
};

struct BiasEpilogue {
  static constexpr bool kScales = false;

  Matrix out;
  Matrix bias;  // null for none

  // Still in its stored format, so that nothing waits for the load until `store`.
  struct Fetched {
    u32 bias = 0;
  };

  INLINE Fetched fetch(int m, int n) const {
    if (!bias.data) return {};
    return {bias.is_wide() ? bias.at<volatile u32>(m, n) : bias.at<volatile u16>(m, n)};
  }

  template <class Sum>
  INLINE void store(int m, int n, Sum sum, Fetched fetched) const {
    put(m, n, sum + bias.decode<Sum>(fetched.bias));
  }

  // The first `count` of a run. A whole one takes 16-byte stores, if it is contiguous and aligned.
  template <class Sum>
  INLINE void store(int m, int n, Run<Sum> run, int count) const {
    if (bias.data) {
      u32 bits[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        bits[i] =
            bias.is_wide() ? bias.at<u32>(m, n + min(i, count - 1)) : bias.at<u16>(m, n + min(i, count - 1));
#pragma unroll
      for (int i = 0; i < 8; ++i) run.value[i] += bias.decode<Sum>(bits[i]);
    }
    char* const to = out.data + (m * out.row_stride + n) * (out.is_wide() ? 4 : 2);
    if (count < 8 || out.column_stride != 1 || u64(to) % kVectorBytes) {
#pragma unroll 1
      for (int i = 0; i < min(count, 8); ++i) {
        put(m, n + i, run.value[0]);
#pragma unroll
        for (int j = 0; j < 7; ++j) run.value[j] = run.value[j + 1];  // registers cannot be indexed
      }
    } else if (kIsInteger<Sum> || out.is_wide()) {
      *reinterpret_cast<Run<Sum>*>(to) = run;
    } else {
      *reinterpret_cast<uint4*>(to) =
          out.format == ElementFormat::kFp16 ? rounded<Fp16>(run) : rounded<Bf16>(run);
    }
  }

  INLINE const BiasEpilogue& unscaled() const { return *this; }

  // The same for another member of a batch.
  INLINE BiasEpilogue shifted(i64 out_bytes, i64 bias_bytes) const {
    BiasEpilogue other = *this;
    other.out.data += out_bytes, other.bias.data += bias_bytes;
    return other;
  }

 private:
  template <class Format, class Sum>
  static INLINE uint4 rounded(const Run<Sum>& run) {
    const auto pair = [&](int i) { return Format::round(run.value[i], run.value[i + 1]); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  INLINE void put(int m, int n, int sum) const { out.at<int>(m, n) = sum; }
  INLINE void put(int m, int n, float sum) const {
    if (out.is_wide()) {
      out.at<float>(m, n) = sum;
    } else {
      out.at<u16>(m, n) = out.format == ElementFormat::kFp16 ? Fp16::round(sum) : Bf16::round(sum);
    }
  }
};

// int8 results in slices 32 columns wide, as [N / 32][M][32]: scaled, rounded to even, and saturated. N must
// be a multiple of 8.
struct InterleavedInt8Epilogue {
  char* out;
  i64 slice_stride;  // bytes
  float scale;

  template <class Sum>
  INLINE void store(int m, int n, const Run<Sum>& run, int /*count*/) const {
    u64 bytes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) bytes |= u64(Int8::round(float(run.value[i]) * scale)) << 8 * i;
    *reinterpret_cast<u64*>(out + n / 32 * slice_stride + i64(m) * 32 + n % 32) = bytes;
  }

  INLINE InterleavedInt8Epilogue shifted(i64 out_bytes, i64 /*bias_bytes*/) const {
    return {out + out_bytes, slice_stride, scale};
  }
};
